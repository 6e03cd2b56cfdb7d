"""API endpoints that read, count, retract and erase stored submissions."""

from functools import partial
from typing import Annotated, Any
from uuid import UUID

from django.http import Http404, HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from msgspec import Meta, Raw, Struct
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from figures.indexing import refresh_index_for_read
from figures.integrity.outlines import Outline
from figures.models import Erasure, Submission
from figures.selectors.filters import Filter, FilterType, Interface, SubmissionFilter, get_filters
from figures.selectors.reports import Summary, build_summary
from figures.selectors.submissions import list_submissions, load_stored_decisions, sample_submissions
from figures.services.erasures import ERASURE_ROLES, erase_submission
from figures.services.payloads import download_payload
from figures.services.retractions import MAX_RETRACTION_IDS, retract_submissions
from figures.validation.decisions import DateTimeString, Decision
from portal import clock
from portal.api.fields import StrictCharField, StrictListField, build_field_error
from portal.api.schema import build_page_schema, build_problem_responses
from portal.api.serializers import StrictSerializer
from portal.api.views import PaginationQuerySerializer, PortalAPIView
from portal.models import Service
from portal.roles import ALL_ROLES, AUDITOR_ROLES, REVIEWER_ROLES, SERVICE_ROLES, STAFF_ROLES
from portal.utils.pagination import MAX_SEED_LENGTH, make_list_fetcher
from portal.utils.times import QueryDateTimeField
from registry.api.serializers import SequenceNumberField

UNMATCHABLE_SERVICE_NAME = "(nobody)"  # An invalid service name, so a filter on it matches no rows.


def build_serializer_field(declaration: Filter) -> serializers.Field:
    options: dict[str, Any] = {"required": False, "help_text": declaration.help_text}
    match declaration.type:
        case FilterType.TEXT:
            return serializers.CharField(trim_whitespace=False, **options)
        case FilterType.CHOICE:
            return serializers.ChoiceField(declaration.choices, **options)
        case FilterType.NUMBER:
            return SequenceNumberField(**options)
        case FilterType.BOOLEAN:
            return serializers.BooleanField(**options)
        case FilterType.INSTANT:
            return QueryDateTimeField(**options)


class PeriodQuerySerializer(StrictSerializer):
    """Has a field for each filter that `interface` accepts."""

    interface = Interface.SUMMARY_API

    def get_fields(self) -> dict[str, serializers.Field]:
        filters = get_filters(self.interface)
        fields = {name: build_serializer_field(declaration) for name, declaration in filters.items()}
        return fields | super().get_fields()


class SubmissionQuerySerializer(PeriodQuerySerializer, PaginationQuerySerializer):
    interface = Interface.LIST_API

    cursor = serializers.UUIDField(
        required=False, help_text="The pagination cursor. Follow the `next` URL instead of setting it."
    )
    seed = serializers.CharField(
        required=False, max_length=MAX_SEED_LENGTH, help_text="Returns a reproducible random sample of `limit` rows."
    )


class ServiceScopedAPIView(PortalAPIView):
    """A person can read the submissions of every service. A service can read only its own."""

    read_roles = ALL_ROLES

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        refresh_index_for_read()

    def get_visible_service(self, requested_service: str | None) -> str | None:
        """Return the value of the `service` filter, restricted to the caller if the caller is a service."""
        if self.caller.service_id is None:
            return requested_service
        return self.caller.name if requested_service in (None, self.caller.name) else UNMATCHABLE_SERVICE_NAME


class SubmissionListAPIView(ServiceScopedAPIView):
    @extend_schema(
        operation_id="submissions_list",
        summary="List decisions, newest first",
        parameters=[SubmissionQuerySerializer],
        responses=build_page_schema(Decision),
    )
    def get(self, request: Request) -> Response:
        query = self.parse_query(SubmissionQuerySerializer)
        pagination = {name: query.pop(name, None) for name in ("limit", "cursor")}
        seed, service = query.pop("seed", None), self.get_visible_service(query.pop("service", None))
        submission_filter = SubmissionFilter(service=service, **query)
        fetch_rows = (
            make_list_fetcher(sample_submissions(submission_filter, seed, pagination["limit"]))
            if seed
            else partial(list_submissions, submission_filter)
        )
        return self.build_paginated_response(fetch_rows, pagination, lambda stored: Raw(stored.to_json()))


