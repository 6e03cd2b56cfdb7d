"""Unusual, malformed and excessive HTTP requests to a single worker."""

import socket
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest

from figures.api.views.intake import BatchSubmitAPIView
from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.gateway import run_concurrently
from tests.support.processes import SHARED_KEY_SETTINGS, Node, fetch_status_code, wait_until
from tests.support.raw_http import VALID_FIGURE_BODY, build_request_head, open_raw_connection, read_raw_response
from tests.support.servers import lock_table

FIGURE_PATH, BATCH_PATH = "/api/v1/figures", "/api/v1/figures/batch"
H2C_HEADERS = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA"]
MAX_SIZE_BATCH = (b"[%b]" % VALID_FIGURE_BODY).ljust(8 * 1024 * 1024)


@pytest.fixture(scope="module")
def running_node(tmp_path_factory, postgres):
    with Node(
        tmp_path_factory.mktemp("senders"), DATABASE_URL=postgres.create_database(), **SHARED_KEY_SETTINGS
    ) as node:
        node.start("--workers", 1)
        node.key, node.other_key = (node.run_checked("create_service", name) for name in ("router", "other"))
        yield node


def get_stored_references(running_node):
    return [reference for (reference,) in running_node.query("SELECT reference FROM figures_submission ORDER BY id")]


def send_batch(running_node, key, reference, size=0):
    """Send a batch of one figure, padded to `size` bytes, and return the socket without reading the response."""
    body = exactjson.encode([make_figure(reference=reference)]).ljust(size)
    client = open_raw_connection(running_node, build_request_head(BATCH_PATH, key, len(body)), body)
    assert fetch_status_code(f"{running_node.url}/healthz") == 200  # The worker has now read the batch.
    return client


@contextmanager
def block_intake(running_node):
    """Block every batch thread on a table lock, so that batches sent inside the block are queued."""
    # Store the figure's group first, so that no thread waits for another's insert of it. This also caches the API
    # key, so that later requests are queued under their service.
    running_node.make_api_client(running_node.key).post("figures/batch", content=exactjson.encode([make_figure()]))
    with ExitStack() as stack:
        with lock_table(running_node, "figures_submission", "SHARE") as count_lock_waiters:
            blocked_clients = [
                stack.enter_context(send_batch(running_node, running_node.key, "blocked"))
                for _ in range(BatchSubmitAPIView.thread_count)
            ]
            wait_until(lambda: count_lock_waiters() == len(blocked_clients))
            yield
        assert {read_raw_response(client)[0] for client in blocked_clients} == {200}


@pytest.mark.parametrize("framing", ["with the head", "after the head", "chunked"])
def test_h2c_upgrade_request_is_served_as_http_1_1(running_node, framing):
    head = build_request_head(
        FIGURE_PATH, running_node.key, None if framing == "chunked" else len(VALID_FIGURE_BODY), *H2C_HEADERS
    )
    body = (
        b"%x\r\n%b\r\n0\r\n\r\n" % (len(VALID_FIGURE_BODY), VALID_FIGURE_BODY)
        if framing == "chunked"
        else VALID_FIGURE_BODY
    )
    with open_raw_connection(running_node) as client:
        for _ in range(2):
            if framing == "after the head":
                client.sendall(head)
                assert fetch_status_code(f"{running_node.url}/healthz") == 200
            client.sendall(body if framing == "after the head" else head + body)
            status, decision = read_raw_response(client)
            assert status == 201
            assert decision["outcome"] == "accepted"


@pytest.mark.parametrize("extra_headers", [[], H2C_HEADERS], ids=["plain", "h2c"])
@pytest.mark.parametrize(
    ("length", "partial_body"),
    [(len(VALID_FIGURE_BODY), VALID_FIGURE_BODY[:-1]), (None, b"1\r\n{\r\n"), (None, b"1\r\n{\r\n?")],
    ids=["short body", "missing last chunk", "invalid chunk"],
)
def test_incomplete_body_is_not_stored(running_node, extra_headers, length, partial_body):
    references_before = get_stored_references(running_node)
    with open_raw_connection(
        running_node, build_request_head(FIGURE_PATH, running_node.key, length, *extra_headers), partial_body
    ) as client:
        client.shutdown(socket.SHUT_WR)
        assert client.recv(12) in (b"", b"HTTP/1.1 400")
    assert running_node.make_api_client(running_node.key).post("figures", content=VALID_FIGURE_BODY).status_code == 201
    assert get_stored_references(running_node)[:-1] == references_before
    assert "Traceback" not in running_node.read_log()


