"""The portal app's sidebar sections and items."""

from django.conf import settings

from portal.admin.navigation import MenuItem, MenuSection, register_menu_items
from portal.roles import ADMIN_ROLES, AUDITOR_ROLES

HOME_SECTION = MenuSection(0, "")
AUDIT_SECTION = MenuSection(30, "Audit")
ACCESS_SECTION = MenuSection(40, "Access")

register_menu_items(HOME_SECTION, MenuItem("Dashboard", "space_dashboard", "admin:index"))
register_menu_items(
    AUDIT_SECTION,
    MenuItem("Audit trail", "footprint", "trail"),
    MenuItem(
        "Access review",
        "badge",
        "admin:portal_person_changelist",
        query="is_active__exact=1",
        roles=AUDITOR_ROLES,
        position=1,
    ),
)
register_menu_items(
    ACCESS_SECTION,
    MenuItem("People", "group", "admin:portal_person_changelist", roles=ADMIN_ROLES),
    MenuItem("Services", "dns", "admin:portal_service_changelist", roles=ADMIN_ROLES),
    MenuItem("Keys", "key", "admin:portal_key_changelist", roles=ADMIN_ROLES),
    MenuItem("Notifications", "notifications", "admin:portal_subscription_changelist", roles=ADMIN_ROLES, position=1),
)
if settings.OIDC:
    register_menu_items(
        ACCESS_SECTION,
        MenuItem(
            "Sign-ons",
            "link",
            "admin:portal_identity_changelist",
            roles=ADMIN_ROLES,
            badge="portal.accounts.sso.services.get_unlinked_identity_badge",
        ),
    )
