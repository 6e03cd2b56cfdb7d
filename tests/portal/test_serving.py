"""End-to-end tests of `serve` and the management commands, with real processes and sockets."""

import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from portal.db.cluster import PrivateCluster
from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.processes import PROJECT_ROOT, SHARED_KEY_SETTINGS, Node, wait_until
from tests.support.raw_http import VALID_FIGURE_BODY


@pytest.fixture(scope="module")
def running_node(tmp_path_factory, postgres):
    with Node(
        tmp_path_factory.mktemp("serving"), DATABASE_URL=postgres.create_database(), **SHARED_KEY_SETTINGS
    ) as node:
        node.start("--workers", 2)
        node.key = node.run_checked("create_service", "router")
        node.token = node.run_checked("create_user", "keeper", "--role", "maintainer", "auditor", "--token")
        yield node


def test_first_start_prints_credentials_once_and_data_survives_restart(private_node):
    node = private_node.start()
    curl_command = next(line for line in node.read_log().splitlines() if line.startswith("curl"))
    decision = json.loads(subprocess.run(curl_command, shell=True, check=True, capture_output=True).stdout)
    assert decision["outcome"] == "accepted"
    password, key = re.search(r"Password: (\S+)", node.read_log())[1], re.search(r"Key: +(\S+)", node.read_log())[1]
    assert "41.07" in node.make_admin_client("admin", password).get(f"/admin/submissions/{decision['id']}/").text

    node.run_checked("seal")  # A command that exits must not stop the database.
    second_serve = node.run("serve", "--port", node.port)
    assert second_serve.returncode == 2
    assert second_serve.stderr.count("\n") == 1
    assert "Address already in use" in second_serve.stderr

    node.stop()
    assert node.process.returncode == 0
    assert not PrivateCluster(node.data_directory).is_alive()
    private_paths = [
        node.data_directory,
        PrivateCluster(node.data_directory).cluster_directory,
        *node.data_directory.glob("*.*"),
    ]
    assert [path for path in private_paths if path.stat().st_mode & 0o077] == []

    node.start()
    assert node.make_api_client(key).get(f"submissions/{decision['id']}").json() == decision | {"standing": "current"}
    assert node.read_log().count(password) == 1


def test_readme_example_is_accepted(running_node):
    [example] = re.findall(r"```sh\n(curl .*?)```", (PROJECT_ROOT / "README.md").read_text(), re.DOTALL)
    command = example.replace("http://127.0.0.1:8000", running_node.url)
    output = subprocess.run(command, shell=True, env=os.environ | {"KEY": running_node.key}, capture_output=True).stdout
    assert json.loads(output)["outcome"] == "accepted"


@pytest.mark.parametrize("path", ["figures", "figures/", "figures/check"])
def test_figure_size_limit_is_64_kib_with_or_without_chunking(running_node, path):
    client, max_size_body = running_node.make_api_client(running_node.key), VALID_FIGURE_BODY.ljust(64 * 1024)
    assert client.post(path, content=iter([max_size_body[:99], max_size_body[99:]])).json()["outcome"] == "accepted"
    for body in (max_size_body + b" ", iter([max_size_body, b" "])):
        response = client.post(path, content=body)
        assert response.status_code == 413
        assert response.json()["code"] == "too_large"


@pytest.mark.parametrize("path", ["figures/batch", "figures/batch/check"])
def test_batch_size_limit_is_8_mib(running_node, path):
    client, max_size_body = (
        running_node.make_api_client(running_node.key),
        (b"[%b]" % VALID_FIGURE_BODY).ljust(8 * 1024 * 1024),
    )
    assert client.post(path, content=max_size_body).json()["accepted"] == 1
    assert client.post(path, content=max_size_body + b" ").status_code == 413


@pytest.mark.parametrize("path", ["/api/v1/figures/batch", "/admin/login/"])
def test_oversized_content_length_is_refused_before_body_is_sent(running_node, path):
    with socket.create_connection(("127.0.0.1", running_node.port), timeout=5) as client:
        client.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {10**12}\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_head_responses_are_flushed_immediately_and_in_order(running_node):
    format_head_request = "HEAD /healthz HTTP/1.1\r\nHost: x\r\nX-Request-Id: {}\r\nConnection: {}\r\n\r\n".format
    with socket.create_connection(("127.0.0.1", running_node.port), timeout=5) as client:
        client.sendall(format_head_request("first", "keep-alive").encode())
        assert b"first" in client.recv(1000)
        client.sendall((format_head_request("second", "keep-alive") + format_head_request("third", "close")).encode())
        second, third, remainder = client.makefile("rb").read().split(b"\r\n\r\n")
        assert b"second" in second
        assert b"third" in third
        assert remainder == b""


