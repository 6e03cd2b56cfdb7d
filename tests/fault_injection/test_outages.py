"""During each kind of database outage, requests get a 503 with its cause within 15 seconds. Then they succeed."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import psycopg
import pytest

from portal import timeouts
from portal.db.outages import (
    OUTAGE_DISK_FULL,
    OUTAGE_LOCK_WAIT,
    OUTAGE_READ_ONLY,
    OUTAGE_REPLICATION_WAIT,
    OUTAGE_UNREACHABLE,
    OUTAGE_UNRESPONSIVE,
)
from portal.db.programs import get_program_path
from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.gateway import run_concurrently
from tests.support.load import LoadGenerator
from tests.support.processes import (
    SHARED_KEY_SETTINGS,
    Node,
    PostgresServer,
    fetch_status_code,
    find_free_port,
    wait_until,
)
from tests.support.raw_http import VALID_FIGURE_BODY
from tests.support.servers import (
    build_pgbouncer_command,
    get_pgbouncer_url,
    kill_postgres,
    lock_table,
    pause_postgres,
    run_pgbouncer,
)

MAX_RESPONSE_SECONDS = 15


@contextmanager
def run_node(directory, url):
    """Yield a running node with one worker, whose threads have opened their database connections."""
    with Node(directory / "node", DATABASE_URL=url, **SHARED_KEY_SETTINGS) as node:
        node.start("--workers", 1)
        node.key = node.run_checked("create_service", "router")
        node.api_client = node.make_api_client(node.key)
        assert_available(node)
        yield node


@pytest.fixture
def own_postgres(tmp_path):
    server = PostgresServer(tmp_path / "postgres")
    with server.cluster.ensure_running():
        yield server


@pytest.fixture(params=["direct", "pooled"])
def get_connection_url(request, tmp_path, find_program):
    """A function that maps a database URL to the one that the portal uses: the same URL, or a new PgBouncer's."""
    with ExitStack() as stack:

        def get_url(database_url):
            if request.param == "direct":
                return database_url
            return stack.enter_context(run_pgbouncer(find_program("pgbouncer"), tmp_path, database_url))

        yield get_url


def make_post_calls(node, count=1):
    """Return `count` pairs of callables, which post a single figure and a batch."""
    post = partial(node.api_client.post, timeout=MAX_RESPONSE_SECONDS)
    return [
        partial(post, "figures", content=VALID_FIGURE_BODY),
        partial(post, "figures/batch", content=b"[%b]" % VALID_FIGURE_BODY),
    ] * count


def make_read_calls(node, count=1):
    return [partial(node.api_client.get, "submissions", timeout=MAX_RESPONSE_SECONDS)] * count


def make_probe_calls(node, count=1):
    return [partial(node.api_client.get, f"{node.url}/readyz", timeout=MAX_RESPONSE_SECONDS)] * count


def assert_available(node):
    wait_until(lambda: fetch_status_code(f"{node.url}/readyz") == 200)
    assert all(response.is_success for response in run_concurrently(*make_post_calls(node), *make_read_calls(node, 6)))


def assert_unavailable(node, calls, *causes):
    """Run `calls` concurrently, and assert that each gets a 503 for one of `causes`, which is also logged."""
    for response in run_concurrently(*calls):
        assert response.status_code == 503, response.request
        assert response.headers["Retry-After"] == "1", response.request
        assert response.json()["detail"].startswith(causes), response.request
    assert httpx.get(f"{node.url}/healthz", timeout=3).status_code == 200
    assert any(
        line.get("cause") in causes for line in node.read_log_records() if line["message"] == "database unavailable"
    )
    assert '"traceback"' not in node.read_log()


def count_submissions(node):
    return node.query("SELECT count(*) FROM figures_submission")[0][0]


