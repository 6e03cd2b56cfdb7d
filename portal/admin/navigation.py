"""The sidebar menu. Each app registers its items in its `navigation` module."""

from collections.abc import Set
from itertools import groupby
from typing import Any, NamedTuple

from django.http import HttpRequest, QueryDict
from django.urls import reverse

from portal.admin.permissions import has_any_role
from portal.roles import STAFF_ROLES, Role


class MenuSection(NamedTuple):
    position: int
    title: str


class MenuItem(NamedTuple):
    title: str
    icon: str  # a Material Symbols name
    url_name: str
    query: str = ""
    roles: Set[Role] = STAFF_ROLES  # Any one of these makes the item visible.
    badge: str | None = None  # dotted path of a function that returns the badge's text
    position: int = 0  # Items with equal positions keep their registration order.


_menu_entries: list[tuple[MenuSection, MenuItem]] = []


def register_menu_items(section: MenuSection, *items: MenuItem) -> None:
    _menu_entries.extend((section, item) for item in items)
    _menu_entries.sort(key=lambda entry: (entry[0], entry[1].position))


def build_sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    """Return Unfold's sidebar navigation for the user's roles, with the most specific matching item marked active."""
    visible_paths = {item: reverse(item.url_name) for _, item in _menu_entries if has_any_role(request, item.roles)}
    matching_items = [item for item, path in visible_paths.items() if _matches_request(request, path, item.query)]
    active_item = max(matching_items, key=lambda item: len(visible_paths[item] + item.query), default=None)

    def serialize_item(item: MenuItem) -> dict[str, Any]:
        path = visible_paths[item]
        return {
            "title": item.title,
            "icon": item.icon,
            "link": f"{path}?{item.query}" if item.query else path,
            "active": item is active_item,
            "badge": item.badge,
            "badge_variant": "primary",
            "badge_class": "ml-auto",
        }

    return [
        {"title": section.title, "items": [serialize_item(item) for _, item in entries if item in visible_paths]}
        for section, entries in groupby(_menu_entries, key=lambda entry: entry[0])
    ]


def _matches_request(request: HttpRequest, path: str, query: str) -> bool:
    """Return whether `request` is at or below `path` and has every parameter in `query`."""
    # The index is a prefix of every admin path, so it must match exactly.
    path_matches = request.path == path if path == reverse("admin:index") else request.path.startswith(path)
    return path_matches and all(request.GET.get(name) == value for name, value in QueryDict(query).items())
