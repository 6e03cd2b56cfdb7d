"""Assign each submission to a `SubmissionGroup`, and limit the number of groups that a service can create.

A rejection's signature is a digest of its unknown terms: the field names, ids and baseline sentence that the portal
does not recognize. Each new signature creates groups, and list pages slow down with the number of groups. Once a
service exceeds its signature limit, its groups are folded: `FOLDED_PLACEHOLDER` replaces the unknown terms. The stored
decision still contains them.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

import msgspec
from django.db.models import Count, Q
from msgspec.structs import replace

from figures.intake.requests import IntakeRequest
from figures.models import RejectionSignature
from figures.validation.codes import FOLDED_PLACEHOLDER, ErrorCause
from figures.validation.engine import MAX_RULE_CACHE_BYTES, RuleResult
from figures.validation.rule_input import RuleInput
from figures.validation.rules import iter_registry_references
from figures.validation.unknown_terms import get_known_terms, rewrite_error_terms, rewrite_unknown_terms
from portal.utils.text import MAX_NAME_LENGTH
from registry.snapshot import Snapshot, format_entry_address

MAX_SIGNATURES_PER_30_DAYS = 200
MAX_OVERFLOW_SIGNATURES_PER_DAY = 10  # The daily quota that remains once the 30-day quota is exhausted.
MAX_CACHED_SIGNATURES = 16_384
MAX_CACHED_GROUPS = 65_536

type GroupKey = tuple[RuleResult, int]  # (rule result, service id)
type GroupRow = dict[str, Any]  # column name -> value


class GroupAssignment(NamedTuple):
    ids: list[str]  # The group id of each figure, in request order.
    new_rows: list[GroupRow]  # Groups that may not be in the database yet.
    uncached_ids: dict[GroupKey, str]  # The ids that were computed after a cache miss.
    folded_keys: set[GroupKey]


class CacheToken(NamedTuple):
    """Lets `figures_record` verify that all cached groups still exist, without a lookup for each.

    The cache is stale if `submission_id` is missing (after a restore or failover), or if the sequence
    `figures_grouping` has advanced past `generation` (after an erasure).
    """

    submission_id: str | None = None
    generation: int | None = None


class GroupCache:
    """Caches the ids of stored groups, so that only new groups are sent to the database. Not thread-safe."""

    def __init__(self) -> None:
        self.token = CacheToken()
        self._ids_by_service: dict[int, dict[RuleResult, str]] = defaultdict(dict)
        self._cached_bytes = 0  # Estimated size of the rule results in `_ids_by_service`.
        self._stored_ids: set[str] = set()
        self._limiter = CardinalityLimiter()

    def assign_groups(self, requests: Sequence[IntakeRequest], registry: Snapshot, today: date) -> GroupAssignment:
        """Return the group of each figure in the validated `requests`. A cache miss may insert signatures."""
        cached_ids: list[Any] = []
        for request in requests:
            cached_ids += map(self._ids_by_service[request.caller.service_id or 0].get, request.rule_results)
        if all(cached_ids):
            return GroupAssignment(cached_ids, [], {}, set())

        lookups = list(zip(_get_group_keys(requests), cached_ids, strict=True))
        uncached_keys = list(dict.fromkeys(key for key, group_id in lookups if not group_id))
        folded_keys = self._limiter.get_keys_over_limit(uncached_keys, today)
        rows = {key: _build_group_row(*key, registry, fold=key in folded_keys) for key in uncached_keys}
        new_rows_by_id = {row["id"]: row for row in rows.values() if row["id"] not in self._stored_ids}
        return GroupAssignment(
            ids=[group_id or rows[key]["id"] for key, group_id in lookups],
            new_rows=list(new_rows_by_id.values()),
            uncached_ids={key: row["id"] for key, row in rows.items()},
            folded_keys=folded_keys,
        )

    def mark_stored(
        self, assignment: GroupAssignment, stored_requests: Sequence[IntakeRequest], generation: int
    ) -> None:
        """Cache the groups of `stored_requests`. Call this only after the commit.

        `stored_requests` must exclude replays, because `figures_record` does not insert their groups. `generation`
        is the value of `figures_grouping` that it returned.
        """
        submission_id = next((request.ids[0] for request in stored_requests if request.decisions), None)
        if not (assignment.uncached_ids and submission_id):
            return
        self.token = CacheToken(submission_id, generation)
        if len(self._stored_ids) > MAX_CACHED_GROUPS:
            self._stored_ids = set()
        for key in assignment.uncached_ids.keys() & _get_group_keys(stored_requests):
            rule_result, service_id = key
            self._stored_ids.add(assignment.uncached_ids[key])
            # A folded key is not cached, because its signature may be admitted on a later day.
            if key not in assignment.folded_keys:
                self._ids_by_service[service_id][rule_result] = assignment.uncached_ids[key]
                self._cached_bytes += rule_result.estimated_bytes
        if self._cached_bytes > MAX_RULE_CACHE_BYTES:
            self._ids_by_service, self._cached_bytes = defaultdict(dict), 0


class CardinalityLimiter:
    """Enforces each service's signature limit. Not thread-safe.

    It takes no lock, so concurrent workers can exceed the limit by the signatures that each admits in one call.
    """

    def __init__(self) -> None:
        self._admitted: set[tuple[int, bytes]] = set()  # (service id, signature)

    def get_keys_over_limit(self, keys: Sequence[GroupKey], today: date) -> set[GroupKey]:
        """Store the new signatures in `keys` up to each service's quota, and return the keys that exceed it."""
        if len(self._admitted) > MAX_CACHED_SIGNATURES:
            self._admitted.clear()
        signatures = {
            (rule_result, service_id): (service_id, _compute_signature(rule_result))
            for rule_result, service_id in keys
            if rule_result.unknown_terms
        }
        uncached_digests = defaultdict(list)
        for service_id, digest in dict.fromkeys(signatures.values()):
            if (service_id, digest) not in self._admitted:
                uncached_digests[service_id].append(digest)
        for service_id, digests in uncached_digests.items():
            self._admitted.update((service_id, digest) for digest in _store_signatures(service_id, digests, today))
        return {key for key, signature in signatures.items() if signature not in self._admitted}


