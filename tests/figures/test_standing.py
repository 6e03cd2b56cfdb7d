"""Standing: supersession, retraction and the index queue, tested through the API."""

import time
from collections import Counter
from datetime import datetime, timedelta
from hashlib import sha256
from itertools import product
from random import Random
from types import SimpleNamespace
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from figures import indexing
from figures.indexing import STATUSES_BY_STANDING, process_index_queue
from figures.intake import throttling
from figures.integrity.seals import seal_pending_rows
from figures.integrity.verification import verify_history
from figures.models import Retraction
from figures.selectors.counts import aggregate_counts, count_submissions
from figures.selectors.filters import SubmissionFilter
from figures.selectors.submissions import list_submissions
from portal import clock, timeouts
from tests.factories import FAILING_GUARD, make_figure, make_proven_figure
from tests.support.databases import rollback_changes
from tests.support.gateway import run_concurrently
from tests.support.replay import fetch_all_submissions, replay_standings

FIGURE_BY_OUTCOME = {
    "accepted": make_figure(),
    "blocked": make_figure(guards=[FAILING_GUARD]),
    "rejected": make_figure(usd="x"),
}


def send_attempts(sender, *outcomes, reference="r"):
    """Send one batch with a figure for each of `outcomes`, and return the submission ids."""
    figures = [FIGURE_BY_OUTCOME[outcome] | {"reference": reference} for outcome in outcomes]
    return [decision["id"] for decision in sender.post("figures/batch", figures).body["results"]]


def post_retraction(client, *ids):
    return client.post("retractions", {"ids": ids, "reason": "A pricing bug."})


def get_standings(client, ids):
    return [client.get(f"submissions/{id}").body["standing"] for id in ids]


ATTEMPTS = st.tuples(st.sampled_from(list(FIGURE_BY_OUTCOME)), st.sampled_from(["a", "b", None]))
STEPS = st.one_of(
    st.tuples(st.just("send"), st.booleans(), st.lists(ATTEMPTS, min_size=1, max_size=4), st.integers(0, 3)),
    st.tuples(st.just("retract"), st.booleans(), st.integers(0, 30)),
    st.tuples(st.sampled_from(["index", "seal"])),
)


