"""Views for passwordless sign-in: the OpenID Connect flow and the operator's sign-in links."""

import logging
from typing import Any

from django.conf import settings
from django.contrib.auth.views import RedirectURLMixin
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.cache import add_never_cache_headers
from django.views import View

from portal import clock, logs, timeouts
from portal.accounts.auth import login_without_password
from portal.accounts.sso.client import (
    CONTACT_OPERATOR_ADVICE,
    CONTACT_PROVIDER_ADVICE,
    RETRY_ADVICE,
    OIDCClient,
    ProviderBusyError,
    SignInError,
)
from portal.accounts.sso.config import OIDCConfig
from portal.accounts.sso.services import authorize_sso_sign_in, verify_sign_in_token
from portal.http.messages import build_public_url

logger = logging.getLogger(__name__)


class BaseSignInView(View):
    """Base view that disables caching, and logs a `SignInError` and renders it as an error page."""

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        try:
            response = super().dispatch(request, *args, **kwargs)
        except SignInError as error:
            logger.warning("sign-in refused", extra={"reason": error.reason, "cause": error.cause})
            context = {"error": error, "request_id": logs.request_id_var.get()}
            response = render(request, "portal/not_signed_in.html", context, status=error.status)
            if isinstance(error, ProviderBusyError):
                response["Refresh"] = response["Retry-After"] = "2"
        add_never_cache_headers(response)
        return response


def _get_oidc_config_or_404() -> OIDCConfig:
    if settings.OIDC is None:
        raise Http404
    return settings.OIDC


class SSOStartView(RedirectURLMixin, BaseSignInView):
    """Store the flow's state in the session, and redirect to the provider's authorization endpoint."""

    next_page = "admin:index"

    def get(self, request: HttpRequest) -> HttpResponse:
        client = OIDCClient(_get_oidc_config_or_404())
        redirect_uri = build_public_url(request, reverse("sso_callback"))
        with client.connect():
            authorization = client.create_authorization_url(redirect_uri)
            response = HttpResponseRedirect(authorization.pop("url"))
        # Read `request.user` before saving the state, because that flushes an invalidated session.
        if not request.user.is_authenticated:
            request.session.set_expiry(timeouts.SSO_FLOW)
        client.save_authorize_data(
            request,
            redirect_uri=redirect_uri,
            next_page=self.get_success_url(),
            expires_at=clock.now().timestamp() + timeouts.SSO_FLOW,  # Authlib's own expiry uses the node's clock.
            **authorization,
        )
        return response


class SSOCallbackView(BaseSignInView):
    """Exchange the authorization code, and sign the person in.

    Each `state` is single-use, except after a 5xx response: Django then does not save the session, so a reload retries.
    """

    http_method_names = ["get"]  # For HEAD, Authlib would read the parameters from the body.

    def get(self, request: HttpRequest) -> HttpResponse:
        client, state = OIDCClient(_get_oidc_config_or_404()), request.GET.get("state")
        flow = client.framework.get_state_data(request.session, state)
        if not flow or flow["expires_at"] <= clock.now().timestamp():
            reason = "This sign-in is already used, has expired, or was started in another browser or on another host."
            raise SignInError(reason, RETRY_ADVICE, status=400)
        if (error_code := request.GET.get("error")) or not request.GET.get("code"):
            client.framework.clear_state_data(request.session, state)
            cause = f"{error_code or 'missing_code'} {request.GET.get('error_description', '')}"[:500]
            if error_code == "access_denied":
                raise SignInError(
                    "You cancelled, or the identity provider denied access.", CONTACT_PROVIDER_ADVICE, cause=cause
                )
            raise SignInError(
                "The identity provider refused the portal's request.", CONTACT_OPERATOR_ADVICE, cause=cause
            )
        with client.connect():
            profile = client.fetch_profile(request)
        person = authorize_sso_sign_in(client.config, profile, ip_address=request.META.get("REMOTE_ADDR"))
        login_without_password(request, person, login_method="single sign-on")
        return redirect(flow["next_page"])


class SignInLinkView(BaseSignInView):
    """Display a confirmation form on GET, and sign the person in on POST.

    GET does not consume the token, because chat clients fetch links to preview them.
    """

    @transaction.atomic
    def get(self, request: HttpRequest) -> HttpResponse:
        person = verify_sign_in_token(request.GET.get("token", ""))
        return render(request, "portal/sign_in_link.html", {"person": person})

    @transaction.atomic
    def post(self, request: HttpRequest) -> HttpResponse:
        person = verify_sign_in_token(request.GET.get("token", ""))
        login_without_password(request, person, login_method="link from the operator")
        return redirect("admin:index")
