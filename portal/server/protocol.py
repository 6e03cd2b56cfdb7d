"""uvicorn's HTTP/1.1 protocol, hardened to serve clients without a reverse proxy."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from portal.http.messages import get_or_generate_request_id
from portal.http.problems import ProblemError
from portal.server.metrics import observe_request

MAX_HEADER_BYTES = 64 * 1024
LINGER_SECONDS = 2  # Between sending an error response and closing the connection.


class HttpProtocol(HttpToolsProtocol):
    """Serves a request with `Upgrade` as plain HTTP, and limits the size of headers and the wait for them.

    uvicorn drops the body of an h2c offer, which Java and `curl --http2` send, and has neither limit.
    """

    header_bytes = 0  # An upper bound: the bytes received since the last complete headers or body chunk.
    is_rejected = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self.is_rejected:
            self.header_bytes += len(data)
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._reject_request(cause if isinstance(cause, ProblemError) else _make_syntax_problem())
            else:
                if self.header_bytes > MAX_HEADER_BYTES:
                    self._reject_request(_make_header_size_problem())
                return

    def on_headers_complete(self) -> None:
        if self.header_bytes > MAX_HEADER_BYTES and len(self._encode_head(self.headers)) > MAX_HEADER_BYTES:
            raise _make_header_size_problem()
        if self.parser.get_method() == b"CONNECT":
            raise _make_syntax_problem()
        self.header_bytes = 0
        # uvicorn cancels this timer at the first byte, so one byte would hold a connection indefinitely.
        self._unset_keepalive_if_required()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.header_bytes = 0
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        """Make uvicorn skip a request with `Upgrade`. `data_received` parses it again without that header."""
        return True

    def _restart_without_upgrade(self) -> bytes:
        """Replace the parser, which stops at an upgrade, and return the request's head for the new one."""
        head = self._encode_head([header for header in self.headers if header[0] != b"upgrade"])
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return head

    def _encode_head(self, headers: list[tuple[bytes, bytes]]) -> bytes:
        request_line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return _join_head(request_line, *(b"%b: %b" % header for header in headers))

    def _reject_request(self, problem: ProblemError) -> None:
        """Write `problem` directly to the transport, disconnect any request in progress, and close the connection."""
        self.is_rejected = True
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        response = problem.to_response(get_or_generate_request_id(None))
        observe_request("", "other", response.status, 0, is_refusal=True, code=problem.code)
        head = _join_head(
            STATUS_LINE[response.status].rstrip(),
            b"content-type: %b" % response.content_type.encode(),
            b"content-length: %d" % len(response.body),
            b"connection: close",
        )
        self.transport.write(head + response.body)
        # Closing while the client is still sending would reset the connection and discard the response.
        self.transport.write_eof()
        self.flow.resume_reading()
        self.loop.call_later(LINGER_SECONDS, self.transport.close)


def _join_head(*lines: bytes) -> bytes:
    return b"\r\n".join([*lines, b"", b""])


def _make_syntax_problem() -> ProblemError:
    return ProblemError(400, "bad_request", "The request is not valid HTTP/1.1 with one Host header.")


def _make_header_size_problem() -> ProblemError:
    return ProblemError(
        431, "headers_too_large", f"The URL and headers exceed the limit of {MAX_HEADER_BYTES:,} bytes."
    )
