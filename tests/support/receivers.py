"""HTTP and SMTP servers on loopback that record the notifications that they receive."""

import json
import time
from contextlib import contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from typing import NamedTuple

from aiosmtpd.controller import Controller
from standardwebhooks import Webhook

from tests.support.processes import find_free_port

WEBHOOK_URL_TOKEN = "t0ken-in-the-url"
WEBHOOK_RESPONSE_BODY = b"receiver response body"


class ReceivedRequest(NamedTuple):
    path: str
    headers: dict
    body: bytes
    received_at: float

    @property
    def json(self):
        return json.loads(self.body)

    def verify_signature(self, secret):
        """Return the decoded event, or raise if it is not signed with `secret`."""
        return Webhook(secret).verify(self.body, self.headers)


class WebhookReceiver(ThreadingHTTPServer):
    """Records each request in `received`, waits for `responses_enabled`, and responds with `status`."""

    def __init__(self, tls=None, port=0):
        super().__init__(("127.0.0.1", port), _WebhookRequestHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.received, self.status, self.responses_enabled = [], 204, Event()
        self.responses_enabled.set()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/hook/{WEBHOOK_URL_TOKEN}"
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.responses_enabled.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Ignore errors, which occur when the portal closes the connection early."""


class _WebhookRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.received.append(ReceivedRequest(self.path, headers, body, time.monotonic()))
        status = self.server.status
        self.server.responses_enabled.wait()
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(b"" if status == 204 else WEBHOOK_RESPONSE_BODY)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class SMTPReceiver:
    """Records each email in `received` as `(recipients, message)`, and replies with `smtp_response`."""

    def __init__(self):
        self.port, self.received, self.smtp_response = find_free_port(), [], "250 OK"
        self.url = f"mailto://127.0.0.1:{self.port}?from=portal@example.com&to=team@example.com"

    async def handle_DATA(self, server, session, envelope):
        self.received.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
        return self.smtp_response

    @contextmanager
    def serve(self):
        controller = Controller(self, hostname="127.0.0.1", port=self.port, ready_timeout=30)
        controller.start()
        try:
            yield self
        finally:
            controller.stop()