def test_paused_database_returns_503_and_recovers(own_postgres, get_connection_url, tmp_path):
    with run_node(tmp_path, get_connection_url(own_postgres.create_database())) as node:
        count_before = count_submissions(node)
        calls = [*make_post_calls(node, 10), *make_read_calls(node, 20), *make_probe_calls(node, 10)]
        with pause_postgres(own_postgres.cluster):
            assert_unavailable(node, calls, OUTAGE_UNRESPONSIVE)
        assert_available(node)
        node.wait_until_sealed()
        # Two from `assert_available`, plus at most those in flight on each route when the database was paused.
        assert count_submissions(node) - count_before <= 2 + 10 + 1


def test_table_lock_returns_503_and_cancels_waiting_statements(postgres, get_connection_url, tmp_path):
    url = postgres.create_migrated_database()
    with run_node(tmp_path, get_connection_url(url)) as node:
        node.wait_until_sealed()
        count_before = count_submissions(node)
        with lock_table(Node(tmp_path, DATABASE_URL=url), "figures_submission") as count_lock_waiters:
            # The cause is the lock, unless the blocked statements exhaust the pool and the stall check cannot connect.
            assert_unavailable(
                node,
                [*make_post_calls(node, 5), *make_read_calls(node, 8), *make_probe_calls(node, 3)],
                OUTAGE_LOCK_WAIT,
                OUTAGE_UNRESPONSIVE,
            )
            assert make_probe_calls(node)[0]().json()["detail"].startswith(OUTAGE_LOCK_WAIT)
            wait_until(lambda: not count_lock_waiters(), 10)
        assert count_submissions(node) == count_before
        assert_available(node)


def test_slow_running_statement_is_not_cancelled(postgres, get_connection_url, tmp_path):
    with (
        run_node(tmp_path, get_connection_url(postgres.create_migrated_database())) as node,
        node.connect_database() as database,
    ):
        database.execute(f"""
            ALTER VIEW portal_live_key RENAME TO quick;
            CREATE VIEW portal_live_key AS SELECT quick.* FROM quick, pg_sleep({timeouts.STATEMENT_SILENCE + 1.5})
        """)
        assert node.api_client.get("registry").status_code == 200


def test_missing_synchronous_standby_returns_503_and_recovers(own_postgres, tmp_path):
    def set_synchronous_standby(name):
        own_postgres.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        own_postgres.execute("SELECT pg_reload_conf()")

    with run_node(tmp_path, own_postgres.create_database()) as node:
        set_synchronous_standby("absent")
        wait_until(lambda: fetch_status_code(f"{node.url}/readyz") == 503)
        assert_unavailable(node, make_post_calls(node), OUTAGE_REPLICATION_WAIT)
        set_synchronous_standby("")
        assert_available(node)


def test_read_only_database_refuses_writes_and_serves_reads(own_postgres, get_connection_url, tmp_path):
    def set_read_only(value):
        own_postgres.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        own_postgres.execute("SELECT pg_reload_conf()")
        wait_until(lambda: node.query("SHOW transaction_read_only") == [(value,)])

    with run_node(tmp_path, get_connection_url(own_postgres.create_database())) as node:
        set_read_only("on")
        assert_unavailable(node, make_post_calls(node) + make_probe_calls(node), OUTAGE_READ_ONLY)
        assert make_read_calls(node)[0]().status_code == 200
        set_read_only("off")
        assert_available(node)