@pytest.mark.parametrize(
    ("path", "body"),
    [("figures", VALID_FIGURE_BODY), ("figures/batch", b"[%b]" % VALID_FIGURE_BODY)],
    ids=["single", "batch"],
)
def test_concurrent_duplicates_are_stored_once_and_get_same_response(running_node, path, body):
    clients = [running_node.make_api_client(running_node.key) for _ in range(12)]
    [(before,)] = running_node.query("SELECT count(*) FROM figures_submission")
    with ThreadPoolExecutor(len(clients)) as pool:
        for attempt in range(10):
            headers = {"Idempotency-Key": f"{path}-{attempt}"}
            responses = list(
                pool.map(lambda client, headers=headers: client.post(path, content=body, headers=headers), clients)
            )
            assert len({response.content for response in responses}) == 1
            assert sum("Idempotent-Replayed" not in response.headers for response in responses) == 1
    assert running_node.query("SELECT count(*) FROM figures_submission") == [(before + 10,)]


def test_metrics_are_aggregated_across_workers(running_node):
    key = running_node.run_checked("create_service", "counted")

    def fetch_samples():
        families = text_string_to_metric_families(
            running_node.make_api_client(running_node.token).get(f"{running_node.url}/metrics").text
        )
        return {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }

    before = fetch_samples()
    for _ in range(6):  # Each is a new connection, which either worker may accept.
        running_node.make_api_client(key).post("figures/batch", content=b"[%b, 1]" % VALID_FIGURE_BODY)
        running_node.make_api_client("invalid").post("figures", content=VALID_FIGURE_BODY)
    increases = {name: value - before.get(name, 0) for name, value in fetch_samples().items()}
    assert increases["figure_portal_decisions_total", "accepted", "counted"] == 6
    assert increases["figure_portal_errors_total", "counted", "wrong_type"] == 6
    assert increases["figure_portal_refusals_total", "401"] == 6
    assert increases["figure_portal_request_seconds_count", "/api/v1/figures/batch"] == 6
    assert ("figure_portal_sealing_lag_seconds",) in increases


def test_logs_include_request_id_and_omit_key_and_amount(running_node):
    with running_node.connect_database() as database:
        database.execute("ALTER TABLE figures_submission ADD CONSTRAINT trap CHECK (reference <> 'trap')")
        body = exactjson.encode(make_figure(usd="7654.321", reference="trap"))
        failed_response = running_node.make_api_client(running_node.key).post("figures", content=body)
        database.execute("ALTER TABLE figures_submission DROP CONSTRAINT trap")
    assert failed_response.status_code == 500
    assert failed_response.json()["code"] == "server_error"
    running_node.make_api_client(running_node.key).get(
        f"changes?key={running_node.key}", headers={"X-Request-ID": "from-the-proxy"}
    )

    def get_logged_statuses(request_id):
        return [line["status"] for line in running_node.read_log_records() if line.get("request_id") == request_id]

    assert wait_until(lambda: get_logged_statuses(failed_response.json()["request_id"])) == [500]
    assert get_logged_statuses("from-the-proxy") == [403]
    assert "SQLSTATE 23514" in running_node.read_log()
    assert running_node.key not in running_node.read_log()
    assert "7654.321" not in running_node.read_log()


def test_pages_have_content_security_policy(running_node):
    response = httpx.get(running_node.url, follow_redirects=True)
    assert "default-src 'self'" in response.headers["Content-Security-Policy"]


def test_static_files_are_served(running_node):
    response = httpx.get(f"{running_node.url}/static/portal/portal.css")
    assert response.text == (PROJECT_ROOT / "portal/static/portal/portal.css").read_text()


def test_submit_reads_files_and_stdin_and_stores_nothing_on_dry_run_or_error(running_node):
    key = running_node.run_checked("create_service", "submitter")
    (running_node.directory / "many.json").write_bytes(exactjson.encode([make_figure()] * 1500))
    (running_node.directory / "truncated.json").write_bytes(exactjson.encode([make_figure()] * 1500)[:-9])

    def submit(*arguments, key=key, **options):
        return running_node.run("submit", *arguments, FIGURE_PORTAL_KEY=key, **options)

    assert submit("many.json", "--dry-run").returncode == 0
    assert submit("many.json", "truncated.json").returncode == 2
    assert "401" in submit("many.json", key="invalid").stderr
    assert running_node.make_api_client(key).get("summary").json()["totals"]["accepted"] == 0
    result = submit("many.json", "-", input='{\n"usd": 1}')
    assert result.returncode == 1
    assert result.stdout.splitlines()[-1] == "1,501 figures: 1,500 accepted, 0 blocked, 1 rejected"
    assert result.stdout.startswith("<stdin>:1: error: /verdict")


