"""Pages that count rejections by cause and service."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from typing import Any

from figures.forms import RejectionFilterForm, UnresolvedFilterForm
from figures.selectors.counts import aggregate_counts, count_folded_rejections
from figures.selectors.filters import SubmissionFilter
from figures.validation.codes import ErrorCause
from figures.views.base import IndexedHistoryView
from figures.views.charts import build_chart_bars
from portal import clock
from portal.admin.exports import Exporter
from portal.admin.views import FilteredListView

MAX_DISPLAYED_CAUSE_GROUPS = 100
MAX_SPARKLINE_BARS = 30
REJECTION_CSV_COLUMNS = ["code", "field", "rule", "service", "count", "first_seen", "last_seen"]


@dataclass
class CauseGroup:
    """The rejections of one service that have one cause. `daily_counts` has rows from `aggregate_counts`."""

    cause: ErrorCause
    service: str
    daily_counts: list[Any]
    has_day_precision: bool  # With a status filter, only the dates of the rollups' times are exact.

    @cached_property
    def total(self) -> int:
        return sum(row.total for row in self.daily_counts)

    @property
    def first_received(self) -> date:
        return min(row.day if self.has_day_precision else row.first for row in self.daily_counts)

    @property
    def last_received(self) -> date:
        return max(row.day if self.has_day_precision else row.last for row in self.daily_counts)

    def get_sparkline_heights(self, first_day: date, last_day: date) -> list[float]:
        counts = [(row.day, "", row.total) for row in self.daily_counts]
        return [bar.height for bar in build_chart_bars(first_day, last_day, counts, MAX_SPARKLINE_BARS)]

    def to_csv_row(self) -> list[Any]:
        code, field = self.cause
        received_range = [
            clock.format_rfc3339(value) if isinstance(value, datetime) else str(value)
            for value in (self.first_received, self.last_received)
        ]
        return [code.value, field, code.rule, self.service, self.total, *received_range]


class RejectionListView(IndexedHistoryView, FilteredListView):
    title = "Rejections"
    template_name = "figures/rejections.html"
    form_class = RejectionFilterForm
    export = Exporter("rejections", REJECTION_CSV_COLUMNS, CauseGroup.to_csv_row)

    @cached_property
    def submission_filter(self) -> SubmissionFilter:
        return self.form.build_filter()

    @cached_property
    def count_rows(self) -> list[Any]:
        return aggregate_counts(self.submission_filter, "causes", "service", "day")

    def get_cause_groups(self) -> list[CauseGroup]:
        rows_by_group = defaultdict(list)
        for row in self.count_rows:
            for cause in row.causes:
                rows_by_group[cause, row.service].append(row)
        has_day_precision = self.submission_filter.statuses is not None
        groups = [
            CauseGroup(ErrorCause.parse(cause), service, rows, has_day_precision)
            for (cause, service), rows in sorted(rows_by_group.items())
        ]
        # A matching rejection may also have causes that do not match the filter.
        matching_groups = [group for group in groups if self.submission_filter.matches_cause(group.cause)]
        return sorted(matching_groups, key=self.get_sort_key)

    def get_sort_key(self, group: CauseGroup) -> Any:
        return -group.total

    def get_results_context(self) -> dict[str, Any]:
        groups = self.get_cause_groups()
        first_day, last_day = self.form.get_date_range(row.day for row in self.count_rows)
        filters = self.form.active_filters
        filters.update({name: value for name, value in self.form.fixed_filters.items() if name not in filters})
        return {
            "total": sum(row.total for row in self.count_rows),
            "folded_count": count_folded_rejections(self.submission_filter),
            "row_filters": filters,
            "fixed_filter_names": " ".join(self.form.fixed_filters),
            "today": clock.get_current_date(),
            "group_count": len(groups),
            "groups": [
                (group, group.get_sparkline_heights(first_day, last_day))
                for group in groups[:MAX_DISPLAYED_CAUSE_GROUPS]
            ],
        }

    def get_export_title(self, export: Exporter[Any]) -> str:
        return f"{self.title.lower()} by cause"

    def iter_export_chunks(self) -> Iterator[Sequence[CauseGroup]]:
        yield self.get_cause_groups()


class UnresolvedListView(RejectionListView):
    """Lists the rejections that are neither superseded nor retracted, oldest cause first."""

    title = "Unresolved"
    template_name = "figures/unresolved.html"
    form_class = UnresolvedFilterForm

    def get_sort_key(self, group: CauseGroup) -> Any:
        return group.first_received, -group.total
