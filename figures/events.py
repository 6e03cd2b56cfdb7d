"""Notification events about traffic. Jobs detect them in stored data, so they add no work to intake."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial

from django.db.models import F, Func, Max, Min, TextField
from django.urls import reverse

from figures import actions
from figures.models import SubmissionGroup
from figures.selectors.counts import get_rollups
from figures.selectors.filters import SubmissionFilter
from figures.selectors.submissions import get_newest_submission_ids
from figures.validation.codes import Code, Outcome
from portal import clock
from portal.ids import get_min_id_at
from portal.models import AuditEvent, Service
from portal.notifications.events import (
    DetectedEvent,
    EventMessage,
    EventType,
    format_service_with_owner,
    publish_deduplicated_events,
)
lazy from figures.metrics import get_sealing_lag_seconds

REJECTIONS_STARTED_EVENT = EventType("rejections.started", "Rejections have started", is_service_scoped=True)
SERVICE_THROTTLED_EVENT = EventType("service.throttled", "A service exceeded its rate limit", is_service_scoped=True)
SEALING_BEHIND_EVENT = EventType("sealing.behind", "Sealing is behind")

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
SEALING_LAG_ALERT_SECONDS = 60
# Rows that were unsealed at shutdown count as lag until the first sealing pass after startup.
STARTUP_GRACE_DEADLINE = time.monotonic() + 5


def notify_sealing_lag() -> None:
    """Publish `sealing.behind`, at most hourly, if the lag has reached `SEALING_LAG_ALERT_SECONDS`."""
    if time.monotonic() <= STARTUP_GRACE_DEADLINE:
        return
    lag_seconds = int(get_sealing_lag_seconds())
    if lag_seconds >= SEALING_LAG_ALERT_SECONDS:
        event = DetectedEvent("", clock.now(), None, partial(_build_sealing_lag_message, lag_seconds))
        publish_deduplicated_events(SEALING_BEHIND_EVENT, [event], window=HOUR)


def notify_throttled_services() -> None:
    """Publish `service.throttled`, at most hourly, for each service that was throttled in the last hour."""
    recent_events = AuditEvent.objects.filter(
        action=actions.SERVICE_THROTTLED_ACTION.name, id__gte=get_min_id_at(clock.now() - HOUR)
    )
    latest_by_service = {event.target: event for event in recent_events.order_by("target", "-id").distinct("target")}
    events = []
    for service in Service.objects.filter(name__in=latest_by_service):
        audit_event = latest_by_service[service.name]
        build_message = partial(_build_throttled_message, service, audit_event)
        events.append(DetectedEvent(service.name, audit_event.at, service.pk, build_message))
    publish_deduplicated_events(SERVICE_THROTTLED_EVENT, events, window=HOUR)


def notify_new_rejections() -> None:
    """Publish `rejections.started` for each service and error code whose rejections started in the last day."""
    if REJECTIONS_STARTED_EVENT.get_subscriptions():
        publish_deduplicated_events(REJECTIONS_STARTED_EVENT, _detect_rejection_starts(clock.now() - DAY), window=DAY)


def _detect_rejection_starts(since: datetime) -> Iterator[DetectedEvent]:
    """Yield an event for each rejection from `since` on that follows a day without any of its service and code.

    A gap of a day can't lie within one daily rollup, so the rollups' first and last times reveal every gap. Commit
    order does not matter: a late commit only moves a start slightly earlier, and deduplication drops the repeat.
    """
    rejections = SubmissionFilter(outcome=Outcome.REJECTED, since=clock.get_day_start((since - DAY).date()))
    code = Func("group__codes", function="unnest", output_field=TextField())
    daily_rows = get_rollups(rejections).values("start", service=F("group__service"), code=code)
    last_received: dict[tuple[int, str], datetime] = {}
    for row in daily_rows.annotate(first=Min("first_at"), last=Max("last_at")).order_by("start"):
        key, first_received = (row["service"], row["code"]), row["first"]
        if first_received >= since and (key not in last_received or first_received - last_received[key] >= DAY):
            build_message = partial(_build_rejections_started_message, *key, first_received)
            yield DetectedEvent("{} {}".format(*key), first_received, row["service"], build_message)
        last_received[key] = row["last"]


def _build_sealing_lag_message(lag_seconds: int) -> EventMessage:
    text = f"The oldest unsealed row is {lag_seconds:,} seconds old. See the nodes' logs for the cause."
    return EventMessage({"lag_seconds": lag_seconds}, text, reverse("seals"))


def _build_throttled_message(service: Service, audit_event: AuditEvent) -> EventMessage:
    limit = audit_event.details["figures_per_minute"]
    data = {"service": service.name, "owner": service.owner, "figures_per_minute": limit}
    text = f"{format_service_with_owner(service)} exceeded its rate limit of {limit:,} figures per minute."
    query = {"action": audit_event.action, "target": f'"{service}"'}
    return EventMessage(data, text, reverse("trail", query=query))


def _build_rejections_started_message(service_id: int, code: str, since: datetime) -> EventMessage:
    service = Service.objects.get(pk=service_id)
    groups = SubmissionGroup.objects.filter(service=service, codes__contains=[code])
    [sample_id] = get_newest_submission_ids(groups, SubmissionFilter(since=since), 1)
    data = {"service": service.name, "owner": service.owner, "code": code, "sample": str(sample_id)}
    text = f"Figures from {format_service_with_owner(service)} are being rejected as {code}. {Code(code).description}"
    return EventMessage(data, text, reverse("submission", args=[sample_id]))