@pytest.mark.parametrize(("size", "status"), [(60_000, 201), (70_000, 431), (5_000_000, 431)])
def test_header_size_is_limited(running_node, size, status):
    head = build_request_head(FIGURE_PATH, running_node.key, len(VALID_FIGURE_BODY), f"X-Padding: {'x' * size}")
    with open_raw_connection(running_node, head + VALID_FIGURE_BODY) as client:
        assert read_raw_response(client)[0] == status


def test_trailer_size_is_limited(running_node):
    head = build_request_head(FIGURE_PATH, running_node.key, None)
    with open_raw_connection(running_node, head, b"1\r\n{\r\n0\r\nX-Padding: " + b"x" * 5_000_000) as client:
        assert read_raw_response(client)[1]["code"] == "headers_too_large"


@pytest.mark.parametrize(
    "raw_request", [b"CONNECT x:1 HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x16\x03"]
)
def test_invalid_http_returns_bad_request(running_node, raw_request):
    with open_raw_connection(running_node, raw_request) as client:
        assert read_raw_response(client)[1]["code"] == "bad_request"


def test_clients_are_served_round_robin(running_node):
    with ExitStack() as stack:
        with block_intake(running_node):
            queued = [(running_node.key, "backlog")] * 4 + [(running_node.other_key, "other")] * 2
            clients = [stack.enter_context(send_batch(running_node, key, reference)) for key, reference in queued]
        assert {read_raw_response(client)[0] for client in clients} == {200}
    # The dequeue order is other, backlog, other, then the backlog. Two concurrent batches may commit in either order.
    stored_order = get_stored_references(running_node)[-6:]
    assert "other" in stored_order[:2]
    assert stored_order[4:] == ["backlog", "backlog"]


@pytest.mark.parametrize("size", [0, 1_000_000])
def test_queued_request_is_dropped_on_disconnect(running_node, size):
    with block_intake(running_node):
        send_batch(running_node, running_node.key, "abandoned", size).close()
        last_client = send_batch(running_node, running_node.key, "last")
    with last_client:
        assert read_raw_response(last_client)[0] == 200
    assert get_stored_references(running_node)[-2:] == ["blocked", "last"]


def test_one_client_cannot_exhaust_memory_budget(running_node):
    def post_batch(key):
        return running_node.make_api_client(key).post("figures/batch", content=MAX_SIZE_BATCH)

    head = build_request_head(BATCH_PATH, running_node.key, len(MAX_SIZE_BATCH))
    with ExitStack() as stack:
        for _ in range(14):
            stack.enter_context(open_raw_connection(running_node, head, MAX_SIZE_BATCH[:-1]))
        response = post_batch(running_node.key)
        assert response.status_code == 503
        assert response.json()["code"] == "overloaded"
        assert response.headers["Retry-After"] == "1"
        assert post_batch(running_node.other_key).status_code == 200
    wait_until(lambda: post_batch(running_node.key).status_code == 200)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_concurrent_large_batches_keep_memory_bounded(running_node):
    count_before = len(get_stored_references(running_node))
    headers = {"Authorization": f"Bearer {running_node.key}"}
    with httpx.Client(headers=headers, timeout=120) as client:
        responses = run_concurrently(
            *[partial(client.post, running_node.url + BATCH_PATH, content=MAX_SIZE_BATCH)] * 60
        )
    statuses = Counter(response.status_code for response in responses)
    assert statuses.keys() <= {200, 503}
    assert len(get_stored_references(running_node)) - count_before == statuses[200] > 0
    assert running_node.get_peak_memory_megabytes() < 300
