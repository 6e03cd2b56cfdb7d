"""State transitions of a change, shared by the admin pages, the API and the commands.

Each transition writes its audit event in the same transaction, and raises `ProblemError` if `actor` lacks permission or
a precondition fails. Transitions of an existing change take `PUBLISH_LOCK` and reload the row, so use the returned
instance. `version` is the version that the caller last read: a mismatch is a 409, and None skips the check.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction

from portal import clock
from portal.audit.services import Actor, record_audit_event
from portal.db.sql import AdvisoryLock
from portal.http.problems import ErrorItem, ProblemError
from portal.models import Person
from portal.roles import REVIEWER_ROLES, STAFF_ROLES
from registry import actions
from registry.blockers import find_blocked_changes, find_revision_conflict, find_schedule_conflict
from registry.conflicts import build_merge_conflict_error, rebase_proposal
from registry.diffs import diff_snapshots
from registry.events import (
    notify_change_commented,
    notify_change_declined,
    notify_change_proposed,
    notify_change_published,
    notify_change_scheduled,
)
from registry.impact import confirm_impact
from registry.invariants import FieldRef
from registry.models import ENTRY_MODELS, Change, ChangeState, ReviewOutcome, Revision
from registry.proposals import (
    Proposal,
    apply_proposal,
    build_proposal,
    clean_proposal,
    find_proposal_errors,
    find_proposal_violations,
    normalize_proposal,
    remove_proposal_entry,
    upsert_proposal_entry,
)
from registry.selectors import get_current_snapshot, get_revision, get_scheduled_changes
from registry.snapshot import serialize_entry

# Serializes state transitions, because two individually valid changes can violate an invariant together.
PUBLISH_LOCK = AdvisoryLock(2)

SCHEDULER_ACTOR = "the schedule"  # Can't collide with a username or service name, which never contain spaces.

_AUDIT_ACTION_BY_OUTCOME = {
    ReviewOutcome.APPROVED: actions.CHANGE_APPROVED,
    ReviewOutcome.DECLINED: actions.CHANGE_DECLINED,
    ReviewOutcome.WITHDRAWN: actions.CHANGE_WITHDRAWN,
    ReviewOutcome.COMMENTED: actions.CHANGE_COMMENTED,
}


# Proposing


@transaction.atomic
def propose_change(
    proposal: Proposal, *, revision: int, reason: str, effective_at: datetime | None = None, actor: Person
) -> Change:
    """Open a change from `proposal`, which was written against revision number `revision`.

    The proposal is rebased onto the latest revision. Raise `ProblemError` if it conflicts, is invalid or changes
    nothing.
    """
    _require_reviewer(actor)
    return _create_change(actor, reason=reason, effective_at=effective_at, **_prepare_proposal(proposal, revision))


def propose_rollback(revision: Revision, *, reason: str, actor: Person) -> Change:
    """Open a change that reverts every revision after `revision`."""
    current = get_current_snapshot()
    proposal = build_proposal(revision.snapshot, current)
    return propose_change(proposal, revision=current.revision, reason=reason, actor=actor)


def propose_revert(revision: Revision, *, reason: str, actor: Person) -> Change:
    """Open a change that reverts only `revision`, and keeps the later revisions."""
    proposal = build_proposal(get_revision(revision.number - 1).snapshot, revision.snapshot)
    return propose_change(proposal, revision=revision.number, reason=reason, actor=actor)


@transaction.atomic
def revise_change(change: Change, *, actor: Person) -> Change:
    """Open and return a copy of a declined or withdrawn change. If a copy exists already, return that."""
    change = _lock_change(change)
    _require_author(change, actor)
    if change.state not in (ChangeState.DECLINED, ChangeState.WITHDRAWN):
        raise ProblemError(409, "change_closed", f"This change is {change.state}, not declined or withdrawn.")
    copied_fields = {name: getattr(change, name) for name in ("base", "proposal", "reason", "effective_at")}
    return Change.objects.filter(revises=change).first() or _create_change(actor, revises=change, **copied_fields)


def _create_change(author: Person, **values: Any) -> Change:
    change = Change.objects.create(author=author, **values)
    record_audit_event(actions.CHANGE_PROPOSED, change, actor=author, **_get_audit_details(change))
    notify_change_proposed(change)
    return change


# Editing


@transaction.atomic
def edit_change(
    change: Change,
    proposal: Proposal,
    *,
    revision: int,
    reason: str,
    effective_at: datetime | None = None,
    version: int | None = None,
    actor: Person,
) -> Change:
    """Replace the proposal, reason and effective time, which voids approvals. Rebase as `propose_change` does."""
    change = _lock_change_for_edit(change, version, actor)
    return _save_edit(change, reason=reason, effective_at=effective_at, **_prepare_proposal(proposal, revision))


@transaction.atomic
def edit_change_entry(
    change: Change, kind: str, values: dict[str, Any], *, revision: int, version: int, actor: Person, **details: Any
) -> Change:
    """Merge `values` into one entry of the registry `kind`, and rebase the change onto `revision`.

    `revision` must be the latest revision number. `details` are as for `edit_change_details`.
    """
    change, base = _lock_change_for_edit(change, version, actor), _require_current_revision(revision)
    merged_proposal = change.merge_onto(base.snapshot).resolve_conflicts({})
    # Violations caused by a later revision may take several edits to fix. They still block approval.
    existing_violations = find_proposal_violations(merged_proposal, base.snapshot)
    proposal = clean_proposal(
        upsert_proposal_entry(merged_proposal, kind, values), base.snapshot, ignored_violations=existing_violations
    )
    if proposal == change.proposal and not find_revision_conflict(change, base.snapshot):
        return edit_change_details(change, version=version, actor=actor, **details)
    return _save_edit(change, **_build_proposal_fields(base, proposal), **details)


@transaction.atomic
def edit_change_details(change: Change, *, version: int, actor: Person, **details: Any) -> Change:
    """Set `reason` or `effective_at` from `details`. If no value differs, the version and approvals are kept."""
    change = _lock_change_for_edit(change, version, actor)
    is_unchanged = all(getattr(change, name) == value for name, value in details.items())
    return change if is_unchanged else _save_edit(change, **details)


@transaction.atomic
def remove_change_entry(change: Change, address: str, *, version: int, actor: Person) -> Change:
    """Remove the entry at `address` from the proposal. Raise `ProblemError` if that leaves it empty or invalid."""
    change = _lock_change_for_edit(change, version, actor)
    base = change.base.snapshot
    existing_violations = find_proposal_violations(change.proposal, base)
    proposal = clean_proposal(
        remove_proposal_entry(change.proposal, address), base, ignored_violations=existing_violations
    )
    return _save_edit(change, **_build_proposal_fields(change.base, proposal))


@transaction.atomic
def rebase_change(change: Change, *, version: int | None = None, actor: Person) -> Change:
    """Rebase the change onto the latest revision. Raise `merge_conflict` if it conflicts or becomes invalid."""
    change, base = _lock_change_for_edit(change, version, actor), Revision.objects.latest()
    merged_proposal = change.merge_onto(base.snapshot).resolve_conflicts({})
    if errors := find_proposal_errors(merged_proposal, base.snapshot):
        raise build_merge_conflict_error(errors)
    return _save_edit(change, **_build_proposal_fields(base, normalize_proposal(merged_proposal, base.snapshot)))


@transaction.atomic
def resolve_change_conflicts(
    change: Change, resolutions: Mapping[FieldRef, bool], *, revision: int, version: int, actor: Person
) -> Change:
    """Rebase the change onto `revision`, which must be the latest revision number, and resolve its conflicts.

    `resolutions` is as for `MergeResult.resolve_conflicts`. The result may violate invariants, which the author then
    fixes with further edits.
    """
    change, base = _lock_change_for_edit(change, version, actor), _require_current_revision(revision)
    merged_proposal = change.merge_onto(base.snapshot).resolve_conflicts(resolutions)
    return _save_edit(change, **_build_proposal_fields(base, normalize_proposal(merged_proposal, base.snapshot)))


def _save_edit(change: Change, **values: Any) -> Change:
    """Set the model fields in `values`, reopen the change, and reopen any scheduled change that depended on it."""
    for name, value in values.items():
        setattr(change, name, value)
    _reopen_change(change)
    record_audit_event(
        actions.CHANGE_EDITED, change, actor=change.author, version=change.version, **_get_audit_details(change)
    )
    _reopen_blocked_changes()
    return change


def _reopen_change(change: Change) -> None:
    """Save the change as open with its version incremented, which voids its approvals."""
    change.state, change.approvers = ChangeState.OPEN, []
    change.version += 1
    change.save()


def _prepare_proposal(proposal: Proposal, revision: int) -> dict[str, Any]:
    """Rebase `proposal` from revision number `revision` onto the latest, and return `_build_proposal_fields`."""
    source_revision, base = Revision.objects.filter(number=revision).first(), Revision.objects.latest()
    if source_revision is None:
        error = ErrorItem("unknown_revision", "/revision", f"There is no revision {revision}.")
        raise ProblemError(
            422, "invalid_proposal", "The proposal must name the revision that it is based on.", errors=[error]
        )
    return _build_proposal_fields(base, rebase_proposal(proposal, source_revision.snapshot, base.snapshot))


def _build_proposal_fields(base: Revision, proposal: Proposal) -> dict[str, Any]:
    """Return the `base` and `proposal` fields for a `Change`. Raise `no_change` if `proposal` is empty."""
    if not proposal:
        error = ErrorItem("no_change", "", f"Revision {base.number} already has these values.")
        raise ProblemError(422, "no_change", "This changes nothing.", errors=[error])
    return {"base": base, "proposal": proposal}


def _get_audit_details(change: Change) -> dict[str, Any]:
    details = {"reason": change.reason, "proposal": change.proposal, "effective_at": change.effective_at}
    return {name: value for name, value in details.items() if value}


# Reviewing


@transaction.atomic
def add_change_comment(change: Change, *, comment: str, actor: Person) -> Change:
    """Add a comment to a change in any state. This takes no lock, and does not affect approvals."""
    if not actor.has_any_role(STAFF_ROLES):
        raise ProblemError(403, "forbidden", "Only maintainers, admins and auditors can comment on a change.")
    _require_comment(comment, "Enter the text of the comment.")
    _record_review(change, ReviewOutcome.COMMENTED, comment, actor)
    notify_change_commented(change, comment, actor)
    return change


@transaction.atomic
def approve_change(change: Change, *, version: int, comment: str = "", rejects: int = 0, actor: Person) -> Change:
    """Record an approval. The final one publishes the change, or schedules it if `effective_at` is in the future.

    `rejects` is the `newly_rejected` count that the reviewer confirmed (see `confirm_impact`). A repeated approval that
    is not final records only its comment.
    """
    change = _lock_change(change)
    check_change_approvable(change, actor, version)
    impact = confirm_impact(change, rejects)
    previous_approvers = get_valid_approvers(change)
    all_approvers = list(dict.fromkeys([*previous_approvers, actor.username]))
    is_final_approval = actor == change.author or len(all_approvers) >= settings.REQUIRED_APPROVALS
    if is_final_approval or actor.username not in previous_approvers:
        _record_review(change, ReviewOutcome.APPROVED, comment, actor, impact=msgspec.to_builtins(impact))
    elif comment:
        add_change_comment(change, comment=comment, actor=actor)
    if is_final_approval:
        change.approvers = [name for name in all_approvers if name != change.author.username]
        if change.is_future_dated:
            _schedule_change(change, actor)
        else:
            _publish_change(change, actor)
    return change


@transaction.atomic
def decline_change(change: Change, *, version: int | None = None, comment: str = "", actor: Person) -> Change:
    """Close another person's open or scheduled change as declined. `comment` must not be empty."""
    change = _lock_change(change)
    _require_reviewer(actor)
    if actor == change.author:
        raise ProblemError(403, "own_change", "This is your own change: withdraw it instead.")
    _require_upcoming(change, version)
    _require_comment(comment, "State why you decline the change, so that its author can revise it.")
    notify_change_declined(change, comment, actor)
    return _close_change(change, ReviewOutcome.DECLINED, comment, actor)


