"""The log: entry types and their JSON, index assignment, paged reads and feed cursors.

Third parties store and verify entry JSON, so the bytes for a given row must never change.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple
from uuid import UUID

from django.db import connection
from django.db.models import Max
from msgspec import Raw, Struct

from figures.integrity.merkle import LeafRange
from figures.models import Erasure, LogSegment, Retraction, Submission
from figures.storage import iter_decision_json
from portal import clock
from portal.db.sql import load_sql
from portal.http.problems import ErrorItem, ProblemError
from portal.models import AppendOnlyModel, AuditEvent
from portal.roles import ALL_ROLES, STAFF_ROLES, Role
from portal.utils import exactjson, pagination
from registry.models import Review, Revision

MAX_SEALS_PER_LOG_EXTENSION = 10_000

_EXTEND_LOG_SQL = load_sql("figures", "extend_log")
_MISNUMBERED_SEALS_SQL = load_sql("figures", "misnumbered_seals")
_LOG_ENTRIES_SQL = load_sql("figures", "log_entries")
_LOG_INDEX_SQL = load_sql("figures", "log_index")
_LOG_RANGE_SQL = load_sql("figures", "log_range")

_CURSOR_RE = re.compile(r"([0-9]{1,18})-([0-9a-f]{16})")
_EMPTY_LOG_FINGERPRINT = "0" * 16


class LogEntryType(NamedTuple):
    """A history table whose rows are log entries. `name` is the entry's `type` in the feed."""

    name: str
    model: type[AppendOnlyModel]
    readers: Set[Role]  # If `model` has a `service` field, a service can read only its own rows.
    serialize: Callable[[Any], dict[str, Any]] | None  # None for a decision, which is stored as JSON

    @property
    def table(self) -> str:
        return self.model._meta.db_table


class LogEntry(Struct):
    index: int
    type: LogEntryType
    data: bytes


class LogPage(NamedTuple):
    entries: list[LogEntry]
    next_index: int  # the `start` of the next page


def _serialize_retraction(retraction: Retraction) -> dict[str, Any]:
    return {
        "ids": retraction.submission_ids,
        "at": clock.format_rfc3339(retraction.at),
        "by": retraction.by,
        "reason": retraction.reason,
    }


def _serialize_erasure(erasure: Erasure) -> dict[str, Any]:
    members = {"id": erasure.submission_id, "index": erasure.index, "at": clock.format_rfc3339(erasure.at)}
    return members | _get_field_values(erasure, ["by", "requested_by", "reason"]) | {"outline": Raw(erasure.outline)}


def _serialize_revision(revision: Revision) -> dict[str, Any]:
    return {
        "number": revision.number,
        "published_at": clock.format_rfc3339(revision.published_at),
        "author": revision.author,
        "approvers": revision.approvers,
        "unreviewed": revision.unreviewed,
        "reason": revision.reason,
        "registries": revision.document,
    }


def _serialize_review(review: Review) -> dict[str, Any]:
    members = {"id": review.id, "at": clock.format_rfc3339(review.at), "change": review.change_id}
    return members | _get_field_values(review, ["version", "reviewer", "decision", "comment", "impact"])


def _serialize_audit_event(event: AuditEvent) -> dict[str, Any]:
    members = {"id": event.id, "at": clock.format_rfc3339(event.at)}
    return members | _get_field_values(event, ["actor", "action", "target", "details"])


def _get_field_values(row: AppendOnlyModel, field_names: list[str]) -> dict[str, Any]:
    return {name: getattr(row, name) for name in field_names}


DECISION_ENTRY_TYPE = LogEntryType("decision", Submission, ALL_ROLES, None)
ERASURE_ENTRY_TYPE = LogEntryType("erasure", Erasure, ALL_ROLES, _serialize_erasure)
# Rows that are sealed together are numbered in this order, so an entry follows the entries that it references.
LOG_ENTRY_TYPES = [
    LogEntryType("revision", Revision, ALL_ROLES, _serialize_revision),
    DECISION_ENTRY_TYPE,
    LogEntryType("retraction", Retraction, ALL_ROLES, _serialize_retraction),
    ERASURE_ENTRY_TYPE,
    LogEntryType("review", Review, STAFF_ROLES, _serialize_review),
    LogEntryType("audit", AuditEvent, STAFF_ROLES, _serialize_audit_event),
]
ENTRY_TYPE_BY_TABLE = {entry_type.table: entry_type for entry_type in LOG_ENTRY_TYPES}


def encode_log_entry(entry_type: LogEntryType, row: AppendOnlyModel) -> bytes:
    """Return the JSON of `row`, which is its Merkle leaf. Decisions are read with `figures.storage` instead."""
    assert entry_type.serialize
    return exactjson.encode(entry_type.serialize(row))


def extend_log() -> bool:
    """Create a `LogSegment` for each new seal, up to `MAX_SEALS_PER_LOG_EXTENSION`. Return whether more may remain.

    The caller must hold `SEALING_LOCK`.
    """
    with connection.cursor() as cursor:
        cursor.execute(_EXTEND_LOG_SQL, {"tables": list(ENTRY_TYPE_BY_TABLE), "max_seals": MAX_SEALS_PER_LOG_EXTENSION})
        return cursor.rowcount == MAX_SEALS_PER_LOG_EXTENSION