def _compute_signature(rule_result: RuleResult) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(sorted(set(rule_result.unknown_terms))), digest_size=16).digest()


def _store_signatures(service_id: int, digests: list[bytes], today: date) -> list[bytes]:
    """Insert as many of `digests` as the service's quota allows. Return those that are now stored, old and new."""
    signatures = RejectionSignature.objects.filter(service=service_id)
    existing_digests = set(map(bytes, signatures.filter(digest__in=digests).values_list("digest", flat=True)))
    new_digests = [digest for digest in digests if digest not in existing_digests]
    if new_digests:
        usage = signatures.filter(day__gt=today - timedelta(30)).aggregate(
            month=Count("*"), today=Count("day", filter=Q(day=today))
        )
        quota = max(MAX_SIGNATURES_PER_30_DAYS - usage["month"], MAX_OVERFLOW_SIGNATURES_PER_DAY - usage["today"], 0)
        new_digests = new_digests[:quota]
        rows = [RejectionSignature(service_id=service_id, digest=digest, day=today) for digest in sorted(new_digests)]
        RejectionSignature.objects.bulk_create(rows, ignore_conflicts=True)
    return [*existing_digests, *new_digests]


def _get_group_keys(requests: Sequence[IntakeRequest]) -> list[GroupKey]:
    return [(result, request.caller.service_id or 0) for request in requests for result in request.rule_results]


def _build_group_row(rule_result: RuleResult, service_id: int, registry: Snapshot, *, fold: bool) -> GroupRow:
    """Return a `SubmissionGroup` row whose id is a hash of its other columns. `fold` replaces the unknown terms."""
    rule_input, errors = rule_result.rule_input, rule_result.errors
    if fold:
        rule_input = rewrite_unknown_terms(
            rule_input,
            get_known_terms(registry),
            rewrite_name=_get_placeholder,
            rewrite_sentence=_get_placeholder,
            rewrite_param=_get_placeholder,
        )
        errors = tuple(
            rewrite_error_terms(error, rewrite_name=_get_placeholder, rewrite_param=_get_placeholder)
            for error in errors
        )
        names = {FOLDED_PLACEHOLDER} | {
            format_entry_address(kind, name)
            for kind, _, name in iter_registry_references(rule_input)
            if name != FOLDED_PLACEHOLDER
        }
    else:
        names = {
            format_entry_address(kind, name)
            for kind, _, name in iter_registry_references(rule_input)
            if len(name) <= MAX_NAME_LENGTH
        }
    columns = {
        "service_id": service_id,
        "revision_id": registry.revision,
        "outcome": rule_result.outcome.value,
        "verdict": rule_input.verdict or "",
        "method": rule_input.method or "",
        "baseline": rule_input.baseline or "",
        "labels": sorted(rule_result.labels),
        "shows_dollar": rule_result.shows_dollar,
        "codes": sorted({str(error.code) for error in errors}),
        "causes": sorted({str(ErrorCause.from_error(error)) for error in errors}),
        "names": sorted(names),
        "claim": None if rule_input.faults or fold else _normalize_rule_input(rule_input),
    }
    return {"id": hashlib.blake2b(msgspec.json.encode(columns), digest_size=16).hexdigest(), **columns}


def _get_placeholder(term: str) -> str:
    return FOLDED_PLACEHOLDER


def _normalize_rule_input(rule_input: RuleInput) -> RuleInput:
    """Sort the labels and guards. No rule depends on their order, so it must not affect the group id."""
    labels = rule_input.labels and tuple(sorted(set(filter(None, rule_input.labels))))
    return replace(rule_input, labels=labels, guards=tuple(sorted(filter(None, rule_input.guards), key=str)))
