"""Exact submission counts for any period.

Whole days and hours are read from the rollups, and partial ones from the submissions. Callers process the index queue
first, because the rollups include only indexed submissions.
"""

from collections import namedtuple
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import F, Func, Max, Min, QuerySet, Sum, TextField, Value
from django.db.models.functions import TruncDate

from figures.models import Rollup, RollupGrain, Submission, SubmissionGroup
from figures.selectors.filters import SubmissionFilter, build_status_expression
from figures.validation.codes import FOLDED_PLACEHOLDER, Code
from figures.validation.unknown_terms import get_known_terms
from portal.db.sql import AnyLookup
from portal.ids import UNIX_EPOCH
from registry.selectors import get_current_snapshot

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
MAX_DATETIME = datetime(9000, 1, 1, tzinfo=UTC)

COUNT_DIMENSIONS: dict[str, Any] = {
    "day": TruncDate("start"),
    "service": F("group__service__name"),
    "outcome": F("group__outcome"),
    "verdict": F("group__verdict"),
    "causes": F("group__causes"),
    "cause": Func("group__causes", function="unnest", output_field=TextField()),
    "status": F("status"),
}


def count_submissions(submission_filter: SubmissionFilter) -> int:
    sources = _iter_count_sources(submission_filter, by_day=False)
    return sum(int(rows.aggregate(total=Sum("count", default=0))["total"]) for rows in sources)


def aggregate_counts(submission_filter: SubmissionFilter, *dimensions: str) -> list[Any]:
    """Count the matching submissions, grouped by `dimensions`, which are keys of `COUNT_DIMENSIONS`.

    Return a named tuple for each non-empty combination, with the dimensions, `total`, and the `first` and `last`
    times received. Those times cover every submission that ever had the status, so with a status filter only their
    dates are exact.
    """
    aliases = {f"by_{name}": COUNT_DIMENSIONS[name] for name in dimensions}
    rows_by_key: dict[str, tuple[Any, ...]] = {}
    for rows in _iter_count_sources(submission_filter, by_day="day" in dimensions):
        sums = rows.values(**aliases).annotate(total=Sum("count"), first=Min("first_at"), last=Max("last_at"))
        for *values, count, first, last in sums.order_by().values_list(*aliases, "total", "first", "last"):
            key = repr(values)  # The `causes` dimension is a list, which is not hashable.
            if previous := rows_by_key.get(key):
                count, first, last = count + previous[-3], min(first, previous[-2]), max(last, previous[-1])
            rows_by_key[key] = (*values, int(count), first, last)
    CountRow = namedtuple("CountRow", [*dimensions, "total", "first", "last"])  # type: ignore[misc]
    return [CountRow(*values) for values in rows_by_key.values() if values[-3]]


def count_folded_rejections(submission_filter: SubmissionFilter) -> int:
    """Return an upper bound on the rejections that `submission_filter` misses because they were folded.

    A folded group has `FOLDED_PLACEHOLDER` instead of its unknown field names and unregistered ids, so a filter on
    such a value can't match it. Return 0 if the filter has no such value.
    """
    terms = [submission_filter.verdict, submission_filter.method, submission_filter.baseline]
    if submission_filter.entry and submission_filter.entry != FOLDED_PLACEHOLDER:
        terms.append(submission_filter.entry.partition("/")[2])
    has_unknown_field = (
        submission_filter.field
        and submission_filter.code == Code.UNKNOWN_FIELD
        and not submission_filter.field.endswith(FOLDED_PLACEHOLDER)
    )
    if not (has_unknown_field or _has_unknown_term(terms)):
        return 0
    folded_filter = SubmissionFilter(
        entry=FOLDED_PLACEHOLDER,
        service=submission_filter.service,
        since=submission_filter.since,
        until=submission_filter.until,
    )
    return count_submissions(folded_filter)


def _has_unknown_term(terms: list[str | None]) -> bool:
    return any(terms) and bool(set(terms) - {None, FOLDED_PLACEHOLDER} - get_known_terms(get_current_snapshot()))


def get_rollups(submission_filter: SubmissionFilter, grain: RollupGrain | None = None) -> QuerySet[Rollup]:
    """Return the matching rollups of `grain`, which defaults to the cheapest that supports the filter.

    The filter must have no `reference`, and its period must be whole UTC days, or whole hours for the HOUR grain.
    """
    if not grain:
        grain = RollupGrain.DAY if submission_filter.can_use_coarse_rollups else _get_group_grain(submission_filter)
    rollups = Rollup.objects.filter(grain=grain)
    if submission_filter.since:
        rollups = rollups.filter(start__gte=submission_filter.since)
    if submission_filter.until:
        rollups = rollups.filter(start__lt=submission_filter.until)
    if submission_filter.statuses is not None:
        rollups = rollups.filter(status__in=submission_filter.statuses, count__gt=0)
    if submission_filter.groups is None:
        return rollups
    if grain in (RollupGrain.GROUP, RollupGrain.GROUP_DAY):
        return _filter_by_groups(rollups, submission_filter.groups, grain)
    return rollups.filter(**{f"group__{lookup}": value for lookup, value in submission_filter.group_lookups.items()})


