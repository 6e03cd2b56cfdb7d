"""Access checks for admin requests."""

from collections.abc import Set
from typing import cast

from django.conf import settings
from django.http import HttpRequest

from portal.http.problems import ProblemError
from portal.models import Person
from portal.roles import Role


def get_request_person(request: HttpRequest) -> Person:
    """Return `request.user` as a `Person`. The request must be authenticated."""
    return cast(Person, request.user)


def has_any_role(request: HttpRequest, roles: Set[Role]) -> bool:
    return isinstance(request.user, Person) and request.user.has_any_role(roles)


def require_passwords_enabled() -> None:
    """Raise a 403 `ProblemError` if password sign-in is disabled."""
    if not settings.PASSWORD_LOGIN_ENABLED:
        raise ProblemError(403, "forbidden", "Password sign-in is disabled. Use single sign-on.")
