"""Reads request bodies on the event loop, so that a slow client occupies no thread, within a memory budget."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

from portal import timeouts
from portal.http.problems import ProblemError, build_overloaded_error

type ASGIMessage = dict[str, Any]
type ASGIReceive = Callable[[], Awaitable[ASGIMessage]]

MAX_BUFFERED_BYTES = 96 * 1024 * 1024


class MemoryBudget:
    """Limits the total size of the request bodies that a worker process has buffered.

    A client may reserve only as many bytes as it leaves free: half of the budget for one client, and a third each for
    two.
    """

    def __init__(self) -> None:
        self.free_bytes = MAX_BUFFERED_BYTES
        self.bytes_by_client: dict[Hashable, int] = {}

    def reserve(self, client_key: Hashable, size: int) -> None:
        """Reserve `size` bytes, or raise a 503 `ProblemError` if the client has exhausted its share."""
        reserved_bytes = self.bytes_by_client.get(client_key, 0)
        if reserved_bytes > self.free_bytes - size:
            raise build_overloaded_error()
        self.bytes_by_client[client_key] = reserved_bytes + size
        self.free_bytes -= size

    def release(self, client_key: Hashable, size: int) -> None:
        self.free_bytes += size
        if reserved_bytes := self.bytes_by_client.pop(client_key, 0) - size:
            self.bytes_by_client[client_key] = reserved_bytes


class BodyReader:
    """Reads the body of one request. Its bytes stay reserved in `budget` until `close` is called."""

    def __init__(self, budget: MemoryBudget, client_key: Hashable) -> None:
        self.budget, self.client_key = budget, client_key
        self.size = 0

    async def read(self, headers: Mapping[str, str], receive: ASGIReceive, max_bytes: int) -> bytes:
        """Return the complete body.

        Raise `ProblemError` if it exceeds `max_bytes` or the budget, times out, or is shorter than Content-Length.
        Raise `ConnectionResetError` if the client disconnects.
        """
        chunks: list[bytes] = []
        content_length = int(headers.get("content-length", 0))
        _check_size(content_length, max_bytes)
        has_more = True
        while has_more:
            message = await _receive_with_timeout(receive)
            if message["type"] == "http.disconnect":
                raise ConnectionResetError
            chunk, has_more = message["body"], message["more_body"]
            if chunk:
                _check_size(self.size + len(chunk), max_bytes)
                self.budget.reserve(self.client_key, len(chunk))
                self.size += len(chunk)
                chunks.append(chunk)
        if self.size < content_length:
            detail = f"The body has {self.size:,} bytes, but Content-Length is {content_length:,}. Resend the request."
            raise ProblemError(400, "bad_request", detail)
        return b"".join(chunks)

    def close(self) -> None:
        self.budget.release(self.client_key, self.size)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ProblemError(413, "too_large", f"The body exceeds this endpoint's limit of {max_bytes:,} bytes.")


async def _receive_with_timeout(receive: ASGIReceive) -> ASGIMessage:
    try:
        async with asyncio.timeout(timeouts.BODY_READ):
            return await receive()
    except TimeoutError:
        detail = f"Reading the body timed out: no data arrived for {timeouts.BODY_READ} seconds. Resend the request."
        raise ProblemError(408, "request_timeout", detail, headers={"Connection": "close"}) from None


def make_replay_receive(body: bytes, receive: ASGIReceive) -> ASGIReceive:
    """Return an ASGI `receive` that yields the buffered `body`, then delegates to `receive` for the disconnect."""
    pending_messages = [{"type": "http.request", "body": body}]

    async def replay() -> ASGIMessage:
        return pending_messages.pop() if pending_messages else await receive()

    return replay
