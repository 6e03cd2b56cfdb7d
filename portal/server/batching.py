"""Request batching for a `BatchedAPIView`, and the queue timeouts that all requests share.

Each batched view has a dedicated thread pool, so admin pages and exports cannot delay it. The timeouts give every
client a response within 15 seconds of a database failure.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

from portal import timeouts
from portal.api.views import BatchedAPIView
from portal.db.connections import prepare_connection
from portal.db.outages import OUTAGE_UNRESPONSIVE, get_stall_cause_since
from portal.http.messages import RawRequest, RawResponse
from portal.http.problems import (
    CONNECTION_ERRORS,
    ProblemError,
    build_database_unavailable_error,
    build_overloaded_error,
    build_server_error,
)
from portal.server.bodies import ASGIMessage, ASGIReceive

logger = logging.getLogger(__name__)

IDLE_LOOP_ITERATIONS = 5  # Event loop iterations without a new request, after which a batch is complete.
QUEUE_PRUNE_INTERVAL_SECONDS = 0.25


def get_queue_timeout_error(queued_at: float) -> ProblemError | None:
    """Return a 503 error if a request has been queued for too long, else `None`.

    `queued_at` is a `time.monotonic()` value. The timeout is shorter if a statement has stalled since then, because
    this request would only stall too.
    """
    queued_seconds = time.monotonic() - queued_at
    if queued_seconds > timeouts.STALLED_QUEUE and (cause := get_stall_cause_since(queued_at)):
        return build_database_unavailable_error(cause)
    return build_overloaded_error() if queued_seconds > timeouts.QUEUE else None


def get_request_timeout_error(queued_at: float) -> ProblemError | None:
    """Return a 503 error if a running request has timed out while the database is stalled, else `None`.

    `queued_at` is a `time.monotonic()` value. Each wait for a pooler or a lock has its own timeout, but one request can
    wait several times.
    """
    now = time.monotonic()
    if now - queued_at > timeouts.STALLED_REQUEST and (cause := get_stall_cause_since(now - timeouts.STALLED_REQUEST)):
        return build_database_unavailable_error(cause)
    return None


@dataclass(slots=True)
class QueuedRequest:
    """A request in a `FairQueue`. `future` receives its response; `disconnect` completes if its client leaves."""

    request: RawRequest
    client_key: Hashable
    disconnect: asyncio.Future[ASGIMessage]
    future: asyncio.Future[RawResponse]
    queued_at: float

    def drop_if_stale(self) -> bool:
        """Fail `future` if the client has disconnected or the queue timeout has expired. Return whether it is done."""
        if error := ConnectionResetError() if self.disconnect.done() else get_queue_timeout_error(self.queued_at):
            self.set_exception(error)
        return self.future.done()

    def set_response(self, response: RawResponse) -> None:
        if not self.future.done():
            self.future.set_result(response)

    def set_exception(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class FairQueue:
    """A round-robin queue with one FIFO per client, so that one client's backlog cannot starve the others."""

    def __init__(self) -> None:
        self.queues: dict[Hashable, deque[QueuedRequest]] = {}
        self.size = 0
        self.last_client_key: Hashable = None

    def enqueue(self, queued: QueuedRequest) -> None:
        self.queues.setdefault(queued.client_key, deque()).append(queued)
        self.size += 1

    def dequeue(self, max_count: int) -> list[QueuedRequest]:
        """Remove and return up to `max_count` requests, one per client in rotation, dropping stale ones."""
        batch: list[QueuedRequest] = []
        while self.queues and len(batch) < max_count:
            # Rotate only now, so that clients that arrived while the last one was being served go before it.
            if self.last_client_key in self.queues:
                self.queues[self.last_client_key] = self.queues.pop(self.last_client_key)
            self.last_client_key, queue = next(iter(self.queues.items()))
            queued = queue.popleft()
            self.size -= 1
            if not queue:
                del self.queues[self.last_client_key]
            if not queued.drop_if_stale():
                batch.append(queued)
        return batch

    def prune(self) -> None:
        """Drop every request that has timed out or whose client has disconnected."""
        pruned = {
            client_key: deque(queued for queued in queue if not queued.drop_if_stale())
            for client_key, queue in self.queues.items()
        }
        self.queues = {client_key: queue for client_key, queue in pruned.items() if queue}
        self.size = sum(map(len, self.queues.values()))


