"""The admin pages for entries, changes and revisions."""

from datetime import UTC, datetime
from functools import partial

import pytest

from registry.diffs import FieldDiff
from registry.models import Change, Label
from registry.selectors import get_current_snapshot
from tests.factories import INITIAL_SNAPSHOT, make_figure

METHOD_ID = "evidence-scoped-v1"
GUARD_FORM_PATH = "guard/retry-inflation/change/"


def open_entry_form(actor, path):
    """Load an entry's form, and return a function that submits it with the given field values."""
    url = f"/admin/registry/{path}"
    return partial(submit_form, actor, url, actor.admin_client.get(url).context["form"])


def submit_form(actor, url, form, **field_values):
    """POST the values of `form` with `field_values` overriding them. Like a browser, omit unchecked boxes."""
    values = {field.name: field.value() for field in form} | {"reason": "A test."} | field_values
    return actor.admin_client.post(url, {name: value for name, value in values.items() if value not in (None, False)})


def save_entry(actor, path, **field_values):
    return open_entry_form(actor, path)(**field_values)


def post_action(actor, change, path="", **values):
    """POST the change's review form with its current version and revision, and follow redirects."""
    change.refresh_from_db()
    hidden_values = {"version": change.version, "revision": get_current_snapshot().revision}
    return actor.admin_client.post(f"/admin/changes/{change.pk}/{path}", hidden_values | values, follow=True)


def create_change(actors, **entries):
    return Change.objects.get(pk=actors.author.propose(**entries).body["id"])


def get_timeline(actor, change):
    events = actor.admin_client.get(change.get_absolute_url()).context["events"]
    return [(event.actor, event.action, event.text) for event in events]


def test_new_label_and_its_method_are_saved_to_one_change(actors):
    save_entry(actors.author, "label/add/", id="sampled", description="Rows were sampled.")
    change = Change.objects.get()
    assert not Label.objects.filter(id="sampled").exists()

    path, labels = "method/evidence-scoped-v1/change/", ["fixed_usage", "sampled"]
    assert "not registered" in save_entry(actors.author, path, labels=labels).context["form"].errors["labels"][0]
    save_entry(actors.author, path, labels=labels, change=change.pk, reason="")
    save_entry(actors.author, f"label/sampled/change/?change={change.pk}", description="Reworded.", reason="")
    assert "Published as revision 2" in post_action(actors.reviewer, change, "approve/").text
    assert get_current_snapshot().methods["evidence-scoped-v1"].labels == tuple(labels)
    assert Label.objects.get(id="sampled").description == "Reworded."
    assert "sampled" in actors.auditor.admin_client.get(f"/admin/registry/{path}").text


@pytest.mark.parametrize("keep_sentence", [True, False])
def test_keep_sentence_controls_acceptance_of_old_sentence(actors, keep_sentence):
    save_entry(
        actors.author,
        "baseline/measured-current/change/",
        sentence="vs now",
        **({} if keep_sentence else {"keep_sentence": False}),
    )
    post_action(actors.reviewer, Change.objects.get(), "approve/")
    assert actors.router.send(make_figure())["outcome"] == ("accepted" if keep_sentence else "rejected")


def test_unchecked_keep_sentence_persists_in_draft(actors):
    save_entry(actors.author, "baseline/measured-current/change/", sentence="vs now")
    path = f"baseline/measured-current/change/?change={Change.objects.get().pk}"
    save_entry(actors.author, path, keep_sentence=False)
    save_entry(actors.author, path, sentence="vs today")
    assert Change.objects.get().proposal == {"baselines": [{"id": "measured-current", "sentence": "vs today"}]}


def test_form_proposes_only_edited_fields(actors):
    actors.publish(
        baselines=[{"id": "odd", "description": "a\nb", "sentence": "vs odd"}],
        descriptors=[{"id": "retry-inflation", "method": "linear-burn-v1", "guards": ["retry-inflation"]}],
    )
    save_entry(actors.author, "baseline/odd/change/", description="a\r\nb", state="deprecated")
    change = Change.objects.get(state="open")
    save_entry(actors.author, "descriptor/retry-inflation/change/", state="deprecated", change=change.pk)
    change.refresh_from_db()
    assert [[field.field for field in entry.fields] for entry in change.diff] == [["state"], ["state"]]


