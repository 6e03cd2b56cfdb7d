"""Hooks that this app registers with `portal` and `registry`, which must not import it."""

from typing import Any
from uuid import UUID

from django.db import connection
from django.dispatch import receiver
from django.template.loader import render_to_string
from django.urls import reverse

from figures.selectors.impact import compute_impact
from portal.db.sql import load_sql
from portal.server.health import register_readiness_check
from portal.signals import first_service_added
from registry.impact import register_traffic_provider

_CAN_STORE_SQL = load_sql("figures", "can_store")


class StoredTraffic:
    """Implements `registry.impact.TrafficProvider` over the stored submissions."""

    compute_impact = staticmethod(compute_impact)

    def get_submission_list_url(self, **filters: object) -> str:
        return reverse("submissions", query={name: str(value) for name, value in filters.items()})

    def get_submission_url(self, id: UUID) -> str:
        return reverse("submission", args=[id])


register_traffic_provider(StoredTraffic())


@receiver(first_service_added)
def render_submit_instructions(url: str, key: str, **kwargs: Any) -> str:
    """Return a `curl` example that submits a figure to the portal at `url` with the API key `key`."""
    curl_command = render_to_string("figures/curl.txt", {"url": url, "key": key})
    return f"Send its first figure:\n\n{curl_command}"


@register_readiness_check
def check_storage_writable() -> None:
    """Raise a database error, which fails `/readyz`, if intake could not store a figure."""
    with connection.cursor() as cursor:
        cursor.execute(_CAN_STORE_SQL)