@transaction.atomic
def withdraw_change(change: Change, *, version: int | None = None, comment: str = "", actor: Person) -> Change:
    """Close the actor's own open or scheduled change as withdrawn."""
    return _close_change(_lock_change_for_edit(change, version, actor), ReviewOutcome.WITHDRAWN, comment, actor)


def get_valid_approvers(change: Change) -> list[str]:
    """Return the usernames that approved the current version and still have a reviewer role, in approval order."""
    reviews = change.reviews.filter(version=change.version, decision=ReviewOutcome.APPROVED)
    usernames = list(dict.fromkeys(reviews.values_list("reviewer", flat=True)))
    current_reviewers = {
        person.username
        for person in Person.objects.filter(username__in=usernames)
        if person.has_any_role(REVIEWER_ROLES)
    }
    return [name for name in usernames if name in current_reviewers]


def is_sole_reviewer(person: Person) -> bool:
    """Return whether no other person has ever had a reviewer role, in which case `person` may self-approve."""
    return not Person.objects.filter(has_been_reviewer=True).exclude(pk=person.pk).exists()


def check_change_approvable(change: Change, actor: Person, version: int | None = None) -> None:
    """Raise `ProblemError` unless `actor` can approve `change` now. This takes no lock, and ignores the impact."""
    _require_reviewer(actor)
    if actor == change.author and not is_sole_reviewer(actor):
        raise ProblemError(403, "own_change", "You wrote this change, so someone else must approve it.")
    _require_upcoming(change, version)
    if not change.is_open:
        raise ProblemError(409, "change_closed", "This change is already approved and scheduled.")
    current = get_current_snapshot()
    if problem := find_revision_conflict(change, current) or find_schedule_conflict(change, current):
        raise problem


