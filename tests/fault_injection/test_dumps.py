"""pg_dump through PgBouncer leaks its session settings to the pooled connections."""

import subprocess
from contextlib import ExitStack

import pytest

from portal.db.programs import get_program_path
from tests.support.load import LoadGenerator
from tests.support.processes import SHARED_KEY_SETTINGS, Node, fetch_status_code
from tests.support.raw_http import VALID_FIGURE_BODY
from tests.support.servers import run_pgbouncer

PG_DUMP_STATEMENTS = {
    "search_path": "SELECT set_config('search_path', '', false)",
    "views": "SELECT set_config(name, 'view, foreign-table', false) FROM pg_settings WHERE name LIKE 'restrict_non%'",
}


@pytest.fixture
def pooled_node(tmp_path, postgres, find_program):
    with (
        run_pgbouncer(find_program("pgbouncer"), tmp_path, postgres.create_migrated_database()) as url,
        Node(tmp_path, DATABASE_URL=url, **SHARED_KEY_SETTINGS) as node,
    ):
        node.start("--workers", 1)
        node.key = node.run_checked("create_service", "router")
        yield node


def execute_on_every_pooled_connection(node, statement):
    """Hold a transaction open on each of PgBouncer's five server connections, and execute `statement` in it."""
    with ExitStack() as stack:
        for _ in range(5):
            database = stack.enter_context(node.connect_database())
            stack.enter_context(database.transaction())
            database.execute(statement)


@pytest.mark.parametrize("statement", PG_DUMP_STATEMENTS.values(), ids=PG_DUMP_STATEMENTS)
def test_leaked_pg_dump_settings_break_no_request_or_command(pooled_node, statement):
    client, password = (
        pooled_node.make_api_client(pooled_node.key),
        pooled_node.run_checked("create_user", "a", "--role", "auditor"),
    )
    checks = [
        lambda: client.post("figures", content=VALID_FIGURE_BODY).status_code == 201,
        lambda: client.post("figures", content=VALID_FIGURE_BODY).status_code == 201,  # Now its key is cached.
        lambda: len(client.get("submissions").json()["results"]) == 2,
        lambda: fetch_status_code(f"{pooled_node.url}/readyz") == 200,
        lambda: pooled_node.make_admin_client("a", password).get("/admin/").status_code == 200,
        lambda: "whole" in pooled_node.run_checked("verify"),
    ]
    for check in checks:
        execute_on_every_pooled_connection(pooled_node, statement)
        assert check()
    assert [line for line in pooled_node.read_log_records() if line["level"] != "INFO"] == []


def test_dump_under_load_fails_no_request_and_restores(pooled_node, postgres, find_program, tmp_path_factory):
    with LoadGenerator([pooled_node], pooled_node.key).generate_load() as load:
        pooled_node.run_checked("backup", "portal.dump")
        load.wait_for_progress()
        pg_dump_command = [get_program_path("pg_dump"), "--schema-only", pooled_node.environment["DATABASE_URL"]]
        subprocess.run(pg_dump_command, check=True, stdout=subprocess.DEVNULL)
    assert 503 not in load.statuses
    execute_on_every_pooled_connection(pooled_node, "RESET ALL")  # Required by this test's own queries.
    load.assert_stored_exactly_once()

    with run_pgbouncer(
        find_program("pgbouncer"), tmp_path_factory.mktemp("restored"), postgres.create_database()
    ) as url:
        pooled_node.environment["DATABASE_URL"] = url
        pooled_node.run_checked("restore", "portal.dump")
        assert "whole" in pooled_node.run_checked("verify")
