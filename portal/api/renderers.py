"""Rendering of API responses and exceptions."""

from collections.abc import Iterable
from typing import Any

from django.http import Http404, HttpResponse
from rest_framework.exceptions import APIException
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from portal.http.handlers import build_error_response, handle_not_found
from portal.http.problems import ProblemError
from portal.utils import exactjson


class ExactJSONRenderer(BaseRenderer):
    """Render `Decimal` values as exact JSON numbers. DRF's `JSONRenderer` would convert them to floats."""

    media_type = "application/json"
    format = "json"
    charset = None

    def render(self, data: Any, accepted_media_type: str | None = None, renderer_context: Any = None) -> bytes:
        return exactjson.encode(data)


class NoNegotiation(DefaultContentNegotiation):
    """Select the view's first renderer, regardless of the `Accept` header."""

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type


def handle_api_exception(exception: Exception, context: dict[str, Any]) -> HttpResponse | None:
    """Convert `exception` to a problem response. For an unexpected type, return None so that DRF re-raises it."""
    request = context["request"]
    match exception:
        case ProblemError():
            return build_error_response(request, exception)
        case Http404():
            return handle_not_found(request, exception)
        case APIException():
            problem = ProblemError(exception.status_code, exception.default_code, str(exception.detail))
            return build_error_response(request, problem)
    return None