def _close_change(change: Change, outcome: ReviewOutcome, comment: str, actor: Person) -> Change:
    _record_review(change, outcome, comment, actor)
    change.state = ChangeState(outcome.value)
    change.save()
    _reopen_blocked_changes()
    return change


def _record_review(change: Change, outcome: ReviewOutcome, comment: str, actor: Person, impact: Any = None) -> None:
    change.reviews.create(
        version=change.version, reviewer=actor.username, decision=outcome, comment=comment, impact=impact
    )
    record_audit_event(_AUDIT_ACTION_BY_OUTCOME[outcome], change, actor=actor, version=change.version, comment=comment)


# Publishing


def has_due_changes() -> bool:
    return get_scheduled_changes().filter(effective_at__lte=clock.now()).exists()


@transaction.atomic
def publish_next_due_change() -> None:
    """Publish the first scheduled change if it is due.

    Every node calls this. `PUBLISH_LOCK` ensures that only one of them publishes each change.
    """
    PUBLISH_LOCK.acquire()
    _reopen_blocked_changes()
    if (change := get_scheduled_changes().first()) and not change.is_future_dated:
        _publish_change(change, SCHEDULER_ACTOR)


def create_next_revision(change: Change, *, actor: Actor) -> Revision:
    """Apply `change` to the entry rows, and create the next revision.

    The caller must hold `PUBLISH_LOCK` and have validated the change against the current revision.
    """
    before = get_current_snapshot()
    after = replace(apply_proposal(change.proposal, before), revision=before.revision + 1)
    entry_diffs = diff_snapshots(before, after)
    for entry in entry_diffs:
        model = ENTRY_MODELS[entry.kind]
        values = serialize_entry(after.get_entries(entry.kind)[entry.id])
        model(**{model._meta.get_field(name).attname: value for name, value in values.items()}).save()  # type: ignore[union-attr]
    revision = Revision.objects.create(
        number=after.revision,
        document=after.to_document(),
        touched=[entry.address for entry in entry_diffs],
        author=change.author.username,
        approvers=change.approvers,
        reason=change.reason,
        unreviewed=not change.approvers,
    )
    record_audit_event(actions.REVISION_PUBLISHED, revision, actor=actor, change=change.pk, approvers=change.approvers)
    return revision