@settings(max_examples=settings().max_examples // 4)
@given(st.lists(STEPS, min_size=4, max_size=12))
def test_standings_and_counts_match_replay(actors, steps):
    decisions, retracted_ids = [], set()
    with rollback_changes():
        for step in steps:
            match step:
                case "send", is_router, attempts, hours_late:
                    figures = [FIGURE_BY_OUTCOME[outcome] | {"reference": reference} for outcome, reference in attempts]
                    sender = actors.router if is_router else actors.cache
                    with clock.freeze_time(clock.now() - timedelta(hours=13 * hours_late)):
                        decisions += sender.post("figures/batch", figures).body["results"]
                case "retract", by_sender, index if decisions:
                    item = decisions[index % len(decisions)]
                    response = post_retraction(
                        getattr(actors, item["service"]) if by_sender else actors.author, item["id"]
                    )
                    assert response.body == {"retracted": int(item["id"] not in retracted_ids)}
                    retracted_ids.add(item["id"])
                case ("index",):
                    process_index_queue()
                case ("seal",):
                    seal_pending_rows()

        expected = replay_standings(decisions, retracted_ids)
        submissions = {item["id"]: item for item in fetch_all_submissions(actors.auditor)}
        assert {id: item["standing"] for id, item in submissions.items()} == expected
        for item in submissions.values():
            assert ("retraction" in item) == (item["id"] in retracted_ids)
            assert ("superseded_by" in item) == (expected[item["id"]] == "superseded")
            if successor := submissions.get(item.get("superseded_by")):
                assert replay_standings([item, successor], set())[item["id"]] == "superseded"
        for standing, filters in product(STATUSES_BY_STANDING, [{}, {"outcome": "rejected"}, {"reference": "a"}]):
            ids = [
                id
                for id, item in submissions.items()
                if item["standing"] == standing and filters.items() <= item.items()
            ]
            listed = fetch_all_submissions(actors.auditor, standing=standing, limit=5, **filters)
            assert [item["id"] for item in listed] == ids
            assert count_submissions(SubmissionFilter(standing=standing, **filters)) == len(ids)
        daily_counts = aggregate_counts(
            SubmissionFilter(standing="current", since=clock.now() - timedelta(hours=100)), "day"
        )
        expected_daily_counts = Counter(
            item["received_at"][:10] for item in submissions.values() if item["standing"] == "current"
        )
        assert {str(row.day): row.total for row in daily_counts} == expected_daily_counts
        assert list(verify_history()) == []


def test_lists_are_ordered_when_posting_lists_overlap(actors):
    random, start, decisions = Random(7), clock.now(), []
    for _ in range(12):  # The batches commit out of id order, and share some references.
        figures = [
            random.choice([*FIGURE_BY_OUTCOME.values(), make_figure()]) | {"reference": f"r{random.randrange(900)}"}
            for _ in range(random.choice([1, 30, 200]))
        ]
        with clock.freeze_time(start - timedelta(seconds=random.uniform(0, 12))):
            decisions += actors.router.post("figures/batch", figures).body["results"]
        if random.random() < 0.6:
            process_index_queue()
    retracted_ids = {decision["id"] for decision in random.sample(decisions, 50)}
    post_retraction(actors.router, *retracted_ids)
    standing_by_id = replay_standings(decisions, retracted_ids)

    for standing, outcome, _ in product(STATUSES_BY_STANDING, [None, "accepted"], range(10)):
        lower_bound, upper_bound = sorted(random.sample(decisions, 2), key=lambda decision: decision["id"])
        submission_filter = SubmissionFilter(
            standing=standing, outcome=outcome, since=datetime.fromisoformat(lower_bound["received_at"])
        )
        matching = [
            decision
            for decision in decisions
            if standing_by_id[decision["id"]] == standing and outcome in (None, decision["outcome"])
        ]
        ids = sorted(
            (UUID(decision["id"]) for decision in matching if decision["received_at"] >= lower_bound["received_at"]),
            reverse=True,
        )
        before, limit = UUID(upper_bound["id"]), random.choice([1, 3, 70, 1000])
        expected_page = [id for id in ids if id < before][:limit]
        assert [row.id for row in list_submissions(submission_filter, before, limit)] == expected_page
        assert sorted(submission_filter.get_matching_rows().values_list("id", flat=True), reverse=True) == ids
    assert list(verify_history()) == []


def test_later_attempt_supersedes_but_rejection_supersedes_only_rejections(actors):
    ids = send_attempts(actors.router, "accepted", "rejected", "accepted") + send_attempts(
        actors.router, "rejected", "rejected"
    )
    send_attempts(actors.cache, "accepted")
    assert get_standings(actors.router, ids) == ["superseded", "superseded", "current", "superseded", "current"]
    superseded_by = [actors.router.get(f"submissions/{ids[index]}").body["superseded_by"] for index in (0, 1, 3)]
    assert superseded_by == [ids[2], ids[2], ids[4]]
    send_attempts(actors.router, "blocked")
    assert set(get_standings(actors.router, ids)) == {"superseded"}


@pytest.mark.parametrize("query", ["exposed=true", "standing=current&resolution=mended"])
def test_reference_with_unsatisfiable_filter_returns_empty_list(actors, query):
    send_attempts(actors.router, "accepted")
    assert actors.router.get(f"submissions?reference=r&{query}").body["results"] == []
    assert actors.auditor.admin_client.get(f"/admin/submissions/?reference=r&{query}").status_code == 200


def test_intake_response_omits_standing(actors):
    assert "standing" not in actors.router.send(make_figure())


def test_retraction_counts_each_submission_once(actors):
    [id] = send_attempts(actors.router, "accepted")
    assert post_retraction(actors.router, id, id).body == {"retracted": 1}
    assert post_retraction(actors.admin, id).body == {"retracted": 0}


def test_submission_shows_actor_and_reason_of_first_retraction(actors):
    [id] = send_attempts(actors.router, "accepted")
    post_retraction(actors.router, id)
    post_retraction(actors.admin, id)
    retraction = actors.router.get(f"submissions/{id}").body["retraction"]
    assert retraction["by"] == "router"
    assert retraction["reason"] == "A pricing bug."


def test_retraction_does_not_restore_superseded_attempt(actors):
    ids = send_attempts(actors.router, "accepted", "accepted")
    post_retraction(actors.router, ids[1])
    assert get_standings(actors.router, ids) == ["superseded", "retracted"]
    assert get_standings(actors.router, ids + send_attempts(actors.router, "accepted")) == [
        "superseded",
        "retracted",
        "current",
    ]


@pytest.mark.parametrize("invalid_id", ["other service", "01a2d698-1b0d-705f-ab54-f98fab793000", "7", None])
def test_retraction_with_invalid_id_retracts_nothing(actors, invalid_id):
    [own_id], [other_id] = send_attempts(actors.router, "accepted"), send_attempts(actors.cache, "accepted")
    response = post_retraction(actors.router, own_id, other_id if invalid_id == "other service" else invalid_id)
    assert response.status_code == 422
    assert [error["pointer"] for error in response.body["errors"]] == ["/ids/1"]
    assert get_standings(actors.auditor, [own_id, other_id]) == ["current"] * 2


def test_service_feed_lists_own_retraction_after_decision(actors):
    [own_id], [other_id] = send_attempts(actors.router, "accepted"), send_attempts(actors.cache, "rejected")
    assert post_retraction(actors.author, own_id, other_id).body == {"retracted": 2}
    seal_pending_rows()
    entries = [entry for entry in actors.router.get("feed").body["results"] if entry["type"] != "revision"]
    assert [entry["type"] for entry in entries] == ["decision", "retraction"]
    assert entries[1]["data"] == {"ids": [own_id], **actors.router.get(f"submissions/{own_id}").body["retraction"]}
    assert {entry["type"] for entry in actors.reader.get("feed").body["results"]} == {
        "revision",
        "decision",
        "retraction",
    }


@pytest.mark.django_db(transaction=True)
def test_concurrent_retractions_create_one_retraction(actors):
    ids = send_attempts(actors.router, *["accepted"] * 50, reference=None)
    responses = run_concurrently(
        lambda: post_retraction(actors.router, *ids), lambda: post_retraction(actors.author, *ids)
    )
    assert sorted(response.body["retracted"] for response in responses) == [0, 50]
    assert Retraction.objects.count() == 1


def test_corrected_attempt_clears_exposure(actors):
    def fetch_exposed_submissions():
        return fetch_all_submissions(actors.auditor, exposed="true", standing="current")

    actors.router.post("figures/batch", [make_proven_figure(reference="r")] * 3)
    change = actors.author.propose(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}]).body
    assert actors.auditor.get(f"changes/{change['id']}/impact").body["newly_exposed"] == 1
    actors.reviewer.approve(change, rejects=3)
    assert len(fetch_exposed_submissions()) == 1
    actors.router.send(make_proven_figure(reference="r", verdict="ESTIMATED"))
    assert fetch_exposed_submissions() == []


