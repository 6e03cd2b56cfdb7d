"""The background job that processes the delivery queue.

Each worker has at most one attempt in progress for each subscription, on a thread that does only network I/O. A slow
receiver therefore delays no other receiver, and holds no lock or database connection. A node leases a delivery by
keeping its `due_at` in the future, so the delivery becomes due again if the node dies.
"""

import logging
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from datetime import timedelta

from django.db import transaction
from django.db.models import F, QuerySet

from portal import clock, jobs
from portal.models import Delivery, DeliveryState, Subscription
from portal.notifications.backends import send_delivery
from portal.notifications.network import DeliveryError

logger = logging.getLogger(__name__)

DELIVERY_POLL_INTERVAL_SECONDS = 0.5
DELIVERY_LEASE_DURATION = timedelta(seconds=10)
INITIAL_RETRY_DELAY = timedelta(seconds=5)
MAX_RETRY_DELAY = timedelta(hours=1)
DELIVERY_RETRY_PERIOD = timedelta(days=1)
DELIVERY_RETENTION_PERIOD = timedelta(days=30)
MAX_DELIVERY_THREAD_COUNT = 1000  # Threads are started on demand.


class DeliveryWorker:
    """Runs attempts on a thread pool, and all database queries on the calling thread."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(MAX_DELIVERY_THREAD_COUNT, thread_name_prefix="delivery")
        self._in_flight: dict[Future[str], Delivery] = {}

    def send_due_deliveries(self) -> None:
        """Block until no delivery is due or in flight.

        After a database error, the next call resumes tracking the attempts that were in flight.
        """
        while self._poll_attempts():
            wait(self._in_flight, DELIVERY_POLL_INTERVAL_SECONDS, FIRST_COMPLETED)

    def _poll_attempts(self) -> bool:
        """Record finished attempts, renew the other leases and start due attempts. Return whether any is in flight."""
        for future, delivery in list(self._in_flight.items()):
            if future.done():
                _record_attempt(delivery, error_message=future.result())
                del self._in_flight[future]
            else:
                _renew_lease(delivery)
        busy_subscription_ids = [delivery.subscription_id for delivery in self._in_flight.values()]
        for delivery in _lease_due_deliveries(busy_subscription_ids):
            self._in_flight[self._executor.submit(_try_delivery, delivery)] = delivery
        return bool(self._in_flight)


_worker = DeliveryWorker()


@jobs.register_job(interval_seconds=DELIVERY_POLL_INTERVAL_SECONDS)
def deliver_notifications() -> None:
    _worker.send_due_deliveries()


def compute_retry_delay(attempt_count: int) -> timedelta:
    """Return the exponential backoff after `attempt_count` failed attempts, capped at `MAX_RETRY_DELAY`."""
    return min(INITIAL_RETRY_DELAY * 2 ** min(attempt_count - 1, 16), MAX_RETRY_DELAY)


def _lease_due_deliveries(busy_subscription_ids: list[int]) -> list[Delivery]:
    """Lease and return the earliest due delivery of each subscription that is not in `busy_subscription_ids`."""
    now = clock.now()
    due_deliveries = Delivery.objects.filter(state=DeliveryState.PENDING, due_at__lte=now)
    candidate_ids = (
        due_deliveries.exclude(subscription__in=busy_subscription_ids)
        .order_by("subscription_id", "due_at", "id")
        .distinct("subscription_id")
        .values_list("id", flat=True)
    )
    lease = {"due_at": now + DELIVERY_LEASE_DURATION, "attempts": F("attempts") + 1, "attempted_at": now, "failure": ""}
    # If two nodes update the same row, the second UPDATE matches nothing, because the row is no longer due.
    leased_ids = [id for id in candidate_ids if due_deliveries.filter(id=id).update(**lease)]
    return list(Delivery.objects.filter(id__in=leased_ids).select_related("subscription"))


def _filter_leased(delivery: Delivery) -> QuerySet[Delivery]:
    """Return a queryset that matches `delivery` only while it is pending and no later attempt has leased it."""
    return Delivery.objects.filter(id=delivery.id, state=DeliveryState.PENDING, attempted_at=delivery.attempted_at)


def _renew_lease(delivery: Delivery) -> None:
    """Extend the lease once a fifth of it has elapsed, to avoid a write on every poll."""
    now = clock.now()
    renewable = _filter_leased(delivery).filter(due_at__lt=now + DELIVERY_LEASE_DURATION * 0.8)
    renewable.update(due_at=now + DELIVERY_LEASE_DURATION)


def _try_delivery(delivery: Delivery) -> str:
    """Send `delivery`. Return the error message, or an empty string on success."""
    try:
        send_delivery(delivery)
    except DeliveryError as error:
        return str(error)
    except Exception:
        logger.exception("sending failed", extra={"subscription": delivery.subscription_id})
        return "An internal error occurred while sending. See the portal's log for the traceback."
    return ""


@transaction.atomic
def _record_attempt(delivery: Delivery, *, error_message: str) -> None:
    """Store an attempt's result, schedule any retry, and delete the subscription's expired deliveries."""
    now = clock.now()
    Subscription.objects.filter(pk=delivery.subscription_id).update(
        failure=error_message, failures=F("failures") + 1 if error_message else 0
    )
    if error_message:
        state = DeliveryState.PENDING if now < delivery.queued_at + DELIVERY_RETRY_PERIOD else DeliveryState.FAILED
        retry_at = now + compute_retry_delay(delivery.attempts)
        _filter_leased(delivery).update(state=state, failure=error_message, due_at=retry_at)
        log_fields = {"subscription": delivery.subscription_id, "attempts": delivery.attempts, "cause": error_message}
        logger.warning("delivery failed", extra=log_fields)
    else:
        Delivery.objects.filter(id=delivery.id).update(state=DeliveryState.DELIVERED, failure="")
    expired_deliveries = delivery.subscription.deliveries.filter(queued_at__lt=now - DELIVERY_RETENTION_PERIOD)
    expired_deliveries.exclude(state=DeliveryState.PENDING).delete()
