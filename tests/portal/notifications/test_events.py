"""Which subscriptions receive each event type, and how events are deduplicated."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import transaction

from figures import events, jobs
from figures.integrity.seals import seal_pending_rows
from portal import clock
from portal.accounts.services import update_service
from portal.audit.services import OPERATOR_ACTOR
from portal.models import Delivery
from portal.notifications.delivery import deliver_notifications
from portal.notifications.services import update_subscription
from registry.jobs import publish_scheduled_changes
from registry.models import Change
from registry.services import add_change_comment
from tests.factories import FAILING_GUARD, make_figure, make_proven_figure
from tests.support.actors import make_service
from tests.support.queries import capture_queries

REJECTED_FIGURE = make_figure(basis__method="unregistered-method", usd=Decimal("7391.55"), reference="<!channel>")
METHOD_ID = make_figure()["basis"]["method"]


@pytest.fixture(autouse=True)
def disable_sealing_alert(monkeypatch):
    """Suppress `sealing.behind`, which would otherwise fire because no sealing job runs in these tests."""
    monkeypatch.setattr(events, "STARTUP_GRACE_DEADLINE", float("inf"))


def collect_events(subscription):
    """Run the jobs that detect events, and return the `(type, data)` of each of the subscription's deliveries."""
    jobs.run_indexing()
    jobs.run_event_checks()
    return [(delivery.type, delivery.data) for delivery in subscription.deliveries.order_by("id")]


def advance_time(**duration):
    return clock.freeze_time(clock.now() + timedelta(**duration))


def test_repeated_rejections_produce_one_signed_message_per_code(actors, subscribe, receiver):
    update_service(actors.router.account, owner="Routing team", actor=OPERATOR_ACTOR)
    subscription = subscribe()
    for _ in range(3):
        actors.router.post(
            "figures/batch", [REJECTED_FIGURE] * 50 + [make_figure(), make_figure(guards=[FAILING_GUARD])]
        )
        collect_events(subscription)
    deliver_notifications()
    messages = [request.verify_signature(subscription.secret) for request in receiver.received]
    [message] = [message for message in messages if message["data"]["code"] == "method_unregistered"]
    assert len({message["data"]["code"] for message in messages}) == len(messages)
    sample_id = message["data"].pop("sample")
    assert actors.router.get(f"submissions/{sample_id}").body["errors"][0]["code"] == "method_unregistered"
    assert message.keys() == {"type", "timestamp", "data"}
    assert message["type"] == "rejections.started"
    assert message["data"] == {
        "service": "router",
        "owner": "Routing team",
        "code": "method_unregistered",
        "url": f"http://testserver/admin/submissions/{sample_id}/",
    }
    assert b"7391" not in b"".join(request.body for request in receiver.received)
    assert "router (owner: Routing team)" in Delivery.objects.first().sentence


@pytest.mark.parametrize("first_hour", [0, 23.5])
def test_rejections_started_repeats_only_after_24_hours_without_rejections(actors, subscribe, first_hour):
    subscription = subscribe(service=actors.router)
    start = clock.get_day_start(clock.get_current_date()) + timedelta(days=1, hours=first_hour)
    event_counts = []
    for hours in (0, 23.9, 47.8, 71.7, 95.8, 96, 300):
        with clock.freeze_time(start + timedelta(hours=hours)):
            actors.router.send(REJECTED_FIGURE)
            actors.cache.send(REJECTED_FIGURE)
            event_counts.append(len(collect_events(subscription)))
    assert event_counts == [1, 1, 1, 1, 2, 2, 3]


def test_late_commit_is_published_unless_it_duplicates_an_event(actors, subscribe):
    subscription = subscribe()
    with advance_time(minutes=10):
        actors.router.send(REJECTED_FIGURE)
        assert len(collect_events(subscription)) == 1
    actors.router.send(REJECTED_FIGURE)
    actors.cache.send(REJECTED_FIGURE)
    with advance_time(minutes=11):
        assert [data["service"] for _, data in collect_events(subscription)] == ["router", "cache"]


def test_immediately_corrected_rejection_is_published(actors, subscribe):
    subscription = subscribe()
    actors.router.post("figures/batch", [REJECTED_FIGURE, make_figure(reference=REJECTED_FIGURE["reference"])])
    assert len(collect_events(subscription)) == 1


def test_events_before_creation_or_during_pause_are_not_delivered(actors, subscribe):
    actors.router.send(REJECTED_FIGURE)
    subscription = subscribe()
    actors.router.send(REJECTED_FIGURE)
    update_subscription(subscription, {"is_active": False}, actor=OPERATOR_ACTOR)
    actors.cache.send(REJECTED_FIGURE)
    actors.author.propose(labels=[{"id": "new"}])
    update_subscription(subscription, {"is_active": True}, actor=OPERATOR_ACTOR)
    assert collect_events(subscription) == []


