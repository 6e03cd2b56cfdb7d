"""Lightweight request and response types, which are much cheaper to construct than Django's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import getrandbits

from django.conf import settings
from django.http import HttpRequest, HttpResponse

JSON_CONTENT_TYPE = "application/json"
PROBLEM_CONTENT_TYPE = "application/problem+json"
HTML_CONTENT_TYPE = "text/html; charset=utf-8"

_SAFE_REQUEST_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def get_or_generate_request_id(header: str | None) -> str:
    """Return the X-Request-ID `header` if it is safe to log, else a random id."""
    return header if header and _SAFE_REQUEST_ID.fullmatch(header) else f"{getrandbits(96):024x}"


@dataclass(slots=True)
class RawRequest:
    id: str
    headers: Mapping[str, str]  # Keys are lower-case.
    body: bytes


@dataclass(slots=True)
class RawResponse:
    status: int
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)
    content_type: str = JSON_CONTENT_TYPE
    refusal_code: str | None = None  # Set if the request was refused. A stored rejection is not a refusal.

    def to_django_response(self) -> HttpResponse:
        return HttpResponse(self.body, self.content_type, self.status, headers=self.headers)


def build_public_url(request: HttpRequest, path: str = "") -> str:
    """Return the absolute URL of `path`, based on `PUBLIC_URL` if that is set, else on the request's host."""
    return (settings.PUBLIC_URL or f"{request.scheme}://{request.get_host()}") + path
