"""The submission list with its exports, and the page of one claim's attempts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from uuid import UUID

from django import forms
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect

from figures.forms import SubmissionListForm
from figures.models import Submission
from figures.selectors.counts import count_folded_rejections, count_submissions
from figures.selectors.filters import SubmissionFilter
from figures.selectors.submissions import StoredDecision, list_submissions, sample_submissions
from figures.validation.codes import Outcome
from figures.views.base import IndexedHistoryView
from portal.admin.exports import Exporter
from portal.admin.views import FilteredListView, build_pagination_context
from portal.roles import REVIEWER_ROLES
from portal.utils.pagination import RowFetcher

DECISION_COLUMNS = ["id", "received_at", "service", "revision", "outcome", "reference", "descriptor"]
CLAIM_COLUMNS = ["verdict", "method", "baseline"]
FIGURE_COLUMNS = [
    "usd",
    "baseline_sentence",
    "disclosure",
    "labels",
    "estimated",
    "rows",
    "lo_usd",
    "hi_usd",
    "level",
    "evidence_ref",
    "reason",
]
OUTCOME_COLUMNS = ["exposed", "failed_guards", "error_codes", "error_pointers", "error_issues"]
WINDOW_COLUMNS = ["window_since", "window_until", "window_tz"]
STANDING_COLUMNS = ["standing", "superseded_by", "retracted_at", "retracted_by", "retraction_reason", "erased_at"]
SUBMISSION_CSV_COLUMNS = (
    DECISION_COLUMNS + CLAIM_COLUMNS + FIGURE_COLUMNS + OUTCOME_COLUMNS + WINDOW_COLUMNS + STANDING_COLUMNS
)
# Format 1 stored pointers untruncated, and a spreadsheet cell holds at most 32,767 characters.
MAX_CSV_POINTER_LENGTH = 500


def build_submission_csv_row(stored: StoredDecision) -> list[Any]:
    """Return the cells of `SUBMISSION_CSV_COLUMNS`."""
    decision = stored.decision
    claimed, figure, errors = decision.claimed, decision.figure, decision.errors
    cells: list[Any] = [getattr(decision, name) for name in DECISION_COLUMNS]
    cells += [claimed.verdict, claimed.method, claimed.baseline]
    if figure:
        basis, ci = figure.basis, figure.ci
        cells += [figure.usd, figure.baseline.desc, figure.disclosure, " ".join(figure.approximations)]
        cells += ["yes" if figure.estimated else "no", basis.rows]
        cells += [ci.lo_usd, ci.hi_usd, ci.level] if ci else [None] * 3
        cells += [basis.evidence_ref, basis.reason]
    else:
        cells += [None] * len(FIGURE_COLUMNS)
    window = (figure and figure.basis.window) or {}
    retraction: Any = stored.retraction or {}
    return [
        *cells,
        stored.exposed
        and "; ".join("{cause} since revision {revision}".format(**cause) for cause in stored.exposed["causes"]),
        "; ".join([f"{guard.name}: {guard.reason}" for guard in decision.guards if not guard.passed]),
        " ".join([error["code"] for error in errors]),
        _replace_null_characters(" ".join([error["pointer"][:MAX_CSV_POINTER_LENGTH] for error in errors])),
        _replace_null_characters(" ".join([error["issue"] for error in errors])),
        *map(window.get, ["since", "until", "tz"]),
        stored.standing,
        stored.superseded_by,
        *map(retraction.get, ["at", "by", "reason"]),
        stored.erased and stored.erased["at"],
    ]


def _replace_null_characters(text: str) -> str:
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


class SubmissionListView(IndexedHistoryView, FilteredListView):
    title = "Submissions"
    template_name = "figures/submissions.html"
    form_class = SubmissionListForm
    export = Exporter("submissions", SUBMISSION_CSV_COLUMNS, build_submission_csv_row, StoredDecision.to_json)

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Redirect to the submission whose id is the search text `q`, if there is one."""
        with suppress(ValueError, Submission.DoesNotExist):
            return redirect(Submission.objects.only("id").get(id=UUID(request.GET.get("q", "").strip())))
        return super().get(request)

    @cached_property
    def submission_filter(self) -> SubmissionFilter:
        return self.form.build_filter()

    @property
    def category(self) -> str | None:
        """The adjective in the page title and the export's file name: "exposed" or an outcome."""
        return "exposed" if self.submission_filter.exposed else self.submission_filter.outcome

    def get_results_context(self) -> dict[str, Any]:
        submission_filter = self.submission_filter
        can_retract = (
            self.person.has_any_role(REVIEWER_ROLES)
            and not self.sample_parameters
            and submission_filter.standing != "retracted"
        )
        return {
            "title": f"{self.category.capitalize()} figures" if self.category else self.title,
            "submission_filter": submission_filter,
            # The rollups have no reference column.
            "total": None if submission_filter.reference else count_submissions(submission_filter),
            "folded_count": count_folded_rejections(submission_filter),
            "can_retract": can_retract,
            **super().get_results_context(),
        }

    def get_export_title(self, export: Exporter[Any]) -> str:
        status = self.submission_filter.resolution or self.submission_filter.standing
        return " ".join(filter(None, [status, self.category, export.name]))

    def get_row_fetcher(self) -> RowFetcher:
        return partial(list_submissions, self.submission_filter)

    def get_sample(self, seed: str, size: int) -> Sequence[StoredDecision]:
        return sample_submissions(self.submission_filter, seed, size)


class ClaimForm(forms.Form):
    service = forms.CharField()
    reference = forms.CharField(strip=False)
    before = forms.UUIDField(required=False)


class ClaimDetailView(IndexedHistoryView):
    """Lists the attempts at one claim, which is a service's reference, and identifies the current ones."""

    template_name = "figures/claim.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        form = ClaimForm(self.request.GET)
        if not form.is_valid():
            raise Http404
        before = form.cleaned_data.pop("before")
        claim = SubmissionFilter(**form.cleaned_data)
        attempts = build_pagination_context(partial(list_submissions, claim), before)
        if not attempts["rows"]:
            raise Http404
        # At most two attempts are current: one accepted or blocked, and one rejected.
        current = {row.decision.outcome: row for row in list_submissions(replace(claim, standing="current"), None, 2)}
        return super().get_context_data(
            title=f"A claim of {claim.service}",
            claim=claim,
            current_attempt=current.get(Outcome.ACCEPTED) or current.get(Outcome.BLOCKED),
            unresolved_attempt=current.get(Outcome.REJECTED),
            **attempts,
        )
