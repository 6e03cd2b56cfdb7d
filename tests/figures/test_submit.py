"""`submit`, `APIClient` and `lint` with an API key, against a real portal and through a fault-injecting proxy."""

import hashlib
import json
import signal
import socket
import ssl
import subprocess
import threading
import time
from itertools import count

import httpx
import pytest
from django.core.management import CommandError

from portal import timeouts
from portal.cli.client import APIClient, APIResponseError, RetryState
from portal.utils import exactjson
from tests.factories import EXTENSION_PROPOSAL, FAILING_GUARD, make_figure
from tests.support.processes import SHARED_KEY_SETTINGS, Node, wait_until
from tests.support.proxy import ReverseProxy

SERVICE_NUMBERS = count()
RESUME_MESSAGE = "Rerun the command to resume. If the file is unchanged, only the missing figures are stored."
# Follows `make_distinct_lines(1000)`, so it is in the second batch and repeats a reference from the first.
SECOND_BATCH_FIGURE = make_figure(usd=1, reference="claim 7", basis__rows=1000)


def encode_lines(figures):
    return b"".join(exactjson.encode(figure) + b"\n" for figure in figures)


def make_lines(figure_count, **overrides):
    """Return JSON Lines whose figures share one reference, so that their batches are sent sequentially."""
    return encode_lines(make_figure(reference="claim", basis__rows=index, **overrides) for index in range(figure_count))


def make_distinct_lines(figure_count):
    """Return JSON Lines whose figures have distinct references, so that their batches are sent concurrently."""
    return encode_lines(make_figure(reference=f"claim {index}", basis__rows=index) for index in range(figure_count))


def make_problem_response(status, content):
    return httpx.Response(status, content=content, headers={"Content-Type": "application/problem+json; charset=utf-8"})


def get_batch_index(forward):
    """Return the index of a proxied batch in its file, which is the suffix of its idempotency key."""
    return int(forward.keywords["headers"]["Idempotency-Key"].rpartition("-")[2])


class ServiceRunner:
    """Creates a service on `node`, and runs commands with that service's API key."""

    def __init__(self, node, directory):
        self.node, self.directory = node, directory
        self.name = f"service-{next(SERVICE_NUMBERS)}"
        self.api_key = node.run_checked("create_service", self.name)

    def write_file(self, content, name="figures.jsonl"):
        path = self.directory / name
        path.write_bytes(content)
        return path

    def run_command(self, *arguments, **options):
        result = self.node.run(*arguments, FIGURE_PORTAL_KEY=self.api_key, **options)
        assert "Traceback" not in result.stderr
        return result

    def submit(self, *arguments, **options):
        return self.run_command("submit", *arguments, **options)

    def start_submit(self, *arguments):
        return subprocess.Popen(
            [*self.node.program, "submit", *arguments],
            env=self.node.environment | {"FIGURE_PORTAL_KEY": self.api_key},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def get_stored_indexes(self):
        """Return `basis.rows`, which these tests set to the figure's index, for each stored figure in id order."""
        condition = f"service_id = (SELECT id FROM portal_service WHERE name = '{self.name}')"
        rows = self.node.query(f"SELECT payload FROM figures_submission WHERE {condition} ORDER BY id")
        return [json.loads(payload)["basis"]["rows"] for (payload,) in rows]


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, postgres):
    directory = tmp_path_factory.mktemp("submit")
    with Node(directory, DATABASE_URL=postgres.create_database(), **SHARED_KEY_SETTINGS) as node:
        yield node.start("--workers", 2)


@pytest.fixture
def service(shared_node, tmp_path):
    return ServiceRunner(shared_node, tmp_path)


@pytest.fixture
def disable_initial_retries(monkeypatch):
    """Give `APIClient` an invalid API key, and no retries before its first successful response."""
    monkeypatch.setenv("FIGURE_PORTAL_KEY", "key")
    monkeypatch.setattr(timeouts, "CLIENT_INITIAL_RETRY", 0)


