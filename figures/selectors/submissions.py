"""List, sample and load stored decisions, with their current standing and exposure."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any
from uuid import UUID

from django.contrib.postgres.aggregates import ArrayAgg
from django.contrib.postgres.expressions import ArraySubquery
from django.contrib.postgres.fields import ArrayField
from django.db.models import F, Func, OuterRef, Q, QuerySet, Subquery, TextField, UUIDField, Value
from django.db.models.functions import Coalesce, Concat

from figures.indexing import STANDING_BY_STATUS
from figures.models import (
    ClaimAttempt,
    Erasure,
    PostingList,
    Retraction,
    Rollup,
    RollupGrain,
    Standing,
    Submission,
    SubmissionGroup,
    SubmissionStatus,
)
from figures.selectors.exposure import get_group_exposures
from figures.selectors.filters import SubmissionFilter, build_status_expression, get_statuses_or_all
from figures.storage import iter_decision_json
from figures.validation.decisions import Decision, Erased, Exposure, Retracted, decode_decision
from portal import clock
from portal.ids import MIN_UUID, UNIX_EPOCH
from portal.models import Service
from portal.utils import exactjson
from portal.utils.pagination import select_sample_ids


class _DecisionJSONLoader:
    """Loads the JSON of the decisions with `ids` lazily and in order, because a page of large ones may end early."""

    def __init__(self, ids: list[UUID]) -> None:
        self._pending = zip(ids, iter_decision_json(submission_id.int for submission_id in ids), strict=True)
        self._json_by_id: dict[UUID, bytes] = {}

    def __getitem__(self, submission_id: UUID) -> bytes:
        while submission_id not in self._json_by_id:
            loaded_id, raw_json = next(self._pending)
            self._json_by_id[loaded_id] = raw_json
        return self._json_by_id[submission_id]


@dataclass
class StoredDecision:
    """A decision as it was stored, with its current standing and exposure."""

    id: UUID
    json_loader: _DecisionJSONLoader
    exposed: Exposure | None
    standing: str
    superseded_by: str | None
    retraction: Retracted | None

    @property
    def pk(self) -> UUID:
        return self.id

    @cached_property
    def raw_json(self) -> bytes:
        return self.json_loader[self.id]

    @property
    def size_in_bytes(self) -> int:
        return len(self.raw_json)

    @cached_property
    def decision(self) -> Decision:
        return decode_decision(self.raw_json)

    @cached_property
    def erased(self) -> Erased | None:
        return (self.retraction and self.decision.erased) or None

    def to_json(self) -> bytes:
        """Return the stored JSON with the standing and exposure members that are set."""
        extra_members = {
            name: value
            for name in ("standing", "superseded_by", "retraction", "exposed")
            if (value := getattr(self, name))
        }
        return exactjson.merge_json_objects(self.raw_json, exactjson.encode(extra_members))


def load_stored_decisions(submissions: QuerySet[Submission]) -> list[StoredDecision]:
    """Return the decisions of `submissions`, in the queryset's order. Their JSON is loaded on first access."""
    # A subquery costs an index lookup for each row, so one subquery returns both columns.
    status_and_cause = Standing.objects.filter(id=OuterRef("id")).values_list(
        Concat("status", Value(" "), F("cause"), output_field=TextField())
    )
    rows = list(submissions.values_list("id", "group_id", Subquery(status_and_cause)))

    standings = [_parse_standing(text or SubmissionStatus.CURRENT) for *_, text in rows]
    exposures = get_group_exposures([group_id for _, group_id, _ in rows])
    json_loader = _DecisionJSONLoader([submission_id for submission_id, *_ in rows])
    retractions = _load_retractions({cause_id for standing, cause_id in standings if standing == "retracted"})
    return [
        StoredDecision(
            submission_id,
            json_loader,
            exposures.get(group_id),
            standing,
            superseded_by=cause_id if standing == "superseded" else None,
            retraction=retractions.get(cause_id),
        )
        for (submission_id, group_id, _), (standing, cause_id) in zip(rows, standings, strict=True)
    ]


