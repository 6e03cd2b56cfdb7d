"""The sidebar entries of the figures app."""

from figures.services.erasures import ERASURE_ROLES
from portal.admin.navigation import MenuItem, MenuSection, register_menu_items
from portal.navigation import AUDIT_SECTION
from registry.navigation import REGISTRIES_SECTION

register_menu_items(
    MenuSection(10, "Figures"),
    MenuItem("Unresolved", "pending_actions", "unresolved"),
    MenuItem("Rejections", "cancel", "rejections"),
    MenuItem("Accepted", "check_circle", "submissions", "outcome=accepted&standing=current"),
    MenuItem("Blocked", "front_hand", "submissions", "outcome=blocked"),
    MenuItem("Exposed", "warning", "submissions", "exposed=true&standing=current"),
    MenuItem("All submissions", "list_alt", "submissions"),
    MenuItem("Try a figure", "science", "try"),
)
register_menu_items(REGISTRIES_SECTION, MenuItem("Reference", "menu_book", "reference"))
register_menu_items(
    AUDIT_SECTION,
    MenuItem("Period report", "summarize", "report", position=-1),
    MenuItem("Seals", "verified_user", "seals"),
    MenuItem(
        "Erasures",
        "ink_eraser",
        "erasures",
        roles=ERASURE_ROLES,
        badge="figures.views.erasures.get_pending_erasure_badge",
    ),
)
