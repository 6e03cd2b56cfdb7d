"""The HTTP client that commands use to call a running portal."""

import ssl
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec
import tenacity
from django.core.management import CommandError

from portal import timeouts
from portal.cli.base import get_api_key

RETRYABLE_STATUS_CODES = {408, 429, 500, 502, 503, 504}
MAX_RETRY_AFTER_SECONDS = 60
# After one of these errors, the request can't have reached the portal.
_PRE_SEND_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.UnsupportedProtocol, UnicodeError)


class APIResponseError(CommandError):
    """An error response from the portal, not from a proxy. `code` is one of the documented error codes."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _ProblemItem(msgspec.Struct):
    pointer: str = ""
    issue: str = ""


class _ProblemDetails(msgspec.Struct):
    """An RFC 9457 body. Every member is optional, because a proxy may send its own."""

    code: str | None = None
    title: str | None = None
    detail: str | None = None
    errors: tuple[_ProblemItem, ...] = ()


@dataclass
class RetryState:
    """The state of one request across its attempts."""

    unconfirmed_count: int = 0  # Attempts that the portal may have processed, but that got no conclusive response.
    started_at: float = field(default_factory=time.monotonic)  # The retry timeout is measured from this time.


class APIClient:
    """Calls the API at `url` with the key in FIGURE_PORTAL_KEY, and retries transient failures. Thread-safe.

    The retry timeout is `timeouts.CLIENT_INITIAL_RETRY` until any request gets a successful response or a 429, and
    `timeouts.CLIENT_RETRY` from then on.
    """

    def __init__(self, url: str) -> None:
        api_key = get_api_key()
        if not (api_key and api_key.isascii() and api_key.isprintable()):
            raise CommandError("Set FIGURE_PORTAL_KEY to an API key.")
        self.url = url.rstrip("/").removesuffix("/api/v1")
        # Unlike httpx's bundled certificates, this includes the certificate authorities that the system trusts.
        ssl_context = ssl.create_default_context()
        try:
            self._http_client = httpx.Client(
                headers={"Authorization": f"Bearer {api_key}"}, timeout=timeouts.CLIENT_REQUEST, verify=ssl_context
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise CommandError(f"The proxy URL in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY is invalid: {error}") from None
        self._retry_timeout = timeouts.CLIENT_INITIAL_RETRY
        self._stop_event = threading.Event()

    def request(self, method: str, path: str, *, retry: bool = True, **options: Any) -> bytes:
        """Return the body from `fetch_response`. Pass `retry=False` unless the request is idempotent."""
        return self.fetch_response(method, path, RetryState(), retry=retry, **options).content

    def fetch_response(
        self, method: str, path: str, retry_state: RetryState, *, retry: bool = True, **options: Any
    ) -> httpx.Response:
        """Send a request to `path`, relative to `/api/v1/`, and return its successful JSON response.

        Each attempt updates `retry_state`, and `options` are passed to httpx. Raise `APIResponseError` for an error
        response from the portal, and `CommandError` for any other failure.
        """
        run_with_retries = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient_error)
            | tenacity.retry_if_result(lambda response: response.status_code in RETRYABLE_STATUS_CODES),
            wait=_compute_retry_delay,
            sleep=tenacity.sleep_using_event(self._stop_event),
            stop=lambda _: not retry or time.monotonic() > retry_state.started_at + self._retry_timeout,
            retry_error_callback=lambda call_state: call_state.outcome and call_state.outcome.result(),
        )
        try:
            request = self._http_client.build_request(method, f"{self.url}/api/v1/{path}", **options)
            response = run_with_retries(self._send_once, request, retry_state)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise CommandError(f"Can't reach the portal at {self.url}: {error}") from None
        if not _is_json_success(response):
            raise self._build_response_error(response)
        self._retry_timeout = timeouts.CLIENT_RETRY
        return response

    def stop(self) -> None:
        """Cancel all further attempts, on every thread. An attempt that is in progress may still complete."""
        self._stop_event.set()

    def build_unexpected_response_error(self, status: int = 200) -> CommandError:
        return CommandError(f"{self.url} returned {status}, but not a portal API response. Check the URL.")

    def _send_once(self, request: httpx.Request, retry_state: RetryState) -> httpx.Response:
        if self._stop_event.is_set():
            raise CommandError("The request was cancelled.")
        retry_state.unconfirmed_count += 1
        try:
            response = self._http_client.send(request)
        except _PRE_SEND_ERRORS:
            retry_state.unconfirmed_count -= 1
            raise
        # A 5xx can follow the commit, and so can a 2xx that a proxy has rewritten. Both leave the attempt unconfirmed.
        if 300 <= response.status_code < 500 or _is_json_success(response):
            retry_state.unconfirmed_count -= 1
        if response.status_code == 429:  # Rate limiting is not an outage, so restart the timeout after the delay.
            retry_state.started_at = time.monotonic() + _parse_retry_after(response)
            self._retry_timeout = timeouts.CLIENT_RETRY
        return response

    def _build_response_error(self, response: httpx.Response) -> CommandError:
        """Describe a failed response. One without a problem `code` is from a proxy or another server."""
        status, problem = response.status_code, _parse_problem(response)
        detail = problem.detail or problem.title
        if problem.code:
            issues = [f"{item.pointer}: {item.issue}".removeprefix(": ") for item in problem.errors]
            message = " ".join([f"The portal returned {status}: {detail or problem.code}", *issues])
            return APIResponseError(message, status, problem.code)
        if response.has_redirect_location:
            location = response.headers["location"]
            return CommandError(f"{self.url} returned {status}, a redirect to {location}. Use the portal's direct URL.")
        if status == 413:
            detail = f"Increase its request body limit: this body was {len(response.request.content):,} bytes."
        elif status in (502, 503, 504):
            detail = detail or "The proxy received no response from the portal."
        elif not detail and status not in (401, 403, 407, *RETRYABLE_STATUS_CODES):
            return self.build_unexpected_response_error(status)
        status_line = f"{status} {httpx.codes.get_reason_phrase(status)}".strip()
        return CommandError(f"A proxy at {self.url} returned {status_line}. {detail or ''}".strip())


def _get_media_type(response: httpx.Response) -> str:
    return response.headers.get("content-type", "").partition(";")[0].strip().lower()


def _is_json_success(response: httpx.Response) -> bool:
    return response.is_success and _get_media_type(response) == "application/json"


def _parse_problem(response: httpx.Response) -> _ProblemDetails:
    """Return the problem details in `response`, or empty ones if it has none or they are malformed."""
    if _get_media_type(response) != "application/problem+json":
        return _ProblemDetails()
    try:
        return msgspec.json.decode(response.content, type=_ProblemDetails)
    except msgspec.DecodeError, UnicodeError:
        return _ProblemDetails()


def _is_transient_error(error: BaseException) -> bool:
    is_transport_error = isinstance(error, httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError)
    return is_transport_error and "CERTIFICATE_VERIFY_FAILED" not in str(error)


def _parse_retry_after(response: httpx.Response) -> float:
    """Return `Retry-After` in seconds, up to `MAX_RETRY_AFTER_SECONDS`, or 0 if it is absent or not an integer."""
    value = response.headers.get("retry-after", "")
    return min(float(value), MAX_RETRY_AFTER_SECONDS) if value.isdecimal() else 0


def _compute_retry_delay(call_state: tenacity.RetryCallState) -> float:
    """Return the seconds until the next attempt: `Retry-After` if present, and otherwise exponential backoff."""
    outcome = call_state.outcome
    retry_after = _parse_retry_after(outcome.result()) if outcome and not outcome.failed else 0
    return retry_after or tenacity.wait_exponential(0.1, max=2)(call_state)
