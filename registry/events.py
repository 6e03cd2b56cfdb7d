"""Notification events for changes. `registry.services` publishes each in the transaction that causes it."""

from functools import cache
from typing import Any

from django.utils.text import Truncator

from portal import clock
from portal.audit.services import Actor
from portal.models import Service
from portal.notifications.events import EventMessage, EventType, format_service_with_owner, publish_event
from registry.impact import Impact, compute_live_impact
from registry.models import Change
from registry.selectors import get_current_snapshot

CHANGE_PROPOSED_EVENT = EventType("change.proposed", "A change awaits review")
CHANGE_COMMENTED_EVENT = EventType("change.commented", "A change has a new comment")
CHANGE_DECLINED_EVENT = EventType("change.declined", "A change was declined")
CHANGE_SCHEDULED_EVENT = EventType("change.scheduled", "A change is scheduled", is_service_scoped=True)
CHANGE_PUBLISHED_EVENT = EventType("change.published", "A change is in force", is_service_scoped=True)

MAX_QUOTE_LENGTH = 300
IMPACT_COUNT_PHRASES = {"newly_rejected": "be rejected", "newly_noted": "gain a note", "newly_exposed": "be exposed"}


def notify_change_proposed(change: Change) -> None:
    text = f"{change.author} proposed {change}: {_quote_text(change.reason)}"
    publish_event(CHANGE_PROPOSED_EVENT, lambda _: _build_message(change, text))


def notify_change_commented(change: Change, comment: str, actor: Actor) -> None:
    text = f"{actor} commented on {change}: {_quote_text(comment)}"
    publish_event(CHANGE_COMMENTED_EVENT, lambda _: _build_message(change, text, by=str(actor), comment=comment))


def notify_change_declined(change: Change, comment: str, actor: Actor) -> None:
    text = f"{actor} declined {change}, by {change.author}: {_quote_text(comment)}"
    publish_event(CHANGE_DECLINED_EVENT, lambda _: _build_message(change, text, by=str(actor), comment=comment))


def notify_change_scheduled(change: Change) -> None:
    _publish_impact_event(CHANGE_SCHEDULED_EVENT, change, f"takes effect at {change.effective_at:%Y-%m-%d %H:%M} UTC")


def notify_change_published(change: Change) -> None:
    """Publish `change.published`. Call it before creating the revision, or the impact will be empty."""
    revision_number = get_current_snapshot().revision + 1
    _publish_impact_event(
        CHANGE_PUBLISHED_EVENT, change, f"is in force, as revision {revision_number}", revision=revision_number
    )


def _publish_impact_event(event_type: EventType, change: Change, status_text: str, **data: Any) -> None:
    """Publish an event with the change's impact: in total, or on its own figures for a service's subscription.

    A service whose figures are unaffected gets no event. `data` is added to the event's payload.
    """
    get_total_impact = cache(lambda: compute_live_impact(change))
    headline = f"{str(change).capitalize()} {status_text}: {_quote_text(change.reason)}"

    def build_total_message() -> EventMessage:
        impact = get_total_impact()
        text = headline + _describe_impact("all figures", impact)
        service_names = {group.service for group in impact.groups if group.effect in IMPACT_COUNT_PHRASES}
        if rejected_services := Service.objects.filter(name__in=service_names):
            text += f" It would reject {', '.join(map(format_service_with_owner, rejected_services))}."
        return _build_message(change, text, **_get_impact_counts(impact), **data)

    def build_service_message(service: Service) -> EventMessage | None:
        # A service's impact costs several queries, so skip the services that the total impact shows are unaffected.
        total_impact = get_total_impact()
        affected_names = {group.service for group in total_impact.groups + total_impact.noted_groups}
        if not (total_impact.newly_exposed or service.name in affected_names):
            return None
        impact = compute_live_impact(change, service=service.name)
        if not (description := _describe_impact(f"the figures of {format_service_with_owner(service)}", impact)):
            return None
        counts = _get_impact_counts(impact)
        return _build_message(
            change, headline + description, service=service.name, owner=service.owner, **counts, **data
        )

    publish_event(
        event_type, lambda service: build_total_message() if service is None else build_service_message(service)
    )


def _get_impact_counts(impact: Impact) -> dict[str, int]:
    return {name: getattr(impact, name) for name in IMPACT_COUNT_PHRASES}


def _describe_impact(subject: str, impact: Impact) -> str:
    """Return a sentence with the non-zero counts of `impact` on the figures named by `subject`, or "" if none."""
    effects = [
        f"{count:,} would {IMPACT_COUNT_PHRASES[name]}" for name, count in _get_impact_counts(impact).items() if count
    ]
    return f" Of {subject} so far, {' and '.join(effects)}." if effects else ""


def _build_message(change: Change, text: str, **extra_data: Any) -> EventMessage:
    data = {
        "id": change.pk,
        "author": change.author.username,
        "reason": change.reason,
        "effective_at": change.effective_at and clock.format_rfc3339(change.effective_at),
    }
    return EventMessage(data | extra_data, text, change.get_absolute_url())


def _quote_text(text: str) -> str:
    return f"“{Truncator(text).chars(MAX_QUOTE_LENGTH)}”"