class RequestBatcher:
    """Groups concurrent requests into one call of `view.post_many`, so that they share one commit."""

    def __init__(self, view: BatchedAPIView) -> None:
        self.view = view
        self.executor = ThreadPoolExecutor(view.thread_count, "batcher")
        self.last_request_at = 0.0
        self.queue = FairQueue()
        self.batches_by_task: dict[asyncio.Task[Any], list[QueuedRequest]] = {}  # One task per busy thread.
        self.prune_timer: asyncio.TimerHandle | None = None

    async def submit(self, request: RawRequest, client_key: Hashable, receive: ASGIReceive) -> RawResponse:
        """Queue a request whose body has been read, and return its response.

        Raise `ProblemError` on a timeout, or `ConnectionResetError` if the client disconnects while queued.
        """
        disconnect = asyncio.ensure_future(receive())  # After the body, the only ASGI message is `http.disconnect`.
        future = asyncio.get_running_loop().create_future()
        self.last_request_at = time.monotonic()
        self.queue.enqueue(QueuedRequest(request, client_key, disconnect, future, self.last_request_at))
        if len(self.batches_by_task) < self.view.thread_count:
            self.batches_by_task[asyncio.create_task(self._process_queue())] = []
        self.prune_timer = self.prune_timer or self._schedule_prune()
        try:
            return await future
        finally:
            disconnect.cancel()

    async def _process_queue(self) -> None:
        """Handle batches on one thread until the queue is empty."""
        task = asyncio.current_task()
        assert task
        while batch := await self._collect_batch():
            self.batches_by_task[task] = batch
            requests = [queued.request for queued in batch]
            responses = await asyncio.get_running_loop().run_in_executor(self.executor, self._handle_batch, requests)
            for queued, response in zip(batch, responses, strict=True):
                queued.set_response(response)
        del self.batches_by_task[task]

    def _schedule_prune(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(QUEUE_PRUNE_INTERVAL_SECONDS, self._prune)

    def _prune(self) -> None:
        """Fail timed-out requests, queued or running, which frees their memory even if every thread is blocked."""
        self.queue.prune()
        for queued in chain.from_iterable(self.batches_by_task.values()):
            if time.monotonic() - queued.queued_at > timeouts.STALLED_REQUEST:
                queued.set_exception(build_database_unavailable_error(OUTAGE_UNRESPONSIVE))
        self.prune_timer = self._schedule_prune() if self.batches_by_task else None

    async def _collect_batch(self) -> list[QueuedRequest]:
        """Yield to the event loop until the queue stops growing, which takes microseconds, then dequeue a batch."""
        previous_size = -1
        while previous_size < self.queue.size < self.view.max_batch_size:
            previous_size = self.queue.size
            for _ in range(IDLE_LOOP_ITERATIONS):
                await asyncio.sleep(0)
        return self.queue.dequeue(self.view.max_batch_size)

    def _handle_batch(self, requests: Sequence[RawRequest]) -> list[RawResponse]:
        """Return one response per request. Runs on a pool thread. An exception fails the whole batch."""
        try:
            prepare_connection(statement_timeout=timeouts.INTAKE_STATEMENT)
            return self.view.post_many(requests)
        except CONNECTION_ERRORS:
            return [build_database_unavailable_error().to_response(request.id) for request in requests]
        except Exception:
            logger.exception("requests failed", extra={"request_ids": [request.id for request in requests]})
            return [build_server_error().to_response(request.id) for request in requests]
