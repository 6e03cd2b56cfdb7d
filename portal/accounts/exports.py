"""Access review exports: the roles and last activity of each person, service and API key."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from portal import clock
from portal.admin.exports import Exporter
from portal.roles import Role


def _build_exporter(name: str, /, **column_getters: Callable[[Any], Any]) -> Exporter[Any]:
    """Return an exporter with one column for each keyword argument. Datetimes are formatted as RFC 3339."""

    def get_cells(row: Any) -> list[Any]:
        values = (get_value(row) for get_value in column_getters.values())
        return [clock.format_rfc3339(value) if isinstance(value, datetime) else value for value in values]

    return Exporter(name, list(column_getters), get_cells)


PERSON_EXPORTER = _build_exporter(
    "people",
    name=lambda person: person.username,
    roles=lambda person: " ".join(person.roles),
    active=lambda person: person.is_active,
    signs_in_with=lambda person: person.signs_in_with,
    created_at=lambda person: person.created_at,
    last_signed_in_at=lambda person: person.last_login,
    live_keys=lambda person: person.live_key_count,
    key_last_used_at=lambda person: person.key_last_used_at,
)
SERVICE_EXPORTER = _build_exporter(
    "services",
    name=lambda service: service.name,
    roles=lambda service: Role.SERVICE.value,
    active=lambda service: service.is_active,
    owner=lambda service: service.owner,
    description=lambda service: service.description,
    created_at=lambda service: service.created_at,
    live_keys=lambda service: service.live_key_count,
    key_last_used_at=lambda service: service.key_last_used_at,
)
KEY_EXPORTER = _build_exporter(
    "keys",
    key=str,
    owner=lambda key: str(key.owner),
    roles=lambda key: " ".join(key.status.roles),
    state=lambda key: key.status.state,
    note=lambda key: key.note,
    created_at=lambda key: key.created_at,
    expires_at=lambda key: key.status.expires_at,
    revoked_at=lambda key: key.revoked_at,
    last_used_at=lambda key: key.last_used_at,
)