def test_reads_return_503_until_index_backlog_is_processed(actors, monkeypatch):
    monkeypatch.setattr(indexing, "MAX_INDEX_BATCH_ROWS", 1)
    monkeypatch.setattr(timeouts, "INDEXING", 0)
    for _ in range(3):
        actors.router.send(make_figure())
    assert actors.router.get("submissions").body["code"] == "catching_up"
    assert actors.auditor.admin_client.get("/admin/").status_code == 503
    assert len(actors.router.get("submissions").body["results"]) == 3


@pytest.fixture
def post_with_lag(actors, monkeypatch):
    """Queue one submission, and return a function that posts `lag_seconds` later and returns the throttling delays."""
    delays = []
    monkeypatch.setattr(throttling, "LAG_POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(throttling, "time", SimpleNamespace(monotonic=time.monotonic, sleep=delays.append))
    start = clock.now()

    def post_batch(lag_seconds, sender=actors.router, path="figures/batch", key=""):
        delays.clear()
        with clock.freeze_time(start + timedelta(seconds=lag_seconds)):
            sender.post(path, [make_figure()], idempotency_key=key)
        return list(delays)

    assert post_batch(0) == []
    return post_batch


def test_batch_is_not_delayed_by_short_indexing_lag(post_with_lag):
    assert post_with_lag(3) == []


@pytest.mark.parametrize("lag_seconds", [5, 3600])
def test_batch_is_delayed_at_most_one_second_by_long_indexing_lag(post_with_lag, lag_seconds):
    [delay] = post_with_lag(lag_seconds)
    assert 0 < delay <= 1


def test_single_figure_is_not_delayed(post_with_lag):
    assert post_with_lag(5, path="figures") == []


def test_forbidden_batch_is_not_delayed(actors, post_with_lag):
    assert post_with_lag(5, sender=actors.auditor) == []


def test_replayed_batch_is_not_delayed(post_with_lag):
    assert len(post_with_lag(5, key="k")) == 1
    assert post_with_lag(5, key="k") == []


def test_batch_is_not_delayed_after_queue_is_processed(post_with_lag):
    assert len(post_with_lag(5)) == 1
    process_index_queue()
    assert post_with_lag(6) == []


def test_sample_is_determined_by_seed_and_ids(actors):
    ids = send_attempts(actors.router, *["accepted"] * 40, "rejected", reference=None)[:40]
    expected_ids = sorted(ids, key=lambda id: sha256(f"Q4 é {id}".encode()).digest())[:7]
    page = actors.auditor.get("submissions?outcome=accepted&seed=Q4%20%C3%A9&limit=7").body
    assert [submission["id"] for submission in page["results"]] == sorted(expected_ids, reverse=True)
    assert page["next"] is None