class SubmissionDetailAPIView(ServiceScopedAPIView):
    @extend_schema(summary="Read a decision", responses=Decision)
    def get(self, request: Request, id: UUID) -> Response:
        service_lookup = {"service": self.caller.service_id} if self.caller.service_id else {}
        for stored in load_stored_decisions(Submission.objects.filter(id=id, **service_lookup)):
            return Response(Raw(stored.to_json()))
        raise Http404


class SummaryAPIView(ServiceScopedAPIView):
    read_roles = SERVICE_ROLES | STAFF_ROLES

    @extend_schema(summary="Count decisions", parameters=[PeriodQuerySerializer], responses=Summary)
    def get(self, request: Request) -> Response:
        query = self.parse_query(PeriodQuerySerializer)
        service = self.get_visible_service(query.get("service"))
        return Response(build_summary(query.get("since"), query.get("until"), service))


class PayloadDownloadAPIView(PortalAPIView):
    read_roles = AUDITOR_ROLES

    @extend_schema(
        summary="Download the bytes as sent",
        responses={
            (200, "application/octet-stream"): OpenApiTypes.BINARY,
            **build_problem_responses({410: "The submission was erased."}),
        },
    )
    def get(self, request: Request, id: UUID) -> HttpResponse:
        return download_payload(id, actor=self.caller.person)


class SubmissionIdField(StrictCharField):
    def __init__(self) -> None:
        super().__init__(required=True)
        self.json_schema = {"type": "string", "format": "uuid"}

    def to_internal_value(self, data: Any) -> Any:
        text = super().to_internal_value(data)
        try:
            return text and UUID(text)
        except ValueError:
            raise build_field_error("unknown_id", "This value is not a UUID. Send the `id` of a decision.") from None


class RetractionSerializer(StrictSerializer):
    ids = StrictListField(SubmissionIdField(), max_length=MAX_RETRACTION_IDS, required=True)
    reason = StrictCharField(required=True)


class RetractionCount(Struct):
    retracted: Annotated[int, Meta(description="The number of submissions that were not already retracted.")]


class RetractionCreateAPIView(PortalAPIView):
    write_roles = SERVICE_ROLES | REVIEWER_ROLES

    @extend_schema(
        summary="Retract submissions",
        description="Atomic and irreversible. A service retracts its own submissions, and a maintainer or admin any.",
        request=RetractionSerializer,
        responses={
            200: RetractionCount,
            **build_problem_responses({422: "An id is unknown, or the request body is invalid."}),
        },
    )
    def post(self, request: Request) -> Response:
        service_id = self.caller.service_id
        actor = Service.objects.get(pk=service_id) if service_id else self.caller.person
        return Response(RetractionCount(retract_submissions(actor=actor, **self.parse_body(RetractionSerializer))))


class ErasureSerializer(StrictSerializer):
    reason = StrictCharField(
        required=True,
        help_text="The confirming person's reason is sealed permanently, so it must not quote the secret.",
    )


class PendingErasure(Struct):
    id: UUID
    requested_at: DateTimeString
    requested_by: str
    reason: str


class SubmissionEraseAPIView(PortalAPIView):
    write_roles = ERASURE_ROLES

    @extend_schema(
        summary="Erase a submission",
        description="The first person's call creates a request (202). A second person's erases permanently (200).",
        request=ErasureSerializer,
        responses={200: Outline, 202: PendingErasure, **build_problem_responses({422: "The request body is invalid."})},
    )
    def post(self, request: Request, id: UUID) -> Response:
        result = erase_submission(id, actor=self.caller.person, **self.parse_body(ErasureSerializer))
        if isinstance(result, Erasure):
            return Response(Raw(result.outline))
        return Response(PendingErasure(id, clock.format_rfc3339(result.at), str(result.by), result.reason), 202)
