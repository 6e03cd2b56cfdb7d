"""The ASGI application, which routes each request to a health probe, a request batcher or Django.

Batched requests skip Django's middleware, so everything that applies to all requests is done here: the request id, the
host and HTTPS checks, the body size limit, security headers, metrics and logging.
"""

import gc
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse
from django.middleware.security import SecurityMiddleware
from django.urls import Resolver404, resolve
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from portal import logs
from portal.api.views import BatchedAPIView, PortalAPIView
from portal.http.handlers import build_raw_error_response, is_api_path
from portal.http.messages import HTML_CONTENT_TYPE, RawRequest, RawResponse, get_or_generate_request_id
from portal.http.problems import ProblemError
from portal.server.batching import RequestBatcher
from portal.server.bodies import ASGIMessage, ASGIReceive, BodyReader, MemoryBudget, make_replay_receive
from portal.server.handler import ThreadPoolASGIHandler
from portal.server.health import HealthProbes
from portal.server.metrics import observe_request

logger = logging.getLogger(__name__)

type ASGISend = Callable[[ASGIMessage], Awaitable[None]]

METRICS_PATH = "/metrics"
GC_THRESHOLD_BYTES = 1024 * 1024  # After Django has served a larger body, run the garbage collector.


class Route(NamedTuple):
    """What the gateway needs from a path's view. `pattern` is the label for metrics and logs."""

    pattern: str = "other"
    max_body_bytes: int = PortalAPIView.max_body_bytes
    batcher: RequestBatcher | None = None


class Router:
    """Resolves paths through the URLconf, with a cache, and owns one `RequestBatcher` per batched view."""

    def __init__(self) -> None:
        self.batchers: dict[type[PortalAPIView], RequestBatcher] = {}
        self.resolve_route = lru_cache(maxsize=256)(self._resolve_route)
        self.resolve_route("/")  # Loads the URLconf now, so that no request waits for it.

    def _resolve_route(self, path: str) -> Route:
        try:
            match = resolve(path)
        except Resolver404:
            return Route()
        view: type[Any] = getattr(match.func, "cls", object)  # DRF sets `cls` on views and viewsets.
        if not issubclass(view, PortalAPIView):
            return Route(f"/{match.route}")
        if issubclass(view, BatchedAPIView) and view not in self.batchers:
            self.batchers[view] = RequestBatcher(view())
        return Route(f"/{match.route}", view.max_body_bytes, self.batchers.get(view))


class SecurityCheckResult(NamedTuple):
    redirect_url: str | None  # Set if the request must be redirected to HTTPS.
    headers: list[tuple[bytes, bytes]]  # Security headers to add to the response.


class SecurityPolicy:
    """Applies Django's `ALLOWED_HOSTS` check and `SecurityMiddleware` outside the middleware chain."""

    def __init__(self) -> None:
        self._middleware = SecurityMiddleware(lambda request: HttpResponse())
        # A service sends the same four arguments with every request, so nearly all calls are cache hits.
        self.check_request = lru_cache(maxsize=64)(self._check_request)

    def _check_request(self, host: str, forwarded_proto: str, path: str, query_string: bytes) -> SecurityCheckResult:
        """Raise a 400 `ProblemError` if the URL contains U+0000 or `host` is not allowed."""
        if "\0" in path or b"%00" in query_string:
            raise ProblemError(400, "invalid_text", "The URL must not contain U+0000.")
        request = HttpRequest()
        request.path = path
        request.META = {
            "HTTP_HOST": host,
            "HTTP_X_FORWARDED_PROTO": forwarded_proto,
            "QUERY_STRING": query_string.decode("latin-1"),
        }
        try:
            request.get_host()
        except DisallowedHost:
            logger.warning("host not allowed", extra={"host": host[:255]})
            detail = "The Host header is not an allowed host. Use the portal's public URL."
            raise ProblemError(400, "bad_request", detail) from None
        redirect = self._middleware.process_request(request)
        response = self._middleware.process_response(request, HttpResponse())
        del response["Content-Type"]
        headers = [(name.encode(), value.encode()) for name, value in response.items()]
        return SecurityCheckResult(redirect["Location"] if redirect else None, headers)


