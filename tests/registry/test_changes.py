"""The changes API: proposing, validating, reviewing and publishing."""

import pytest
from django.db import IntegrityError
from hypothesis import given
from hypothesis import strategies as st

from portal.accounts.services import update_person
from portal.audit.services import OPERATOR_ACTOR
from portal.models import AuditEvent
from portal.utils import exactjson
from registry.models import Baseline, Method, Revision
from registry.selectors import get_current_snapshot, get_revision, verify_live_entries
from registry.services import approve_change, propose_rollback
from registry.snapshot import ENTRY_TYPES
from tests.factories import INITIAL_SNAPSHOT, make_figure
from tests.support import strategies
from tests.support.actors import make_person
from tests.support.databases import rollback_changes

RETIREMENT = {"methods": [{"id": "linear-burn-v1", "state": "retired"}]}
REPLACEMENT_CHAIN = [{"id": "a", "replaced_by": "b"}, {"id": "b", "replaced_by": "c"}, {"id": "c"}]

entry_strategy = st.dictionaries(
    st.sampled_from(["id", "state", "labels", "sentence", "method", "replaced_by"]), strategies.json_strategy
)


def assert_problem(response, status, code):
    assert response.status_code == status
    assert response.body["code"] == code


def test_initial_revision_matches_packaged_file(actors, pytestconfig):
    expected = exactjson.decode((pytestconfig.rootpath / "registry/revision_1.json").read_bytes())
    assert actors.router.get("registry").body == expected


def test_registry_etag_is_valid_until_next_revision(actors):
    etag = actors.router.get("registry")["ETag"]
    assert actors.router.get("registry", if_none_match=etag).status_code == 304
    actors.publish(**RETIREMENT)
    assert actors.router.get("registry", if_none_match=etag).body["revision"] == 2


def test_earlier_revision_is_served_unchanged(actors):
    expected = actors.router.get("registry").body
    actors.publish(**RETIREMENT)
    assert actors.router.get("registry?revision=1").body == expected


def test_change_takes_effect_only_after_approval_by_another_person(actors):
    change = actors.author.propose(**RETIREMENT).body
    assert change["diff"] == [
        {
            "registry": "methods",
            "id": "linear-burn-v1",
            "action": "changed",
            "changes": [{"field": "state", "before": "active", "after": "retired"}],
        }
    ]
    assert_problem(actors.author.approve(change), 403, "own_change")
    assert actors.router.send(make_figure(basis__method="linear-burn-v1"))["outcome"] == "accepted"

    published_change = actors.admin.approve(change, comment="Fine.").body
    assert published_change["state"] == "published"
    assert published_change["published_revision"] == 2
    assert [(review["reviewer"], review["comment"]) for review in published_change["reviews"]] == [("admin", "Fine.")]
    assert actors.router.send(make_figure(basis__method="linear-burn-v1"))["outcome"] == "rejected"
    assert Method.objects.get(id="linear-burn-v1").state == "retired"
    assert_problem(actors.reviewer.approve(change), 409, "change_closed")
    actions = AuditEvent.objects.order_by("-id").values_list("action", flat=True)[:3]
    assert list(actions) == ["revision.published", "change.approved", "change.proposed"]


def test_edit_voids_approvals(actors, settings):
    settings.REQUIRED_APPROVALS = 2
    change = actors.author.propose(**RETIREMENT).body
    assert actors.reviewer.approve(change).body["state"] == "open"
    assert actors.reviewer.approve(change).body["state"] == "open"  # A repeated approval counts once.
    edit = {"revision": 1, "reason": "Other.", "labels": [{"id": "new"}]}
    assert_problem(actors.reviewer.request("PUT", f"changes/{change['id']}", edit), 403, "not_author")
    edited_change = actors.author.request("PUT", f"changes/{change['id']}", edit).body
    assert_problem(actors.admin.approve(change), 409, "version_mismatch")
    assert actors.admin.approve(edited_change).body["state"] == "open"
    assert actors.reviewer.approve(edited_change).body["state"] == "published"
    assert Revision.objects.latest().approvers == ["admin", "reviewer"]


