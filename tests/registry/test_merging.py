"""Three-way merges of proposals with later revisions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.conflicts import merge_proposal
from registry.invariants import FieldRef
from registry.proposals import apply_proposal
from registry.selectors import get_current_snapshot
from registry.snapshot import MAX_ENTRY_LIST_LENGTH, serialize_entry
from tests.factories import INITIAL_SNAPSHOT

METHOD_ID = "evidence-scoped-v1"
FIELD_STRATEGIES = {
    "description": st.sampled_from(["", "a", "b"]),
    "state": st.sampled_from(["active", "deprecated", "retired"]),
    "replaced_by": st.sampled_from([None, "a", "b"]),
    "proven_capable": st.booleans(),
    "labels": st.lists(st.sampled_from("abcd"), unique=True),
}
EDIT_STRATEGY = st.fixed_dictionaries({}, optional=FIELD_STRATEGIES)


def apply_edit(snapshot, edit):
    return apply_proposal({"methods": [{"id": METHOD_ID, **edit}]}, snapshot)


def build_label_proposal(*labels):
    return {"methods": [{"id": METHOD_ID, "labels": list(labels)}]}


def post_rebase(actor, change):
    return actor.post(f"changes/{change['id']}/rebase", {})


def assert_merge_conflict(response, expected_pointers):
    assert response.status_code == 409
    assert response.body["code"] == "merge_conflict"
    assert [error["pointer"] for error in response.body["errors"]] == expected_pointers


@given(EDIT_STRATEGY, EDIT_STRATEGY, EDIT_STRATEGY)
def test_merge_keeps_both_edits_or_reports_conflict(base_edit, proposed_edit, published_edit):
    base = apply_edit(INITIAL_SNAPSHOT, base_edit)
    current = apply_edit(base, published_edit)
    merge_result = merge_proposal({"methods": [{"id": METHOD_ID, **proposed_edit}]}, base, current)
    base_values, proposed_values, published_values, merged_values = (
        serialize_entry(snapshot.methods[METHOD_ID])
        for snapshot in (base, apply_edit(base, proposed_edit), current, apply_proposal(merge_result.proposal, current))
    )
    for label in "abcd":
        in_base, *in_branches = (
            label in values["labels"] for values in (base_values, proposed_values, published_values)
        )
        assert (label in merged_values["labels"]) == (all(in_branches) if in_base else any(in_branches))
    conflicting_fields = set()
    for name in FIELD_STRATEGIES.keys() - {"labels"}:
        new_values = {proposed_values[name], published_values[name]} - {base_values[name]}
        if len(new_values) == 2:
            conflicting_fields.add(name)
        else:
            assert {merged_values[name]} == (new_values or {base_values[name]})
    assert {conflict.field_ref.field for conflict in merge_result.conflicts} == conflicting_fields

    for use_proposed, chosen_values in ((True, proposed_values), (False, published_values)):
        resolved = apply_proposal(
            merge_result.resolve_conflicts({conflict.field_ref: use_proposed for conflict in merge_result.conflicts}),
            current,
        )
        assert serialize_entry(resolved.methods[METHOD_ID]) == merged_values | {
            name: chosen_values[name] for name in conflicting_fields
        }


@pytest.mark.parametrize(
    ("use_proposed", "expected_sentence", "added_former_sentences"), [(True, "vs a", ["vs b"]), (False, "vs b", [])]
)
def test_resolved_sentence_conflict_keeps_published_sentences(use_proposed, expected_sentence, added_former_sentences):
    original_sentence = INITIAL_SNAPSHOT.baselines["prior-choice"].sentence
    proposal, published_proposal = (
        {"baselines": [{"id": "prior-choice", "sentence": sentence, "former_sentences": [original_sentence]}]}
        for sentence in ("vs a", "vs b")
    )
    merge_result = merge_proposal(proposal, INITIAL_SNAPSHOT, apply_proposal(published_proposal, INITIAL_SNAPSHOT))
    resolutions = {FieldRef("baselines", "prior-choice", "sentence"): use_proposed}
    [entry] = merge_result.resolve_conflicts(resolutions)["baselines"]
    assert entry["sentence"] == expected_sentence
    assert entry["former_sentences"] == [original_sentence, *added_former_sentences]


def test_rebase_keeps_published_label_and_increments_version(actors):
    change = actors.author.propose(**build_label_proposal("fixed_usage", "same_segment")).body
    actors.publish(**build_label_proposal("fixed_usage", "fixed_window"))
    assert post_rebase(actors.reviewer, change).status_code == 403
    rebased = post_rebase(actors.author, change).body
    assert rebased["version"] == 2
    assert rebased["revision"] == 2
    actors.reviewer.approve(rebased)
    assert get_current_snapshot().methods[METHOD_ID].labels == ("fixed_usage", "fixed_window", "same_segment")


def test_conflicting_values_fail_both_rebase_and_new_proposal(actors):
    guards = [{"id": "retry-inflation", "description": "Mine."}, {"id": "new", "description": "Mine."}]
    change = actors.author.propose(guards=guards).body
    actors.publish(guards=[entry | {"description": "Theirs."} for entry in guards])
    expected_pointers = ["/guards/0/description", "/guards/1/description"]
    assert_merge_conflict(post_rebase(actors.author, change), expected_pointers)
    assert_merge_conflict(actors.author.propose(revision=1, guards=guards), expected_pointers)
    assert actors.author.get(f"changes/{change['id']}").body["version"] == 1


def test_rebase_that_violates_invariant_is_rejected(actors):
    label_ids = [f"label-{number}" for number in range(MAX_ENTRY_LIST_LENGTH + 2)]
    actors.publish(labels=[{"id": name} for name in label_ids])
    change = actors.author.propose(**build_label_proposal(*label_ids[::2])).body
    actors.publish(**build_label_proposal(*label_ids[1::2]))
    assert_merge_conflict(post_rebase(actors.author, change), ["/methods/0/labels"])


def test_outdated_export_is_rebased_when_proposed(actors):
    export = actors.author.get("registry").body
    export["labels"].append({"id": "new"})
    actors.publish(**build_label_proposal("same_segment", "fixed_usage"))
    change = actors.author.propose(**export).body
    assert change["revision"] == 2
    assert [entry["id"] for entry in change["diff"]] == ["new"]
    actors.reviewer.approve(change)
    assert actors.author.propose(**export).body["code"] == "no_change"


def test_reordered_list_is_not_a_change(actors):
    actors.publish(**build_label_proposal("fixed_usage", "same_segment"))
    assert actors.author.propose(**build_label_proposal("same_segment", "fixed_usage")).body["code"] == "no_change"
