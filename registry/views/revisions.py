"""Admin pages that list, compare and revert revisions."""

from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from portal.admin.views import ADMIN_PAGE_SIZE, AdminView
from portal.http.problems import ProblemError
from portal.roles import REVIEWER_ROLES
from registry.diffs import diff_snapshots
from registry.forms import RevertReasonForm, RevisionCompareForm
from registry.models import MAX_TEXT_LENGTH, Revision
from registry.services import propose_revert, propose_rollback
from registry.views.drafts import clear_draft_text, get_draft_text, save_draft_text


class RevisionListView(AdminView):
    title = "Revisions"
    template_name = "registry/revisions.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        page = Paginator(Revision.objects.all(), ADMIN_PAGE_SIZE).get_page(self.request.GET.get("page"))
        form = RevisionCompareForm(initial={"before": 1, "after": page.paginator.count}, label_suffix="")
        return super().get_context_data(page=page, form=form)


class RevisionCompareView(AdminView):
    title = "Compare revisions"
    template_name = "registry/compare.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        form = RevisionCompareForm(self.request.GET, label_suffix="")
        diff = form.is_valid() and diff_snapshots(
            form.cleaned_data["before"].snapshot, form.cleaned_data["after"].snapshot
        )
        return super().get_context_data(form=form, diff=diff)


class RevisionDetailView(AdminView):
    template_name = "registry/revision.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        revision = get_object_or_404(Revision, number=self.kwargs["number"])
        is_current = revision == Revision.objects.latest()
        can_propose = self.person.has_any_role(REVIEWER_ROLES)
        return super().get_context_data(
            title=f"Revision {revision.number}",
            revision=revision,
            is_current=is_current,
            can_revert=can_propose and revision.number > 1,
            can_roll_back=can_propose and not is_current,
            reason=get_draft_text(self.request, revision),
        )

    def post(self, request: HttpRequest, number: int) -> HttpResponse:
        """Propose a revert of this revision if `action` is "undo", and otherwise a rollback to it."""
        revision = get_object_or_404(Revision, number=number)
        form = RevertReasonForm(request.POST)
        propose = propose_revert if request.POST.get("action") == "undo" else propose_rollback
        try:
            if form.is_valid():
                change = propose(revision, reason=form.cleaned_data["reason"], actor=self.person)
                clear_draft_text(request, revision)
                return redirect(change)
            messages.error(request, f"A reason is required: plain text of at most {MAX_TEXT_LENGTH:,} characters.")
        except ProblemError as problem:
            messages.error(request, str(problem))
        save_draft_text(request, revision, request.POST.get("reason", ""))
        return redirect(revision)