def test_failover_to_other_host_in_url_loses_no_data(own_postgres, tmp_path):
    primary, standby = own_postgres, PostgresServer(tmp_path / "standby")
    url = primary.create_database()
    directory, owner_uid = standby.cluster.cluster_directory, primary.cluster.cluster_directory.stat().st_uid
    options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
    subprocess.run([get_program_path("pg_basebackup"), "-d", url, "-D", directory, *options], check=True)
    for path in [directory, *directory.rglob("*")]:
        os.chown(path, owner_uid, -1)
    directory.chmod(0o700)

    # List the standby first, so that a connection without `target_session_attrs` would choose it.
    with standby.cluster.ensure_running(), run_node(tmp_path, url.replace("@", f"@127.0.0.1:{standby.port},")) as node:
        node.environment["DATABASE_URL"] = url
        primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute("SELECT pg_reload_conf()")
        wait_until(lambda: node.query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"))
        existing_ids = {id for (id,) in node.query("SELECT id::text FROM figures_submission")}
        with LoadGenerator([node], node.key).generate_load() as load:
            kill_postgres(primary.cluster)
            wait_until(lambda: not primary.cluster.is_alive())
            assert_unavailable(node, make_probe_calls(node), OUTAGE_UNREACHABLE)
            standby.execute("SELECT pg_promote()")
        node.environment["DATABASE_URL"] = url.replace(str(primary.port), str(standby.port))
        load.assert_stored_exactly_once(excluded_ids=existing_ids)


@pytest.fixture
def small_disk(own_postgres):
    directory = Path(tempfile.mkdtemp(prefix="figure-portal-disk-"))  # Accessible to PostgreSQL's user.
    options = f"size=32m,mode=700,uid={own_postgres.cluster.cluster_directory.stat().st_uid}"
    try:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", directory], capture_output=True).returncode:
            pytest.skip("can't mount a file system")
        yield directory
        subprocess.run(["umount", "--lazy", directory], check=True)
    finally:
        directory.rmdir()


def test_full_disk_returns_503_and_recovers(own_postgres, small_disk, tmp_path):
    own_postgres.execute(f"CREATE TABLESPACE small LOCATION '{small_disk}'")
    own_postgres.execute("CREATE DATABASE on_small_disk TABLESPACE small")
    with run_node(tmp_path, own_postgres.get_url("on_small_disk")) as node:
        filler = small_disk / "filler"
        with suppress(OSError):
            filler.write_bytes(bytes(shutil.disk_usage(small_disk).total))
        post_batch = partial(node.api_client.post, "figures/batch", content=exactjson.encode([make_figure()] * 500))
        assert_unavailable(node, [*make_probe_calls(node), post_batch], OUTAGE_DISK_FULL)
        filler.unlink()
        assert_available(node)
        assert post_batch().status_code == 200


def test_command_times_out_when_database_host_becomes_unreachable(node, postgres, find_program, tmp_path):
    """Run the command and PgBouncer in their own network namespace, then take its loopback interface down."""
    if os.geteuid() or not shutil.which("unshare") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("can't make a network namespace")
    node.run_checked("seal")
    port, name = find_free_port(), node.environment["DATABASE_URL"].rpartition("/")[2]
    socket_conninfo = psycopg.conninfo.make_conninfo(postgres.cluster.url, dbname=name)
    pgbouncer_command = build_pgbouncer_command(
        find_program("pgbouncer"), tmp_path, socket_conninfo, port, postgres.cluster.cluster_directory.owner()
    )
    script = f'{find_program("ip")} link set lo up && echo up && exec "$@"'
    with ExitStack() as stack:
        pgbouncer_process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script, "sh", *pgbouncer_command], stdout=subprocess.PIPE
        )
        stack.enter_context(pgbouncer_process)
        stack.callback(pgbouncer_process.terminate)
        assert pgbouncer_process.stdout.readline() == b"up\n"
        nsenter_prefix = ["nsenter", "--target", str(pgbouncer_process.pid), "--net"]
        count_lock_waiters = stack.enter_context(lock_table(node, "figures_seal"))
        environment = node.environment | {"DATABASE_URL": get_pgbouncer_url(port)}
        seal_process = subprocess.Popen(
            [*nsenter_prefix, *node.program, "seal"], env=environment, stderr=subprocess.PIPE
        )
        stack.enter_context(seal_process)
        stack.callback(seal_process.kill)
        wait_until(count_lock_waiters)
        time.sleep(0.5)  # Let TCP acknowledge the statement. After that, only a keepalive detects the failure.
        subprocess.run([*nsenter_prefix, find_program("ip"), "link", "set", "lo", "down"], check=True)
        assert seal_process.wait(MAX_RESPONSE_SECONDS) == 2
        assert b"The database can't be used" in seal_process.stderr.read()
