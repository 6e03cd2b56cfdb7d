"""Template filters and tags that all apps share."""

import json
from datetime import datetime
from typing import Any

from django import template
from django.utils.html import format_html

from portal.audit.formatting import build_detail_lines
from portal.audit.services import AUDIT_ACTION_LABELS
from portal.models import Service

register = template.Library()
register.filter(build_detail_lines)


@register.filter
def format_timestamp(timestamp: datetime | str) -> str:
    """Render a UTC datetime, or its ISO 8601 string, as a `<time>` element."""
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    return format_html('<time datetime="{}">{}</time>', timestamp.isoformat(), f"{timestamp:%Y-%m-%d %H:%M:%S} UTC")


@register.filter
def render_badge(label: str) -> str:
    """Render `label` as a badge. It is also the CSS class that selects the color, so never pass user input."""
    return format_html('<span class="badge {}">{}</span>', label.lower(), label)


@register.filter
def get_action_label(name: str) -> str:
    return AUDIT_ACTION_LABELS.get(name, name)


@register.filter
def quote_exact_match(name: str) -> str:
    """Wrap `name` in double quotes, which the audit trail's filters treat as an exact match."""
    return f'"{name}"'


@register.filter
def format_json(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@register.filter
def format_number(count: int) -> str:
    return f"{count:,}"


@register.filter
def dict_items(mapping: dict[str, Any]) -> Any:
    """Return `mapping.items()`. In a template, `mapping.items` would resolve to a sender's key named "items"."""
    return mapping.items()


@register.simple_tag
def get_service_owners() -> dict[str, str]:
    """Return each service's owner, keyed by service name, for `format_service_owner`."""
    return dict(Service.objects.values_list("name", "owner"))


@register.filter
def format_service_owner(service_name: str, owners: dict[str, str]) -> str:
    return format_owner(owners.get(service_name, ""))


@register.filter
def format_owner(owner: str) -> str:
    """Render "(owner: NAME)", or an empty string if `owner` is blank."""
    return owner and format_html('<span class="muted">(owner: {})</span>', owner)
