"""The dashboard: counts by outcome, day, cause, verdict and service."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import datetime
from enum import StrEnum
from typing import Any

from figures.forms import MonthFilterForm
from figures.selectors.counts import aggregate_counts, count_submissions
from figures.selectors.filters import SubmissionFilter
from figures.validation.codes import ErrorCause, Outcome, Verdict
from figures.views.base import IndexedHistoryView
from figures.views.charts import build_chart_bars, compute_percentage, get_x_axis_ticks, get_y_axis_ticks
from portal.admin.views import FilteredListView
from portal.http.messages import build_public_url
from portal.models import Service, Subscription
from portal.roles import ADMIN_ROLES
from registry.views.changes import get_open_changes

TOP_CAUSE_COUNT = 6
MAX_CHART_BARS = 92  # A quarter still has one bar per day.


class DashboardView(IndexedHistoryView, FilteredListView):
    title = "Dashboard"
    template_name = "figures/dashboard.html"
    form_class = MonthFilterForm

    def get_results_context(self) -> dict[str, Any]:
        period = self.form.build_filter()
        rows = aggregate_counts(period, "day", "service", "outcome", "verdict")
        last_received = {row.service: row.last for row in aggregate_counts(SubmissionFilter(), "service")}
        outcomes: Counter[str] = Counter()
        verdicts: Counter[str] = Counter()
        outcomes_by_service: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for row in rows:
            outcomes[row.outcome] += row.total
            outcomes_by_service[row.service][row.outcome] += row.total
            if row.outcome == Outcome.ACCEPTED:
                verdicts[row.verdict] += row.total
        causes = aggregate_counts(replace(period, outcome=Outcome.REJECTED), "cause")
        first_day, last_day = self.form.get_date_range(row.day for row in rows)
        daily_counts = [(row.day, row.outcome, row.total) for row in rows]
        bars = build_chart_bars(first_day, last_day, daily_counts, MAX_CHART_BARS)
        current_filter = SubmissionFilter(service=period.service, standing="current")
        return {
            "is_empty": not last_received,
            "is_admin": self.person.has_any_role(ADMIN_ROLES),
            "url": build_public_url(self.request),
            "outcomes": _compute_shares(outcomes, Outcome),
            "verdicts": _compute_shares(verdicts, Verdict),
            "bars": bars,
            "y_axis_ticks": get_y_axis_ticks(bars),
            "x_axis_ticks": get_x_axis_ticks(bars),
            "causes": [
                (ErrorCause.parse(row.cause), row.total, compute_percentage(row.total, outcomes[Outcome.REJECTED]))
                for row in sorted(causes, key=lambda row: (-row.total, row.cause))[:TOP_CAUSE_COUNT]
            ],
            "services": [
                _build_service_row(service, outcomes_by_service[service.name], last_received.get(service.name))
                for service in Service.objects.all()
                if period.service in (None, service.name)
            ],
            "failing_subscriptions": Subscription.objects.filter_failing(),
            "open_changes": get_open_changes(),
            "exposed_count": count_submissions(replace(current_filter, exposed=True)),
            "unresolved_count": count_submissions(replace(current_filter, outcome=Outcome.REJECTED)),
        }


def _compute_shares(counts: Counter[str], members: type[StrEnum]) -> list[tuple[str, int, float]]:
    """Return the (value, count, percentage of all counts) of each of `members`."""
    return [(member.value, counts[member], compute_percentage(counts[member], counts.total())) for member in members]


def _build_service_row(service: Service, outcomes: Counter[str], last_received: datetime | None) -> dict[str, Any]:
    return {
        "name": service.name,
        "owner": service.owner,
        "is_active": service.is_active,
        "total": outcomes.total(),
        "rejected": outcomes[Outcome.REJECTED],
        "rejection_rate": compute_percentage(outcomes[Outcome.REJECTED], outcomes.total()),
        "last_received": last_received,
    }