@pytest.fixture
def refusing_port():
    """A loopback port that is bound but not listening, so that connections are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


# Idempotency


def test_rerun_stores_nothing_and_prints_same_report(service):
    path = service.write_file(
        make_lines(1001) + make_lines(1, verdict="estimated") + make_lines(1, guards=[FAILING_GUARD])
    )
    first_run = service.submit(path)
    assert first_run.returncode == 1
    assert first_run.stderr == ""
    assert first_run.stdout == service.node.run("lint", path).stdout

    rerun = service.submit(path)
    assert rerun.returncode == 1
    assert rerun.stdout == first_run.stdout
    assert rerun.stderr == f"{path}: 1,003 figures already stored, and skipped. Pass --again to store the file again.\n"
    assert service.get_stored_indexes() == [*range(1001), 0, 0]


def test_again_option_pipe_changed_file_and_other_service_are_not_deduplicated(service):
    path = service.write_file(make_lines(2))
    results = [
        service.submit(path, "--dry-run"),
        service.submit(path),
        service.submit(path, "--again"),
        service.submit(path, "--again"),
        service.submit("-", input=path.read_text()),
        service.submit("/dev/stdin", input=path.read_text()),
        service.submit(service.write_file(make_lines(2) + b"\n", "changed.jsonl")),
    ]
    assert [result.returncode for result in results] == [0] * 7
    assert [result.stderr for result in results] == [""] * 7
    assert service.get_stored_indexes() == [0, 1] * 6

    other_service = ServiceRunner(service.node, service.directory)
    assert other_service.submit(path).stderr == ""
    assert other_service.get_stored_indexes() == [0, 1]


def test_files_are_deduplicated_by_content(service):
    old_path = service.write_file(make_lines(2), "old")
    new_path = service.write_file(make_lines(3), "new")
    copy_path = service.write_file(make_lines(3), "copy")
    service.submit(old_path)

    result = service.submit(new_path, service.write_file(b"", "empty"), old_path, copy_path, "--json")
    assert result.returncode == 0
    assert service.get_stored_indexes() == [0, 1, 0, 1, 2]
    submission_ids = [json.loads(line)["id"] for line in result.stdout.splitlines()]
    assert len(submission_ids) == 8
    assert submission_ids[:3] == submission_ids[5:]
    assert "empty: warning: the file contains no figures" in result.stderr
    assert f"{old_path}: 2 figures already stored" in result.stderr
    assert f"{copy_path}: 3 figures already stored" in result.stderr


# Concurrency


def test_independent_batches_are_sent_concurrently_and_reported_in_order(service):
    def block_first_batch(request_number, forward):
        if get_batch_index(forward) == 0:
            wait_until(lambda: len(service.get_stored_indexes()) == 2000)
        return forward()

    with ReverseProxy(service.node.url, block_first_batch) as proxy:
        result = service.submit(service.write_file(make_distinct_lines(3500)), "--url", proxy.url, "--json")
    assert [json.loads(line)["figure"]["basis"]["rows"] for line in result.stdout.splitlines()] == list(range(3500))
    stored_indexes = service.get_stored_indexes()
    assert stored_indexes[2000:] == [*range(1000), *range(3000, 3500)]
    assert sorted(stored_indexes) == list(range(3500))


@pytest.mark.parametrize(
    ("last_line", "arguments"),
    [
        (json.dumps(SECOND_BATCH_FIGURE), []),
        (json.dumps(SECOND_BATCH_FIGURE).replace('"reference": "c', '"r\\u0065ference": "\\u0063'), []),
        (json.dumps(SECOND_BATCH_FIGURE | {"reference": 7}), []),
        (json.dumps(SECOND_BATCH_FIGURE | {"reference": "another"}), ["--again"]),
    ],
    ids=["same reference", "escaped reference", "invalid reference", "not resumable"],
)
def test_dependent_batch_waits_for_earlier_batch(service, last_line, arguments):
    def delay_first_batch(request_number, forward):
        if get_batch_index(forward) == 0:
            time.sleep(0.5)
        return forward()

    path = service.write_file(make_distinct_lines(1000) + last_line.encode())
    with ReverseProxy(service.node.url, delay_first_batch) as proxy:
        service.submit(path, "--url", proxy.url, *arguments)
    assert service.get_stored_indexes() == list(range(1001))


# Failures and signals


def test_rerun_stores_batch_that_failed(service):
    def fail_second_batch(request_number, forward):
        if get_batch_index(forward) != 1:
            return forward()
        wait_until(lambda: len(service.get_stored_indexes()) == 2000)
        return httpx.Response(413)

    path = service.write_file(make_distinct_lines(3000))
    with ReverseProxy(service.node.url, fail_second_batch) as proxy:
        result = service.submit(path, "--url", proxy.url, "--json")
    assert result.returncode == 2
    assert len(result.stdout.splitlines()) == 1000
    assert result.stderr.startswith("Stopped after 2,000 figures")
    assert RESUME_MESSAGE in result.stderr

    assert "2,000 figures already stored" in service.submit(path).stderr
    assert sorted(service.get_stored_indexes()) == list(range(3000))


def test_no_batch_starts_after_failure(service):
    def fail_third_batch(request_number, forward):
        if get_batch_index(forward) == 0:
            time.sleep(0.5)
        return httpx.Response(413) if get_batch_index(forward) == 2 else forward()

    with ReverseProxy(service.node.url, fail_third_batch) as proxy:
        assert service.submit(service.write_file(make_distinct_lines(5000)), "--url", proxy.url).returncode == 2
    assert len(proxy.idempotency_keys) == 3


def test_sigint_waits_for_batch_in_flight_and_rerun_resumes(service):
    def interrupt_second_request(request_number, forward):
        if request_number > 2:  # Store nothing more if signal delivery is slow.
            return httpx.Response(429)
        response = forward()
        if request_number == 2:
            process.send_signal(signal.SIGINT)
        return response

    path = service.write_file(make_lines(2500))
    with (
        ReverseProxy(service.node.url, interrupt_second_request) as proxy,
        service.start_submit(path, "--url", proxy.url, "--json") as process,
    ):
        stdout, stderr = process.communicate()
    assert process.returncode == 130
    assert len(service.get_stored_indexes()) == 2000
    assert len(stdout.splitlines()) == 2000
    assert stderr.splitlines() == ["Stopped after 2,000 figures: 2,000 accepted, 0 blocked, 0 rejected", RESUME_MESSAGE]
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert proxy.idempotency_keys[:2] == [f"submit-{digest}-0", f"submit-{digest}-1"]

    rerun = service.submit(path)
    assert rerun.returncode == 0
    assert service.get_stored_indexes() == list(range(2500))
    assert "2,000 figures already stored" in rerun.stderr


def test_batch_without_response_is_reported_as_unconfirmed(service):
    process_exited = threading.Event()

    def drop_second_response(request_number, forward):
        response = forward()
        if request_number == 1:
            return response
        process.terminate()
        process_exited.wait()
        return None

    path = service.write_file(make_lines(1200))
    with (
        ReverseProxy(service.node.url, drop_second_response) as proxy,
        service.start_submit(path, "--url", proxy.url, "--again") as process,
    ):
        _, stderr = process.communicate()
        process_exited.set()
    assert stderr.startswith("Stopped after 1,000 figures")
    assert f"No response for the batch of 200 figures starting at {path}:1001." in stderr
    assert "can't be resumed" in stderr


def test_sigint_while_throttled_reports_no_unconfirmed_batch(service):
    def throttle_after_first_request(request_number, forward):
        return forward() if request_number == 1 else httpx.Response(429, headers={"Retry-After": "60"})

    path = service.write_file(make_lines(1001))
    with (
        ReverseProxy(service.node.url, throttle_after_first_request) as proxy,
        service.start_submit(path, "--url", proxy.url) as process,
    ):
        wait_until(lambda: len(proxy.idempotency_keys) == 2)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=30)
    assert stderr.startswith("Stopped after 1,000 figures")
    assert "No response" not in stderr
    assert len(proxy.idempotency_keys) == 2


def test_500_and_dropped_response_are_retried_without_duplicates(service):
    def inject_faults(request_number, forward):
        response = forward()
        response.headers["Content-Type"] = "Application/JSON; charset=utf-8"  # A proxy may rewrite this header.
        return {1: httpx.Response(500), 3: None}.get(request_number, response)

    with ReverseProxy(service.node.url, inject_faults) as proxy:
        result = service.submit(service.write_file(make_lines(1001)), "--url", proxy.url)
    assert result.returncode == 0
    assert result.stderr == ""
    assert service.get_stored_indexes() == list(range(1001))


@pytest.mark.parametrize("body", [{"ok": True}, {"results": ["ok"], "accepted": 1, "blocked": 0, "rejected": 0}])
def test_unexpected_json_response_prints_one_line_and_exits_2(service, body):
    path = service.write_file(make_lines(1))
    with ReverseProxy(service.node.url, lambda request_number, forward: httpx.Response(200, json=body)) as proxy:
        submit_result = service.submit(path, "--url", proxy.url)
        lint_result = service.run_command("lint", path, "--url", proxy.url)
    expected_stderr = f"{proxy.url} returned 200, but not a portal API response. Check the URL.\n"
    assert submit_result.returncode == lint_result.returncode == 2
    assert submit_result.stderr == lint_result.stderr == expected_stderr


# Input files


@pytest.mark.parametrize(("modification", "stored_count"), [("changed", 3000), ("grew", 4000)])
def test_file_modified_during_upload_stops_before_modified_content(service, modification, stored_count):
    content = make_lines(4000)
    path = service.write_file(content)
    write_offset = len(content) - len(make_lines(1)) if modification == "changed" else len(content)

    def modify_file(request_number, forward):
        if request_number == 1:
            with path.open("r+b") as file:
                file.seek(write_offset)
                file.write(make_lines(2))
        # The last unmodified batch needs a retry, which the input error must not cancel.
        return httpx.Response(503) if request_number == stored_count // 1000 else forward()

    with ReverseProxy(service.node.url, modify_file) as proxy:
        result = service.submit(path, "--url", proxy.url)
    assert result.returncode == 2
    assert service.get_stored_indexes() == list(range(stored_count))
    assert f"Stopped after {stored_count:,} figures" in result.stderr
    assert f"the file {modification} during the upload" in result.stderr


def test_unreadable_file_fails_before_any_upload(service):
    valid_path = service.write_file(make_lines(1), "valid")
    malformed_path = service.write_file(make_lines(1500) + b'{\n  "usd": 1\n  "verdict": 2\n}\n')
    # A loop, because each parameter would start another process to create its service.
    for path, expected_message in [
        (malformed_path, ":1503:3: not JSON"),
        ("missing", "No such file"),
        (service.directory, "Is a directory"),
    ]:
        result = service.submit(valid_path, path)
        [line] = result.stderr.splitlines()
        assert result.returncode == 2
        assert expected_message in line
    assert service.get_stored_indexes() == []


def test_multiline_figure_after_bom_only_line_is_stored(service):
    multiline_figure = json.dumps(make_figure(usd=1, reference="claim", basis__rows=1000), indent=2)
    result = service.submit(service.write_file(make_lines(1000) + f"\ufeff\n{multiline_figure}".encode()))
    assert result.returncode == 0
    assert service.get_stored_indexes() == list(range(1001))


# The HTTP client


@pytest.mark.usefixtures("disable_initial_retries")
@pytest.mark.parametrize(
    ("response", "message_pattern", "is_unconfirmed"),
    [
        (httpx.Response(413, html="<h1>"), "A proxy .* 413 .* request body limit: this body was 4 bytes", False),
        (httpx.Response(502, html="<h1>"), "A proxy .* 502 Bad Gateway. The proxy received no response from", True),
        (httpx.Response(308, headers={"Location": "/sso"}), "308, a redirect to /sso", False),
        (httpx.Response(200, html="Sign in"), "200, but not a portal API response", True),
        (httpx.Response(404, html="<h1>"), "404, but not a portal API response", False),
        (
            make_problem_response(403, b'{"title": "Not on the VPN"}'),
            "A proxy .* 403 Forbidden. Not on the VPN",
            False,
        ),
        (
            make_problem_response(403, b'{"detail": null, "code": "forbidden", "errors": [{}]}'),
            "returned 403: forbidden",
            False,
        ),
        (make_problem_response(403, b"[]"), "403 Forbidden", False),
        (make_problem_response(500, b"\xff"), "500 Internal Server Error", True),
    ],
)
def test_proxy_response_raises_descriptive_error(shared_node, response, message_pattern, is_unconfirmed):
    retry_state = RetryState()
    with (
        ReverseProxy(shared_node.url, lambda request_number, forward: response) as proxy,
        pytest.raises(CommandError, match=message_pattern),
    ):
        APIClient(proxy.url).fetch_response("POST", "figures/batch", retry_state, content=b"{}\n\n")
    assert bool(retry_state.unconfirmed_count) == is_unconfirmed


@pytest.mark.usefixtures("disable_initial_retries")
def test_successful_response_extends_retry_timeout_of_requests_in_flight(shared_node):
    def complete_other_request_first(request_number, forward):
        if request_number == 1:
            api_client.request("GET", "other")
            return httpx.Response(503)
        return httpx.Response(200, json={})

    with ReverseProxy(shared_node.url, complete_other_request_first) as proxy:
        api_client = APIClient(proxy.url)
        assert api_client.request("GET", "first") == b"{}"


@pytest.mark.usefixtures("disable_initial_retries")
def test_portal_error_has_status_and_code(shared_node):
    with pytest.raises(APIResponseError) as exc_info:
        APIClient(shared_node.url).request("GET", "registry")
    assert exc_info.value.status == 401
    assert exc_info.value.code == "unauthenticated"


@pytest.mark.usefixtures("disable_initial_retries")
def test_refused_connection_leaves_no_unconfirmed_attempt(refusing_port):
    retry_state = RetryState()
    with pytest.raises(CommandError, match="Can't reach"):
        APIClient(f"http://127.0.0.1:{refusing_port}").fetch_response("POST", "figures/batch", retry_state)
    assert retry_state.unconfirmed_count == 0


@pytest.mark.usefixtures("disable_initial_retries")
@pytest.mark.parametrize("scheme", ["socks4", "gopher"])
def test_unsupported_proxy_scheme_error_omits_password(monkeypatch, refusing_port, scheme):
    monkeypatch.setenv("all_proxy", f"{scheme}://me:secret@127.0.0.1:{refusing_port}")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(CommandError, match="ALL_PROXY") as exc_info:
        APIClient(f"http://127.0.0.1:{refusing_port}")
    assert "secret" not in str(exc_info.value)


def test_tls_verification_uses_system_trust_store(service, find_program):
    directory, openssl = service.directory, find_program("openssl")
    create_certificate = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out portal.pem -subj /CN=portal "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    for arguments in (create_certificate, "rehash ."):
        subprocess.run([openssl, *arguments.split()], cwd=directory, check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(directory / "portal.pem", directory / "key")
    path = service.write_file(make_lines(1))

    with ReverseProxy(service.node.url, tls=ssl_context) as proxy:
        untrusted_result = service.submit(path, "--url", proxy.url)
        # These variables replace the system's CA file and directory. Only the directory has the certificate, and
        # httpx's default context would read only the file.
        trusted_result = service.submit(path, "--url", proxy.url, SSL_CERT_FILE=str(path), SSL_CERT_DIR=str(directory))
    assert untrusted_result.returncode == 2
    assert "certificate" in untrusted_result.stderr
    assert trusted_result.returncode == 0
    assert service.get_stored_indexes() == [0]


# `lint` with an API key


def test_lint_prefers_registry_file_then_live_registry(service):
    node = service.node
    author, reviewer = (
        node.make_api_client(node.run_checked("create_user", name, "--role", "maintainer", "--token"))
        for name in ("author", "reviewer")
    )
    change = author.post("changes", content=exactjson.encode(EXTENSION_PROPOSAL)).json()
    reviewer.post(f"changes/{change['id']}/approve", json={"version": change["version"]}).raise_for_status()
    path = service.write_file(make_lines(1, basis__method="evidence-global-v1"))

    result = service.run_command("lint", path, "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["errors"][0]["code"] == "method_retired"
    assert result.stderr.startswith(f"Validated against revision 2, live from {node.url}.\n")
    assert node.run("lint", path, FIGURE_PORTAL_KEY="").returncode == 0

    first_revision = node.make_api_client(service.api_key).get("registry?revision=1").content
    registry_path = service.write_file(first_revision, "registry.json")
    assert service.run_command("lint", path, "--registry", registry_path).returncode == 0
    assert service.get_stored_indexes() == []


def test_lint_with_invalid_key_does_not_fall_back_to_built_in_registry(shared_node):
    result = shared_node.run("lint", "-", input=make_lines(1).decode(), FIGURE_PORTAL_KEY="invalid")
    assert result.returncode == 2
    assert result.stdout == ""
    assert "401" in result.stderr
    assert "--registry" in result.stderr