def get_group_rollups(groups: QuerySet[SubmissionGroup], period: SubmissionFilter) -> QuerySet[Rollup]:
    """Return the rollups of `groups`. Only `since`, `until` and `standing` are read from `period`."""
    grain = _get_group_grain(period)
    rollups = get_rollups(SubmissionFilter(since=period.since, until=period.until, standing=period.standing), grain)
    return _filter_by_groups(rollups, groups, grain)


def _get_group_grain(submission_filter: SubmissionFilter) -> RollupGrain:
    """Return the per-group grain: daily if the filter has a period, else all-time."""
    return RollupGrain.GROUP_DAY if submission_filter.since or submission_filter.until else RollupGrain.GROUP


def _filter_by_groups(
    rollups: QuerySet[Rollup], groups: QuerySet[SubmissionGroup], grain: RollupGrain
) -> QuerySet[Rollup]:
    """Restrict `rollups` to `groups`, using the column that is indexed for `grain`."""
    if grain == RollupGrain.GROUP:
        return rollups.filter(start=UNIX_EPOCH, key__in=groups.values("id"))
    return rollups.filter(AnyLookup(F("group_id"), ArraySubquery(groups.values("id"))))


def _iter_count_sources(submission_filter: SubmissionFilter, *, by_day: bool) -> Iterator[QuerySet[Any]]:
    """Yield querysets with the columns of `Rollup`, which together count each matching submission once."""
    is_coarse = submission_filter.can_use_coarse_rollups
    if submission_filter.reference:
        yield _get_rows_as_rollups(submission_filter)
    elif not (submission_filter.since or submission_filter.until):
        yield get_rollups(submission_filter, RollupGrain.GROUP_DAY if by_day and not is_coarse else None)
    else:
        start = max(submission_filter.since or UNIX_EPOCH, UNIX_EPOCH)
        end = min(submission_filter.until or MAX_DATETIME, MAX_DATETIME)
        grains = [(RollupGrain.DAY, DAY), (RollupGrain.HOUR, HOUR)] if is_coarse else [(RollupGrain.GROUP_DAY, DAY)]
        yield from _iter_period_sources(submission_filter, start, end, grains)


def _iter_period_sources(
    submission_filter: SubmissionFilter, start: datetime, end: datetime, grains: list[tuple[RollupGrain, timedelta]]
) -> Iterator[QuerySet[Any]]:
    """Yield count sources that partition [`start`, `end`).

    `grains` has (grain, bucket length) pairs, coarsest first. Whole buckets use the first grain, and the remainders at
    both ends recurse on the finer ones.
    """
    if start >= end:
        return
    (grain, bucket_length), *finer_grains = grains
    aligned_start = start + (UNIX_EPOCH - start) % bucket_length
    aligned_end = end - (end - UNIX_EPOCH) % bucket_length
    if aligned_start < aligned_end:
        yield get_rollups(replace(submission_filter, since=aligned_start, until=aligned_end), grain)
    remainders = [(start, end)] if aligned_start > aligned_end else [(start, aligned_start), (aligned_end, end)]
    for since, until in remainders:
        if finer_grains:
            yield from _iter_period_sources(submission_filter, since, until, finer_grains)
        elif since < until:
            yield _get_partial_bucket_source(submission_filter, since, until, grain, bucket_length)


def _get_partial_bucket_source(
    submission_filter: SubmissionFilter, start: datetime, end: datetime, grain: RollupGrain, bucket_length: timedelta
) -> QuerySet[Any]:
    """Return the count source for [`start`, `end`), which is part of one hour or day.

    The bucket's rollups are exact if it has no submission outside that range, as when `end` is the current time.
    """
    bucket_start = start - (start - UNIX_EPOCH) % bucket_length
    bucket_end = bucket_start + bucket_length
    outside_range = (
        SubmissionFilter(since=bucket_start, until=start).build_period_filter()
        | SubmissionFilter(since=end, until=bucket_end).build_period_filter()
    )
    if Submission.objects.filter(outside_range).exists():
        return _get_rows_as_rollups(replace(submission_filter, since=start, until=end))
    return get_rollups(replace(submission_filter, since=bucket_start, until=bucket_end), grain)


def _get_rows_as_rollups(submission_filter: SubmissionFilter) -> QuerySet[Any]:
    """Return a row for each match, annotated as a rollup of 1. The filter needs a reference or a short period."""
    if submission_filter.reference:
        rows = submission_filter.get_matching_rows()
    else:  # Only the submission table has an index by time: its primary key.
        rows = Submission.objects.filter(submission_filter.build_period_filter())
        rows = rows.annotate(status=build_status_expression())
        if submission_filter.groups is not None:
            rows = rows.filter(group__in=submission_filter.groups)
        if submission_filter.statuses is not None:
            rows = rows.filter(status__in=submission_filter.statuses)
    received_at = F("received_at")
    return rows.annotate(start=received_at, count=Value(1), first_at=received_at, last_at=received_at)
