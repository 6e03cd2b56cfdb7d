"""The API endpoints that submit figures, and their dry-run (`check`) counterparts."""

import json
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from threading import Lock

import msgspec
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiExample, OpenApiParameter, OpenApiResponse, extend_schema
from rest_framework.request import Request

from figures.examples import ESTIMATED_FIGURE_EXAMPLE, EXAMPLE_FIGURES
from figures.intake.idempotency import MAX_IDEMPOTENCY_KEY_LENGTH
from figures.intake.parsing import JSON_LINES_CONTENT_TYPE, MAX_BATCH_BYTES
from figures.intake.pipeline import BATCH_ROUTE, SINGLE_FIGURE_ROUTE, IntakePipeline, IntakeRoute
from figures.intake.requests import IntakeRequest, validate_requests
from figures.intake.throttling import Backpressure
from figures.intake.writer import ValidationContext
from figures.validation.decisions import Batch, Decision
from figures.validation.serializers import FigureSerializer
from figures.validation.validator import MAX_FIGURE_BYTES, FigureValidator, get_validator
from portal import clock
from portal.api.schema import build_problem_responses
from portal.api.serializers import StrictSerializer
from portal.api.views import BatchedAPIView, PortalAPIView
from portal.http.messages import PROBLEM_CONTENT_TYPE, RawRequest, RawResponse
from portal.http.problems import ProblemBody, ProblemError
from portal.roles import SERVICE_ROLES, STAFF_ROLES
from registry.api.serializers import SequenceNumberField
from registry.models import Change
from registry.selectors import get_current_snapshot, get_revision

IDEMPOTENCY_KEY_PARAMETER = OpenApiParameter(
    "Idempotency-Key",
    {"type": "string", "maxLength": MAX_IDEMPOTENCY_KEY_LENGTH},
    OpenApiParameter.HEADER,
    description="Identifies one attempt. A retry with the same key and body replays the response and stores nothing.",
)
FIGURE_REQUEST_EXAMPLE = OpenApiExample("An estimate", ESTIMATED_FIGURE_EXAMPLE, request_only=True)
_EXAMPLE_BATCH = [ESTIMATED_FIGURE_EXAMPLE, EXAMPLE_FIGURES["proven"] | {"reference": "rec-18"}]
BATCH_REQUEST_EXAMPLES = [
    OpenApiExample("An estimate", ESTIMATED_FIGURE_EXAMPLE, request_only=True),  # drf-spectacular wraps it in a list.
    OpenApiExample(
        "Two figures", "\n".join(map(json.dumps, _EXAMPLE_BATCH)), request_only=True, media_type=JSON_LINES_CONTENT_TYPE
    ),
]

# The schema of a rejection response: a decision with the required members of a problem.
Rejection = msgspec.defstruct(
    "Rejection",
    [(field.name, field.type) for field in msgspec.structs.fields(ProblemBody) if field.required],
    bases=(Decision,),
    kw_only=True,
)

_REJECTION_OR_PROBLEM_SCHEMA = {
    "anyOf": [{"$ref": f"#/components/schemas/{name}"} for name in ("Rejection", "Problem")]
}
REJECTION_RESPONSES = {
    (422, PROBLEM_CONTENT_TYPE): OpenApiResponse(Rejection, "Rejected."),
    (400, PROBLEM_CONTENT_TYPE): OpenApiResponse(
        _REJECTION_OR_PROBLEM_SCHEMA, "Rejected as malformed JSON, or a header or query parameter is invalid."
    ),
    **build_problem_responses({415: "The Content-Encoding is not gzip."}),
}
NOT_STORED_RESPONSES = build_problem_responses(
    {409: "The Idempotency-Key was already used with a different body.", 429: "The rate limit was exceeded."}
)
BATCH_REQUEST_SCHEMA = {"application/json": FigureSerializer(many=True), JSON_LINES_CONTENT_TYPE: {"type": "string"}}


class CheckQuerySerializer(StrictSerializer):
    revision = SequenceNumberField(required=False, help_text="Validate against this revision.")
    change = SequenceNumberField(required=False, help_text="Validate as if this change were published.")