def verify_log_numbering() -> Iterator[str]:
    """Yield a finding for the first seal whose `LogSegment` is inconsistent with the seals, if there is one."""
    with connection.cursor() as cursor:
        cursor.execute(_MISNUMBERED_SEALS_SQL, {"tables": list(ENTRY_TYPE_BY_TABLE)})
        for (seal_number,) in cursor.fetchall():
            yield f"From seal {seal_number} on, the feed's indexes don't follow the seals."


def get_log_size() -> int:
    """Return the number of entries that have an index. After an upgrade, the Merkle tree can have fewer."""
    return LogSegment.objects.aggregate(size=Max("stop", default=0))["size"]


def get_log_index(row_id: UUID) -> int | None:
    """Return the log index of a history row, or None if the row is not sealed yet."""
    with connection.cursor() as cursor:
        cursor.execute(_LOG_INDEX_SQL, {"id": row_id})
        row = cursor.fetchone()
    return row[0] if row else None


def get_log_range(min_id: UUID, max_id: UUID) -> LeafRange | None:
    """Return the smallest index range that covers the entries with `min_id <= id < max_id`, or None if there is none.

    Ids start with a timestamp, so an id range is a time period.
    """
    with connection.cursor() as cursor:
        cursor.execute(_LOG_RANGE_SQL, {"min_id": min_id, "max_id": max_id})
        start, stop = cursor.fetchone()
    return (start, stop) if stop else None


def read_log_entries(
    start: int, stop: int, *, limit: int, types: Sequence[LogEntryType] = LOG_ENTRY_TYPES, service_id: int | None = None
) -> LogPage:
    """Return the entries with `start <= index < stop`. `stop` must not exceed the log size.

    The page ends early after `limit` entries or `MAX_PAGE_BYTES` of decisions. Only entries of `types` are included. If
    `service_id` is given, entries that belong to other services are skipped.
    """
    type_by_table = {entry_type.table: entry_type for entry_type in types}
    bounds = {"start": start, "stop": stop, "limit": limit}
    with connection.cursor() as cursor:
        cursor.execute(_LOG_ENTRIES_SQL, bounds | {"tables": list(type_by_table), "service": service_id})
        rows = cursor.fetchall()
    if len(rows) == limit:
        stop = rows[-1][0] + 1

    ids_by_table = defaultdict(list)
    for _, table, row_id in rows:
        ids_by_table[table].append(row_id)
    decisions = iter_decision_json(map(int.from_bytes, ids_by_table.pop(DECISION_ENTRY_TYPE.table, [])))
    rows_by_table = {
        table: _fetch_rows_by_id(type_by_table[table], ids, service_id) for table, ids in ids_by_table.items()
    }

    entries: list[LogEntry] = []
    total_bytes = 0
    for index, table, row_id in rows:
        if total_bytes >= pagination.MAX_PAGE_BYTES:
            return LogPage(entries, index)
        if table not in rows_by_table:
            entries.append(LogEntry(index, DECISION_ENTRY_TYPE, next(decisions)))
            total_bytes += len(entries[-1].data)
        elif row := rows_by_table[table].get(UUID(bytes=row_id)):
            entries.append(LogEntry(index, type_by_table[table], encode_log_entry(type_by_table[table], row)))
    return LogPage(entries, stop)


def _fetch_rows_by_id(entry_type: LogEntryType, ids: list[bytes], service_id: int | None) -> dict[UUID, Any]:
    """Return the rows with `ids`, with no deferred fields. If `service_id` is given, omit other services' rows."""
    rows = entry_type.model.objects.defer(None)
    if service_id and hasattr(entry_type.model, "service"):
        rows = rows.filter(service=service_id)
    return rows.in_bulk([UUID(bytes=id) for id in ids])


def encode_feed_cursor(index: int) -> str:
    """Return the cursor that resumes the feed at `index`: the index and a fingerprint of the preceding history."""
    return f"{index}-{_get_history_fingerprint(index)}"


def decode_feed_cursor(cursor: str) -> int:
    """Return the index in `cursor`.

    Raise `ProblemError`: 400 if the cursor is malformed, or 409 if its fingerprint does not match this history.
    """
    match = _CURSOR_RE.fullmatch(cursor)
    if match is None:
        error = ErrorItem("invalid", "/after", "`after` must be the `cursor` of an earlier response, or be omitted.")
        raise ProblemError(400, "invalid_query", "The query parameters are invalid. See `errors`.", errors=[error])
    if match[2] != _get_history_fingerprint(int(match[1])):
        detail = "A restore replaced this cursor's history. Discard the loaded entries and restart without `after`."
        raise ProblemError(409, "history_changed", detail)
    return int(match[1])


def _get_history_fingerprint(index: int) -> str | None:
    """Return a digest prefix of the seal that covers entry `index - 1`, or None if there is no such entry.

    Seal digests are chained, so it identifies the history before `index`. Index 0 gives `_EMPTY_LOG_FINGERPRINT`.
    """
    if index == 0:
        return _EMPTY_LOG_FINGERPRINT
    digest = LogSegment.objects.filter(stop__gte=index).order_by("stop").values_list("seal__digest", flat=True).first()
    return digest and digest[: len(_EMPTY_LOG_FINGERPRINT)]
