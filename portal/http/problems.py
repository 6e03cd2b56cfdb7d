"""RFC 9457 problem details."""

import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from django.db import InterfaceError, OperationalError
from msgspec import Meta, Struct

from portal.db.outages import get_outage_cause
from portal.http.messages import PROBLEM_CONTENT_TYPE, RawResponse
from portal.utils import exactjson

CONNECTION_ERRORS = (OperationalError, InterfaceError)

# Not from `HTTPStatus`, whose phrases change between Python versions: a replayed response must keep its bytes.
STATUS_TITLES = {
    400: "Bad Request",
    401: "Unauthorized",
    403: "Forbidden",
    404: "Not Found",
    405: "Method Not Allowed",
    406: "Not Acceptable",
    408: "Request Timeout",
    409: "Conflict",
    410: "Gone",
    413: "Request Entity Too Large",
    415: "Unsupported Media Type",
    422: "Unprocessable Entity",
    429: "Too Many Requests",
    431: "Request Header Fields Too Large",
    500: "Internal Server Error",
    503: "Service Unavailable",
}

JSONPointer = Annotated[str, Meta(description="RFC 6901")]
IssueText = Annotated[str, Meta(description="What to do. Its wording may change; `code` does not.")]


class ErrorItem(NamedTuple):
    """One validation error. `pointer` locates the value in the request, and `issue` is the message."""

    code: str
    pointer: str
    issue: str
    suggestion: str | None = None  # The closest known name, if the value looks like a typo.


# The wire format of an `ErrorItem` in a problem response. Its OpenAPI component name omits the `Body` suffix.
class ProblemErrorBody(Struct):
    code: str
    pointer: JSONPointer
    issue: IssueText


class ProblemBody(Struct, omit_defaults=True):
    type: str
    title: str
    status: int
    code: str
    detail: str
    request_id: str
    errors: tuple[ProblemErrorBody, ...] = ()


class ProblemError(Exception):
    """An exception that is returned to the client as problem details.

    `status` must be a key of `STATUS_TITLES`. `code` is stable and machine-readable, `detail` is the message, `errors`
    lists validation errors, and `headers` are added to the response.
    """

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        *,
        errors: Sequence[ErrorItem] = (),
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.title = STATUS_TITLES[status]
        self.code = code
        self.detail = detail
        self.errors = errors
        self.headers = headers or {}

    def __str__(self) -> str:
        return " ".join([self.detail, *(error.issue for error in self.errors)])

    def to_response(self, request_id: str) -> RawResponse:
        body = ProblemBody(
            type=f"urn:figure-portal:problem:{self.code}",
            title=self.title,
            status=self.status,
            code=self.code,
            detail=self.detail,
            request_id=request_id,
            errors=tuple(ProblemErrorBody(error.code, error.pointer, error.issue) for error in self.errors),
        )
        return RawResponse(self.status, exactjson.encode(body), self.headers, PROBLEM_CONTENT_TYPE, self.code)


def build_database_unavailable_error(cause: str | None = None) -> ProblemError:
    """Return a 503 error. `cause` is an `OUTAGE_*` message, by default that of the exception being handled."""
    cause = cause or get_outage_cause(sys.exception())
    detail = f"{cause} Retry after 1 second, with the same Idempotency-Key if you sent one."
    return ProblemError(503, "database_unavailable", detail, headers={"Retry-After": "1"})


def build_overloaded_error() -> ProblemError:
    detail = "The request queue is full. Nothing was stored. Retry after 1 second."
    return ProblemError(503, "overloaded", detail, headers={"Retry-After": "1"})


def build_server_error() -> ProblemError:
    return ProblemError(500, "server_error", "An internal error occurred. Report the request id to the operator.")
