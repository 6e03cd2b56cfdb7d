"""The timeline of a change, built from its reviews and audit events, which are both sealed."""

from datetime import datetime
from typing import NamedTuple

from portal.models import AuditEvent
from registry import actions
from registry.models import Change, Review, ReviewOutcome
from registry.services import get_valid_approvers

# Approvals, declines, withdrawals and comments are read from `Review` rows instead of audit events.
_ACTION_LABELS = {
    actions.CHANGE_PROPOSED.name: "opened",
    actions.CHANGE_EDITED.name: "edited",
    actions.CHANGE_SCHEDULED.name: "scheduled",
    actions.CHANGE_REOPENED.name: "reopened",
}


class TimelineEvent(NamedTuple):
    at: datetime
    actor: str
    action: str
    version: int | None = None
    text: str = ""
    effective_at: str | None = None
    void_reason: str = ""  # why an approval does not count


def build_change_timeline(change: Change) -> list[TimelineEvent]:
    """Return the events of `change`, oldest first. An edit includes the reason only if it modified it."""
    valid_approvers = get_valid_approvers(change) if change.is_open else None
    events = [_build_review_event(review, change, valid_approvers) for review in change.reviews.all()]
    reason = None
    for audit_event in AuditEvent.objects.filter(target=str(change), action__in=_ACTION_LABELS).order_by("id"):
        details = audit_event.details
        text = details.get("why", "")
        if details.get("reason", reason) != reason:
            text = reason = details["reason"]
        action = _ACTION_LABELS[audit_event.action]
        events.append(
            TimelineEvent(
                audit_event.at, audit_event.actor, action, details.get("version"), text, details.get("effective_at")
            )
        )
    return sorted(events, key=lambda event: (event.at, event.action != "opened"))


def _build_review_event(review: Review, change: Change, valid_approvers: list[str] | None) -> TimelineEvent:
    """Build the event for `review`. `valid_approvers` is None unless the change is open."""
    void_reason = ""
    if review.decision == ReviewOutcome.APPROVED:
        if review.version != change.version:
            void_reason = "edited since"
        elif valid_approvers is not None and review.reviewer not in valid_approvers:
            void_reason = "no longer a reviewer"
    return TimelineEvent(
        review.at, review.reviewer, review.decision, review.version, review.comment, void_reason=void_reason
    )
