"""A reverse proxy on loopback, for injecting HTTP faults."""

import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class ReverseProxy(ThreadingHTTPServer):
    """Passes each request to `interceptor(request_number, forward)`, where `request_number` starts at 1.

    `forward()` sends the request to `upstream`. The interceptor returns an httpx response, or None to close the
    connection without one. `tls` is an optional server SSL context.
    """

    def __init__(self, upstream, interceptor=lambda request_number, forward: forward(), tls=None):
        super().__init__(("127.0.0.1", 0), _ProxyRequestHandler)
        self.upstream, self.interceptor = httpx.Client(base_url=upstream, timeout=120), interceptor
        self.idempotency_keys = []  # One for each request, in arrival order.
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
        self.upstream.close()


class _ProxyRequestHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name not in ("Host", "Accept-Encoding")}
        proxy.idempotency_keys.append(self.headers.get("Idempotency-Key"))
        forward = partial(proxy.upstream.request, self.command, self.path, headers=headers, content=body)
        response = proxy.interceptor(len(proxy.idempotency_keys), forward)
        if response is not None:
            self.send_response_only(response.status_code)
            for name, value in response.headers.items():
                if name not in ("content-encoding", "content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("Content-Length", len(response.content))
            self.end_headers()
            self.wfile.write(response.content)

    do_GET = do_POST = forward_request