def test_change_is_stale_only_if_its_own_entry_was_modified(actors):
    export = actors.author.get("registry").body
    export["guards"][0]["description"] = "Reworded."
    unrelated_change, stale_change = actors.author.propose(**export).body, actors.author.propose(**RETIREMENT).body
    actors.publish(methods=[{"id": "linear-burn-v1", "description": "Reworded."}])
    assert_problem(actors.reviewer.approve(stale_change), 409, "stale_change")
    assert actors.reviewer.approve(unrelated_change).body["published_revision"] == 3
    assert get_current_snapshot().methods["linear-burn-v1"].description == "Reworded."


def test_approval_fails_if_later_revision_makes_change_invalid(actors):
    label = "fingerprint_approximated"
    change = actors.author.propose(labels=[{"id": label, "state": "retired"}]).body
    actors.publish(methods=[{"id": "evidence-scoped-v1", "labels": [label]}])
    assert_problem(actors.reviewer.approve(change), 409, "invariant_broken")


@pytest.mark.parametrize(
    ("kind", "entry", "field"),
    [
        ("methods", {"id": "shadow-grade-wilson-v1", "proven_capable": True}, "proven_capable"),
        ("methods", {"id": "shadow-grade-wilson-v1", "answers": "dollars"}, "answers"),
        ("methods", {"id": "evidence-scoped-v1", "labels": []}, "labels"),
        ("methods", {"id": "evidence-scoped-v1", "simulation": False}, "simulation"),
        ("methods", {"id": "evidence-scoped-v1", "labels": ["nope"]}, "labels"),
        ("methods", {"id": "new"}, "answers"),
        ("methods", {"id": "linear-burn-v1", "proven_capable": "yes"}, "proven_capable"),
        ("labels", {"id": "new", "description": 12}, "description"),
        ("methods", {"id": "linear-burn-v1", "replaced_by": "fixed_usage"}, "replaced_by"),
        ("methods", {"id": "linear-burn-v1", "stat": "retired"}, "stat"),
        ("labels", {"id": "fixed_usage", "state": "retired"}, "state"),
        ("labels", {"id": "new", "replaced_by": "new"}, "replaced_by"),
        ("labels", {"id": "new", "description": "\0"}, "description"),
        *(("labels", {"id": entry_id}, "id") for entry_id in ("New", "new\n", " new", ".", "..", "n" * 81, "", 7)),
        *(
            ("baselines", {"id": "prior-choice", "sentence": text}, "sentence")
            for text in (" ", "vs  x", "vs x ", "vs\nx", "vs\xa0x", "vs\u200b x", "\u3164", "vs \u202ex", "cafe\u0301")
        ),
        ("baselines", {"id": "prior-choice", "former_sentences": ["vs  x"]}, "former_sentences"),
        *(
            (
                "baselines",
                {
                    "id": "confusable",
                    "sentence": INITIAL_SNAPSHOT.baselines["measured-current"].sentence.replace(*substitution),
                },
                "sentence",
            )
            for substitution in (("a", "\u0430"), ("'", "\u2019"), ("v", "\uff56"))
        ),
        (
            "baselines",
            {"id": "requested-model", "sentence": INITIAL_SNAPSHOT.baselines["prior-choice"].sentence},
            "sentence",
        ),
        ("descriptors", {"id": "new", "method": "nope"}, "method"),
        ("descriptors", {"id": "new", "method": "linear-burn-v1", "guards": ["nope"]}, "guards"),
    ],
)
def test_invalid_entry_error_points_to_field(actors, kind, entry, field):
    response = actors.author.propose(**{kind: [entry]})
    assert response.status_code == 422
    assert {error["pointer"] for error in response.body["errors"]} == {f"/{kind}/0/{field}"}


@pytest.mark.parametrize(
    ("entry", "code", "pointer"),
    [
        ({"id": "c", "replaced_by": "a"}, "replaced_in_a_circle", "/guards/0/replaced_by"),
        ({"id": "c", "state": "retired"}, "replaced_by_retired", "/guards/0/state"),
    ],
)
def test_cyclic_or_retired_replacement_is_rejected(actors, entry, code, pointer):
    actors.publish(guards=REPLACEMENT_CHAIN)
    [error] = actors.author.propose(guards=[entry]).body["errors"]
    assert error["code"] == code
    assert error["pointer"] == pointer


def test_rollback_clears_replacement_that_it_retires(actors):
    actors.publish(guards=REPLACEMENT_CHAIN)
    rollback = propose_rollback(get_revision(1), reason="A mistake.", actor=actors.author.account)
    assert rollback.proposal["guards"][0] == {"id": "a", "state": "retired", "replaced_by": None}