def test_saving_to_draft_merges_draft_and_published_edits(actors):
    path = f"method/{METHOD_ID}/change/"
    save_entry(actors.author, path, labels=["fixed_usage", "same_segment"], reason="First.")
    change = Change.objects.get()
    save_entry(actors.author, path, labels=["fixed_usage", "fixed_window"], change=change.pk, reason="Second.")
    actors.publish(methods=[{"id": METHOD_ID, "labels": ["fingerprint_approximated"]}])
    save_entry(actors.author, "guard/add/", id="new", change=change.pk, reason="Second.")
    assert "Published" in post_action(actors.reviewer, change, "approve/").text
    assert set(get_current_snapshot().methods[METHOD_ID].labels) == {
        "fingerprint_approximated",
        "same_segment",
        "fixed_window",
    }
    assert change.reason == "First.\nSecond."


@pytest.mark.parametrize(
    ("path", "field_values", "field"),
    [
        ("method/shadow-grade-wilson-v1/change/", {"proven_capable": True}, "proven_capable"),
        ("method/linear-burn-v1/change/", {"simulation": True}, "simulation"),
        ("label/fixed_usage/change/", {"state": "retired"}, "state"),
        ("baseline/add/", {"id": "new", "sentence": INITIAL_SNAPSHOT.baselines["prior-choice"].sentence}, "sentence"),
        ("guard/add/", {"id": "Not An Id"}, "id"),
        ("guard/add/", {"id": "retry-inflation"}, "id"),
        ("guard/add/", {"id": "new", "reason": ""}, "reason"),
        ("method/quality-calibrated-delta-v1/change/", {}, "__all__"),
    ],
)
def test_invalid_value_is_reported_on_its_field(actors, path, field_values, field):
    assert list(save_entry(actors.author, path, **field_values).context["form"].errors) == [field]
    assert not Change.objects.exists()


def test_stale_form_keeps_concurrently_published_edit(actors):
    submit_stale_form = open_entry_form(actors.author, GUARD_FORM_PATH)
    actors.publish(guards=[{"id": "retry-inflation", "description": "Newer."}])
    submit_stale_form(state="deprecated")
    assert Change.objects.get(state="open").proposal == {"guards": [{"id": "retry-inflation", "state": "deprecated"}]}


def test_edit_conflict_names_author_and_resolves_on_resubmit(actors):
    submit_stale_form = open_entry_form(actors.admin, GUARD_FORM_PATH)
    actors.publish(guards=[{"id": "retry-inflation", "description": "Theirs.", "state": "deprecated"}])
    form = submit_stale_form(description="Mine.").context["form"]
    assert "In revision 2, author changed this to “Theirs.”" in form.errors["description"][0]
    assert form["description"].value() == "Mine."
    assert form["state"].value() == "deprecated"
    submit_form(actors.admin, f"/admin/registry/{GUARD_FORM_PATH}", form)
    assert Change.objects.get(state="open").proposal == {"guards": [{"id": "retry-inflation", "description": "Mine."}]}


@pytest.mark.parametrize("path", [GUARD_FORM_PATH, "guard/new/change/"])
def test_concurrent_forms_on_one_draft_are_merged(actors, path):
    change = create_change(actors, guards=[{"id": path.split("/")[1], "description": "Draft."}])
    submit_first, submit_second, submit_third = (
        open_entry_form(actors.author, f"{path}?change={change.pk}") for _ in range(3)
    )
    submit_first(description="First.")
    submit_second(state="deprecated")
    assert "meanwhile set this to “First.”" in submit_third(description="Third.").text
    change.refresh_from_db()
    assert change.proposal["guards"][0].items() >= {"description": "First.", "state": "deprecated"}.items()


