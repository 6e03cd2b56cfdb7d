"""Pages that retract one submission, or every submission that matches a filter."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.defaultfilters import pluralize
from django.urls import reverse

from figures.forms import SubmissionSearchForm
from figures.models import Submission
from figures.selectors.submissions import get_decisions_by_ids
from figures.services.retractions import UNRETRACTED_STATUSES, retract_submissions
from figures.views.base import IndexedHistoryView
from portal import clock
from portal.admin.views import FilteredListView
from portal.api.fields import MAX_TEXT_LENGTH
from portal.ids import get_min_id_at
from portal.roles import REVIEWER_ROLES

RETRACTION_PREVIEW_ROWS = 5


class ReasonForm(forms.Form):
    reason = forms.CharField(max_length=MAX_TEXT_LENGTH, widget=forms.Textarea({"rows": 2}))


class BulkRetractConfirmationForm(ReasonForm):
    """Carries the displayed `count` and the exclusive id bound `below`, so later submissions are not retracted."""

    count = forms.IntegerField(widget=forms.HiddenInput)
    below = forms.UUIDField(widget=forms.HiddenInput)


class SubmissionRetractView(IndexedHistoryView):
    allowed_roles = REVIEWER_ROLES
    http_method_names = ["post"]

    def post(self, request: HttpRequest, id: UUID) -> HttpResponse:
        submission = get_object_or_404(Submission.objects.only("id"), id=id)
        form = ReasonForm(request.POST)
        if not form.is_valid():
            messages.error(request, f"Nothing was retracted. Enter a reason of at most {MAX_TEXT_LENGTH:,} characters.")
        elif retract_submissions([id], reason=form.cleaned_data["reason"], actor=self.person):
            messages.success(request, "This submission is retracted.")
        else:
            messages.info(request, "This submission was already retracted.")
        return redirect(submission)


class SubmissionBulkRetractView(IndexedHistoryView, FilteredListView):
    title = "Retract submissions"
    template_name = "figures/retract.html"
    form_class = SubmissionSearchForm
    allowed_roles = REVIEWER_ROLES

    def get_results_context(self) -> dict[str, Any]:
        return self._build_confirmation_context()

    def _build_confirmation_context(self, reason: str = "") -> dict[str, Any]:
        id_bound = get_min_id_at(clock.now())
        rows = self._get_unretracted_rows(id_bound)
        count = rows.count()
        preview_ids = list(rows.order_by("-id").values_list("id", flat=True)[:RETRACTION_PREVIEW_ROWS])
        initial_values = {"count": count, "below": id_bound, "reason": reason}
        return {
            "count": count,
            "rows": get_decisions_by_ids(preview_ids),
            "confirmation": BulkRetractConfirmationForm(initial=initial_values, label_suffix=""),
        }

    def _get_unretracted_rows(self, id_bound: UUID) -> QuerySet[Any]:
        return self.form.build_filter().get_matching_rows().filter(status__in=UNRETRACTED_STATUSES, id__lt=id_bound)

    def post(self, request: HttpRequest) -> HttpResponse:
        if error_response := self.validate_filters():
            return error_response
        confirmation = BulkRetractConfirmationForm(request.POST)
        if not confirmation.is_valid():
            return self._render_error(f"Enter a reason of at most {MAX_TEXT_LENGTH:,} characters.")
        values = confirmation.cleaned_data
        submission_ids = list(self._get_unretracted_rows(values["below"]).values_list("id", flat=True))
        if len(submission_ids) != values["count"]:
            return self._render_error("The number of matching submissions has changed. Confirm again.")
        count = retract_submissions(submission_ids, reason=values["reason"], actor=self.person)
        messages.success(request, f"Retracted {count:,} submission{pluralize(count)}.")
        filters = self.form.active_filters.dict() | {"standing": "retracted", "resolution": ""}
        return redirect(reverse("submissions", query={name: value for name, value in filters.items() if value}))

    def _render_error(self, message: str) -> HttpResponse:
        """Render the confirmation form again, with `message` and a new count."""
        context = self._build_confirmation_context(self.request.POST.get("reason", ""))
        return self.render_to_response(
            self.get_context_data(error_message=f"Nothing was retracted. {message}", **context)
        )
