"""API views for the registries and their changes."""

from collections.abc import Callable
from typing import Any

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.cache import get_conditional_response
from drf_spectacular.helpers import forced_singular_serializer
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from portal.api.schema import build_page_schema, build_problem_responses
from portal.api.serializers import StrictSerializer
from portal.api.views import PortalAPIView, PortalViewSet
from portal.http.messages import PROBLEM_CONTENT_TYPE
from portal.roles import ALL_ROLES, REVIEWER_ROLES, STAFF_ROLES
from portal.utils.pagination import make_queryset_fetcher
from registry.api.serializers import (
    ApprovalSerializer,
    ChangeListQuerySerializer,
    ChangeSerializer,
    ClosingSerializer,
    CommentSerializer,
    EditSerializer,
    ImpactQuerySerializer,
    ProposalSerializer,
    RebaseSerializer,
    RegistryQuerySerializer,
    RegistrySerializer,
    UpcomingSerializer,
    pop_proposal,
)
from registry.impact import ApprovalProblem, Impact, compute_live_impact, get_change_impact
from registry.models import Change, Revision
from registry.selectors import get_revision, get_upcoming_changes
from registry.services import (
    add_change_comment,
    approve_change,
    decline_change,
    edit_change,
    propose_change,
    rebase_change,
    withdraw_change,
)

INVALID_BODY_RESPONSES = build_problem_responses({422: "The request body is invalid. See `errors`."})
CHANGE_RESPONSES = {
    200: ChangeSerializer,
    **INVALID_BODY_RESPONSES,
    **build_problem_responses({409: "The change is closed or stale, or `version` is out of date."}),
}
APPROVAL_RESPONSES = CHANGE_RESPONSES | {
    (409, PROBLEM_CONTENT_TYPE): OpenApiResponse(
        ApprovalProblem,
        "The change is closed, stale or in conflict with a scheduled change, `version` is out of date, "
        "or `rejects` is too low.",
    )
}


class RegistryAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(
        summary="Read the registries",
        parameters=[RegistryQuerySerializer],
        responses={200: RegistrySerializer, 304: None},
    )
    def get(self, request: Request) -> HttpResponse:
        number = self.parse_query(RegistryQuerySerializer).get("revision")
        revision = get_revision(number) if number else Revision.objects.latest()
        etag = f'"{revision.id}"'
        response = Response(revision.snapshot.to_document(), headers={"ETag": etag, "Cache-Control": "no-cache"})
        return get_conditional_response(request, etag, response=response) or response


class UpcomingChangeListAPIView(PortalAPIView):
    read_roles = ALL_ROLES

    @extend_schema(summary="List the open and scheduled changes", responses=UpcomingSerializer)
    def get(self, request: Request) -> Response:
        changes = list(get_upcoming_changes())
        if self.caller.service_id:
            for change in changes:
                change.impact = compute_live_impact(change, service=self.caller.name)  # type: ignore[attr-defined]
        return Response(UpcomingSerializer({"results": changes}).data)


class ChangeViewSet(PortalViewSet):
    read_roles = STAFF_ROLES
    write_roles = REVIEWER_ROLES
    lookup_field = "id"
    lookup_value_converter = "int"

    @extend_schema(
        summary="List changes",
        parameters=[ChangeListQuerySerializer],
        # drf-spectacular would otherwise wrap the response of a `list` action in an array.
        responses=forced_singular_serializer(type(build_page_schema(ChangeSerializer))),
    )
    def list(self, request: Request) -> Response:
        query = self.parse_query(ChangeListQuerySerializer)
        changes = Change.objects.select_related("author", "base").defer("base__document").prefetch_related("reviews")
        if "state" in query:
            changes = changes.filter(state=query["state"])
        return self.build_paginated_response(
            make_queryset_fetcher(changes), query, lambda change: ChangeSerializer(change).data
        )

    @extend_schema(
        summary="Propose a change",
        request=ProposalSerializer,
        responses={
            201: ChangeSerializer,
            **INVALID_BODY_RESPONSES,
            **build_problem_responses({409: "The proposal conflicts with a later revision."}),
        },
    )
    def create(self, request: Request) -> Response:
        change = propose_change(**self._parse_proposal(ProposalSerializer))
        return Response(ChangeSerializer(change).data, 201)

    @extend_schema(summary="Read a change", responses=ChangeSerializer)
    def retrieve(self, request: Request, id: int) -> Response:
        return Response(ChangeSerializer(get_object_or_404(Change, pk=id)).data)

    @extend_schema(summary="Edit your change", request=EditSerializer, responses=CHANGE_RESPONSES)
    def update(self, request: Request, id: int) -> Response:
        change = edit_change(get_object_or_404(Change, pk=id), **self._parse_proposal(EditSerializer))
        return Response(ChangeSerializer(change).data)

    @extend_schema(
        summary="Read a change's impact on past submissions", parameters=[ImpactQuerySerializer], responses=Impact
    )
    @action(detail=True)
    def impact(self, request: Request, id: int) -> Response:
        return Response(get_change_impact(get_object_or_404(Change, pk=id), **self.parse_query(ImpactQuerySerializer)))

    @extend_schema(summary="Approve a change", request=ApprovalSerializer, responses=APPROVAL_RESPONSES)
    @action(detail=True, methods=["post"])
    def approve(self, request: Request, id: int) -> Response:
        return self._perform_action(approve_change, id, ApprovalSerializer)

    @extend_schema(summary="Decline a change", request=ClosingSerializer, responses=CHANGE_RESPONSES)
    @action(detail=True, methods=["post"])
    def decline(self, request: Request, id: int) -> Response:
        return self._perform_action(decline_change, id, ClosingSerializer)

    @extend_schema(summary="Withdraw your change", request=ClosingSerializer, responses=CHANGE_RESPONSES)
    @action(detail=True, methods=["post"])
    def withdraw(self, request: Request, id: int) -> Response:
        return self._perform_action(withdraw_change, id, ClosingSerializer)

    @extend_schema(
        summary="Merge your change with the current revision", request=RebaseSerializer, responses=CHANGE_RESPONSES
    )
    @action(detail=True, methods=["post"])
    def rebase(self, request: Request, id: int) -> Response:
        return self._perform_action(rebase_change, id, RebaseSerializer)

    @extend_schema(
        summary="Comment on a change",
        request=CommentSerializer,
        responses={200: ChangeSerializer, **INVALID_BODY_RESPONSES},
    )
    @action(detail=True, methods=["post"], write_roles=STAFF_ROLES)
    def comment(self, request: Request, id: int) -> Response:
        return self._perform_action(add_change_comment, id, CommentSerializer)

    def get_view_name(self) -> str:
        """Return the `name` of an OPTIONS response, without the router's "List" or "Instance" suffix."""
        return self.name or ("Change" if self.detail else "Changes")

    def _parse_proposal(self, serializer_class: type[ProposalSerializer]) -> dict[str, Any]:
        """Validate the body, and return the keyword arguments for `propose_change` or `edit_change`."""
        values = self.parse_body(serializer_class)
        proposal = pop_proposal(values)
        return {"proposal": proposal, "actor": self.caller.person, **values}

    def _perform_action(
        self, service_function: Callable[..., Change], change_id: int, serializer_class: type[StrictSerializer]
    ) -> Response:
        """Call `service_function` with the change and the validated body, and respond with the resulting change."""
        change = service_function(
            get_object_or_404(Change, pk=change_id), actor=self.caller.person, **self.parse_body(serializer_class)
        )
        return Response(ChangeSerializer(change).data)
