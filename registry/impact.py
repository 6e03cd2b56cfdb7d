"""The impact of a change on stored submissions, computed by a `TrafficProvider` that another app registers."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, Protocol
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from portal import clock
from portal.http.messages import RawResponse
from portal.http.problems import ProblemBody, ProblemError
from portal.utils import exactjson
from registry.models import Change, ChangeState, Review, ReviewOutcome, Revision
from registry.selectors import get_current_snapshot, get_revision
from registry.snapshot import Snapshot

DEFAULT_IMPACT_DAYS = 30
SUGGESTED_NOTICE_PERIOD = timedelta(days=7)

type ImpactEffect = Literal["newly_rejected", "newly_accepted", "newly_noted"]


class ImpactGroup(Struct):
    effect: ImpactEffect
    service: str
    code: str
    field: str
    count: int
    last_seen: Annotated[datetime, Meta(tz=True, description="When the group's newest submission was received.")]
    samples: list[UUID]


class Impact(Struct):
    """The effect that a change would have had on past submissions."""

    days: int
    submissions: int
    newly_rejected: int
    newly_accepted: int
    newly_noted: Annotated[int, Meta(description="Submissions that would still pass, with a new note.")]
    newly_exposed: Annotated[int, Meta(description="Figures that stand today and would become exposed.")]
    exposed_samples: list[UUID]
    groups: list[ImpactGroup]
    noted_groups: list[ImpactGroup]
    not_judged: Annotated[
        int,
        Meta(
            description="Rejections stored with too little detail to re-validate. "
            "If there are any, `newly_accepted` is a lower bound."
        ),
    ] = 0


class TrafficProvider(Protocol):
    """Access to stored submissions, implemented by the app that stores them."""

    def compute_impact(
        self,
        current: Snapshot,
        proposed: Snapshot,
        days: int,
        *,
        service: str | None = None,
        before: Revision | None = None,
    ) -> Impact:
        """Compare results under `current` and `proposed`, for today and the previous `days` whole UTC days.

        `service` limits it to that service's submissions. With `before`, compute it as of just before that revision was
        published.
        """

    def get_submission_list_url(self, **filters: object) -> str:
        """Return the URL of the submission list, filtered by `entry` address or by `revision` number."""

    def get_submission_url(self, id: UUID) -> str: ...


# Assigned at startup. Read it as `impact.traffic_provider`, because a `from` import may run before that.
traffic_provider: TrafficProvider


def register_traffic_provider(provider: TrafficProvider) -> None:
    global traffic_provider
    traffic_provider = provider


class ApprovalProblem(ProblemBody):
    newly_rejected: int | None = None


class ConfirmationRequiredError(ProblemError):
    """A 409 problem that asks the reviewer to confirm `newly_rejected`, which its body includes."""

    def __init__(self, newly_rejected: int) -> None:
        detail = (
            f"This change would have rejected {newly_rejected:,} of the figures that pass today. "
            "Review its impact, and send that count as `rejects`."
        )
        super().__init__(409, "confirmation_required", detail)
        self.newly_rejected = newly_rejected

    def to_response(self, request_id: str) -> RawResponse:
        response = super().to_response(request_id)
        response.body = exactjson.merge_json_objects(
            response.body, exactjson.encode({"newly_rejected": self.newly_rejected})
        )
        return response


def compute_live_impact(change: Change, days: int = DEFAULT_IMPACT_DAYS, *, service: str | None = None) -> Impact:
    """Compute the impact of applying `change` to the current revision, optionally for one `service` name."""
    current = get_current_snapshot()
    return traffic_provider.compute_impact(current, change.apply_to(current), days, service=service)


def confirm_impact(change: Change, rejects: int) -> Impact:
    """Return the live impact, after checking it against `rejects`, the count that the reviewer confirmed.

    Raise `ConfirmationRequiredError` if `newly_rejected` exceeds `rejects` by more than 10%. The tolerance allows for
    submissions that arrive during the review.
    """
    impact = compute_live_impact(change)
    if impact.newly_rejected * 10 > rejects * 11:
        raise ConfirmationRequiredError(impact.newly_rejected)
    return impact


def get_final_approval(change: Change) -> Review | None:
    """Return the approval that scheduled or published `change`, or None in any other state."""
    if change.state not in (ChangeState.SCHEDULED, ChangeState.PUBLISHED):
        return None
    return change.reviews.filter(decision=ReviewOutcome.APPROVED).last()


def get_change_impact(change: Change, days: int = DEFAULT_IMPACT_DAYS) -> Impact:
    """Return the impact as of the final approval if there is one, else the live impact.

    `days` does not apply to an impact that was stored with the approval.
    """
    if (approval := get_final_approval(change)) and approval.impact:
        return msgspec.convert(approval.impact, Impact)
    if revision := change.published_revision:
        # Approvals from earlier releases stored no impact. Recompute it from the submissions before the revision.
        previous_snapshot = get_revision(revision.number - 1).snapshot
        return traffic_provider.compute_impact(previous_snapshot, revision.snapshot, days, before=revision)
    return compute_live_impact(change, days)


def suggest_effective_time(change: Change, impact: Impact) -> datetime | None:
    """Return a suggested `effective_at` if `change` would reject figures without notice, else None."""
    if change.is_open and impact.newly_rejected and not change.is_future_dated:
        return (clock.now() + SUGGESTED_NOTICE_PERIOD).replace(minute=0, second=0, microsecond=0)
    return None