def _parse_standing(status_and_cause: str) -> tuple[str, str]:
    """Return the standing, and the id of the submission, retraction or erasure that caused it ("" if current)."""
    status, _, cause_id = status_and_cause.partition(" ")
    return STANDING_BY_STATUS[status], cause_id


def _load_retractions(cause_ids: set[str]) -> dict[str, Retracted]:
    """Return the `retraction` member for each id, which may be an erasure's, because an erasure also retracts."""
    retractions, erasures = (
        model.objects.filter(id__in=cause_ids).values_list("id", "at", "by", "reason")
        for model in (Retraction, Erasure)
    )
    return {
        str(cause_id): {"at": clock.format_rfc3339(retracted_at), "by": actor_name, "reason": reason}
        for cause_id, retracted_at, actor_name, reason in retractions.union(erasures, all=True)
    }


def get_decisions_by_ids(ids: list[UUID]) -> list[StoredDecision]:
    """Return the decisions with `ids`, newest first. Unknown ids are ignored."""
    return load_stored_decisions(Submission.objects.filter(id__in=ids).order_by("-id"))


def list_submissions(submission_filter: SubmissionFilter, before: UUID | None, limit: int) -> list[StoredDecision]:
    """Return the newest `limit` matching decisions whose ids are below the cursor `before`, newest first."""
    if submission_filter.reference:
        return get_decisions_by_ids(_get_attempt_ids(submission_filter, before, limit))
    period = submission_filter.build_period_filter(before)
    if submission_filter.groups is None and submission_filter.statuses is None:
        return load_stored_decisions(Submission.objects.filter(period).order_by("-id")[:limit])
    runs = _get_posting_runs(submission_filter.groups, submission_filter.statuses)
    # A merge costs a lookup for each run, so first try a short scan, and then one of about the same cost.
    return get_decisions_by_ids(
        _scan_newest_rows(submission_filter, period, 2 * limit, limit)
        or _scan_newest_rows(submission_filter, period, 2 * runs.count(), limit)
        or _merge_posting_runs(runs, submission_filter.get_id_bounds(before), limit)
    )


def sample_submissions(submission_filter: SubmissionFilter, seed: str, size: int) -> list[StoredDecision]:
    """Return a pseudorandom sample of up to `size` matching decisions, determined by `seed`, newest first."""
    return get_decisions_by_ids(select_sample_ids(submission_filter.get_matching_rows(), seed, size))


def get_newest_submission_ids(groups: QuerySet[SubmissionGroup], period: SubmissionFilter, limit: int) -> list[UUID]:
    """Return the newest `limit` submission ids of `groups`. Only `since` and `until` are read from `period`."""
    return _merge_posting_runs(_get_posting_runs(groups, None), period.get_id_bounds(), limit)


def get_newest_ids_by_group(group_ids: Collection[str], period: SubmissionFilter, limit: int) -> dict[str, list[UUID]]:
    """Map each group id to up to `limit` submission ids of each status, from its newest posting lists.

    `period` must be whole UTC days and have no `until`.
    """
    min_id, _ = period.get_id_bounds()
    posting_lists = PostingList.objects.filter(group=OuterRef("id"), last_id__gte=min_id).order_by("-last_id")
    ids = posting_lists.values_list(Func("ids", function="unnest", output_field=UUIDField()))
    subqueries = [ArraySubquery(ids.filter(status=status)[:limit]) for status in get_statuses_or_all(period.statuses)]
    rows = SubmissionGroup.objects.filter(id__in=group_ids).values_list("id", *subqueries)
    return {str(group_id): [*chain(*id_arrays)] for group_id, *id_arrays in rows}