class Gateway:
    """The ASGI application of one worker process. It supports only the `http` scope."""

    def __init__(self) -> None:
        self.router, self.security, self.probes = Router(), SecurityPolicy(), HealthProbes()
        self.budget = MemoryBudget()
        handler: Any = ThreadPoolASGIHandler(self.router.batchers.values())
        self.django_application: Any = ProxyHeadersMiddleware(handler, settings.TRUSTED_PROXIES)

    async def __call__(self, scope: ASGIMessage, receive: ASGIReceive, send: ASGISend) -> None:
        started_at = time.perf_counter()
        if is_api_path(scope["path"]):
            scope["path"] = scope["path"].removesuffix("/")
        if scope["path"] == METRICS_PATH:
            # Bypass the host check: Prometheus scrapes each node by IP address. The view still requires an API key.
            scope["headers"] = [(name, b"localhost" if name == b"host" else value) for name, value in scope["headers"]]
        path, method, headers = scope["path"], scope["method"], _decode_headers(scope["headers"])
        request = RawRequest(get_or_generate_request_id(headers.get("x-request-id")), headers, b"")
        logs.request_id_var.set(request.id)
        route = self.router.resolve_route(path)
        client_key = route.batcher.view.get_client_key(request) if route.batcher else headers.get("authorization")
        body_reader = BodyReader(self.budget, client_key)
        common_headers = [(b"x-request-id", request.id.encode())]

        def observe(status: int, *, is_refusal: bool, code: str | None = None) -> None:
            seconds = time.perf_counter() - started_at
            observe_request(method, route.pattern, status, seconds, is_refusal=is_refusal, code=code)

        async def send_from_django(message: ASGIMessage) -> None:
            if "status" in message:
                message["headers"] += common_headers
                observe(message["status"], is_refusal=message["status"] >= 400)
            await send(message)

        async def send_response(response: RawResponse) -> None:
            observe(response.status, is_refusal=response.refusal_code is not None, code=response.refusal_code)
            await _send_raw_response(response, common_headers, send)

        try:
            if probe := self.probes.handlers_by_path.get(path):
                return await send_response(await probe(request))
            redirect_url, security_headers = self.security.check_request(
                headers.get("host", "localhost"), headers.get("x-forwarded-proto", ""), path, scope["query_string"]
            )
            common_headers += security_headers
            if redirect_url:
                return await send_response(
                    RawResponse(301, b"", {"Location": redirect_url}, HTML_CONTENT_TYPE, "https_required")
                )
            request.body = await body_reader.read(headers, receive, route.max_body_bytes)
            if route.batcher and method == "POST":
                return await send_response(await route.batcher.submit(request, client_key, receive))
            return await self.django_application(scope, make_replay_receive(request.body, receive), send_from_django)
        except ConnectionResetError:
            return None
        except ProblemError as problem:
            return await send_response(build_raw_error_response(path, problem, request.id))
        finally:
            body_reader.close()
            if body_reader.size > GC_THRESHOLD_BYTES and not route.batcher:
                gc.collect()  # Django's request and response form a reference cycle that holds copies of the body.


def _decode_headers(raw_headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Return the headers by lower-case name. Join the values of a repeated header with commas, as Django does."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw_headers:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


async def _send_raw_response(response: RawResponse, common_headers: list[tuple[bytes, bytes]], send: ASGISend) -> None:
    headers = [(b"content-type", response.content_type.encode()), (b"content-length", b"%d" % len(response.body))]
    for name, value in response.headers.items():
        headers.append((name.encode(), value.encode()))
    await send({"type": "http.response.start", "status": response.status, "headers": headers + common_headers})
    await send({"type": "http.response.body", "body": response.body})
