"""Admin pages that list, review and edit changes."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.core.paginator import Paginator
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from portal.admin.views import ADMIN_PAGE_SIZE, AdminView
from portal.http.problems import ProblemError
from portal.roles import REVIEWER_ROLES
from registry.blockers import find_revision_conflict
from registry.forms import ChangeDetailsForm, ReviewForm
from registry.invariants import FieldRef
from registry.models import MAX_TEXT_LENGTH, UPCOMING_STATES, Change, ChangeState
from registry.proposals import find_proposal_violations, get_proposal_addresses, normalize_proposal
from registry.selectors import (
    find_last_revision_for_field,
    get_current_snapshot,
    get_entry_history,
    get_upcoming_changes,
)
from registry.services import (
    add_change_comment,
    check_change_approvable,
    decline_change,
    edit_change_details,
    get_valid_approvers,
    remove_change_entry,
    resolve_change_conflicts,
    revise_change,
    withdraw_change,
)
from registry.snapshot import ENTRY_TYPES, Snapshot
from registry.timeline import build_change_timeline
from registry.views.drafts import clear_draft_text, get_draft_text, save_draft_text


def get_open_changes() -> QuerySet[Change]:
    return Change.objects.filter(state=ChangeState.OPEN).select_related("author")


def get_open_changes_badge(request: HttpRequest) -> str:
    """Return the number of open changes for the sidebar badge, or "" if there are none."""
    return str(get_open_changes().count() or "")


class ChangeListView(AdminView):
    title = "Changes"
    template_name = "registry/changes.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        upcoming_changes, current = list(get_upcoming_changes()), get_current_snapshot()
        open_changes = [change for change in reversed(upcoming_changes) if change.is_open]
        closed_changes = Change.objects.exclude(state__in=UPCOMING_STATES).select_related("author")
        return super().get_context_data(
            open_changes=open_changes,
            stale_changes=[change for change in open_changes if find_revision_conflict(change, current)],
            scheduled_changes=[change for change in upcoming_changes if not change.is_open],
            page=Paginator(closed_changes, ADMIN_PAGE_SIZE).get_page(self.request.GET.get("page")),
        )


class ChangeActionView(AdminView):
    """Base view whose POST performs one action on a change, and redirects.

    If the action fails, the comment is saved in the session so that the next page can restore it.
    """

    def post(self, request: HttpRequest, id: int) -> HttpResponse:
        change = get_object_or_404(Change, pk=id)
        form = ReviewForm(request.POST)
        try:
            if not form.is_valid():
                if "comment" in form.errors:
                    raise ProblemError(
                        400, "invalid", f"The comment must be plain text of at most {MAX_TEXT_LENGTH:,} characters."
                    )
                raise ProblemError(400, "invalid", "The submitted form is invalid. Try again from this page.")
            with transaction.atomic():
                next_change = self.perform_action(change, form.cleaned_data)
        except ProblemError as problem:
            save_draft_text(request, change, request.POST.get("comment", ""))
            return self.handle_problem(change, problem)
        clear_draft_text(request, change)
        return redirect(next_change)

    def perform_action(self, change: Change, cleaned_data: dict[str, Any]) -> Change:
        """Perform the action, add a success message, and return the change to redirect to. Runs in a transaction."""
        raise NotImplementedError

    def handle_problem(self, change: Change, problem: ProblemError) -> HttpResponse:
        """Return the response for an action that raised `problem`."""
        messages.error(self.request, str(problem))
        return redirect(change)


class ChangeDetailView(ChangeActionView):
    """Shows a change, and handles every action of its review form except approval."""

    template_name = "registry/change.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        change, current = get_object_or_404(Change, pk=self.kwargs["id"]), get_current_snapshot()
        is_reviewer, is_author = self.person.has_any_role(REVIEWER_ROLES), self.person == change.author
        revision_conflict = change.is_open and find_revision_conflict(change, current)
        return super().get_context_data(
            title=f"Change {change.pk}",
            change=change,
            current=current,
            revision_conflict=revision_conflict,
            **(self._get_merge_context(change, current) if revision_conflict else {}),
            approval_problem=change.is_open and self._find_approval_problem(change),
            events=build_change_timeline(change),
            comment=get_draft_text(self.request, change),
            approvers=get_valid_approvers(change),
            required_approval_count=settings.REQUIRED_APPROVALS,
            can_review=is_reviewer and not change.is_closed,
            can_edit=is_reviewer and is_author and not change.is_closed,
            can_revise=is_reviewer and is_author and change.is_closed and not change.published_revision_id,
            kinds=ENTRY_TYPES,
        )

    def _get_merge_context(self, change: Change, current: Snapshot) -> dict[str, Any]:
        """Return the context for `merge.html`, which explains why `change` can't be published on `current`."""
        merge_result = change.merge_onto(current)
        return {
            "later_revisions": get_entry_history(get_proposal_addresses(change.proposal), after=change.base_id),
            "conflicts": [
                (
                    conflict,
                    _get_resolution_input_name(conflict.field_ref),
                    find_last_revision_for_field(conflict.field_ref),
                )
                for conflict in merge_result.conflicts
            ],
            "violations": [] if merge_result.conflicts else find_proposal_violations(merge_result.proposal, current),
            "is_redundant": not normalize_proposal(merge_result.proposal, current),
        }

    def _find_approval_problem(self, change: Change) -> ProblemError | None:
        """Return the problem that prevents the signed-in person from approving `change`, or None."""
        try:
            check_change_approvable(change, self.person)
        except ProblemError as problem:
            return problem
        return None

    def perform_action(self, change: Change, cleaned_data: dict[str, Any]) -> Change:
        action, _, address = self.request.POST.get("action", "").partition(" ")
        comment, action_arguments = cleaned_data["comment"], {"version": cleaned_data["version"], "actor": self.person}
        if action in ("decline", "withdraw"):
            close_change = decline_change if action == "decline" else withdraw_change
            change = close_change(change, comment=comment, **action_arguments)
            messages.success(self.request, f"Change {change.pk} is {change.state}.")
            return change

        message = "The change was edited, so it must be approved again."
        if action == "update":
            change = resolve_change_conflicts(
                change, self._parse_resolutions(change), revision=cleaned_data["revision"], **action_arguments
            )
        elif action == "drop":
            change = remove_change_entry(change, address, **action_arguments)
        elif action == "revise":
            change = revise_change(change, actor=self.person)
            message = f"This is a copy, as {change}. Edit what the reviewer asked for."
        elif cleaned_data["reschedule"]:
            change = edit_change_details(change, effective_at=cleaned_data["reschedule"], **action_arguments)
        else:
            action, message = "comment", "Your comment was added."
        if comment or action == "comment":
            add_change_comment(change, comment=comment, actor=self.person)
        messages.success(self.request, message)
        return change

    def _parse_resolutions(self, change: Change) -> dict[FieldRef, bool]:
        """Return the POSTed choice for each conflict: True for the proposed value, False for the published one."""
        field_refs = [conflict.field_ref for conflict in change.merge_onto(get_current_snapshot()).conflicts]
        choices = {field_ref: self.request.POST.get(_get_resolution_input_name(field_ref)) for field_ref in field_refs}
        return {field_ref: choice == "mine" for field_ref, choice in choices.items() if choice in ("mine", "theirs")}


def _get_resolution_input_name(field_ref: FieldRef) -> str:
    return "/".join(field_ref)


class ChangeEditView(AdminView):
    """Lets the author edit a change's reason and effective time."""

    allowed_roles = REVIEWER_ROLES
    template_name = "registry/details.html"

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        change = get_object_or_404(Change, pk=kwargs["id"])
        if change.is_closed or change.author != self.person:
            return redirect(change)
        return self._render_form(change, ChangeDetailsForm(None, change))

    def post(self, request: HttpRequest, id: int) -> HttpResponse:
        change = get_object_or_404(Change, pk=id)
        form = ChangeDetailsForm(request.POST, change)
        try:
            if form.is_valid():
                edit_change_details(change, version=change.version, actor=self.person, **form.cleaned_data)
                messages.success(request, f"Saved to {change}.")
                return redirect(change)
        except ProblemError as problem:
            form.add_error(None, str(problem))
        return self._render_form(change, form)

    def _render_form(self, change: Change, form: ChangeDetailsForm) -> HttpResponse:
        return self.render_to_response(self.get_context_data(title=f"Edit {change}", change=change, form=form))
