"""Aggregates for the period report and for GET /summary."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Annotated

from msgspec import Meta, Struct

from figures.indexing import STATUS_BY_RESOLUTION
from figures.models import SubmissionStatus
from figures.selectors.counts import aggregate_counts
from figures.selectors.filters import NO_RULE, SubmissionFilter
from figures.validation.codes import Code, ErrorCause, Outcome

_RESOLUTION_BY_STATUS = {status.value: resolution for resolution, status in STATUS_BY_RESOLUTION.items()}


@dataclass
class ReportTotals:
    """Submission counts for one service, or for all services."""

    outcomes: Counter[str] = field(default_factory=Counter)
    current_accepted_count: int = 0
    resolutions: Counter[str] = field(default_factory=Counter)
    resolutions_by_rule: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def attempt_count(self) -> int:
        return self.outcomes.total()

    @property
    def outcome_counts(self) -> list[tuple[str, int]]:
        return [(outcome.value, self.outcomes[outcome]) for outcome in Outcome]

    @property
    def rejection_rows(self) -> list[tuple[int | None, int, list[tuple[str, int]]]]:
        """Rows of (rule, rejection count, counts by resolution). The first is the total, whose rule is None."""
        rules = sorted(self.resolutions_by_rule.items(), key=lambda pair: (pair[0] == NO_RULE, pair[0]))
        return [
            (rule, counts.total(), [(name, counts[name]) for name in STATUS_BY_RESOLUTION])
            for rule, counts in [(None, self.resolutions), *rules]
        ]


def aggregate_service_totals(period: SubmissionFilter) -> list[tuple[str | None, ReportTotals]]:
    """Return (service name, totals) pairs sorted by name, followed by (None, the totals of all services).

    A rejection counts once under each rule that it violated.
    """
    totals_by_service: defaultdict[str, ReportTotals] = defaultdict(ReportTotals)
    grand_totals = ReportTotals()
    for row in aggregate_counts(period, "service", "outcome", "causes", "status"):
        for totals in (totals_by_service[row.service], grand_totals):
            totals.outcomes[row.outcome] += row.total
            if row.outcome == Outcome.REJECTED:
                totals.resolutions[_RESOLUTION_BY_STATUS[row.status]] += row.total
                for rule in {ErrorCause.parse(cause).code.rule or NO_RULE for cause in row.causes}:
                    totals.resolutions_by_rule[rule][_RESOLUTION_BY_STATUS[row.status]] += row.total
            elif row.outcome == Outcome.ACCEPTED and row.status == SubmissionStatus.CURRENT:
                totals.current_accepted_count += row.total
    return [*sorted(totals_by_service.items()), (None, grand_totals)]


class DayCount(Struct):
    day: date
    service: str


class OutcomeCount(DayCount):
    outcome: Outcome
    count: int


class CauseCount(DayCount):
    code: Code
    field: str
    count: int


class Summary(Struct):
    totals: Annotated[dict[str, int], Meta(description="By outcome.")]
    outcomes: list[OutcomeCount]
    causes: Annotated[list[CauseCount], Meta(description="A rejection counts once under each of its causes.")]


def build_summary(since: datetime | None, until: datetime | None, service: str | None) -> Summary:
    """Count the submissions received in [`since`, `until`) by day and service. None leaves a filter unset."""
    outcomes: Counter[tuple[date, str, str]] = Counter()
    causes: Counter[tuple[date, str, str]] = Counter()
    submission_filter = SubmissionFilter(service=service, since=since, until=until)
    for row in aggregate_counts(submission_filter, "day", "service", "outcome", "causes"):
        outcomes[row.day, row.service, row.outcome] += row.total
        for cause in row.causes:
            causes[row.day, row.service, cause] += row.total
    return Summary(
        {outcome.value: sum(count for key, count in outcomes.items() if key[2] == outcome) for outcome in Outcome},
        [OutcomeCount(day, name, Outcome(outcome), count) for (day, name, outcome), count in sorted(outcomes.items())],
        [
            CauseCount(day, name, *ErrorCause.parse(cause), count)
            for (day, name, cause), count in sorted(causes.items())
        ],
    )
