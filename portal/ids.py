"""Ids of history rows: version 7 UUIDs that start with their creation time in microseconds.

Id order is time order and a period is a range of ids, so the primary key index serves both. The last three hex digits
are the row's index within its request.
"""

from datetime import UTC, datetime, timedelta
from random import getrandbits
from uuid import UUID

from portal import clock

UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
ONE_MICROSECOND = timedelta(microseconds=1)
MIN_UUID, MAX_UUID = UUID(int=0), UUID(int=2**128 - 1)
_INDEX_SUFFIXES = [f"{index:03x}" for index in range(16**3)]


def _format_time_prefix(timestamp: datetime) -> str:
    """Return a UUID's first three groups: Unix milliseconds, then the version digit and the microseconds."""
    milliseconds, microseconds = divmod(max((timestamp - UNIX_EPOCH) // ONE_MICROSECOND, 0), 1000)
    digits = f"{milliseconds:012x}"
    return f"{digits[:8]}-{digits[8:]}-7{microseconds:03x}"


def generate_ids(timestamp: datetime, count: int) -> list[str]:
    """Return `count` consecutive ids for `timestamp`, as strings. `count` must not exceed 4,096."""
    prefix = f"{_format_time_prefix(timestamp)}-{0x8000 | getrandbits(14):x}-{getrandbits(36):09x}"
    return [prefix + suffix for suffix in _INDEX_SUFFIXES[:count]]


def generate_id() -> UUID:
    """Return an id for the current time, which costs one query."""
    return UUID(generate_ids(clock.now(), 1)[0])


def get_min_id_at(timestamp: datetime) -> UUID:
    """Return a UUID that is greater than every id created before `timestamp`, and less than all others."""
    return UUID(f"{_format_time_prefix(timestamp)}-0000-000000000000")


def get_id_timestamp(id: UUID) -> datetime:
    return UNIX_EPOCH + timedelta(milliseconds=id.int >> 80, microseconds=id.int >> 64 & 0xFFF)
