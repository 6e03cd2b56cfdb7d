"""The admin site: role-based access, idempotent forms and handling of expired sessions."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.core.exceptions import BadRequest
from django.core.paginator import InvalidPage
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.urls import reverse
from unfold.sites import UnfoldAdminSite

from portal.admin.idempotency import make_idempotent
from portal.admin.permissions import has_any_role, require_passwords_enabled
from portal.admin.session_expiry import (
    INTERRUPTED_QUERY_PARAMETER,
    SESSION_EXPIRED_MESSAGE,
    handle_expired_session,
    is_htmx_request,
    redirect_after_login,
)
from portal.roles import STAFF_ROLES


class PortalAdminSite(UnfoldAdminSite):
    final_catch_all_view = False
    login_template = "portal/login.html"

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        login_options = {"sso_enabled": bool(settings.OIDC), "password_login_enabled": settings.PASSWORD_LOGIN_ENABLED}
        return super().each_context(request) | login_options

    def has_permission(self, request: HttpRequest) -> bool:
        return has_any_role(request, STAFF_ROLES)

    def admin_view(self, view: Callable[..., Any], cacheable: bool = False) -> Callable[..., Any]:
        """Add form idempotency and expired-session handling to `view`. Only the sign-in views bypass this."""
        protected_view = super().admin_view(make_idempotent(view), cacheable)

        @wraps(protected_view)
        def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            is_form_submission = request.method == "POST" and request.path != reverse("admin:logout")
            if (is_form_submission or is_htmx_request(request)) and not self.has_permission(request):
                return handle_expired_session(request)
            return protected_view(request, *args, **kwargs)

        return wrapper

    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if INTERRUPTED_QUERY_PARAMETER in request.GET:
            messages.warning(request, SESSION_EXPIRED_MESSAGE)  # shown here, and again after signing in
        if request.method == "GET" and self.has_permission(request):
            return redirect_after_login(request)
        if request.method not in ("GET", "HEAD"):
            require_passwords_enabled()
        return super().login(request, extra_context)

    def search(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        try:
            return super().search(request, extra_context)
        except InvalidPage:  # Unfold passes `page` to its paginator unchecked.
            raise BadRequest from None

    def app_index(self, request: HttpRequest, app_label: str, extra_context: Any = None) -> HttpResponse:
        return redirect("admin:index")