def test_form_for_withdrawn_draft_keeps_input(actors):
    change = create_change(actors, guards=[{"id": "new"}])
    path = f"guard/new/change/?change={change.pk}"
    submit_stale_form = open_entry_form(actors.author, path)
    post_action(actors.author, change, action="withdraw")
    form = submit_stale_form(description="Typed.").context["form"]
    assert list(form.errors) == ["change"]
    submit_form(actors.author, f"/admin/registry/{path}", form, change="")
    assert Change.objects.get(state="open").proposal["guards"][0]["description"] == "Typed."


def test_resubmitted_stale_rewording_keeps_both_former_sentences(actors):
    path, original_sentence = (
        "baseline/measured-current/change/",
        INITIAL_SNAPSHOT.baselines["measured-current"].sentence,
    )
    submit_description, submit_rewording = open_entry_form(actors.author, path), open_entry_form(actors.author, path)
    actors.publish(
        baselines=[{"id": "measured-current", "sentence": "vs theirs", "former_sentences": [original_sentence]}]
    )
    submit_description(description="Only this.")
    assert Change.objects.first().proposal == {"baselines": [{"id": "measured-current", "description": "Only this."}]}
    submit_form(actors.author, f"/admin/registry/{path}", submit_rewording(sentence="vs mine").context["form"])
    [entry] = Change.objects.first().proposal["baselines"]
    assert entry["sentence"] == "vs mine"
    assert entry["former_sentences"] == [original_sentence, "vs theirs"]


def test_saving_unchanged_draft_keeps_version(actors):
    change = create_change(actors, guards=[{"id": "retry-inflation", "state": "deprecated"}])
    save_entry(actors.author, f"{GUARD_FORM_PATH}?change={change.pk}", reason="")
    assert Change.objects.get().version == 1


def test_concurrent_edits_of_reason_and_effective_time_are_merged(actors):
    change = create_change(actors, guards=[{"id": "new"}], effective_at="2999-01-01T00:00:30Z")
    url = f"/admin/changes/{change.pk}/edit/"
    form = actors.author.admin_client.get(url).context["form"]
    submit_tab = partial(submit_form, actors.author, url, form, effective_at="2999-01-01T00:00")
    submit_tab(reason="Better.")
    assert Change.objects.get().effective_at.second == 30
    submit_tab(effective_at="2999-02-01T09:00")
    assert "to 2999-02-01 09:00 UTC. Save again" in submit_tab(effective_at="").text
    change.refresh_from_db()
    assert change.reason == "Better."
    assert change.effective_at == datetime(2999, 2, 1, 9, tzinfo=UTC)
    assert "Only its author" in submit_form(actors.reviewer, url, form).text


def test_admin_cannot_delete_entry(actors):
    response = actors.admin.admin_client.post("/admin/registry/guard/retry-inflation/delete/", {"post": "yes"})
    assert response.status_code == 403


def test_auditor_cannot_edit_or_add_entry(actors):
    assert actors.auditor.admin_client.post(f"/admin/registry/{GUARD_FORM_PATH}", {}).status_code == 403
    assert actors.auditor.admin_client.get("/admin/registry/guard/add/").status_code == 403


def test_auditor_sees_read_only_entry(actors):
    response = actors.auditor.admin_client.get(f"/admin/registry/method/{METHOD_ID}/change/")
    assert f"<h2><code>{METHOD_ID}</code></h2>" in response.text
    assert "needs fixed_usage" in response.text


@pytest.mark.parametrize(
    ("path", "is_expected"),
    [("descriptor/", True), ("descriptor/add/", True), ("guard/", False), ("guard/add/", False)],
)
def test_only_descriptor_pages_define_descriptor(actors, path, is_expected):
    response = actors.author.admin_client.get(f"/admin/registry/{path}")
    assert ("<dfn>descriptor</dfn>" in response.text) is is_expected


def test_impact_panel_defines_exposed(actors):
    change = create_change(actors, guards=[{"id": "new"}])
    assert "<dfn>exposed</dfn>" in actors.author.admin_client.get(f"/admin/changes/{change.pk}/impact/").text


