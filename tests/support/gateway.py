"""Connects Django's test client to the ASGI application that `serve` runs."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
from django import test
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpResponse
from django.utils.encoding import iri_to_uri

from portal.server.gateway import Gateway
from tests.support.databases import check_concurrency_allowed

CSRF_TOKEN = "t" * 32


class GatewayServer:
    """Emulates one worker: a new gateway, with its own caches and threads, on a background event loop."""

    current = None  # The most recently started server, to which GatewayClient sends.

    def __enter__(self):
        self.gateway, self.loop = Gateway(), asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()
        GatewayServer.current = self
        return self

    def __exit__(self, *exception):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def send(self, request, address="127.0.0.1"):
        return self.send_concurrently([request], address)[0]

    def send_concurrently(self, requests, address="127.0.0.1"):
        """Send httpx `requests` in process, with `address` as the client's IP, and return the responses in order."""
        if len(requests) > 1:
            check_concurrency_allowed()
        transport = httpx.ASGITransport(self.gateway, client=(address, 50000))

        async def send_request(request):
            response = await transport.handle_async_request(request)
            await response.aread()
            return response

        async def send_all():
            return await asyncio.gather(*map(send_request, requests))

        return asyncio.run_coroutine_threadsafe(send_all(), self.loop).result()


class GatewayClient(test.Client):
    """A test client that calls the gateway. It sends a valid CSRF token unless `enforce_csrf_checks` is set."""

    def __init__(self, enforce_csrf_checks=False, **options):
        super().__init__(**options)
        self.sends_csrf_token = not enforce_csrf_checks
        self.handler = self._call_gateway
        if self.sends_csrf_token:
            self.cookies["csrftoken"] = CSRF_TOKEN

    def _call_gateway(self, environ):
        request = WSGIRequest(environ)
        headers = {name: value.encode("latin-1") for name, value in request.headers.items() if value}
        if self.sends_csrf_token:
            headers["X-CSRFToken"] = self.cookies["csrftoken"].value
        url = f"{request.scheme}://testserver{iri_to_uri(request.get_full_path())}"
        body = environ["wsgi.input"].read()
        asgi_request = httpx.Request(request.method, url, headers=headers, content=body)
        asgi_response = GatewayServer.current.send(asgi_request, environ["REMOTE_ADDR"])

        response = HttpResponse(
            asgi_response.content, status=asgi_response.status_code, headers=dict(asgi_response.headers)
        )
        for cookie in asgi_response.headers.get_list("Set-Cookie"):
            response.cookies.load(cookie)
        response.wsgi_request, response.url = request, asgi_response.headers.get("Location")
        return response


def run_concurrently(*calls):
    """Run each of `calls` on its own thread, and return their results in order."""
    check_concurrency_allowed()
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]
