"""The impact of a registry change on past traffic, from each group's rule input evaluated under both snapshots."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from heapq import nlargest
from itertools import chain
from operator import attrgetter
from typing import NamedTuple
from uuid import UUID

import msgspec
from django.db.models import Max, QuerySet, Sum, TextField
from django.db.models.functions import Cast

from figures.indexing import process_index_queue
from figures.models import SubmissionGroup
from figures.selectors import submissions
from figures.selectors.counts import count_submissions, get_group_rollups, get_rollups
from figures.selectors.exposure import build_violation_filter, get_method_requirements
from figures.selectors.filters import SubmissionFilter
from figures.validation.codes import FOLDED_PLACEHOLDER, ErrorCause
from figures.validation.rule_input import RuleInput
from figures.validation.rules import check_rules, generate_notes
from portal import clock
from portal.http.problems import ErrorItem
from registry.diffs import diff_snapshots
from registry.impact import Impact, ImpactEffect, ImpactGroup
from registry.models import Revision
from registry.snapshot import Snapshot

IMPACT_SAMPLE_SIZE = 3
_ARRAY_INDEX_PATTERN = re.compile(r"/[0-9]+")


class RuleResultChange(NamedTuple):
    """How a rule input's result differs under the proposed snapshot. Each cause is a (code, field) pair."""

    effect: ImpactEffect
    causes: set[tuple[str, str]]


class GroupTotal(NamedTuple):
    group_id: str  # Text is much cheaper to load than a UUID object.
    figure_count: int
    last_seen: datetime


def compute_impact(
    current: Snapshot, proposed: Snapshot, days: int, *, service: str | None = None, before: Revision | None = None
) -> Impact:
    """Compute how replacing `current` with `proposed` would change the results of recent submissions.

    The period is today and the `days` whole UTC days before it. `service` restricts it to one service's submissions.
    With `before`, the days count back from that revision's publication, and only submissions that were validated under
    earlier revisions are included. Exposure covers all current submissions, regardless of the period.

    Raise `ProblemError` (503) if the index queue can't be processed within its timeout.
    """
    process_index_queue()
    last_day = before.published_at.date() if before else clock.get_current_date()
    period = SubmissionFilter(since=clock.get_day_start(last_day - timedelta(days)))
    lookups = {"service__name": service, "revision__lt": before and before.number}
    lookups = {lookup: value for lookup, value in lookups.items() if value}
    period_rollups = get_rollups(period).filter(**{f"group__{lookup}": value for lookup, value in lookups.items()})
    changed_entries = diff_snapshots(current, proposed)

    # A rule result depends only on the entries that the rule input names, so no other group can change.
    candidate_groups = SubmissionGroup.objects.filter(**lookups).filter(
        names__overlap=[entry.address for entry in changed_entries]
    )
    changes_by_group = _find_changed_groups(candidate_groups.filter(facts__isnull=False), current, proposed)
    counts_by_effect: Counter[ImpactEffect] = Counter()
    totals_by_row: defaultdict[tuple[ImpactEffect, str, str, str], list[GroupTotal]] = defaultdict(list)
    for total in _get_group_totals(candidate_groups, period) if changes_by_group else ():
        if total.group_id in changes_by_group:
            service_name, change = changes_by_group[total.group_id]
            counts_by_effect[change.effect] += total.figure_count
            for code, field in change.causes:
                totals_by_row[change.effect, service_name, code, field].append(total)
    row_samples = _get_sample_ids(totals_by_row.values(), period)
    rows = [
        ImpactGroup(*key, _sum_figure_counts(totals), max(total.last_seen for total in totals), sample_ids)
        for (key, totals), sample_ids in zip(totals_by_row.items(), row_samples, strict=True)
    ]
    rows.sort(key=lambda row: (row.effect != "newly_rejected", -row.count, row.service, row.code))

    method_ids = [entry.id for entry in changed_entries if entry.kind == "methods" and entry.id in current.methods]
    violates_current, violates_proposed = (
        build_violation_filter(
            requirement
            for method_id in method_ids
            for requirement in get_method_requirements(snapshot.methods[method_id])
        )
        for snapshot in (current, proposed)
    )
    standing_filter = SubmissionFilter(standing="current")
    exposed_groups = candidate_groups.filter(violates_proposed).exclude(violates_current)
    exposed_totals = _get_group_totals(exposed_groups, standing_filter)
    return Impact(
        days=days,
        submissions=int(period_rollups.aggregate(total=Sum("count", default=0))["total"]),
        newly_rejected=counts_by_effect["newly_rejected"],
        newly_accepted=counts_by_effect["newly_accepted"],
        newly_noted=counts_by_effect["newly_noted"],
        newly_exposed=_sum_figure_counts(exposed_totals),
        exposed_samples=_get_sample_ids([exposed_totals], standing_filter)[0],
        not_judged=count_submissions(replace(period, entry=FOLDED_PLACEHOLDER, service=service)),
        groups=[row for row in rows if row.effect != "newly_noted"],
        noted_groups=[row for row in rows if row.effect == "newly_noted"],
    )


