"""Responses to admin requests whose session or CSRF token has expired."""

from pathlib import PurePosixPath
from urllib.parse import urlsplit

from django.contrib import messages
from django.contrib.auth.views import LoginView
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import REASON_BAD_ORIGIN
from django.shortcuts import redirect
from django.urls import Resolver404, resolve, reverse
from django.utils.decorators import decorator_from_middleware
from django.utils.http import url_has_allowed_host_and_scheme

from portal.admin.idempotency import replay_form_response
from portal.admin.permissions import has_any_role
from portal.http.handlers import ProblemMiddleware, build_error_response
from portal.http.problems import ProblemError
from portal.roles import STAFF_ROLES

INTERRUPTED_QUERY_PARAMETER = "interrupted"  # makes the sign-in page show `SESSION_EXPIRED_MESSAGE`
SESSION_EXPIRED_MESSAGE = "Your session expired, so the form was not processed. Submit it again after signing in."


def is_htmx_request(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def handle_expired_session(request: HttpRequest) -> HttpResponse:
    """Respond to an unauthenticated htmx request or POST, which a redirect after sign-in cannot repeat.

    An htmx request gets a 401. A form that was already processed gets its original redirect. Any other POST is
    redirected to the sign-in page, which then returns to the form's page.
    """
    if is_htmx_request(request):
        return build_error_response(request, ProblemError(401, "unauthenticated", "Your session has expired."))
    login_url = reverse("admin:login", query={"next": _get_return_url(request), INTERRUPTED_QUERY_PARAMETER: 1})
    return replay_form_response(request) or redirect(login_url)


def redirect_after_login(request: HttpRequest) -> HttpResponse:
    """Redirect a user who already signed in, in another tab, to the sign-in page's validated `next` URL."""
    view = LoginView()
    view.setup(request)
    return redirect(view.get_success_url())


@decorator_from_middleware(ProblemMiddleware)  # Django runs no exception middleware around this view.
def handle_csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Explain the likely cause of a CSRF failure, or redirect if it is recoverable. This is `CSRF_FAILURE_VIEW`."""
    is_login_request = request.path == reverse("admin:login")
    if reason == REASON_BAD_ORIGIN % request.headers.get("Origin"):
        detail = (
            "The form was not processed, because its Origin header does not match the portal's URL. "
            "If the portal is behind a proxy or TLS, its operator must set FIGURE_PORTAL_PUBLIC_URL to the URL "
            "that browsers use."
        )
    elif has_any_role(request, STAFF_ROLES):
        if is_login_request:
            messages.info(request, f"You are already signed in as {request.user}.")
            return redirect_after_login(request)
        if response := replay_form_response(request):
            return response
        detail = (
            "The form was not processed, because it was loaded before your last sign-in or comes from another site. "
            "Reload its page and submit it again."
        )
    elif is_login_request:
        detail = "Sign-in failed, because the page had expired or its CSRF cookie was blocked. Try again."
    else:
        return handle_expired_session(request)
    return build_error_response(request, ProblemError(403, "forbidden", detail), return_url=_get_return_url(request))


def _get_return_url(request: HttpRequest) -> str:
    """Return the URL of the form's page: the Referer if usable, else the nearest page at or above `request.path`."""
    candidate_urls = [request.get_full_path(), *(f"{parent}/" for parent in PurePosixPath(request.path).parents)]
    referer = request.headers.get("Referer", "")
    if url_has_allowed_host_and_scheme(referer, request.get_host()):
        candidate_urls.insert(0, urlsplit(referer)._replace(scheme="", netloc="").geturl())
    return next(filter(_is_admin_page, candidate_urls), reverse("admin:index"))


def _is_admin_page(url: str) -> bool:
    """Return whether `url` resolves to an admin view that accepts GET."""
    if not url.startswith(reverse("admin:index")):
        return False
    try:
        match = resolve(urlsplit(url).path)
    except Resolver404:
        return False
    view_class = getattr(match.func, "view_class", None)
    return "get" in view_class.http_method_names if view_class else match.view_name != "admin:logout"
