"""State changes of subscriptions and deliveries. Each records its audit event in the same transaction."""

import base64
import secrets
from collections.abc import Iterable

from django.core.exceptions import ValidationError
from django.db import transaction

from portal import clock
from portal.audit import actions
from portal.audit.services import Actor, record_audit_event
from portal.models import Delivery, DeliveryState, Service, Subscription
from portal.notifications.backends import parse_receiver_url
from portal.notifications.encryption import encrypt_secret
from portal.notifications.events import EVENT_TYPES, TEST_EVENT_NAME, EventMessage, enqueue_delivery
from portal.notifications.network import DeliveryError
from portal.utils.merging import FieldValues, apply_edit
from portal.utils.text import find_closest_name, format_suggestion, quote_input


@transaction.atomic
def create_subscription(
    url: str,
    *,
    events: Iterable[str] = (),
    service: Service | None = None,
    note: str = "",
    portal_url: str,
    actor: Actor,
) -> tuple[Subscription, str]:
    """Create a subscription, and return it with its plaintext signing secret.

    Empty `events` means all event types. `portal_url` is the base URL of links if `PUBLIC_URL` is not set.
    Raise `ValidationError` if a value is invalid.
    """
    subscription = Subscription(events=sorted(set(events)), service=service, note=note, portal_url=portal_url)
    _set_url(subscription, url, field_name="url")
    secret = _generate_secret(subscription)
    _validate_and_save(subscription)
    details = {"events": subscription.events or "all", "service": service and service.name, "note": note}
    record_audit_event(
        actions.SUBSCRIPTION_CREATED, subscription, actor=actor, receiver=subscription.receiver, **details
    )
    return subscription, secret


@transaction.atomic
def update_subscription(
    subscription: Subscription,
    values: FieldValues,
    *,
    new_url: str = "",
    initial_values: FieldValues | None = None,
    actor: Actor,
) -> bool:
    """Merge `values` (`events`, `note`, `is_active`) into the locked row, and return whether anything changed.

    `initial_values` are the values that the editor started from. Pausing marks pending deliveries as failed, and
    `new_url` makes their retries due immediately. Raise `EditConflictError` if a concurrent edit conflicts, or
    `ValidationError` if a value is invalid.
    """
    subscription = _lock_subscription(subscription)
    before, after = apply_edit(subscription, values, initial_values)
    if new_url:
        before["receiver"] = subscription.receiver
        _set_url(subscription, new_url, field_name="new_url")
        after["receiver"] = subscription.receiver
    if not after:
        return False
    if after.keys() & {"events", "is_active"}:
        subscription.listening_since = clock.now()
    _validate_and_save(subscription)
    pending_deliveries = subscription.deliveries.filter(state=DeliveryState.PENDING)
    if not subscription.is_active:
        pending_deliveries.update(state=DeliveryState.FAILED, failure="The subscription was paused.")
    elif new_url:
        pending_deliveries.exclude(failure="").update(due_at=clock.now())
    record_audit_event(actions.SUBSCRIPTION_UPDATED, subscription, actor=actor, before=before, after=after)
    return True


@transaction.atomic
def rotate_signing_secret(subscription: Subscription, *, actor: Actor) -> str:
    """Return a new signing secret. The previous one also signs for `SECRET_ROTATION_GRACE_PERIOD`."""
    subscription = _lock_subscription(subscription)
    subscription.encrypted_old_secret = subscription.encrypted_secret
    subscription.rotated_at = clock.now()
    secret = _generate_secret(subscription)
    subscription.save()
    record_audit_event(actions.SUBSCRIPTION_SECRET_ROTATED, subscription, actor=actor)
    return secret


@transaction.atomic
def send_test_event(subscription: Subscription, *, actor: Actor) -> Delivery:
    """Queue a test message. Raise `ValidationError` if `subscription` is paused."""
    subscription = _lock_active_subscription(subscription)
    text = f"{actor} sent this test message to {subscription}."
    message = EventMessage({"subscription": subscription.pk, "by": str(actor)}, text, subscription.deliveries_url)
    record_audit_event(actions.SUBSCRIPTION_TESTED, subscription, actor=actor)
    return enqueue_delivery(subscription, TEST_EVENT_NAME, message)


@transaction.atomic
def retry_delivery(delivery: Delivery, *, actor: Actor) -> None:
    """Make `delivery` due immediately, with the same id and a new retry period.

    Do nothing if an attempt is already queued or in flight. Raise `ValidationError` if the subscription is paused.
    """
    subscription = _lock_active_subscription(delivery.subscription)
    now = clock.now()
    # A pending delivery with no failure is queued or in flight.
    retryable = Delivery.objects.filter(pk=delivery.pk).exclude(state=DeliveryState.PENDING, failure="")
    if retryable.update(state=DeliveryState.PENDING, queued_at=now, due_at=now, attempts=0, failure=""):
        record_audit_event(
            actions.DELIVERY_RESENT, subscription, actor=actor, message=str(delivery), type=delivery.type
        )


def _lock_subscription(subscription: Subscription) -> Subscription:
    return Subscription.objects.select_for_update(no_key=True).get(pk=subscription.pk)


def _lock_active_subscription(subscription: Subscription) -> Subscription:
    if not (subscription := _lock_subscription(subscription)).is_active:
        raise ValidationError("This subscription is paused, so nothing was sent. Activate it first.")
    return subscription


def _set_url(subscription: Subscription, url: str, *, field_name: str) -> None:
    """Validate and encrypt `url`. Report an invalid URL as a `ValidationError` on `field_name`."""
    try:
        subscription.channel, subscription.receiver = parse_receiver_url(url)
    except DeliveryError as error:
        raise ValidationError({field_name: str(error)}) from None
    subscription.encrypted_url = encrypt_secret(url)


def _generate_secret(subscription: Subscription) -> str:
    """Set a new encrypted signing secret on `subscription`, and return its plaintext."""
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    subscription.encrypted_secret = encrypt_secret(secret)
    return secret


def _validate_and_save(subscription: Subscription) -> None:
    _validate_events(subscription)
    subscription.full_clean()
    subscription.save()


def _validate_events(subscription: Subscription) -> None:
    """Raise `ValidationError` if an event type is unknown, or `subscription` could receive none of its types."""
    for name in subscription.events:
        if name not in EVENT_TYPES:
            suggestion = format_suggestion(find_closest_name(name, list(EVENT_TYPES)))
            hint = suggestion or f" The types are {', '.join(EVENT_TYPES)}."
            raise ValidationError({"events": f"There is no event type {quote_input(name)}.{hint}"})
    scoped_names = [name for name, event_type in EVENT_TYPES.items() if event_type.is_service_scoped]
    if subscription.service and subscription.events and set(subscription.events).isdisjoint(scoped_names):
        message = f"A subscription for one service must include at least one of: {', '.join(scoped_names)}."
        raise ValidationError({"events": message})
