"""The read API for stored submissions: filters, the summary, exposure and impact."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import product
from random import Random
from unittest.mock import ANY
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from figures.integrity.seals import seal_pending_rows
from portal import clock
from tests.benchmarks.traffic import generate_figure
from tests.factories import (
    EXTENSION_PROPOSAL,
    FAILING_GUARD,
    OMIT,
    make_figure,
    make_proven_figure,
    make_unprovable_figure,
)
from tests.support import strategies
from tests.support.databases import rollback_changes
from tests.support.replay import fetch_all_submissions

START_TIME = datetime(2026, 12, 30, 22, tzinfo=UTC)


@pytest.fixture
def decisions(actors):
    """Store three days of varied submissions, of which the later half is unsealed. Return them newest first."""
    random, results = Random(7), []
    for index in range(24):
        if index == 12:
            actors.publish(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}])
            seal_pending_rows()
        figures = [generate_figure(random, rejection_rate=0.3) for _ in range(12)]
        figures += [make_figure(guards=[FAILING_GUARD], reference="again"), make_proven_figure(), "no figure"]
        with clock.freeze_time(START_TIME + timedelta(hours=3 * index)):
            results += random.choice([actors.router, actors.cache]).post("figures/batch", figures).body["results"]
    return results[::-1]


def is_exposed(decision):
    claimed = decision["claimed"]
    return bool(decision["figure"]) and (claimed["verdict"], claimed["method"]) == (
        "PROVEN",
        "realized-counterfactual-v1",
    )


# Pairs of a query and the equivalent predicate on a decision.
FILTER_CASES = [
    ({}, lambda decision: True),
    ({"outcome": "blocked"}, lambda decision: decision["outcome"] == "blocked"),
    ({"service": "cache"}, lambda decision: decision["service"] == "cache"),
    ({"reference": "again"}, lambda decision: decision["reference"] == "again"),
    ({"code": "unknown_field"}, lambda decision: any(error["code"] == "unknown_field" for error in decision["errors"])),
    ({"rule": 2}, lambda decision: any(error["rule"] == 2 for error in decision["errors"])),
    ({"verdict": "estimated"}, lambda decision: decision["claimed"]["verdict"] == "estimated"),
    ({"method": "linear-burn-v1"}, lambda decision: decision["claimed"]["method"] == "linear-burn-v1"),
    ({"baseline": "prior-choice"}, lambda decision: decision["claimed"]["baseline"] == "prior-choice"),
    ({"revision": 2}, lambda decision: decision["revision"] == 2),
    ({"exposed": "true"}, is_exposed),
    ({"exposed": "false"}, lambda decision: not is_exposed(decision)),
    ({"since": "2027-01-01T02:00:00+01:00"}, lambda decision: decision["received_at"] >= "2027-01-01T01"),
    ({"until": "2027-01-01T04:00:00"}, lambda decision: decision["received_at"] < "2027-01-01T04"),
]


def test_filters_and_filter_pairs_paginate_exactly_the_matching_rows(actors, decisions):
    second_filters = [FILTER_CASES[index] for index in (0, 2, 12)]  # none, `service` and `since`
    for (query, predicate), (second_query, second_predicate) in product(FILTER_CASES, second_filters):
        expected_ids = [decision["id"] for decision in decisions if predicate(decision) and second_predicate(decision)]
        limit = 3 if len(expected_ids) < 30 else 70
        results = fetch_all_submissions(actors.auditor, limit=limit, **query | second_query)
        assert [decision["id"] for decision in results] == expected_ids, query | second_query
        assert expected_ids or second_query, f"No decision matches {query}, so that filter is not tested."


def test_service_reads_only_its_own_submissions(actors, decisions):
    assert {decision["service"] for decision in fetch_all_submissions(actors.router)} == {"router"}
    assert fetch_all_submissions(actors.router, service="cache") == []
    assert {row["service"] for row in actors.router.get("summary").body["outcomes"]} == {"router"}
    cache_decision = next(decision for decision in decisions if decision["service"] == "cache")
    assert actors.router.get(f"submissions/{cache_decision['id']}").status_code == 404


@pytest.mark.parametrize(
    "query",
    [
        "outcom=x",
        "outcome=x",
        "limit=1001",
        "limit=0",
        "since=soon",
        "cursor=1x",
        "rule=9",
        "rule=1&rule=2",
        "method=%00",
    ],
)
def test_invalid_query_returns_400(actors, query):
    response = actors.auditor.get(f"submissions?{query}")
    assert response.status_code == 400
    assert response["Content-Type"] == "application/problem+json"


def test_summary_equals_recount_for_any_period(actors, decisions):
    instants = ["0001-01-01T05", "2026-12-31T04", "2026-12-31T13", "2027-01-01T00", "2027-01-02T10", "9999-12-31T10"]
    for since, until in product([None, *instants], repeat=2):
        query = {name: f"{value}:00:00Z" for name, value in (("since", since), ("until", until)) if value}
        rows = [decision for decision in decisions if (since or "") <= decision["received_at"] < (until or "~")]
        summary = actors.auditor.get(f"summary?{urlencode(query)}").body
        outcomes = {(row["day"], row["service"], row["outcome"]): row["count"] for row in summary["outcomes"]}
        assert outcomes == Counter(
            (decision["received_at"][:10], decision["service"], decision["outcome"]) for decision in rows
        ), query
        assert sum(summary["totals"].values()) == len(rows)
        assert sum(row["count"] for row in summary["causes"]) == sum(len(decision["errors"]) for decision in rows)


def test_stored_decision_is_unchanged_by_later_revision(actors):
    decision = actors.router.send(make_figure())
    actors.publish(
        methods=[{"id": "shadow-measured-delta-v1", "state": "retired"}],
        baselines=[{"id": "measured-current", "sentence": "vs now"}],
    )
    assert actors.router.get(f"submissions/{decision['id']}").body == decision | {"standing": "current"}


def test_exposure_reports_cause_and_revision(actors):
    method = "realized-counterfactual-v1"
    figures = [
        make_proven_figure(),
        make_proven_figure(verdict="ESTIMATED"),
        make_unprovable_figure(basis__method=method),
    ]
    ids = [actors.router.send(figure)["id"] for figure in figures]

    def fetch_exposures():
        exposures = [actors.router.get(f"submissions/{submission_id}").body.get("exposed") for submission_id in ids]
        return [exposure and (exposure["cause"], exposure["revision"]) for exposure in exposures]

    actors.publish(methods=[{"id": method, "proven_capable": False}])
    actors.publish(methods=[{"id": method, "description": "Reworded."}])
    assert fetch_exposures() == [("method_not_proven_capable", 2), None, None]
    actors.publish(methods=[{"id": method, "proven_capable": True}])
    assert fetch_exposures() == [None, None, None]
    actors.publish(methods=[{"id": method, "labels": ["fixed_usage", "same_segment"]}])
    assert fetch_exposures() == [("label_dropped", 5), ("label_dropped", 5), None]


def test_impact_counts_only_submissions_within_its_period(actors):
    with clock.freeze_time(clock.now() - timedelta(40)):
        actors.router.send(make_figure())
    recent_decision = actors.router.send(make_figure())
    actors.cache.send(make_figure(approximations=OMIT))
    actors.cache.send(make_figure(descriptor="new", approximations=OMIT))
    change = actors.author.propose(
        methods=[{"id": "shadow-measured-delta-v1", "labels": ["fixed_usage", "same_segment"]}],
        descriptors=[{"id": "new", "method": "linear-burn-v1"}],
    ).body
    impact = actors.auditor.get(f"changes/{change['id']}/impact").body
    assert impact["submissions"] == 3
    assert impact["newly_rejected"] == 1
    assert impact["newly_accepted"] == 1
    assert impact["newly_exposed"] == 3
    assert impact["groups"][0] == {
        "effect": "newly_rejected",
        "service": "router",
        "code": "label_dropped",
        "field": "/approximations",
        "count": 1,
        "last_seen": ANY,
        "samples": [recent_decision["id"]],
    }
    assert actors.auditor.get(f"changes/{change['id']}/impact?days=60").body["newly_rejected"] == 2


@settings(max_examples=settings().max_examples // 3)
@given(
    st.lists(strategies.make_figure_strategy(), min_size=15, max_size=25), strategies.proposal_strategy, st.booleans()
)
def test_impact_equals_full_replay(actors, figures, proposal, is_sealed):
    with rollback_changes():
        actors.router.post("figures/batch", figures)
        actors.publish(**EXTENSION_PROPOSAL)  # Makes the current revision differ from the one that validated them.
        if is_sealed:
            seal_pending_rows()
        response = actors.author.propose(**proposal)
        assert response.status_code in (201, 422)
        if response.status_code == 201:
            change = response.body
            impact = actors.auditor.get(f"changes/{change['id']}/impact").body
            before, after = (
                actors.router.post(path, figures).body["results"]
                for path in ("figures/batch/check", f"figures/batch/check?change={change['id']}")
            )
            pairs = list(zip(before, after, strict=True))
            transition_counts = Counter(tuple(decision["outcome"] == "rejected" for decision in pair) for pair in pairs)
            notes = [
                [{(note["code"], note["pointer"]) for note in decision.get("notes", [])} for decision in pair]
                for pair in pairs
                if pair[0]["outcome"] != "rejected"
            ]
            assert impact["newly_noted"] == sum(bool(new - old) for old, new in notes)
            assert impact["newly_rejected"] == transition_counts[False, True]
            assert impact["newly_accepted"] == transition_counts[True, False]
            actors.reviewer.approve(change)
            assert impact["newly_exposed"] == len(
                fetch_all_submissions(actors.auditor, exposed="true", standing="current")
            )