def test_approval_that_rejects_figures_requires_confirmed_count(actors):
    actors.router.post("figures/batch", [make_figure()] * 3)
    save_entry(actors.author, "method/shadow-measured-delta-v1/change/", state="retired")
    change = Change.objects.get()
    assert "would have rejected 3 figures" in post_action(actors.reviewer, change, "approve/").text
    assert "someone else must approve" in post_action(actors.author, change, "approve/", rejects=3).text
    assert "Only maintainers" in post_action(actors.auditor, change, "approve/", rejects=3).text
    actors.router.send(make_figure())
    response = post_action(actors.reviewer, change, "approve/", rejects=3, comment="Typed once.")
    assert response.redirect_chain == [(f"/admin/changes/{change.pk}/approve/?version=1", 302)]
    assert "has grown" in response.text
    assert "rejected 4 figures" in response.text
    assert "Typed once." in response.text
    assert "a later date" in response.text
    assert get_current_snapshot().revision == 1
    assert "Published" in post_action(actors.reviewer, change, "approve/", rejects=4).text
    assert "already published" in actors.reviewer.admin_client.get(response.redirect_chain[0][0], follow=True).text


@pytest.mark.parametrize("query", ["", "?version=2"])
def test_confirmation_page_redirects_without_current_version(actors, query):
    change = create_change(actors, guards=[{"id": "new"}])
    response = actors.reviewer.admin_client.get(f"/admin/changes/{change.pk}/approve/{query}")
    assert response.url == change.get_absolute_url()


def test_stale_change_is_flagged_and_can_be_rebased(actors):
    actors.author.propose(guards=[{"id": "retry-inflation", "state": "deprecated"}, {"id": "extra"}])
    change = Change.objects.get()
    actors.publish(guards=[{"id": "retry-inflation", "description": "Newer."}])
    assert "This change is stale" in actors.reviewer.admin_client.get(change.get_absolute_url()).text
    assert ">stale<" in actors.reviewer.admin_client.get("/admin/changes/").text
    post_action(actors.author, change, action="drop guards/extra")
    assert "stale" not in post_action(actors.author, change, action="update").text
    post_action(actors.reviewer, change, "approve/")
    guards = get_current_snapshot().guards
    assert guards["retry-inflation"].state == "deprecated"
    assert guards["retry-inflation"].description == "Newer."
    assert "extra" not in guards


def test_author_resolves_conflicts_on_change_page(actors):
    change = create_change(actors, guards=[{"id": "retry-inflation", "description": "Mine.", "state": "deprecated"}])
    actors.publish(guards=[{"id": "retry-inflation", "description": "Theirs.", "state": "retired"}])
    assert "As author published it in revision 2" in actors.author.admin_client.get(change.get_absolute_url()).text
    assert (
        actors.author.admin_client.get(f"/admin/registry/{GUARD_FORM_PATH}?change={change.pk}").url
        == change.get_absolute_url()
    )
    choices = {"guards/retry-inflation/description": "mine", "guards/retry-inflation/state": "theirs"}
    assert "can&#x27;t be merged" in post_action(actors.author, change, action="update").text
    assert "published meanwhile" in post_action(actors.author, change, action="update", revision=1, **choices).text
    post_action(actors.author, change, action="update", comment="Resolved.", **choices)
    assert Change.objects.get(pk=change.pk).proposal == {"guards": [{"id": "retry-inflation", "description": "Mine."}]}
    assert get_timeline(actors.auditor, change)[1:] == [("author", "edited", ""), ("author", "commented", "Resolved.")]


def test_violations_from_later_revision_are_fixed_one_entry_at_a_time(actors):
    label = "fingerprint_approximated"
    methods = [
        {"id": name, "labels": [*INITIAL_SNAPSHOT.methods[name].labels, label]}
        for name in (METHOD_ID, "shadow-measured-delta-v1")
    ]
    change = create_change(actors, methods=[method | {"description": "Mine."} for method in methods])
    actors.publish(labels=[{"id": label, "state": "retired"}], methods=[{"id": METHOD_ID, "state": "deprecated"}])
    for method in methods:
        assert "depend on the retired label" in post_action(actors.reviewer, change, "approve/").text
        response = save_entry(
            actors.author, f"method/{method['id']}/change/?change={change.pk}", labels=method["labels"][:-1]
        )
        assert response.status_code == 302
    assert "Published" in post_action(actors.reviewer, change, "approve/").text