def test_edited_registry_export_is_proposed_as_change(running_node):
    def run_registry(*arguments):
        return running_node.run("registry", *arguments, FIGURE_PORTAL_KEY=running_node.token)

    export_path, exported = running_node.directory / "registry.json", run_registry("export").stdout
    export_path.write_text(exported)
    unchanged = run_registry("propose", export_path, "--reason", "None.")
    assert unchanged.returncode == 0
    assert "nothing" in unchanged.stdout.lower()
    export_path.write_text(exported.replace("What the slice really cost.", "What it cost."), encoding="utf-16")
    assert run_registry("propose", export_path, "--reason", "Shorter.").stdout.startswith(
        "changed baselines/measured-current: description"
    )


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["create_service", "router"], {}, "already exists"),
        (["create_service", "two words"], {}, "Start with a letter"),
        (["create_user", "keeper", "--role", "admin"], {}, "already exists"),
        (["reset_password", "nobody"], {}, "No person is named"),
        (["reset_password", "\udcff"], {}, "not UTF-8"),
        (["seal"], {"FIGURE_PORTAL_PUBLIC_URL": "https://[x"}, "FIGURE_PORTAL_PUBLIC_URL must look like"),
        (["migrate"], {"DATABASE_URL": "postgresql://u:secret@127.0.0.1:1/d"}, "The database can't be used"),
        (["verify"], {"DATABASE_URL": ""}, "The database is empty"),
        (["verify"], {"FIGURE_PORTAL_SEAL_KEY": ""}, "sealed with another key"),
        (["createsuperuser"], {}, "audit trail"),
        (["serve", "--port", "99999"], {}, "Can't listen"),
        (["submit", "x.json"], {}, "FIGURE_PORTAL_KEY"),
        (["backup", "serve.log"], {}, "already exists"),
        (["seal"], {"FIGURE_PORTAL_APPROVALS": "none"}, "FIGURE_PORTAL_APPROVALS must be"),
        (["seal"], {"DATABASE_URL": "mysql://u:secret@h/d"}, "DATABASE_URL must look like"),
        (["seal"], {"DATABASE_URL": "postgresql://u:secret@127.0.0.1:1/d"}, "The database can't be used"),
        (["seal"], {"FIGURE_PORTAL_SEAL_KEY": "another"}, "sealed with another key"),
    ],
)
def test_command_error_is_printed_as_one_line(running_node, arguments, settings, message):
    result = running_node.run(*arguments, **settings)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert message in line
    assert "secret" not in line
    assert not (running_node.data_directory / "seal.key").exists()


def test_help_lists_serve_first(running_node):
    assert running_node.run("--help").stdout.split("\n")[2].split()[0] == "serve"


def test_deployment_check_passes_with_https_public_url(running_node):
    result = running_node.run(
        "check", "--deploy", "--fail-level", "WARNING", FIGURE_PORTAL_PUBLIC_URL="https://figures.example.com"
    )
    assert result.returncode == 0, result.stderr


def test_migrations_match_models(running_node):
    assert running_node.run("makemigrations", "--check").returncode == 0


@pytest.mark.parametrize("account", ["service", "person"])
def test_api_conforms_to_openapi_schema(running_node, account):
    key = running_node.key if account == "service" else running_node.token
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        *(running_node.program[0], "-m", "schemathesis.cli", "run", f"{running_node.url}/api/v1/schema"),
        *("--checks", checks),
        *("--seed", "41"),
        *("--max-examples", os.environ.get("EXAMPLES", "15")),
        *("--phases", "examples,fuzzing"),
        *("--generation-database", "none"),
        *("-H", f"Authorization: Bearer {key}"),
    ]
    environment = os.environ | {
        "SCHEMATHESIS_HOOKS": "tests.support.schemathesis_hooks",
        "PYTHONPATH": str(PROJECT_ROOT),
    }
    result = subprocess.run(command, cwd=running_node.directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "generated" in result.stdout
