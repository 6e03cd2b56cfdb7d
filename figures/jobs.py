"""Background jobs of the figures app."""

import time

from django.core.management import CommandError

from figures.events import notify_new_rejections, notify_sealing_lag, notify_throttled_services
from figures.indexing import process_index_queue
from figures.integrity.seals import SealKeyMismatchError, seal_and_backfill
from portal import jobs
from portal.notifications.events import has_active_subscriptions

# The cost of a pass depends on its number of groups more than on its number of rows, so fewer passes are cheaper.
INDEXING_INTERVAL_SECONDS = 1.5


@jobs.register_job(interval_seconds=INDEXING_INTERVAL_SECONDS)
def run_indexing() -> None:
    """Process the index queue, and repeat immediately while a pass takes longer than the job's interval.

    This is separate from `run_sealing` so that a node without the seal key still keeps counts and standing current.
    """
    is_behind = True
    while is_behind:
        start_time = time.monotonic()
        process_index_queue(unbounded=True)
        is_behind = time.monotonic() - start_time > INDEXING_INTERVAL_SECONDS


@jobs.register_job(interval_seconds=1)
def run_sealing() -> None:
    """Seal pending rows and backfill the Merkle tree."""
    try:
        seal_and_backfill()
    except SealKeyMismatchError as error:
        raise CommandError(f"This node seals nothing. {error}") from None


@jobs.register_job(interval_seconds=2)
def run_event_checks() -> None:
    """Notify subscribers of sealing lag, throttled services and new rejections."""
    if has_active_subscriptions():
        notify_sealing_lag()
        notify_throttled_services()
        notify_new_rejections()
