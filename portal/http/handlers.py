"""Error responses: problem details for API paths, and an HTML page for all others."""

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.deprecation import MiddlewareMixin

from portal import logs
from portal.http.messages import HTML_CONTENT_TYPE, RawResponse
from portal.http.problems import CONNECTION_ERRORS, ProblemError, build_database_unavailable_error, build_server_error


def is_api_path(path: str) -> bool:
    """Return whether `path` is requested by programs, whose errors are JSON."""
    return path.startswith(("/api/", "/metrics", "/healthz", "/readyz"))


def build_raw_error_response(path: str, problem: ProblemError, request_id: str, return_url: str = "") -> RawResponse:
    """Render `problem` as JSON for an API `path`, else as a page that links to `return_url` or the admin index."""
    if is_api_path(path):
        return problem.to_response(request_id)
    # Render without the request: context processors query the database, which may be unavailable.
    context = {"title": problem.title, "problem": problem, "request_id": request_id, "return_url": return_url}
    body = render_to_string("portal/failure.html", context).encode()
    return RawResponse(problem.status, body, problem.headers, HTML_CONTENT_TYPE, problem.code)


def build_error_response(request: HttpRequest, problem: ProblemError, return_url: str = "") -> HttpResponse:
    """Like `build_raw_error_response`, for a Django request."""
    request_id = logs.request_id_var.get() or ""
    return build_raw_error_response(request.path, problem, request_id, return_url).to_django_response()


def handle_bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    detail = "The request is malformed. Check its query string and form data."
    return build_error_response(request, ProblemError(400, "bad_request", detail))


def handle_forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return build_error_response(request, ProblemError(403, "forbidden", "None of your roles allows this."))


def handle_not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return build_error_response(request, ProblemError(404, "not_found", "No resource exists at this URL."))


def handle_server_error(request: HttpRequest) -> HttpResponse:
    return build_error_response(request, build_server_error())


class ProblemMiddleware(MiddlewareMixin):
    """Converts a view's `ProblemError` or database connection error to an error response."""

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if isinstance(exception, CONNECTION_ERRORS):
            return build_error_response(request, build_database_unavailable_error())
        return build_error_response(request, exception) if isinstance(exception, ProblemError) else None