class BaseSubmitAPIView(BatchedAPIView):
    """Validates and stores figures. Requests that arrive together share one commit."""

    write_roles = SERVICE_ROLES
    route: IntakeRoute

    @cached_property
    def pipeline(self) -> IntakePipeline:
        return IntakePipeline(self.route)

    def get_client_key(self, request: RawRequest) -> Hashable:
        """Return the service id if it is cached, so that all API keys of a service share one request queue."""
        return self.pipeline.get_cached_service_id(request) or super().get_client_key(request)

    def post_many(self, requests: Sequence[RawRequest]) -> list[RawResponse]:
        return self.pipeline.process_requests(requests)


class BaseCheckAPIView(PortalAPIView):
    """Validates figures without storing them."""

    write_roles = SERVICE_ROLES | STAFF_ROLES
    route: IntakeRoute

    def post(self, request: Request) -> HttpResponse:
        intake_request = IntakeRequest(self.raw_request, self.caller, self.route.parse_body(self.raw_request))
        validator = _load_validator(**self.parse_query(CheckQuerySerializer))
        validate_requests([intake_request], validator, clock.now(), dry_run=True)
        response = intake_request.build_response()
        if response.status == 201:
            response.status = 200
        return response.to_django_response()


def _load_validator(revision: int | None = None, change: int | None = None) -> FigureValidator:
    """Return a validator for `revision`, for the registry with `change` applied, or else for the live registry."""
    if revision and change:
        raise ProblemError(400, "invalid_query", "Pass either `revision` or `change`, not both.")
    if change:
        requested_change = get_object_or_404(Change, pk=change)
        if published_revision := requested_change.published_revision:
            return get_validator(published_revision.snapshot)
        return get_validator(requested_change.apply_to(get_current_snapshot()))
    return get_validator(get_revision(revision).snapshot) if revision else ValidationContext.load_latest().validator


@extend_schema(
    summary="Send a figure",
    description="Up to 64 KiB. The figure is stored before the response is sent, even if it is rejected or malformed.",
    request=FigureSerializer,
    examples=[FIGURE_REQUEST_EXAMPLE],
    parameters=[IDEMPOTENCY_KEY_PARAMETER],
    responses={
        201: OpenApiResponse(Decision, "Accepted or blocked."),
        **REJECTION_RESPONSES,
        **NOT_STORED_RESPONSES,
    },
)
class FigureSubmitAPIView(BaseSubmitAPIView):
    max_batch_size = 100
    route = SINGLE_FIGURE_ROUTE
    max_body_bytes = MAX_FIGURE_BYTES


@extend_schema(
    summary="Send a batch",
    description="Up to 1,000 figures and 8 MiB, in one transaction. An invalid figure does not affect the others.",
    request=BATCH_REQUEST_SCHEMA,
    examples=BATCH_REQUEST_EXAMPLES,
    parameters=[IDEMPOTENCY_KEY_PARAMETER],
    responses={200: Batch, **REJECTION_RESPONSES, **NOT_STORED_RESPONSES},
)
class BatchSubmitAPIView(BaseSubmitAPIView):
    thread_count = 2  # One thread validates a batch while the other waits for its commit.
    route = BATCH_ROUTE
    max_body_bytes = MAX_BATCH_BYTES

    @cached_property
    def backpressure(self) -> Backpressure:
        return Backpressure()

    def post_many(self, requests: Sequence[RawRequest]) -> list[RawResponse]:
        return self.backpressure.run_throttled(partial(super().post_many, requests))


@extend_schema(
    summary="Check a figure",
    description="A dry run: returns the same decision as sending the figure, with a null `id`. Nothing is stored.",
    request=FigureSerializer,
    examples=[FIGURE_REQUEST_EXAMPLE],
    parameters=[CheckQuerySerializer],
    responses={200: Decision, **REJECTION_RESPONSES},
)
class FigureCheckAPIView(BaseCheckAPIView):
    route = SINGLE_FIGURE_ROUTE
    max_body_bytes = MAX_FIGURE_BYTES


@extend_schema(
    summary="Check a batch",
    description="A dry run: returns the same decisions as sending the batch, with null ids. Nothing is stored.",
    request=BATCH_REQUEST_SCHEMA,
    examples=BATCH_REQUEST_EXAMPLES,
    parameters=[CheckQuerySerializer],
    responses={200: Batch, **REJECTION_RESPONSES},
)
class BatchCheckAPIView(BaseCheckAPIView):
    route = BATCH_ROUTE
    max_body_bytes = MAX_BATCH_BYTES
    # Concurrent validation is no faster, and each request uses several times its body size in memory.
    _validation_lock = Lock()

    def post(self, request: Request) -> HttpResponse:
        with self._validation_lock:
            return super().post(request)
