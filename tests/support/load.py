"""Continuous load for the fault injection tests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import httpx

from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.processes import wait_until

THREAD_COUNT = 4
BATCH_SIZE = 25
MAX_ATTEMPT_COUNT = 1200
PROGRESS_FIGURE_COUNT = 500


class LoadGenerator:
    """Sends single figures and batches to `nodes` with the API key `key`, and retries each request idempotently."""

    def __init__(self, nodes, key):
        self.nodes, self.key = nodes, key
        self.acknowledged_ids = {}  # Submission ids by reference.
        self.statuses = set()
        self.stop_event = threading.Event()

    @contextmanager
    def generate_load(self):
        """Send figures during the block, and wait for progress at its start and its end."""
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            futures = [pool.submit(self._send_until_stopped, thread_number) for thread_number in range(THREAD_COUNT)]
            try:
                self.wait_for_progress()
                yield self
                self.wait_for_progress()
            finally:
                self.stop_event.set()
        for future in futures:
            future.result()

    def wait_for_progress(self):
        """Wait until more than PROGRESS_FIGURE_COUNT further figures are acknowledged."""
        target_count = len(self.acknowledged_ids) + PROGRESS_FIGURE_COUNT
        wait_until(lambda: len(self.acknowledged_ids) > target_count)

    def _send_until_stopped(self, thread_number):
        clients = [node.make_api_client(self.key) for node in self.nodes]
        for request_number in count():
            if self.stop_event.is_set():
                return
            key = f"{thread_number}-{request_number}"
            figures = [make_figure(reference=f"{key}-{n}", unpriced_excluded=n or None) for n in range(BATCH_SIZE)]
            path, body = ("figures/batch", figures) if thread_number % 2 else ("figures", figures[request_number % 2])
            response_body = self._post_with_retries(clients, path, exactjson.encode(body), key)
            decisions = response_body.get("results", [response_body])
            self.acknowledged_ids |= {decision["reference"]: decision["id"] for decision in decisions}

    def _post_with_retries(self, clients, path, body, key):
        """Return the first response body that is not a 503. Each retry goes to the next node."""
        for attempt in range(MAX_ATTEMPT_COUNT):
            try:
                client = clients[(hash(key) + attempt) % len(clients)]
                response = client.post(path, content=body, headers={"Idempotency-Key": key})
                self.statuses.add(response.status_code)
                if response.status_code != 503:
                    return response.json()
            except httpx.TransportError:
                pass
            time.sleep(0.05)
        raise AssertionError(f"Request {key} failed {MAX_ATTEMPT_COUNT} times with a 503 or a transport error.")

    def assert_stored_exactly_once(self, excluded_ids=()):
        """Assert that exactly the acknowledged figures are stored, apart from the submissions in `excluded_ids`.

        Also assert that every row gets sealed, that the rollups match the row count, and that `verify` passes.
        """
        node = self.nodes[0]
        assert self.statuses <= {200, 201, 422, 503}
        stored = node.query("SELECT reference, id::text FROM figures_submission")
        assert sorted(row for row in stored if row[1] not in excluded_ids) == sorted(self.acknowledged_ids.items())
        node.wait_until_sealed()
        assert node.query("SELECT sum(count) FROM figures_rollup WHERE grain = 'day'") == [(len(stored),)]
        assert "whole" in node.run_checked("verify")
