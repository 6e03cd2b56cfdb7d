"""Passwordless login, and the auth signal receivers that set session expiry and record audit events."""

from datetime import timedelta
from typing import Any

import axes.signals  # noqa: F401 - its receivers must count a failure before `record_sign_in_failure` runs
from django.conf import settings
from django.contrib import auth
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.signals import user_logged_in, user_logged_out, user_login_failed
from django.dispatch import receiver
from django.http import HttpRequest

from portal.audit import actions
from portal.audit.services import record_audit_event
from portal.models import Person


def login_without_password(request: Any, person: Person, *, login_method: str) -> None:
    """Start a session for `person`, whom the caller has authenticated. The audit event records `login_method`."""
    request.login_method = login_method
    auth.login(request, person, "portal.accounts.auth.PasswordlessBackend")


@receiver(user_logged_in)
def set_session_expiry(request: HttpRequest, **kwargs: Any) -> None:
    """Set an absolute expiry, and delete expired sessions. Django's default expiry restarts on each session save."""
    request.session.set_expiry(timedelta(seconds=settings.SESSION_COOKIE_AGE))
    request.session.clear_expired()


@receiver(user_logged_in)
def record_sign_in(request: HttpRequest, user: Person, **kwargs: Any) -> None:
    login_method = getattr(request, "login_method", "password")
    record_audit_event(actions.SIGNED_IN, user, actor=user, address=request.META.get("REMOTE_ADDR"), way=login_method)


@receiver(user_logged_out)
def record_sign_out(user: Person | None, **kwargs: Any) -> None:
    if user:
        record_audit_event(actions.SIGNED_OUT, user, actor=user)


@receiver(user_login_failed)
def record_sign_in_failure(request: Any, credentials: dict[str, str], **kwargs: Any) -> None:
    if request.axes_failures_since_start is None:
        return  # The username was already locked out, so axes did not count this attempt.
    # Don't record an unknown username: it may be a password that was entered in the username field.
    if person := Person.objects.filter(username=credentials.get("username", "")).first():
        action = actions.LOCKED_OUT if request.axes_locked_out else actions.SIGN_IN_FAILED
        record_audit_event(action, person, actor=person, address=request.META.get("REMOTE_ADDR"))


class PasswordlessBackend(ModelBackend):
    """The backend of SSO and sign-in link sessions. It accepts no credentials.

    A session is valid only while its backend is configured, so disabling passwords, which removes `ModelBackend`,
    ends only the sessions that a password started.
    """

    def authenticate(self, *args: Any, **kwargs: Any) -> None:
        return None