def _find_changed_groups(
    groups: QuerySet[SubmissionGroup], current: Snapshot, proposed: Snapshot
) -> dict[str, tuple[str, RuleResultChange]]:
    """Map the id of each group whose rule result changes to its service's name and that change."""

    @cache
    def get_change(rule_input_json: str) -> RuleResultChange | None:
        return _compare_rule_results(msgspec.json.decode(rule_input_json, type=RuleInput), current, proposed)

    rows = groups.values_list(Cast("id", TextField()), "service__name", Cast("facts", TextField()))
    return {
        group_id: (service_name, change)
        for group_id, service_name, rule_input_json in rows
        if (change := get_change(rule_input_json))
    }


def _compare_rule_results(rule_input: RuleInput, current: Snapshot, proposed: Snapshot) -> RuleResultChange | None:
    """Return the change, or None if both snapshots reject the input, or both accept it and no note is added."""
    current_errors, proposed_errors = check_rules(rule_input, current), check_rules(rule_input, proposed)
    if current_errors and proposed_errors:
        return None
    if proposed_errors:
        return RuleResultChange("newly_rejected", _get_error_causes(proposed_errors))
    if current_errors:
        return RuleResultChange("newly_accepted", _get_error_causes(current_errors))
    added_notes = _get_note_keys(rule_input, proposed) - _get_note_keys(rule_input, current)
    causes = {(code, _ARRAY_INDEX_PATTERN.sub("/*", pointer)) for code, pointer in added_notes}
    return RuleResultChange("newly_noted", causes) if causes else None


def _get_error_causes(errors: Iterable[ErrorItem]) -> set[tuple[str, str]]:
    return {(cause.code.value, cause.field) for cause in map(ErrorCause.from_error, errors)}


def _get_note_keys(rule_input: RuleInput, snapshot: Snapshot) -> set[tuple[str, str]]:
    """Return the (code, pointer) pair of each note that `rule_input` gets under `snapshot`."""
    return {(note["code"].value, note["pointer"]) for note in generate_notes(rule_input, snapshot)}


def _get_group_totals(groups: QuerySet[SubmissionGroup], period: SubmissionFilter) -> list[GroupTotal]:
    rollups = get_group_rollups(groups, period).values_list(Cast("group", TextField()))
    sums = rollups.annotate(Sum("count"), Max("last_at")).order_by()
    return [GroupTotal(group_id, int(figure_count), last_seen) for group_id, figure_count, last_seen in sums]


def _sum_figure_counts(totals: list[GroupTotal]) -> int:
    return sum(total.figure_count for total in totals)


def _get_sample_ids(rows: Iterable[list[GroupTotal]], period: SubmissionFilter) -> list[list[UUID]]:
    """Return the newest `IMPACT_SAMPLE_SIZE` submission ids for each list of groups in `rows`, using one query."""
    group_ids_by_row = [
        [total.group_id for total in nlargest(IMPACT_SAMPLE_SIZE, totals, key=attrgetter("last_seen"))]
        for totals in rows
    ]
    newest_ids = submissions.get_newest_ids_by_group(set(chain(*group_ids_by_row)), period, IMPACT_SAMPLE_SIZE)
    # A concurrent erasure may have deleted a group.
    return [
        nlargest(IMPACT_SAMPLE_SIZE, chain.from_iterable(newest_ids.get(group_id, ()) for group_id in group_ids))
        for group_ids in group_ids_by_row
    ]