def _get_attempt_ids(submission_filter: SubmissionFilter, before: UUID | None, limit: int) -> list[UUID]:
    """Return the newest `limit` matching ids for a filter that has a `reference`.

    Each service has two sources: its current attempts, and an ordered index range of the others in `Standing`.
    """
    sources: list[QuerySet[Any]] = [ClaimAttempt.objects.filter(is_current=True)]
    if submission_filter.statuses != [SubmissionStatus.CURRENT]:
        sources.append(Standing.objects.all())
    subqueries = [
        ArraySubquery(_filter_attempts(attempts, submission_filter, before).order_by("-id").values("id")[:limit])
        for attempts in sources
    ]
    services = Service.objects.order_by()
    if submission_filter.service:
        services = services.filter(name=submission_filter.service)
    id_arrays = chain.from_iterable(services.values_list(*subqueries))
    return sorted((attempt_id for id_array in id_arrays for attempt_id in id_array or ()), reverse=True)[:limit]


def _filter_attempts(
    attempts: QuerySet[Any], submission_filter: SubmissionFilter, before: UUID | None
) -> QuerySet[Any]:
    """Apply the filter to `attempts`, for use as a subquery whose outer query is on `Service`."""
    claim = submission_filter.build_claim_expression(OuterRef("id"))
    attempts = attempts.filter(submission_filter.build_period_filter(before), claim=claim)
    attempts = _filter_by_group_and_status(attempts, submission_filter)
    # An erasure deletes the reference but keeps its claim digest, so check the submission's own column.
    unerased = Submission.objects.filter(id=OuterRef("id"), reference=submission_filter.reference).values("id")
    return attempts.alias(unerased_id=Subquery(unerased)).filter(unerased_id__isnull=False)


def _filter_by_group_and_status(rows: QuerySet[Any], submission_filter: SubmissionFilter) -> QuerySet[Any]:
    if submission_filter.groups is not None:
        # The planner can't turn a scalar subquery into a join, which would lose the index order.
        group = submission_filter.groups.filter(id=OuterRef("group")).values("id")
        rows = rows.alias(matching_group_id=Subquery(group)).filter(matching_group_id__isnull=False)
    return rows if submission_filter.statuses is None else rows.filter(status__in=submission_filter.statuses)


def _get_posting_runs(
    groups: QuerySet[SubmissionGroup] | None, statuses: list[SubmissionStatus] | None
) -> QuerySet[Rollup]:
    """Return a rollup for each non-empty run: the posting lists of one group and status, an ordered index range."""
    runs = Rollup.objects.filter(
        grain=RollupGrain.GROUP, start=UNIX_EPOCH, status__in=get_statuses_or_all(statuses), count__gt=0
    )
    return runs if groups is None else runs.filter(key__in=groups.values("id"))


def _scan_newest_rows(submission_filter: SubmissionFilter, period: Q, scan_size: int, limit: int) -> list[UUID] | None:
    """Return `limit` matching ids from the newest `scan_size` rows in `period`, or None if fewer match."""
    if scan_size < limit:
        return None
    newest_first = Submission.objects.filter(period).order_by("-id")
    min_id = Coalesce(Subquery(newest_first.values("id")[scan_size : scan_size + 1]), Value(MIN_UUID))
    scanned_rows = newest_first.filter(id__gte=min_id).alias(status=build_status_expression())
    ids = list(_filter_by_group_and_status(scanned_rows, submission_filter).values_list("id", flat=True)[:limit])
    return ids if len(ids) == limit else None


def _merge_posting_runs(runs: QuerySet[Rollup], id_bounds: tuple[UUID, UUID], limit: int) -> list[UUID]:
    """Return the newest `limit` ids of `runs` within `id_bounds`. The cost does not depend on how rare matches are."""
    arguments = [ArrayAgg("group"), ArrayAgg("status"), *map(Value, id_bounds), Value(limit)]
    return runs.aggregate(ids=Func(*arguments, function="figures_newest", output_field=ArrayField(UUIDField())))["ids"]
