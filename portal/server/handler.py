"""The ASGI handler that runs Django views."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse

from portal import timeouts
from portal.db.connections import prepare_connection
from portal.http.handlers import build_error_response
from portal.http.problems import build_overloaded_error
from portal.server.batching import RequestBatcher, get_queue_timeout_error, get_request_timeout_error

DJANGO_THREAD_COUNT = 6
DOWNLOAD_THROTTLE_FACTOR = 5  # During intake, a download sleeps this many times as long as each chunk took.
MAX_THROTTLE_SECONDS = 1
TIMEOUT_POLL_INTERVAL_SECONDS = 0.5


class ThreadPoolASGIHandler(ASGIHandler):
    """Runs Django on a fixed thread pool, in which each thread has a persistent database connection.

    Django's own handler starts a thread per request and buffers a synchronous streaming response. This one uses a pool
    thread for each chunk, so a stalled download occupies none.
    """

    def __init__(self, batchers: Collection[RequestBatcher]) -> None:
        self.batchers = batchers
        self.load_middleware(is_async=False)
        self.executor = ThreadPoolExecutor(DJANGO_THREAD_COUNT, "django")

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        """Run the middleware and the view on a pool thread. Return a 503 response if the request times out."""
        queued_at = time.monotonic()
        future = self._submit(self._get_response_unless_expired, request, queued_at)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(future), timeouts.QUEUE)
        if future.cancel():  # Succeeds only if no thread has started it.
            return build_error_response(request, build_overloaded_error())
        while not future.done():
            if problem := get_request_timeout_error(queued_at):
                return build_error_response(request, problem)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(future), TIMEOUT_POLL_INTERVAL_SECONDS)
        response = future.result()
        if isinstance(response, StreamingHttpResponse):
            response.streaming_content = self._stream_chunks(iter(response))
        return response

    def _get_response_unless_expired(self, request: HttpRequest, queued_at: float) -> HttpResponseBase:
        problem = get_queue_timeout_error(queued_at)
        return build_error_response(request, problem) if problem else self.get_response(request)

    async def _stream_chunks(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Produce each chunk on a pool thread, and throttle while any batcher is receiving requests."""
        while True:
            started_at = time.monotonic()
            chunk = await asyncio.wrap_future(self._submit(next, chunks, None))
            if chunk is None:
                return
            elapsed_seconds = time.monotonic() - started_at
            yield chunk
            if any(batcher.last_request_at > started_at for batcher in self.batchers):
                await asyncio.sleep(min(elapsed_seconds * DOWNLOAD_THROTTLE_FACTOR, MAX_THROTTLE_SECONDS))

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Schedule `function` on the pool, with the caller's context variables and a checked connection."""

        def run() -> Any:
            prepare_connection()
            return function(*args)

        return self.executor.submit(contextvars.copy_context().run, run)
