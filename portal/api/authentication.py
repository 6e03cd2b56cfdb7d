"""Authentication and authorization of API requests."""

from typing import cast

from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
lazy from rest_framework.views import APIView  # Lazy, because defining `APIView` imports this module.

from portal.accounts.api_keys import Caller, authenticate_api_key, record_api_key_usage
lazy from portal.api.views import PortalAPIView


class BearerAuthentication(BaseAuthentication):
    """Authenticate the `Authorization` API key, record its usage, and set `request.user` to its `Caller`."""

    def authenticate(self, request: Request) -> tuple[Caller, None]:
        caller = authenticate_api_key(request.headers.get("Authorization", ""))
        record_api_key_usage(caller)
        return caller, None


class HasRole(BasePermission):
    """Require a role that the view allows for the request method. A denial raises a 403 `ProblemError`."""

    def has_permission(self, request: Request, view: APIView) -> bool:
        view = cast(PortalAPIView, view)
        view.caller.require_roles(view.get_allowed_roles(str(request.method)))
        return True
