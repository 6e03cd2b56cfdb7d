"""Views that display a newly generated secret, and that change the signed-in person's password.

A new password or API key is stored as a `PendingSecret` between the POST that creates it and the page that displays it.
Its encryption key is derived from the browser's CSRF secret, which the server does not store. The database or a backup
is therefore not enough to decrypt it, even with the portal's own keys.
"""

import base64
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import UUID

from cryptography.fernet import Fernet, InvalidToken
from django.contrib import admin
from django.contrib.auth.views import PasswordChangeView
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.middleware.csrf import get_token
from django.shortcuts import redirect
from django.urls import reverse, reverse_lazy
from django.utils.crypto import salted_hmac

from portal.accounts.forms import OwnPasswordChangeForm
from portal.admin.permissions import require_passwords_enabled
from portal.admin.views import AdminView
from portal.models import PendingSecret
from portal.roles import ADMIN_ROLES

SIGNING_SALT = "portal.access.handover"  # Stored secrets depend on this exact value.
SECRET_TTL_MINUTES = 10


class NewSecret(NamedTuple):
    """A plaintext secret, and the title of the page that displays it."""

    title: str
    value: str


def redirect_to_secret(request: HttpRequest, secret: NewSecret, *, return_url: str) -> HttpResponse:
    """Store `secret` encrypted, and redirect to `SecretView`, which continues to `return_url` when dismissed."""
    PendingSecret.objects.filter(expires_at__lte=Now()).delete()
    pending_secret = PendingSecret.objects.create(
        title=secret.title,
        encrypted=_build_cipher(request).encrypt(secret.value.encode()).decode(),
        back=return_url,
        expires_at=Now() + timedelta(minutes=SECRET_TTL_MINUTES),
    )
    return redirect("secret", pending_secret.pk)


def _build_cipher(request: HttpRequest) -> Fernet:
    """Return a cipher whose key is derived from the user id and the CSRF secret of `request`."""
    get_token(request)  # Sets `CSRF_COOKIE` if the request has none.
    key = salted_hmac(SIGNING_SALT, f"{request.user.pk}:{request.META['CSRF_COOKIE']}", algorithm="sha256")
    return Fernet(base64.urlsafe_b64encode(key.digest()))


class SecretView(AdminView):
    """Display a pending secret on GET, and delete it on POST.

    GET does not delete it, because after a double click the browser discards the first response.
    """

    template_name = "portal/secret.html"
    allowed_roles = ADMIN_ROLES

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        pending_secret, secret = self._load_secret(self.kwargs["id"])
        title = pending_secret.title if pending_secret else "Secret no longer available"
        return super().get_context_data(title=title, secret=secret, ttl_minutes=SECRET_TTL_MINUTES)

    def post(self, request: HttpRequest, id: UUID) -> HttpResponse:
        pending_secret, _ = self._load_secret(id)
        if pending_secret:
            pending_secret.delete()
        return redirect(pending_secret.back if pending_secret else reverse("admin:index"))

    def _load_secret(self, secret_id: UUID) -> tuple[PendingSecret | None, str]:
        """Return the row and its plaintext, or `(None, "")` if it is missing, expired or for another browser."""
        try:
            pending_secret = PendingSecret.objects.get(pk=secret_id, expires_at__gt=Now())
            return pending_secret, _build_cipher(self.request).decrypt(pending_secret.encrypted).decode()
        except PendingSecret.DoesNotExist, InvalidToken:
            return None, ""


class OwnPasswordChangeView(PasswordChangeView):
    form_class = OwnPasswordChangeForm
    success_url = reverse_lazy("admin:password_change_done")

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        require_passwords_enabled()
        return super().dispatch(request, *args, **kwargs)

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return super().get_context_data(**context) | admin.site.each_context(self.request)
