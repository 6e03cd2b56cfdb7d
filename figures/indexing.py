"""Processing of the index queue, which updates the standing, posting lists and rollups of new submissions."""

from django.db import DatabaseError, connection
from django.db.models import Max

from figures.models import IndexQueueItem, SubmissionStatus
from portal import clock, timeouts
from portal.db.outages import OUTAGE_DISK_FULL, OUTAGE_READ_ONLY, get_outage_cause
from portal.db.sql import AdvisoryLock
from portal.http.problems import ProblemError
from portal.ids import get_id_timestamp

MAX_INDEX_BATCH_ROWS = 100_000  # per transaction; bounds how long readers wait for INDEXING_LOCK

INDEXING_LOCK = AdvisoryLock(6)

STATUSES_BY_STANDING = {
    "current": [SubmissionStatus.CURRENT],
    "superseded": [SubmissionStatus.SUPERSEDED, SubmissionStatus.REJECTED_AGAIN],
    "retracted": [SubmissionStatus.RETRACTED_BY_PERSON, SubmissionStatus.RETRACTED_BY_SENDER],
}
STANDING_BY_STATUS = {
    status.value: standing for standing, statuses in STATUSES_BY_STANDING.items() for status in statuses
}
# Maps the `resolution` of a rejected submission to its status.
STATUS_BY_RESOLUTION = {
    "mended": SubmissionStatus.SUPERSEDED,
    "rejected_again": SubmissionStatus.REJECTED_AGAIN,
    "closed_by_person": SubmissionStatus.RETRACTED_BY_PERSON,
    "closed_by_sender": SubmissionStatus.RETRACTED_BY_SENDER,
    "unresolved": SubmissionStatus.CURRENT,
}


def process_index_queue(*, unbounded: bool = False) -> None:
    """Index every committed submission, so that subsequent reads are up to date.

    Each batch takes `INDEXING_LOCK`. A background job also calls this, so the queue holds a second or two of
    submissions, except after an upgrade. Raise a 503 `ProblemError` after `timeouts.INDEXING`, unless `unbounded` is
    true.
    """
    deadline = timeouts.Deadline(timeouts.INDEXING)
    last_queue_id = IndexQueueItem.objects.aggregate(last=Max("id"))["last"]
    while last_queue_id and _index_next_batch(last_queue_id):
        if not unbounded and deadline.is_expired:
            detail = "Stored submissions are being indexed. New figures are accepted. Retry after 5 seconds."
            raise ProblemError(503, "catching_up", detail, headers={"Retry-After": "5"})


def refresh_index_for_read() -> None:
    """Process the index queue before a read, unless the database is read-only or its disk is full.

    In that case the read proceeds without the queued submissions. Inside a transaction the error is raised anyway,
    because it has aborted the transaction.
    """
    try:
        process_index_queue()
    except DatabaseError as error:
        if connection.in_atomic_block or get_outage_cause(error) not in (OUTAGE_READ_ONLY, OUTAGE_DISK_FULL):
            raise


def get_indexing_lag_seconds() -> float:
    """Return the age of the oldest queued submission, or 0 if there is none or it predates an upgrade."""
    first_ids = IndexQueueItem.objects.order_by("id").values_list("first_ids", flat=True).first()
    return (clock.now() - get_id_timestamp(first_ids[0])).total_seconds() if first_ids else 0


def _index_next_batch(last_queue_id: int) -> bool:
    """Index one batch, and return whether queue items up to `last_queue_id` remain."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT figures_rank(%s, %s)", [last_queue_id, MAX_INDEX_BATCH_ROWS])
        return cursor.fetchone()[0]
