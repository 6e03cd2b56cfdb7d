"""The impact panel of a change, and the approval with its confirmation page."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse

from portal.admin.views import AdminView
from portal.http.problems import ProblemError
from registry.impact import (
    ConfirmationRequiredError,
    compute_live_impact,
    get_change_impact,
    get_final_approval,
    suggest_effective_time,
)
from registry.models import Change
from registry.services import approve_change, check_change_approvable
from registry.views.changes import ChangeActionView
from registry.views.drafts import get_draft_text


class ChangeImpactView(AdminView):
    """Renders the impact fragment. The query parameter `live` selects the live impact instead of the stored one."""

    template_name = "registry/impact.html"

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        change = get_object_or_404(Change, pk=kwargs["id"])
        is_live = "live" in request.GET
        impact = compute_live_impact(change) if is_live else get_change_impact(change)
        context = {
            "change": change,
            "impact": impact,
            "approval": not is_live and get_final_approval(change),
            "suggested_time": suggest_effective_time(change, impact),
            "is_author": self.person == change.author,
        }
        return self.render_to_response(context)


class ChangeApproveView(ChangeActionView):
    """POST approves the change, or redirects to the GET page if the rejection count needs confirmation."""

    template_name = "registry/confirm_approval.html"

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        change = get_object_or_404(Change, pk=kwargs["id"])
        # The confirmation page has no diff, so it is valid only for the version that the reviewer read.
        if request.GET.get("version") != str(change.version):
            messages.info(
                request, "Nothing was approved. Review the current version of the change, and approve it here."
            )
            return redirect(change)
        try:
            check_change_approvable(change, self.person)
        except ProblemError as problem:
            return self.handle_problem(change, problem)
        impact = compute_live_impact(change)
        context = self.get_context_data(
            title=f"Approve {change}?",
            change=change,
            comment=get_draft_text(request, change),
            impact=impact,
            suggested_time=suggest_effective_time(change, impact),
            is_author=self.person == change.author,
        )
        return self.render_to_response(context)

    def perform_action(self, change: Change, cleaned_data: dict[str, Any]) -> Change:
        change = approve_change(
            change,
            version=cleaned_data["version"],
            comment=cleaned_data["comment"],
            rejects=cleaned_data["rejects"] or 0,
            actor=self.person,
        )
        if change.published_revision:
            message = f"Published as {change.published_revision}. It is in force now."
        elif change.is_open:
            message = "Approved. It needs more approvals to be published."
        else:
            message = f"Scheduled for {change.effective_at:%Y-%m-%d %H:%M} UTC. Until then, senders are warned."
        messages.success(self.request, message)
        return change

    def handle_problem(self, change: Change, problem: ProblemError) -> HttpResponse:
        """Redirect to the confirmation page on a `ConfirmationRequiredError`. Delegate any other `problem`."""
        if not isinstance(problem, ConfirmationRequiredError):
            return super().handle_problem(change, problem)
        if "rejects" in self.request.POST:
            messages.warning(
                self.request, "Nothing was approved: the number of rejected figures has grown since you reviewed it."
            )
        return redirect(reverse("approve", args=[change.pk], query={"version": self.request.POST["version"]}))
