"""Scheduled changes: publication, conflicts and `GET /upcoming`."""

from datetime import timedelta

import pytest

from portal import clock
from portal.accounts.services import update_person
from portal.audit.services import OPERATOR_ACTOR
from registry import jobs
from registry.models import Change, Revision
from registry.proposals import ScheduledChange
from registry.selectors import get_current_snapshot, load_schedule, verify_published_changes
from tests.factories import make_figure

RETIREMENT = {"methods": [{"id": "linear-burn-v1", "state": "retired"}]}
AFFECTED_FIGURE = make_figure(basis__method="linear-burn-v1")


def get_time_in_days(days):
    return clock.now() + timedelta(days)


def propose_and_approve(actors, days, **entries):
    """Approve a change that takes effect in `days` days, or at once if None. Return the response body."""
    change = actors.author.propose(effective_at=days and get_time_in_days(days), **entries).body
    return actors.reviewer.approve(change).body


def run_publish_job(days):
    """Run the publish job with the clock advanced by `days` days."""
    with clock.freeze_time(get_time_in_days(days)):
        jobs.publish_scheduled_changes()


def test_scheduled_change_is_published_once_with_original_approvals(actors):
    change = propose_and_approve(actors, 2, **RETIREMENT)
    assert change["state"] == "scheduled"
    assert change["published_revision"] is None
    assert actors.admin.approve(change).status_code == 409
    update_person(actors.reviewer.account, roles=["auditor"], is_active=False, actor=OPERATOR_ACTOR)
    run_publish_job(1)
    assert actors.router.send(AFFECTED_FIGURE)["outcome"] == "accepted"
    run_publish_job(3)
    run_publish_job(3)
    assert actors.router.send(AFFECTED_FIGURE)["outcome"] == "rejected"
    revision = Revision.objects.latest()
    assert revision.number == 2
    assert revision.approvers == ["reviewer"]
    assert revision.unreviewed is False
    assert list(verify_published_changes()) == []


def test_past_effective_time_publishes_on_approval(actors):
    assert propose_and_approve(actors, -1, **RETIREMENT)["state"] == "published"


@pytest.mark.parametrize("effective_at", ["soon", 7, [], "0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59-14:00"])
def test_invalid_effective_time_is_rejected(actors, effective_at):
    [error] = actors.author.propose(effective_at=effective_at, **RETIREMENT).body["errors"]
    assert error["pointer"] == "/effective_at"


@pytest.mark.parametrize(
    ("actor_name", "action", "body", "expected_state"),
    [("author", "withdraw", {}, "withdrawn"), ("admin", "decline", {"comment": "No."}, "declined")],
)
def test_closed_scheduled_change_is_not_published(actors, actor_name, action, body, expected_state):
    change = propose_and_approve(actors, 1, **RETIREMENT)
    response = getattr(actors, actor_name).post(f"changes/{change['id']}/{action}", body)
    assert response.body["state"] == expected_state
    run_publish_job(2)
    assert get_current_snapshot().revision == 1


def test_edit_reopens_scheduled_change(actors):
    change = propose_and_approve(actors, 1, **RETIREMENT)
    edit = {"revision": 1, "reason": "Later.", "effective_at": get_time_in_days(1), **RETIREMENT}
    assert actors.author.request("PUT", f"changes/{change['id']}", edit).body["state"] == "open"
    run_publish_job(2)
    assert get_current_snapshot().revision == 1


@pytest.mark.parametrize("days", [None, 1, 3])
@pytest.mark.parametrize(
    "conflicting_proposal",
    [
        {"methods": [{"id": "linear-burn-v1", "state": "deprecated"}]},
        {"descriptors": [{"id": "new", "method": "linear-burn-v1"}]},
    ],
)
def test_approval_fails_on_conflict_with_scheduled_change(actors, conflicting_proposal, days):
    change = propose_and_approve(actors, 2, **RETIREMENT)
    problem = propose_and_approve(actors, days, **conflicting_proposal)
    assert problem["status"] == 409
    assert problem["code"] == "schedule_conflict"
    assert f"change {change['id']}" in problem["detail"]
    assert propose_and_approve(actors, days, labels=[{"id": "unrelated"}])["state"] != "open"
    run_publish_job(4)
    assert get_current_snapshot().revision == 3


def test_withdrawing_dependency_reopens_scheduled_change(actors):
    actors.publish(guards=[{"id": "a"}, {"id": "b", "replaced_by": "c"}, {"id": "c"}])
    first_change, _, last_change = (
        propose_and_approve(actors, days, guards=[{"id": guard_id, "replaced_by": replacement_id}])
        for days, guard_id, replacement_id in ((1, "b", None), (2, "a", "b"), (3, "c", "a"))
    )
    actors.author.post(f"changes/{first_change['id']}/withdraw", {})
    assert list(Change.objects.values_list("state", flat=True)[:3]) == ["open", "scheduled", "withdrawn"]
    assert "form a cycle" in actors.author.admin_client.get(f"/admin/changes/{last_change['id']}/").text


def test_upcoming_lists_schedule_with_impact_on_calling_service(actors):
    actors.router.post("figures/batch", [AFFECTED_FIGURE] * 2)
    actors.cache.send(AFFECTED_FIGURE)
    open_change = actors.author.propose(guards=[{"id": "new"}], effective_at=get_time_in_days(0.5)).body
    later_change = propose_and_approve(actors, 2, **RETIREMENT)
    earlier_change = propose_and_approve(actors, 1, baselines=[{"id": "new", "sentence": "vs new"}])
    actors.router.send(AFFECTED_FIGURE)

    results = actors.router.get("upcoming").body["results"]
    assert [result["id"] for result in results] == [earlier_change["id"], later_change["id"], open_change["id"]]
    assert set(results[1]) == {"id", "state", "version", "reason", "effective_at", "diff", "impact"}
    impact = results[1]["impact"]
    assert impact["submissions"] == 3
    assert impact["newly_rejected"] == 3
    assert [group["service"] for group in impact["groups"]] == ["router"]
    assert "impact" not in actors.auditor.get("upcoming").body["results"][0]
    assert tuple(map(ScheduledChange.from_upcoming, results[:2])) == load_schedule()

    expected_snapshot = get_current_snapshot()
    for scheduled_change in load_schedule():
        expected_snapshot = scheduled_change.apply_to(expected_snapshot)
    run_publish_job(3)
    assert list(expected_snapshot.iter_entries()) == list(get_current_snapshot().iter_entries())
