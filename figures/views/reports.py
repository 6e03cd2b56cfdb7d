"""The period report and its evidence pack, the list of seals, and the registry reference."""

from typing import Any

from django.http import HttpRequest

from figures.forms import MonthFilterForm
from figures.integrity.evidence import build_report_context, build_seal_context, download_evidence_pack
from figures.integrity.seals import count_unsealed_rows
from figures.metrics import get_sealing_lag_seconds
from figures.models import Seal
from figures.validation.codes import RULE_DESCRIPTIONS, Code
from figures.views.base import IndexedHistoryView
from portal.admin.views import AdminView, FilteredListView, build_pagination_context
from portal.roles import AUDITOR_ROLES
from portal.utils.pagination import make_queryset_fetcher
from registry.selectors import get_current_snapshot
from registry.snapshot import ENTRY_TYPES, serialize_entry

SEALING_LAG_WARNING_SECONDS = 60
MAX_CURSOR_DIGITS = 18  # Keeps a seal number within PostgreSQL's bigint.


class PeriodReportView(IndexedHistoryView, FilteredListView):
    title = "Period report"
    template_name = "figures/report.html"
    form_class = MonthFilterForm

    def get_results_context(self) -> dict[str, Any]:
        can_download = self.person.has_any_role(AUDITOR_ROLES)
        return build_report_context(self.form.build_filter()) | {"can_download": can_download}


class EvidenceDownloadView(PeriodReportView):
    """Streams the period's evidence pack. Invalid query parameters render the report page with their errors."""

    allowed_roles = AUDITOR_ROLES

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return self.validate_filters() or download_evidence_pack(self.form.start, self.form.end, actor=self.person)


class SealListView(AdminView):
    title = "Seals"
    template_name = "figures/seals.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        before = self.request.GET.get("before", "")[:MAX_CURSOR_DIGITS]
        lag_seconds = get_sealing_lag_seconds()
        return super().get_context_data(
            unsealed_count=count_unsealed_rows(),
            lag_seconds=round(lag_seconds),
            is_lagging=lag_seconds > SEALING_LAG_WARNING_SECONDS,
            **build_seal_context(),
            **build_pagination_context(
                make_queryset_fetcher(Seal.objects.defer("row_ids")), int(before) if before.isdecimal() else None
            ),
        )


class ReferenceView(AdminView):
    title = "Reference"
    template_name = "figures/reference.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        snapshot = get_current_snapshot()
        return super().get_context_data(
            revision=snapshot.revision,
            rules=RULE_DESCRIPTIONS,
            codes=list(Code),
            registries={
                kind: [serialize_entry(entry) for entry in snapshot.get_entries(kind).values()] for kind in ENTRY_TYPES
            },
        )
