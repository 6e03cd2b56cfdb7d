"""Base classes of API views."""

from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, NoReturn, cast

from django.core.exceptions import ImproperlyConfigured
from rest_framework import serializers
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSetMixin

from portal import logs
from portal.accounts.api_keys import Caller
from portal.api.serializers import StrictSerializer, validate_or_raise
from portal.http.messages import RawRequest, RawResponse, build_public_url
from portal.http.problems import ErrorItem, ProblemError
from portal.roles import Role
from portal.utils import exactjson
from portal.utils.pagination import RowFetcher, fetch_page


class PaginationQuerySerializer(StrictSerializer):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=100)


class PortalAPIView(APIView):
    """The base class of API views. It denies every request until a subclass sets `read_roles` or `write_roles`."""

    read_roles: Set[Role] = frozenset()
    write_roles: Set[Role] = frozenset()
    max_body_bytes = 2 * 1024 * 1024  # The gateway rejects a larger body with a 413.

    def get_allowed_roles(self, method: str) -> Set[Role]:
        """Return the roles that may use the HTTP `method`. Readers and writers both get OPTIONS and 405 responses."""
        if method not in self.allowed_methods or method == "OPTIONS":
            return self.read_roles | self.write_roles
        return self.read_roles if method in SAFE_METHODS else self.write_roles

    @property
    def caller(self) -> Caller:
        return cast(Caller, self.request.user)

    @property
    def raw_request(self) -> RawRequest:
        return RawRequest(logs.request_id_var.get() or "", self.request.headers, self.request.body)

    def parse_query(self, serializer_class: type[StrictSerializer]) -> dict[str, Any]:
        """Return the validated query parameters. Raise a 400 `ProblemError` if one is invalid or repeated."""
        query_params = self.request.query_params
        detail = "The query parameters are invalid. See `errors`."
        if repeated_names := [name for name, values in query_params.lists() if len(values) > 1]:
            issue = "This query parameter is repeated. Send it only once."
            errors = [ErrorItem("repeated", exactjson.format_json_pointer(name), issue) for name in repeated_names]
            raise ProblemError(400, "invalid_query", detail, errors=errors)
        return validate_or_raise(serializer_class(data=query_params.dict()), 400, "invalid_query", detail)

    def parse_body(self, serializer_class: type[StrictSerializer]) -> dict[str, Any]:
        """Return the validated JSON body. An empty body is equivalent to `{}`.

        Raise a `ProblemError` with status 400 if the JSON is malformed, or 422 if it fails validation.
        """
        try:
            document = exactjson.decode(self.request.body or b"{}")
        except exactjson.MalformedJSONError as error:
            raise ProblemError(400, "malformed_json", f"The request body is not valid JSON: {error}.") from None
        detail = "The request body is invalid. See `errors`."
        return validate_or_raise(serializer_class(data=document), 422, "invalid_body", detail)

    def build_paginated_response(
        self, fetch_rows: RowFetcher, query: dict[str, Any], serialize_row: Callable[[Any], Any]
    ) -> Response:
        """Return one page of `results`, and the URL of the `next` page.

        `query` holds the validated values of a `PaginationQuerySerializer`: `limit`, and a subclass's `cursor`.
        """
        rows, next_cursor = fetch_page(fetch_rows, query.get("cursor"), query["limit"])
        url = build_public_url(self.request, self.request.get_full_path())
        next_url = next_cursor and replace_query_param(url, "cursor", next_cursor)
        return Response({"results": [serialize_row(row) for row in rows], "next": next_url})


class PortalViewSet(ViewSetMixin, PortalAPIView):
    """A `PortalAPIView` whose actions are routed by a DRF router."""


class BatchedAPIView(PortalAPIView):
    """A view whose POST requests the gateway passes in batches to `post_many`, on dedicated threads.

    One long-lived instance handles all batches. This bypasses Django's middleware and DRF's dispatch, which cost
    several times as much as storing a figure. Other HTTP methods are dispatched as usual.
    """

    max_batch_size = 1
    thread_count = 1

    def get_client_key(self, request: RawRequest) -> Hashable:
        """Return the key that identifies the client for round-robin scheduling.

        This runs on the event loop before the body is read, so it must not query the database.
        """
        return request.headers.get("authorization")

    def post_many(self, requests: Sequence[RawRequest]) -> list[RawResponse]:
        """Return one response for each request, in order. An implementation must authenticate each request itself."""
        raise NotImplementedError

    def post(self, request: Request) -> NoReturn:
        """Declare POST for the `Allow` header and the OpenAPI schema. The gateway never calls this method."""
        raise ImproperlyConfigured(f"{type(self).__name__} must be served by portal.asgi:application.")
