"""The current time, read from the database, because node clocks differ and history needs a single order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time

from portal.db.binary import BinaryCursor


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # Intake reads the clock for every commit, and Django's cursor would double the cost.
        self.cursor = BinaryCursor(prepare=True)


_thread_state = _ThreadState()
_frozen_times: list[datetime] = []


def now() -> datetime:
    """Return the database's `clock_timestamp()` in UTC, or the time set by `freeze_time`."""
    if _frozen_times:
        return _frozen_times[-1]
    [(timestamp,)] = _thread_state.cursor.fetch_all("SELECT pg_catalog.clock_timestamp()")
    return timestamp.astimezone(UTC)


def get_current_date() -> date:
    return now().date()


def get_day_start(day: date) -> datetime:
    """Return midnight UTC at the start of `day`."""
    return datetime.combine(day, time.min, UTC)


def format_rfc3339(timestamp: datetime) -> str:
    """Format `timestamp` with microseconds, and with `Z` for UTC."""
    return timestamp.isoformat(timespec="microseconds").replace("+00:00", "Z")


@contextmanager
def freeze_time(timestamp: datetime) -> Iterator[None]:
    """Make `now` return `timestamp` in every thread of this process. The demo uses it to simulate a month."""
    _frozen_times.append(timestamp)
    try:
        yield
    finally:
        _frozen_times.pop()