def test_throttling_is_published_once_per_hour(actors, subscribe):
    throttled_service = make_service("limited", figures_per_minute=1)
    subscription = subscribe(service=throttled_service)
    other_subscription = subscribe(service=actors.cache)
    event_counts = []
    for minutes in (1, 3, 59, 62):
        with advance_time(minutes=minutes):
            assert [throttled_service.post("figures", make_figure()).status_code for _ in range(2)] == [201, 429]
            event_counts.append(len(collect_events(subscription)))
    assert event_counts == [1, 1, 1, 2]
    assert collect_events(other_subscription) == []
    assert collect_events(subscription)[0] == (
        "service.throttled",
        {"service": "limited", "owner": "", "figures_per_minute": 1},
    )
    assert "Reached its rate limit</" in actors.admin.admin_client.get(subscription.deliveries.first().link).text


def test_sealing_lag_is_published_once_per_hour(actors, subscribe, monkeypatch):
    monkeypatch.setattr(events, "STARTUP_GRACE_DEADLINE", 0)
    seal_pending_rows()
    global_subscription = subscribe()
    router_subscription = subscribe(service=actors.router)
    event_counts = []
    for minutes in (0, 2, 30, 63):
        with advance_time(minutes=minutes):
            event_counts.append(len(collect_events(global_subscription)))
    seal_pending_rows()
    with advance_time(hours=3):
        assert [name for name, _ in collect_events(global_subscription)] == ["sealing.behind"] * 2
    assert event_counts == [0, 1, 1, 2]
    assert collect_events(router_subscription) == []


def test_change_events_are_filtered_by_subscribed_types(actors, subscribe, receiver):
    global_subscription = subscribe()
    router_subscription = subscribe(service=actors.router)
    proposal_subscription = subscribe(receiver.url, "change.proposed")
    change = actors.author.propose(labels=[{"id": "first"}]).body
    actors.auditor.post(f"changes/{change['id']}/comment", {"comment": "Why?"})
    actors.reviewer.post(f"changes/{change['id']}/decline", {"version": 1, "comment": "No."})
    actors.publish(labels=[{"id": "second"}])
    assert [
        (name, data["id"], data.get("by"), data.get("revision")) for name, data in collect_events(global_subscription)
    ] == [
        ("change.proposed", 1, None, None),
        ("change.commented", 1, "auditor", None),
        ("change.declined", 1, "reviewer", None),
        ("change.proposed", 2, None, None),
        ("change.published", 2, None, 2),
    ]
    assert [name for name, _ in collect_events(proposal_subscription)] == ["change.proposed"] * 2
    assert collect_events(router_subscription) == []


def test_rolled_back_comment_is_not_published(actors, subscribe):
    actors.author.propose(labels=[{"id": "first"}])
    subscription = subscribe()
    with transaction.atomic():
        add_change_comment(Change.objects.get(), comment="Why?", actor=actors.auditor.account)
        transaction.set_rollback(True)
    assert collect_events(subscription) == []


def test_service_subscription_receives_only_its_own_impact_counts(actors, subscribe):
    unaffected_service = make_service("unaffected")
    actors.router.post("figures/batch", [make_figure()] * 3)
    actors.cache.send(make_figure())
    unaffected_service.send(make_proven_figure())
    global_subscription = subscribe()
    router_subscription = subscribe(service=actors.router)
    unaffected_subscription = subscribe(service=unaffected_service)
    proposal = {"labels": [{"id": "new"}], "methods": [{"id": METHOD_ID, "labels": ["new"]}]}
    actors.reviewer.approve(actors.author.propose(effective_at=clock.now() + timedelta(days=1), **proposal).body)
    actors.router.send(make_figure())
    with advance_time(days=2):
        publish_scheduled_changes()

    def collect_impact_counts(subscription):
        return [
            (name, data.get("newly_rejected"), data.get("newly_exposed")) for name, data in collect_events(subscription)
        ]

    assert collect_impact_counts(router_subscription) == [("change.scheduled", 3, 3), ("change.published", 4, 4)]
    assert collect_impact_counts(global_subscription)[1:] == [("change.scheduled", 4, 4), ("change.published", 5, 5)]
    assert collect_impact_counts(unaffected_subscription) == []
    assert "cache" not in router_subscription.deliveries.first().sentence


def test_service_subscription_receives_change_that_only_adds_notes(actors, subscribe):
    actors.router.send(make_figure())
    router_subscription = subscribe(service=actors.router)
    cache_subscription = subscribe(service=actors.cache)
    actors.publish(methods=[{"id": METHOD_ID, "state": "deprecated"}])
    assert [data["newly_noted"] for _, data in collect_events(router_subscription)] == [1]
    assert collect_events(cache_subscription) == []


def test_pages_show_escaped_service_owner(actors):
    update_service(actors.router.account, owner="<Routing> team", actor=OPERATOR_ACTOR)
    actors.router.post("figures/batch", [make_figure(), REJECTED_FIGURE])
    change = actors.author.propose(methods=[{"id": METHOD_ID, "state": "retired"}]).body
    for path in ("", "rejections/", "unresolved/", f"changes/{change['id']}/impact/"):
        assert "(owner: &lt;Routing&gt; team)" in actors.auditor.admin_client.get(f"/admin/{path}").text, path


def test_jobs_run_three_queries_without_subscriptions(db):
    with capture_queries() as queries:
        jobs.run_event_checks()
        deliver_notifications()
    assert len(queries) == 3, queries  # the subscriptions, the clock and the due deliveries