def _schedule_change(change: Change, actor: Actor) -> None:
    change.state = ChangeState.SCHEDULED
    change.save()
    record_audit_event(
        actions.CHANGE_SCHEDULED, change, actor=actor, effective_at=change.effective_at, approvers=change.approvers
    )
    notify_change_scheduled(change)


def _publish_change(change: Change, actor: Actor) -> None:
    notify_change_published(change)
    change.published_revision = create_next_revision(change, actor=actor)
    change.state = ChangeState.PUBLISHED
    change.save()


def _reopen_blocked_changes() -> None:
    """Reopen each scheduled change that is no longer publishable, as when one that it depends on is withdrawn."""
    for change, problem in find_blocked_changes(get_scheduled_changes(), get_current_snapshot()):
        _reopen_change(change)
        record_audit_event(
            actions.CHANGE_REOPENED, change, actor=SCHEDULER_ACTOR, version=change.version, why=str(problem)
        )


# Locks and preconditions


def _lock_change(change: Change) -> Change:
    """Acquire `PUBLISH_LOCK` and the row lock, and return a fresh instance of `change`."""
    PUBLISH_LOCK.acquire()
    return Change.objects.select_for_update(no_key=True).get(pk=change.pk)


def _lock_change_for_edit(change: Change, version: int | None, actor: Person) -> Change:
    change = _lock_change(change)
    _require_author(change, actor)
    _require_upcoming(change, version)
    return change


def _require_current_revision(revision: int) -> Revision:
    """Return the latest revision. Raise `stale_change` unless its number is `revision`."""
    if (latest := Revision.objects.latest()).number != revision:
        raise ProblemError(
            409, "stale_change", f"Revision {latest.number} was published meanwhile. Reload the page, and try again."
        )
    return latest


def _require_reviewer(actor: Person) -> None:
    if not actor.has_any_role(REVIEWER_ROLES):
        raise ProblemError(403, "forbidden", "Only maintainers and admins propose and review changes.")


def _require_author(change: Change, actor: Person) -> None:
    _require_reviewer(actor)
    if actor != change.author:
        raise ProblemError(403, "not_author", f"Only its author, {change.author}, can edit or withdraw this change.")


def _require_upcoming(change: Change, version: int | None) -> None:
    """Raise a 409 problem if `change` is closed, or if `version` is neither None nor its current version."""
    if change.is_closed:
        raise ProblemError(409, "change_closed", f"This change is already {change.state}.")
    if version not in (None, change.version):
        detail = f"This change was edited: it is at version {change.version}, not {version}. Read it again."
        raise ProblemError(409, "version_mismatch", detail)


def _require_comment(comment: str, issue: str) -> None:
    if not comment:
        raise ProblemError(
            422, "invalid_body", "A comment is required.", errors=[ErrorItem("field_required", "/comment", issue)]
        )
