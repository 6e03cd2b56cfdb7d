"""Converts DATABASE_URL to Django's database settings."""

from typing import Any

import psycopg
from django.core.exceptions import ImproperlyConfigured
from psycopg.conninfo import conninfo_to_dict

from portal import timeouts

DEFAULT_CONNECTION_OPTIONS: dict[str, Any] = {
    "connect_timeout": str(timeouts.DATABASE_CONNECT),
    # Detect an unreachable host in 10 seconds: `tcp_user_timeout` while sending, keepalives while awaiting a reply.
    "tcp_user_timeout": str(timeouts.DATABASE_TCP * 1000),
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
}


def parse_database_url(url: str) -> dict[str, Any]:
    """Return an entry for `DATABASES`, or raise `ImproperlyConfigured`. libpq parses `url`, so all its options work."""
    try:
        options = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        options = {}  # Discard libpq's message, which could quote the password.
    if not options.get("dbname"):
        raise ImproperlyConfigured("DATABASE_URL must look like postgresql://user:password@host/database.")
    has_standby = "," in f"{options.get('host')}{options.get('hostaddr')}"
    defaults = DEFAULT_CONNECTION_OPTIONS | ({"target_session_attrs": "read-write"} if has_standby else {})
    return {
        "ENGINE": "portal.db.backend",
        "NAME": options.pop("dbname"),
        **{name.upper(): options.pop(name, "") for name in ("user", "password", "host", "port")},
        "CONN_MAX_AGE": None,
        "OPTIONS": defaults | options,
    }
