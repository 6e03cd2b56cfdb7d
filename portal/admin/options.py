"""The base class of the portal's model admins."""

from collections.abc import Set
from typing import Any

from django.http import Http404, HttpRequest, HttpResponseBase
from unfold.admin import ModelAdmin

from portal.admin.permissions import has_any_role
from portal.roles import Role


class PortalModelAdmin(ModelAdmin):
    """Grants access by role, and disables deletion and Django's `LogEntry` history, which the audit trail replaces."""

    read_roles: Set[Role] = frozenset()
    write_roles: Set[Role] = frozenset()
    actions = None
    list_filter_sheet = False
    list_per_page = 50

    def has_module_permission(self, request: HttpRequest) -> bool:
        return has_any_role(request, self.read_roles)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return has_any_role(request, self.read_roles)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return has_any_role(request, self.write_roles)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return has_any_role(request, self.write_roles)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only `list_filter` lookups. Django's default allows any local field, including a password hash."""
        return lookup in {
            f"{name}__{suffix}" for name in self.list_filter for suffix in ("exact", "id__exact", "isnull")
        }

    def history_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponseBase:
        raise Http404

    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> None:
        pass

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> None:
        pass
