"""A scheduled change is published exactly once, by any running node."""

from datetime import UTC, datetime, timedelta

from tests.support.processes import SHARED_KEY_SETTINGS, Node, wait_until

PUBLISHED_CHANGES_SQL = """
    SELECT (details->>'change')::int FROM portal_auditevent WHERE action = 'revision.published' ORDER BY id
"""


def test_scheduled_changes_are_published_once_on_two_nodes_and_in_order_after_downtime(node, tmp_path):
    author_key, reviewer_key = (
        node.run_checked("create_user", name, "--role", "maintainer", "--token") for name in "ab"
    )

    def schedule_change(label, days):
        proposal = {"revision": 1, "reason": "A test.", "labels": [{"id": label}]}
        proposal["effective_at"] = (datetime.now(UTC) + timedelta(days)).isoformat()
        change_id = node.make_api_client(author_key).post("changes", json=proposal).json()["id"]
        approval = node.make_api_client(reviewer_key).post(f"changes/{change_id}/approve", json={"version": 1})
        assert approval.json()["state"] == "scheduled"
        return change_id

    def advance_time(days):
        """Move the scheduled times back by `days`. Sleeping instead would be flaky on a loaded machine."""
        effective_at = f"effective_at - interval '{days} days'"
        node.query(f"UPDATE registry_change SET effective_at = {effective_at} WHERE state = 'scheduled' RETURNING id")

    def wait_for_publications(count):
        wait_until(lambda: len(node.query(PUBLISHED_CHANGES_SQL)) >= count)
        return [change_id for (change_id,) in node.query(PUBLISHED_CHANGES_SQL)]

    with Node(tmp_path / "other", DATABASE_URL=node.environment["DATABASE_URL"], **SHARED_KEY_SETTINGS) as other_node:
        for launched_node in [node.launch("--workers", 1), other_node.launch("--workers", 1)]:
            launched_node.wait_until_ready()
        last_id, next_to_last_id = schedule_change("last", 4), schedule_change("next-to-last", 3)
        first_ids = [schedule_change(f"label-{number}", 1) for number in range(4)]
        with node.connect_database() as database, database.transaction():
            # Hold the lock until both nodes wait for it, so that both see the changes as due.
            database.execute("SELECT pg_advisory_xact_lock(hashtext('figure-portal'), 2)")
            advance_time(2)
            lock_waiters_sql = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 2 AND NOT granted"
            wait_until(lambda: len(node.query(lock_waiters_sql)) == 2)
        assert wait_for_publications(4) == first_ids
        node.kill()

    advance_time(3)
    node.start("--workers", 1)
    assert wait_for_publications(6) == [*first_ids, next_to_last_id, last_id]
    assert "job failed" not in node.read_log() + other_node.read_log()
    assert "whole" in node.run_checked("verify")
