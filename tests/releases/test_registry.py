"""Registries from an earlier release, which violate later invariants, must still load, render and accept changes."""

import re

import pytest

from registry.api.serializers import load_registry_file


@pytest.fixture(scope="module")
def author_client(upgraded_node, recorded_release):
    return upgraded_node.make_admin_client("author", recorded_release["passwords"]["author"])


def test_every_change_revision_and_entry_page_renders(author_client):
    paths = [f"changes/{number}/{part}" for number in range(1, 8) for part in ("", "impact/")]
    paths = [f"/admin/{path}" for path in [*paths, *(f"revisions/{number}/" for number in range(1, 5))]]
    for kind in ("label", "guard", "baseline"):
        paths += re.findall(
            r'href="(/admin/registry/[^"]+/change/)"', author_client.get(f"/admin/registry/{kind}/").text
        )
    assert [path for path in paths if author_client.get(path).status_code != 200] == []
    assert "Label .." in author_client.get(next(path for path in paths if "_2E" in path)).text
    assert "<strong>reviewer</strong>" in author_client.get("/admin/changes/5/").text
    assert author_client.get("/admin/changes/").text.count(">stale<") == 1


def test_export_loads_and_proposes_no_change(upgraded_node, recorded_release, tmp_path):
    author = upgraded_node.make_api_client(recorded_release["keys"]["author"])
    export = author.get("registry")
    (tmp_path / "export.json").write_bytes(export.content)
    assert ".." in load_registry_file(str(tmp_path / "export.json")).labels
    assert author.post("changes", json=export.json() | {"reason": "None."}).json()["code"] == "no_change"


def test_legacy_approval_impact_counts_only_earlier_submissions(upgraded_node, recorded_release):
    impact = upgraded_node.make_api_client(recorded_release["keys"]["auditor"]).get("changes/3/impact").json()
    assert impact["submissions"] == len(recorded_release["payload_digests"]) - 1
    assert impact["newly_exposed"] == 2


def test_stale_change_and_legacy_entries_can_be_published(upgraded_node, recorded_release):
    author, reviewer = (
        upgraded_node.make_api_client(recorded_release["keys"][name]) for name in ("author", "reviewer")
    )

    def approve_and_assert_published(response):
        change = response.raise_for_status().json()
        approval = reviewer.post(f"changes/{change['id']}/approve", json={"version": change["version"]})
        assert approval.json()["state"] == "published"

    approve_and_assert_published(author.post("changes/2/rebase"))
    legacy_ids = {"labels": ["a", ".."], "guards": ["older"], "baselines": ["odd"]}
    description_proposal = {
        kind: [{"id": entry_id, "description": "Odd."} for entry_id in entry_ids]
        for kind, entry_ids in legacy_ids.items()
    }
    sentence_proposal = {
        "baselines": [{"id": "odd", "sentence": "vs tidy", "former_sentences": ["vs  two spaces\xa0and more "]}]
    }
    for entries in (description_proposal, sentence_proposal):
        approve_and_assert_published(author.post("changes", json={"revision": 4, "reason": "A test.", **entries}))
    upgraded_node.wait_until_sealed()
    assert "whole" in upgraded_node.run_checked("verify")