def test_null_clears_field(actors):
    field_values = {"replaced_by": "prior-choice", "description": "Some.", "former_sentences": ["vs old"]}
    actors.publish(
        baselines=[{"id": "new", "sentence": "vs new", **field_values}],
        descriptors=[{"id": "new", "method": "linear-burn-v1", "guards": ["retry-inflation"]}],
    )
    actors.publish(
        baselines=[{"id": "new", **dict.fromkeys(field_values)}],
        descriptors=[{"id": "new", "guards": None}],
        methods=[{"id": "evidence-scoped-v1", "labels": None, "simulation": False}],
    )
    snapshot = get_current_snapshot()
    assert [getattr(snapshot.baselines["new"], name) for name in field_values] == [None, "", ()]
    assert snapshot.descriptors["new"].guards == snapshot.methods["evidence-scoped-v1"].labels == ()


def test_unmodified_export_returns_no_change(actors):
    assert_problem(actors.author.propose(**actors.author.get("registry").body), 422, "no_change")


def test_proposal_with_unknown_revision_is_rejected(actors):
    assert_problem(actors.author.propose(revision=9, **RETIREMENT), 422, "invalid_proposal")


def test_proposal_with_duplicate_id_is_rejected(actors):
    assert_problem(actors.author.propose(labels=[{"id": "a"}, {"id": "a"}]), 422, "invalid_proposal")


@given(
    strategies.proposal_strategy
    | st.dictionaries(st.sampled_from(list(ENTRY_TYPES)), strategies.json_strategy | st.lists(entry_strategy))
)
def test_arbitrary_proposal_is_rejected_or_publishable(actors, proposal):
    with rollback_changes():
        response = actors.author.propose(**proposal)
        assert response.status_code in (201, 422)
        if response.status_code == 201:
            assert actors.reviewer.approve(response.body).body["state"] == "published"
            assert list(verify_live_entries()) == []


def test_interdependent_entries_are_published_together(actors):
    first, second = INITIAL_SNAPSHOT.baselines["prior-choice"], INITIAL_SNAPSHOT.baselines["requested-model"]
    actors.publish(
        methods=[{"id": "new", "answers": "dollars", "simulation": True, "labels": ["a"]}],
        labels=[{"id": "a", "replaced_by": "b"}, {"id": "b"}],
        baselines=[{"id": first.id, "sentence": second.sentence}, {"id": second.id, "sentence": first.sentence}],
    )
    assert list(verify_live_entries()) == []


@pytest.mark.parametrize(
    ("action", "forbidden_actor", "permitted_actor", "expected_state"),
    [("decline", "author", "reviewer", "declined"), ("withdraw", "reviewer", "author", "withdrawn")],
)
def test_only_reviewer_declines_and_only_author_withdraws(
    actors, action, forbidden_actor, permitted_actor, expected_state
):
    path = f"changes/{actors.author.propose(**RETIREMENT).body['id']}/{action}"
    assert getattr(actors, forbidden_actor).post(path, {"version": 1}).status_code == 403
    response = getattr(actors, permitted_actor).post(path, {"version": 1, "comment": "No."})
    assert response.body["state"] == expected_state


def test_change_list_is_paginated_newest_first(actors):
    older_change, newer_change = (actors.author.propose(**RETIREMENT).body for _ in range(2))
    actors.reviewer.post(f"changes/{older_change['id']}/decline", {"comment": "No."})
    actors.author.post(f"changes/{newer_change['id']}/withdraw", {})
    first_page = actors.auditor.get("changes?limit=1").body
    second_page = actors.auditor.get(first_page["next"]).body
    assert first_page["results"][0]["state"] == "withdrawn"
    assert second_page["results"][0]["state"] == "declined"


@pytest.mark.parametrize("action", ["comment", "decline"])
def test_blank_comment_is_rejected(actors, action):
    change = actors.author.propose(**RETIREMENT).body
    response = actors.admin.post(f"changes/{change['id']}/{action}", {"comment": " "})
    assert [error["pointer"] for error in response.body["errors"]] == ["/comment"]
    assert actors.admin.approve(change).body["state"] == "published"


