"""The impact of a registry change, before and after its approval."""

from datetime import datetime, timedelta

import pytest

from figures.integrity.seals import seal_pending_rows
from portal import clock
from registry import impact
from registry.selectors import get_revision
from tests.factories import make_figure

METHOD_ID = "shadow-measured-delta-v1"


def fetch_impact(actors, change):
    return actors.auditor.get(f"changes/{change['id']}/impact").body


def test_last_seen_is_time_of_latest_affected_submission(actors):
    for days in (9, 5):
        with clock.freeze_time(clock.now() - timedelta(days)):
            latest_decision = actors.router.send(make_figure())
        seal_pending_rows()
    actors.router.send(make_figure(basis__method="linear-burn-v1"))
    [group] = fetch_impact(actors, actors.author.propose(methods=[{"id": METHOD_ID, "state": "retired"}]).body)[
        "groups"
    ]
    assert group["count"] == 2
    assert datetime.fromisoformat(group["last_seen"]) == datetime.fromisoformat(latest_decision["received_at"])


def test_deprecation_counts_newly_noted_figures(actors):
    actors.router.post("figures/batch", [make_figure(), make_figure(), make_figure(approximations=[])])
    change = actors.author.propose(labels=[{"id": "fixed_usage", "state": "deprecated"}]).body
    result = fetch_impact(actors, change)
    assert result["newly_noted"] == 2
    assert result["newly_rejected"] == 0
    assert result["groups"] == []
    [group] = result["noted_groups"]
    assert group["service"] == "router"
    assert group["code"] == "deprecated"
    assert group["field"] == "/approximations/*"


@pytest.fixture
def approval(actors):
    """Approve a change that rejects one stored figure, then send three more. Yield the change and its impact.

    The clock is advanced past the impact's period.
    """
    actors.router.send(make_figure())
    change = actors.author.propose(methods=[{"id": METHOD_ID, "state": "retired"}]).body
    approved_impact = fetch_impact(actors, change)
    actors.reviewer.approve(change)
    actors.router.post("figures/batch", [make_figure()] * 3)
    with clock.freeze_time(clock.now() + timedelta(60)):
        yield change, approved_impact


def test_approved_change_returns_impact_stored_at_approval(actors, approval):
    change, approved_impact = approval
    assert fetch_impact(actors, change) == approved_impact


def test_impact_before_revision_equals_impact_at_approval(approval):
    """Older approvals have no stored impact, so theirs is computed this way."""
    _, approved_impact = approval
    previous, revision = get_revision(1), get_revision(2)
    recomputed = impact.traffic_provider.compute_impact(previous.snapshot, revision.snapshot, 30, before=revision)
    assert recomputed.submissions == approved_impact["submissions"] == 1
    assert recomputed.newly_rejected == approved_impact["newly_rejected"] == 1


def test_scheduled_change_has_both_approved_and_live_impact(actors):
    effective_at = clock.now() + timedelta(1)
    change = actors.author.propose(methods=[{"id": METHOD_ID, "state": "retired"}], effective_at=effective_at).body
    actors.reviewer.approve(change)
    actors.router.send(make_figure())
    assert fetch_impact(actors, change)["newly_rejected"] == 0
    response = actors.auditor.admin_client.get(f"/admin/changes/{change['id']}/impact/?live")
    assert response.context["impact"].newly_rejected == 1
