"""The feed: ordering, paging, access and cursors."""

from datetime import timedelta

import pytest

from figures.api.views import integrity
from figures.integrity.log import get_log_size
from figures.integrity.seals import seal_pending_rows
from portal import clock
from portal.utils import pagination
from tests.factories import make_figure
from tests.support.databases import rollback_changes


def read_feed(client, cursor=None, limit=1000):
    """Return every entry after `cursor`, and the cursor that follows the last one."""
    entries = []
    while True:
        page = client.get(f"feed?limit={limit}" + (f"&after={cursor}" if cursor else "")).body
        assert len(page["results"]) <= limit
        entries, cursor = entries + page["results"], page["cursor"]
        if not page["more"]:
            return entries, cursor


def get_entry_data(entries, entry_type):
    return [entry["data"] for entry in entries if entry["type"] == entry_type]


@pytest.fixture
def decisions(actors):
    """Return the decisions of two services, sealed in three batches that each include a new revision."""
    results = []
    for index in range(3):
        results += actors.router.post("figures/batch", [make_figure(), make_figure(usd="x")] * 2).body["results"]
        results.append(actors.cache.send(make_figure()))
        actors.publish(labels=[{"id": f"label-{index}"}])
        seal_pending_rows()
    return results


@pytest.mark.parametrize("limit", [1, 4, 1000])
def test_feed_returns_each_entry_once_in_order(actors, decisions, limit):
    entries, _ = read_feed(actors.auditor, limit=limit)
    assert [entry["index"] for entry in entries] == list(range(get_log_size()))
    assert get_entry_data(entries, "decision") == decisions
    assert [data["number"] for data in get_entry_data(entries, "revision")] == [1, 2, 3, 4]
    assert get_entry_data(entries, "revision")[-1]["registries"] == actors.auditor.get("registry").body
    assert [data["reviewer"] for data in get_entry_data(entries, "review")] == ["reviewer"] * 3
    assert get_entry_data(entries, "audit")[0]["action"] == "service.created"


def test_cursor_at_end_of_feed_returns_no_entries(actors, decisions):
    _, cursor = read_feed(actors.auditor)
    entries, next_cursor = read_feed(actors.auditor, cursor)
    assert entries == []
    assert next_cursor == cursor


@pytest.mark.parametrize("max_scan_entries", [2, 1000])
def test_service_reads_only_own_decisions_and_revisions(actors, decisions, monkeypatch, max_scan_entries):
    monkeypatch.setattr(integrity, "MAX_FEED_SCAN_ENTRIES", max_scan_entries)
    entries, _ = read_feed(actors.cache, limit=2)
    all_entries, _ = read_feed(actors.auditor)
    assert entries == [
        entry for entry in all_entries if entry["type"] == "revision" or entry["data"].get("service") == "cache"
    ]


def test_empty_feed_returns_usable_cursor(actors):
    entries, cursor = read_feed(actors.router)
    decision = actors.router.send(make_figure())
    seal_pending_rows()
    assert entries == []
    assert get_entry_data(read_feed(actors.router, cursor)[0], "decision") == [decision]


def test_late_commit_appears_after_cursor(actors, decisions):
    _, cursor = read_feed(actors.router)
    with clock.freeze_time(clock.now() - timedelta(hours=1)):
        late_decision = actors.router.send(make_figure())
    seal_pending_rows()
    assert get_entry_data(read_feed(actors.router, cursor)[0], "decision") == [late_decision]


def test_page_ends_at_max_page_bytes(actors, decisions, monkeypatch):
    monkeypatch.setattr(pagination, "MAX_PAGE_BYTES", 1)
    assert len(get_entry_data(actors.auditor.get("feed").body["results"], "decision")) == 1
    assert get_entry_data(read_feed(actors.auditor)[0], "decision") == decisions


def test_cursor_from_replaced_history_returns_409(actors, decisions):
    _, valid_cursor = read_feed(actors.router)
    with rollback_changes():
        actors.router.send(make_figure())
        seal_pending_rows()
        _, stale_cursor = read_feed(actors.router)
    assert actors.router.get(f"feed?after={stale_cursor}").body["code"] == "history_changed"
    actors.router.post("figures/batch", [make_figure()] * 3)
    seal_pending_rows()
    assert actors.router.get(f"feed?after={stale_cursor}").status_code == 409
    assert len(read_feed(actors.router, valid_cursor)[0]) == 3


def test_malformed_cursor_returns_invalid_query(actors):
    assert actors.router.get("feed?after=7").body["code"] == "invalid_query"