def test_comments_are_recorded_without_affecting_approvals(actors, settings):
    settings.REQUIRED_APPROVALS = 2
    change = actors.author.propose(**RETIREMENT).body
    path = f"changes/{change['id']}"
    actors.reviewer.approve(change)
    actors.reviewer.approve(change, comment="And another thing.")
    for _ in range(2):
        assert actors.auditor.post(f"{path}/comment", {"comment": "Why?"}).body["state"] == "open"
    assert actors.admin.approve(change).body["state"] == "published"
    reviews = actors.author.post(f"{path}/comment", {"comment": "Thanks."}).body["reviews"]
    assert [review["comment"] for review in reviews if review["decision"] == "commented"] == [
        "And another thing.",
        "Why?",
        "Why?",
        "Thanks.",
    ]
    assert Revision.objects.latest().approvers == ["reviewer", "admin"]


@pytest.mark.parametrize(("roles", "is_active"), [(["auditor"], True), (["maintainer"], False)])
def test_approval_is_void_after_reviewer_loses_role(actors, settings, roles, is_active):
    settings.REQUIRED_APPROVALS = 2
    change = actors.author.propose(**RETIREMENT).body
    actors.reviewer.approve(change)
    update_person(actors.reviewer.account, roles=roles, is_active=is_active, actor=OPERATOR_ACTOR)
    assert actors.admin.approve(change).body["state"] == "open"
    assert "no longer a reviewer" in actors.admin.admin_client.get(f"/admin/changes/{change['id']}/").text
    assert make_person("third", "maintainer").approve(change).body["state"] == "published"
    assert Revision.objects.latest().approvers == ["admin", "third"]


@pytest.fixture
def approval_path(actors):
    """The approval endpoint of a change that would reject 11 figures."""
    actors.router.post("figures/batch", [make_figure(basis__method="linear-burn-v1")] * 11)
    return f"changes/{actors.author.propose(**RETIREMENT).body['id']}/approve"


@pytest.mark.parametrize("body", [{}, {"rejects": None}, {"rejects": 0}, {"rejects": 9}])
def test_approval_with_low_rejects_requires_confirmation(actors, approval_path, body):
    response = actors.reviewer.post(approval_path, {"version": 1} | body)
    assert_problem(response, 409, "confirmation_required")
    assert response.body["newly_rejected"] == 11


def test_approval_with_rejects_within_ten_percent_publishes(actors, approval_path):
    assert actors.reviewer.post(approval_path, {"version": 1, "rejects": 10}).body["state"] == "published"


def test_self_approval_is_allowed_until_second_reviewer_has_existed(server):
    first_user = make_person("founder", "admin", "maintainer", "auditor")
    make_person("auditor", "auditor")
    assert first_user.approve(first_user.propose(**RETIREMENT).body).body["state"] == "published"
    assert Revision.objects.latest().unreviewed

    second_user = make_person("second", "maintainer")
    update_person(second_user.account, roles=["auditor"], is_active=False, actor=OPERATOR_ACTOR)
    assert_problem(first_user.approve(first_user.propose(labels=[{"id": "new"}]).body), 403, "own_change")


def test_rollback_restores_values_and_retires_added_entries(actors):
    actors.publish(
        labels=[{"id": "new"}],
        methods=[{"id": "evidence-scoped-v1", "labels": ["new"], "replaced_by": "linear-burn-v1"}],
    )
    change = propose_rollback(get_revision(1), reason="A mistake.", actor=actors.author.account)
    assert get_current_snapshot().revision == 2
    approve_change(change, version=1, actor=actors.reviewer.account)
    assert get_current_snapshot().methods == INITIAL_SNAPSHOT.methods
    assert get_current_snapshot().labels["new"].is_retired


@pytest.mark.parametrize(
    "write_invalid_rows",
    [
        lambda: Method.objects.filter(answers="safety").update(proven_capable=True),
        lambda: Method.objects.filter(answers="safety").update(answers="dollars"),
        lambda: Method.objects.filter(simulation=True).update(labels=[]),
        lambda: Method.objects.filter(id="linear-burn-v1").update(id="renamed"),
        lambda: Method.objects.filter(id="linear-burn-v1").delete(),
        lambda: Baseline.objects.update(sentence="the same"),
        lambda: Baseline.objects.filter(id="prior-choice").update(sentence=" "),
    ],
)
def test_database_constraints_enforce_invariants(db, write_invalid_rows):
    with pytest.raises(IntegrityError):
        write_invalid_rows()
