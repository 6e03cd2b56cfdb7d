"""Killed processes, stalled clients and graceful shutdown: no acknowledged submission is lost or duplicated."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from portal.db.cluster import PrivateCluster
from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.load import LoadGenerator
from tests.support.processes import SHARED_KEY_SETTINGS, Node, PostgresServer, fetch_status_code, wait_until
from tests.support.raw_http import VALID_FIGURE_BODY, build_request_head
from tests.support.servers import kill_postgres


def start_under_load(node):
    """Start `node`, and return a context manager that sends it figures continuously."""
    node.start("--workers", 2)
    return LoadGenerator([node], node.run_checked("create_service", "router")).generate_load()


@pytest.mark.parametrize("role", ["web", "background"])
def test_killed_process_is_restarted_without_data_loss(node, role):
    with start_under_load(node) as load:
        for _ in range(2):
            pids = node.get_pids(role)
            os.kill(pids[-1], signal.SIGKILL)
            wait_until(lambda pids=pids: node.get_pids(role) != pids)
            load.wait_for_progress()
    load.assert_stored_exactly_once()


def test_killing_server_and_database_loses_no_data(private_node):
    with start_under_load(private_node) as load:
        private_node.kill()  # The database is left running.
        private_node.start()
        load.wait_for_progress()
        private_node.kill()
        kill_postgres(PrivateCluster(private_node.data_directory))
        private_node.start()
    load.assert_stored_exactly_once()
    private_node.stop()
    assert not PrivateCluster(private_node.data_directory).is_alive()


def test_killed_private_database_is_restarted(private_node):
    with start_under_load(private_node) as load:
        kill_postgres(PrivateCluster(private_node.data_directory))
        wait_until(lambda: "process died" in private_node.read_log())
    load.assert_stored_exactly_once()


def test_private_database_is_restarted_if_socket_is_deleted(private_node):
    shutil.rmtree(PrivateCluster(private_node.start().data_directory).socket_directory)
    client = private_node.make_api_client(private_node.run_checked("create_service", "a"))
    assert client.get("registry").status_code == 200


def test_workers_exit_when_supervisor_is_killed(node):
    node.start()
    node.process.kill()
    node.process.wait()
    wait_until(lambda: fetch_status_code(f"{node.url}/healthz") is None)
    node.start()
    assert fetch_status_code(f"{node.url}/readyz") == 200


@pytest.mark.process
def test_database_outage_returns_503_until_recovery(tmp_path):
    postgres = PostgresServer(tmp_path / "postgres")
    with (
        postgres.cluster.ensure_running(),
        Node(tmp_path, DATABASE_URL=postgres.create_database(), **SHARED_KEY_SETTINGS) as node,
    ):
        admin_client = node.start().make_admin_client("a", node.run_checked("create_user", "a", "--role", "auditor"))
        key = node.run_checked("create_service", "router")
        with LoadGenerator([node], key).generate_load() as load:
            kill_postgres(postgres.cluster)
            wait_until(lambda: not postgres.cluster.is_alive())
            client = node.make_api_client(key)
            for response in (
                client.post("figures", content=VALID_FIGURE_BODY),
                client.get("submissions"),
                admin_client.get("/admin/"),
            ):
                assert response.status_code == 503
                assert response.headers["Retry-After"] == "1"
            assert fetch_status_code(f"{node.url}/healthz") == 200
            assert fetch_status_code(f"{node.url}/readyz") == 503
            postgres.cluster.ensure_started()
        load.assert_stored_exactly_once()

        kill_postgres(postgres.cluster)  # With no load, every persistent connection becomes stale.
        postgres.cluster.ensure_started()
        responses = [node.make_api_client(key).post("figures", content=VALID_FIGURE_BODY) for _ in range(6)]
        assert {response.status_code for response in responses} == {201}
        assert {admin_client.get("/admin/").status_code for _ in range(6)} == {200}


def test_stalled_clients_do_not_block_worker(node):
    node.start("--workers", 1)
    key = node.run_checked("create_service", "router")
    partial_requests = [
        b"",
        b"POST /api",
        *(build_request_head(path, key, 99) + b"{" for path in ("/api/v1/figures", "/admin/login/")),
    ]
    partial_requests.append(
        b"GET /static/drf_spectacular_sidecar/swagger-ui-dist/swagger-ui-bundle.js HTTP/1.1\r\nHost: x\r\n\r\n" * 4
    )
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", node.port), 30)) for _ in range(100)]
        for client, partial_request in zip(clients, partial_requests * 20, strict=True):
            client.sendall(partial_request)
        assert node.make_api_client(key).post("figures", content=VALID_FIGURE_BODY, timeout=8).status_code == 201
        assert httpx.get(f"{node.url}/admin/login/", timeout=8).status_code == 200
        assert clients[2].recv(100).startswith(b"HTTP/1.1 408")
    assert node.query("SELECT count(*) FROM figures_submission") == [(1,)]


@pytest.mark.parametrize(
    "send_stop_signal",
    [lambda pid: os.kill(pid, signal.SIGTERM), lambda pid: os.killpg(pid, signal.SIGINT)],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_graceful_shutdown_completes_request_in_flight(private_node, send_stop_signal):
    node = private_node.start("--workers", 1)
    key = node.run_checked("create_service", "router")
    with socket.create_connection(("127.0.0.1", node.port), 30) as client:
        client.sendall(build_request_head("/api/v1/figures", key, len(VALID_FIGURE_BODY)) + VALID_FIGURE_BODY[:9])
        assert fetch_status_code(f"{node.url}/healthz") == 200  # The worker has now read the first part.
        send_stop_signal(node.process.pid)
        wait_until(lambda: fetch_status_code(f"{node.url}/healthz") is None)
        client.sendall(VALID_FIGURE_BODY[9:])
        assert client.recv(100).startswith(b"HTTP/1.1 201")
    assert node.process.wait(30) == 0
    assert "Traceback" not in node.read_log()
    assert not PrivateCluster(node.data_directory).is_alive()


def test_submit_survives_server_restart_without_duplicates(node):
    node.start()
    environment = node.environment | {"FIGURE_PORTAL_KEY": node.run_checked("create_service", "router")}
    input_path = node.directory / "figures.jsonl"
    input_path.write_bytes(b"\n".join(exactjson.encode(make_figure(reference=str(index))) for index in range(40_000)))
    with subprocess.Popen([*node.program, "submit", input_path], env=environment, stdout=subprocess.PIPE) as submit:
        wait_until(lambda: node.query("SELECT FROM figures_submission OFFSET 2000 LIMIT 1"))
        node.kill()
        assert submit.poll() is None
        node.start()
        assert submit.stdout.read().startswith(b"40,000 figures: 40,000 accepted")
    assert node.query("SELECT count(*), count(DISTINCT reference) FROM figures_submission") == [(40_000, 40_000)]


def test_jobs_process_restarts_with_exponential_backoff(node):
    node.start("--workers", 1)
    for kill_count in range(1, 4):
        os.kill(node.get_pids("background")[-1], signal.SIGKILL)
        wait_until(lambda kill_count=kill_count: len(node.get_pids("background")) > kill_count)
    restart_delays = [
        line["restart_in_seconds"] for line in node.read_log_records() if line["message"] == "process died"
    ]
    assert restart_delays == [0.25, 0.5, 1]
