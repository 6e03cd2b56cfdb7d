"""Checks for what blocks a change from publication: revisions published after its base, and scheduled changes."""

from collections.abc import Iterable, Iterator

from portal.http.problems import ProblemError
from registry.models import Change
from registry.proposals import apply_proposal, find_proposal_errors, get_proposal_addresses
from registry.selectors import get_scheduled_changes
from registry.snapshot import Snapshot, get_singular_name


def find_revision_conflict(change: Change, current: Snapshot) -> ProblemError | None:
    """Return a 409 problem if `change` can't be published on top of `current`, else None.

    The code is `stale_change` if one of its entries was modified after its base revision, and `invariant_broken` if the
    result would be invalid.
    """
    base = change.base.snapshot
    modified_entries = [
        f"{get_singular_name(kind)} {entry['id']}"
        for kind, entries in change.proposal.items()
        for entry in entries
        if base.get_entries(kind).get(entry["id"]) != current.get_entries(kind).get(entry["id"])
    ]
    if modified_entries:
        detail = f"This change is stale: {', '.join(modified_entries)} changed after revision {change.base_id}."
        return ProblemError(409, "stale_change", f"{detail} Its author must apply it to the current revision.")
    if errors := find_proposal_errors(change.proposal, current):
        detail = f"Applied to revision {current.revision}, this change would violate a registry invariant."
        return ProblemError(409, "invariant_broken", detail, errors=errors)
    return None


def find_blocked_changes(changes: Iterable[Change], current: Snapshot) -> Iterator[tuple[Change, ProblemError]]:
    """Simulate publishing `changes` in order on `current`, and yield each one that would fail, with its problem."""
    for change in changes:
        if problem := find_revision_conflict(change, current):
            yield change, problem
        else:
            current = apply_proposal(change.proposal, current)


def find_schedule_conflict(change: Change, current: Snapshot) -> ProblemError | None:
    """Return a 409 problem if approving `change` now would block a scheduled change or be blocked by one, else None."""
    schedule = list(get_scheduled_changes())
    earlier = [
        other
        for other in schedule
        if change.is_future_dated and (other.effective_at, other.pk) < (change.effective_at, change.pk)
    ]
    for blocked_change, problem in find_blocked_changes([*earlier, change, *schedule[len(earlier) :]], current):
        addresses = set(get_proposal_addresses(change.proposal))
        overlapping = [other for other in schedule if addresses.intersection(get_proposal_addresses(other.proposal))]
        conflicting = overlapping or (earlier if blocked_change == change else [blocked_change])
        cause = "edit the same entry" if overlapping else "would together violate a registry invariant"
        detail = (
            f"This change and the scheduled {', '.join(map(str, conflicting))} {cause}. "
            "Wait until that is published, or decline it first."
        )
        return ProblemError(409, "schedule_conflict", detail, errors=problem.errors)
    return None
