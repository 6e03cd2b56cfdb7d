"""A loopback webhook receiver that prints the demo's notifications."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


class _NotificationHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(f"Notification: {event['type']!r}, see {event['data']['url']!r}", flush=True)
        self.send_response_only(HTTPStatus.NO_CONTENT)
        self.end_headers()


@contextmanager
def run_webhook_receiver() -> Iterator[str]:
    """Run the receiver on a background thread, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _NotificationHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
