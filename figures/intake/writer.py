"""Store validated requests with one SQL statement, and therefore one transaction and one durable commit."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from figures.intake.groups import GroupCache
from figures.intake.idempotency import compute_request_fingerprint
from figures.intake.requests import IntakeRequest
from figures.storage import pack_decisions
from figures.validation.validator import FigureValidator, get_validator
from portal.db.binary import BinaryCursor, ByteaArray, TextArray, UUIDArray
from registry.models import Revision
from registry.selectors import load_schedule

# The function is defined in the highest-numbered figures/sql/record.v*.sql.
_RECORD_SQL = "SELECT * FROM figures_record(%s, %s, %s, %s, %s, %s, %s, %s, %b, %b, %b, %b, %b)"


class ValidationContext(NamedTuple):
    """A registry revision, the scheduled changes, and the validator for both."""

    revision: Revision
    schedule_fingerprint: str  # Must match the string that `figures_record` builds from `registry_change`.
    validator: FigureValidator

    @classmethod
    def load_latest(cls) -> ValidationContext:
        revision, changes = Revision.objects.latest(), load_schedule()
        fingerprint = ",".join(f"{change.id}:{change.version}" for change in sorted(changes, key=attrgetter("id")))
        return cls(revision, fingerprint, get_validator(revision.snapshot, changes))


class StaleCacheError(Exception):
    """Nothing was stored, because a cached API key, rate limit, group, revision or schedule may be out of date."""


class SubmissionWriter:
    """Calls `figures_record`. Not thread-safe."""

    def __init__(self) -> None:
        self._group_cache = GroupCache()
        self._cursor = BinaryCursor(prepare=True)

    def write_requests(
        self, route_name: str, requests: Sequence[IntakeRequest], context: ValidationContext, now: datetime
    ) -> list[IntakeRequest]:
        """Store `requests`, which were validated under `context`, and return those that were stored.

        A request is skipped if its idempotency key has been used. Raise `StaleCacheError` if `context`, a caller or
        the group cache no longer matches the database.
        """
        request_records = []
        ids, references, payloads, decisions = UUIDArray(), TextArray(), ByteaArray(), ByteaArray()
        for request in requests:
            request_records.append(_build_request_record(route_name, request, start_index=len(ids) + 1))
            ids += request.ids[: len(request.decisions)]
            references += request.references
            payloads += request.body.payloads
            decisions += pack_decisions(request.decisions)
        groups = self._group_cache.assign_groups(requests, context.validator.registry, now.date())
        callers_by_key_id = {request.caller.key_id: request.caller for request in requests}
        # `claimed_ids` has the first submission id of each request whose idempotency key was new.
        [(claimed_ids, generation)] = self._cursor.fetch_all(
            _RECORD_SQL,
            _encode_json(list(callers_by_key_id.values())),
            _encode_json(request_records),
            any(request.idempotency_key for request in requests),
            context.revision.id,
            context.schedule_fingerprint,
            _encode_json(groups.new_rows) if groups.new_rows else None,
            *self._group_cache.token,
            ids,
            UUIDArray(groups.ids),
            references,
            payloads,
            decisions,
        )
        if claimed_ids is None:
            self._group_cache = GroupCache()
            raise StaleCacheError
        stored_requests = [
            request for request in requests if request.idempotency_key is None or request.ids[0] in claimed_ids
        ]
        self._group_cache.mark_stored(groups, stored_requests, generation)
        return stored_requests


def _build_request_record(route_name: str, request: IntakeRequest, start_index: int) -> dict[str, Any]:
    """Return an item of `figures_record`'s `requests`. `start_index` is its 1-based offset in the array arguments."""
    record: dict[str, Any] = {
        "service_id": request.caller.service_id,
        "received_at": request.received_at,
        "start": start_index,
        "size": len(request.decisions),
    }
    if request.idempotency_key is None:
        return record
    return record | {
        "key": request.idempotency_key,
        "fingerprint": compute_request_fingerprint(route_name, request),
        "first_id": request.ids[0],
        "status": request.status_code,
        "request_id": request.raw.id,
    }


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
