"""Throttle intake, with a rate limit for each service and with backpressure while indexing lags."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from django.conf import settings
from django.db import transaction

from figures import actions
from figures.indexing import get_indexing_lag_seconds
from figures.intake.idempotency import REPLAYED_HEADER
from figures.intake.requests import BATCH_STATUS_CODE
from figures.models import RateLimitWindow
from portal.accounts.api_keys import Caller
from portal.audit.services import record_audit_event
from portal.http.messages import RawResponse
from portal.http.problems import ProblemError

QUOTA_CHUNK_COUNT = 1000
DENIAL_CACHE_SECONDS = 0.1  # A 429 is cached, so that a retry loop does not query `RateLimitWindow` each time.

BACKPRESSURE_LAG_THRESHOLD_SECONDS = 4
DELAY_RATIO_PER_LAG_SECOND = 4  # Delay divided by processing time, for each second of lag above the threshold.
MAX_DELAY_RATIO = 20
MAX_BACKPRESSURE_DELAY_SECONDS = 1
LAG_POLL_INTERVAL_SECONDS = 0.5

type QuotaKey = tuple[int | None, int]  # (service id, limit), so that a changed limit discards the reserved quota.


class RateLimitExceededError(ProblemError):
    """A 429. `is_cached` is true if it came from the denial cache, without a query."""

    def __init__(self, caller: Caller, limit: int, *, retry_after: int, is_cached: bool) -> None:
        detail = (
            f"{caller.name} exceeded its rate limit of {limit:,} figures per minute. Nothing was stored. "
            "Retry after the delay in `Retry-After`."
        )
        super().__init__(429, "rate_limited", detail, headers={"Retry-After": str(retry_after)})
        self.is_cached = is_cached


class CachedDenial(NamedTuple):
    figure_count: int  # Requests with at least this many figures are denied.
    expires_at: float  # A `time.monotonic()` value.


class RateLimiter:
    """Enforces each service's limit of figures per minute, across all workers and nodes. Not thread-safe.

    Each instance reserves 1/`QUOTA_CHUNK_COUNT` of the limit at a time from the service's `RateLimitWindow` row. A
    small limit is therefore exact, and a large one needs only occasional writes.
    """

    def __init__(self) -> None:
        self._minute = 0
        self._reserved_quota: dict[QuotaKey, int] = {}
        self._denials: dict[QuotaKey, CachedDenial] = {}

    def consume_quota(self, caller: Caller, figure_count: int, now: datetime) -> None:
        """Deduct `figure_count` from the caller's quota for the minute of `now`, or raise `RateLimitExceededError`."""
        minute, second = divmod(int(now.timestamp()), 60)
        if minute != self._minute:
            self._minute, self._reserved_quota, self._denials = minute, {}, {}
        limit = caller.figures_per_minute or settings.FIGURES_PER_MINUTE
        key = caller.service_id, limit
        available = self._reserved_quota.get(key, 0)
        if available < figure_count:
            denial = self._denials.get(key)
            if denial and figure_count >= denial.figure_count and time.monotonic() < denial.expires_at:
                raise RateLimitExceededError(caller, limit, retry_after=60 - second, is_cached=True)
            available += _reserve_quota(caller, minute, limit, figure_count - available)
            if available < figure_count:
                self._denials[key] = CachedDenial(figure_count, time.monotonic() + DENIAL_CACHE_SECONDS)
                raise RateLimitExceededError(caller, limit, retry_after=60 - second, is_cached=False)
        self._reserved_quota[key] = available - figure_count


@transaction.atomic
def _reserve_quota(caller: Caller, minute: int, limit: int, min_count: int) -> int:
    """Lock the service's `RateLimitWindow`, and reserve quota for at least `min_count` figures.

    Return the number reserved, or 0 if too little remains. The first denial in each minute records an audit event.
    """
    assert caller.service_id
    window, _ = RateLimitWindow.objects.select_for_update().get_or_create(service_id=caller.service_id)
    # Another worker may have started the next minute already. Any later minute comes from an incorrect clock.
    if window.minute not in (minute, minute + 1):
        window.minute, window.granted, window.refused = minute, 0, False
    remaining = limit - window.granted
    # Always allow the first request of a minute, or a batch that is larger than the limit could never be stored.
    is_allowed = min_count <= remaining or not window.granted
    reserved_count = max(min_count, min(limit // QUOTA_CHUNK_COUNT, remaining)) if is_allowed else 0
    if not reserved_count and not window.refused:
        window.refused = True
        record_audit_event(actions.SERVICE_THROTTLED_ACTION, caller.name, actor=caller.name, figures_per_minute=limit)
    window.granted += reserved_count
    window.save()
    return reserved_count


class Backpressure:
    """Delays batch responses in proportion to the indexing lag.

    Batches can arrive faster than one process can index them, and every read waits for the index queue to drain.
    """

    def __init__(self) -> None:
        self._delay_ratio = 0.0
        self._next_poll_at = 0.0

    def run_throttled(self, process_requests: Callable[[], list[RawResponse]]) -> list[RawResponse]:
        """Return the result of `process_requests`, after a delay if it stored a batch while indexing lags."""
        started_at = time.monotonic()
        if started_at >= self._next_poll_at:
            self._next_poll_at = started_at + LAG_POLL_INTERVAL_SECONDS
            excess_lag = max(get_indexing_lag_seconds() - BACKPRESSURE_LAG_THRESHOLD_SECONDS, 0)
            self._delay_ratio = min(excess_lag * DELAY_RATIO_PER_LAG_SECOND, MAX_DELAY_RATIO)
        responses = process_requests()
        if self._delay_ratio and any(map(_is_newly_stored_batch, responses)):
            time.sleep(min((time.monotonic() - started_at) * self._delay_ratio, MAX_BACKPRESSURE_DELAY_SECONDS))
        return responses


def _is_newly_stored_batch(response: RawResponse) -> bool:
    return response.status == BATCH_STATUS_CODE and REPLAYED_HEADER not in response.headers
