"""Event types, and functions that queue an event for its subscribers. Each app has an `events` module."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from django.conf import settings
from django.db import transaction
from django.db.models import Max, Q

from portal import clock
from portal.db.sql import AdvisoryLock
from portal.models import Delivery, Service, Subscription

TEST_EVENT_NAME = "subscription.test"  # Sent only on request, so it is not in `EVENT_TYPES`.
EVENT_DEDUPLICATION_LOCK = AdvisoryLock(16)
EVENT_TYPES: dict[str, EventType] = {}  # keyed by name


class EventType:
    """A type of event, registered on construction. `name` is stored and sent to receivers, so it must never change.

    A subscription that is limited to one service receives only the types that have `is_service_scoped`.
    """

    def __init__(self, name: str, title: str, *, is_service_scoped: bool = False) -> None:
        assert name not in EVENT_TYPES, f"The event type {name} is already registered."
        self.name = name
        self.title = title
        self.is_service_scoped = is_service_scoped
        EVENT_TYPES[name] = self

    def get_subscriptions(self) -> list[Subscription]:
        """Return the active subscriptions that receive this type."""
        queryset = Subscription.objects.filter(Q(events=[]) | Q(events__contains=[self.name]), is_active=True)
        return list(queryset.select_related("service") if self.is_service_scoped else queryset.filter(service=None))


class EventMessage(NamedTuple):
    data: dict[str, Any]  # the webhook's `data` member
    text: str  # the body of a mail or chat message
    path: str  # URL path of the related admin page


class DetectedEvent(NamedTuple):
    """An event found by a polling job. Later runs and other nodes may detect the same event again."""

    subject: str  # the deduplication key within the event type
    occurred_at: datetime
    service_id: int | None
    build_message: Callable[[], EventMessage]  # called only if a subscription receives the event


def get_event_title(name: str) -> str:
    """Return the title of the event type `name`, or `name` itself if it is not registered."""
    if name in EVENT_TYPES:
        return EVENT_TYPES[name].title
    return "Test message" if name == TEST_EVENT_NAME else name


def format_service_with_owner(service: Service) -> str:
    return f"{service} (owner: {service.owner})" if service.owner else str(service)


def has_active_subscriptions() -> bool:
    return Subscription.objects.filter(is_active=True).exists()


def publish_event(event_type: EventType, build_message: Callable[[Service | None], EventMessage | None]) -> None:
    """Queue a delivery for each subscription to `event_type`. Call this in the transaction that causes the event.

    `build_message` is called once for each subscribed service, and once with None for the subscriptions that are not
    limited to a service. If it returns None, those subscriptions are skipped.
    """
    build_message = cache(build_message)
    for subscription in event_type.get_subscriptions():
        if message := build_message(subscription.service):
            enqueue_delivery(subscription, event_type.name, message)


@transaction.atomic
def publish_deduplicated_events(event_type: EventType, events: Iterable[DetectedEvent], *, window: timedelta) -> None:
    """Queue `events`, skipping those within `window` of a subscription's last delivery for the same subject.

    Events before a subscription's `listening_since` are skipped too. Takes `EVENT_DEDUPLICATION_LOCK`.
    """
    if not (events := list(events)):
        return
    EVENT_DEDUPLICATION_LOCK.acquire()
    window_start = min(event.occurred_at for event in events) - window
    recent_deliveries = Delivery.objects.filter(type=event_type.name, at__gt=window_start)
    last_event_times = {
        (subscription_id, subject): at
        for subscription_id, subject, at in recent_deliveries.values_list("subscription", "subject").annotate(Max("at"))
    }
    subscriptions = event_type.get_subscriptions()
    for subject, occurred_at, service_id, build_message in events:
        build_message = cache(build_message)
        for subscription in subscriptions:
            if subscription.service_id not in (None, service_id) or occurred_at < subscription.listening_since:
                continue
            last_event_time = last_event_times.get((subscription.pk, subject))
            if last_event_time is None or occurred_at >= last_event_time + window:
                enqueue_delivery(
                    subscription, event_type.name, build_message(), subject=subject, occurred_at=occurred_at
                )


def enqueue_delivery(
    subscription: Subscription,
    event_name: str,
    message: EventMessage,
    *,
    subject: str = "",
    occurred_at: datetime | None = None,
) -> Delivery:
    """Create a delivery that is due immediately. `occurred_at` defaults to the current time."""
    now = clock.now()
    return subscription.deliveries.create(
        type=event_name,
        subject=subject,
        at=occurred_at or now,
        data=message.data,
        sentence=message.text,
        link=(settings.PUBLIC_URL or subscription.portal_url) + message.path,
        queued_at=now,
        due_at=now,
    )