def test_decline_requires_comment_and_appears_in_timeline(actors):
    change = create_change(actors, guards=[{"id": "new", "description": "Long."}])
    post_action(actors.auditor, change, action="comment", comment="Why?")
    assert "State why you decline" in post_action(actors.reviewer, change, action="decline").text
    post_action(actors.reviewer, change, action="decline", comment="Too long.")
    assert get_timeline(actors.auditor, change) == [
        ("author", "opened", "A test."),
        ("auditor", "commented", "Why?"),
        ("reviewer", "declined", "Too long."),
    ]


def test_author_revises_declined_change_into_one_copy(actors):
    change = create_change(actors, guards=[{"id": "new", "description": "Long."}])
    post_action(actors.reviewer, change, action="decline", comment="Too long.")
    assert "Only its author" in post_action(actors.reviewer, change, action="revise").text
    post_action(actors.author, change, action="revise")
    post_action(actors.author, change, action="revise")
    revised_change = Change.objects.get(state="open")
    assert revised_change.revises == change
    assert revised_change.proposal == change.proposal
    assert revised_change.reason == change.reason


def test_comment_is_restored_after_failed_action(actors):
    change = create_change(actors, guards=[{"id": "new"}])
    post_action(actors.author, change, action="withdraw")
    assert (
        ">Typed with care.</textarea>"
        in post_action(actors.reviewer, change, "approve/", comment="Typed with care.").text
    )
    assert "></textarea>" in post_action(actors.reviewer, change, action="comment", comment="Typed with care.").text
    assert get_timeline(actors.auditor, change)[-1] == ("reviewer", "commented", "Typed with care.")


def test_revert_keeps_later_revisions(actors):
    actors.publish(labels=[{"id": "bad"}], methods=[{"id": METHOD_ID, "labels": ["fixed_usage", "bad"]}])
    actors.publish(methods=[{"id": METHOD_ID, "labels": ["fixed_usage", "bad", "same_segment"]}])
    assert "Undo this revision" in actors.author.admin_client.get("/admin/revisions/3/").text
    assert "Undo this revision" not in actors.author.admin_client.get("/admin/revisions/1/").text
    actors.author.admin_client.post("/admin/revisions/2/", {"action": "undo", "reason": "A mistake."})
    assert Change.objects.get(state="open").proposal == {
        "methods": [{"id": METHOD_ID, "labels": ["fixed_usage", "same_segment"]}],
        "labels": [{"id": "bad", "state": "retired"}],
    }


@pytest.mark.parametrize(("before", "after", "expected_action"), [(1, 2, "added"), (2, 1, "removed")])
def test_revisions_are_compared_in_either_direction(actors, before, after, expected_action):
    actors.publish(guards=[{"id": "extra"}])
    response = actors.auditor.admin_client.get("/admin/revisions/compare/", {"before": before, "after": after})
    [entry_diff] = response.context["diff"]
    assert entry_diff.id == "extra"
    assert entry_diff.action == expected_action


def test_only_reviewer_role_proposes_rollback(actors):
    actors.publish(guards=[{"id": "extra"}])
    actors.auditor.admin_client.post("/admin/revisions/1/", {"reason": "Not permitted."})
    actors.author.admin_client.post("/admin/revisions/1/", {"reason": "A mistake."})
    assert Change.objects.get(state="open").proposal == {"guards": [{"id": "extra", "state": "retired"}]}


def test_word_diff_marks_removed_and_added_words():
    assert FieldDiff("sentence", "vs the old tier", "vs the new tier").get_word_diff() == [
        ("same", "vs the "),
        ("removed", "old"),
        ("added", "new"),
        ("same", " tier"),
    ]
