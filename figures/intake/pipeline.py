"""Process several intake requests together, and store their figures with one commit."""

import threading
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from figures.intake.idempotency import get_replay_responses, parse_idempotency_key
from figures.intake.metrics import record_decision_metrics
from figures.intake.parsing import ParsedBody, parse_batch_body, parse_figure_body
from figures.intake.requests import IntakeRequest, validate_requests
from figures.intake.throttling import RateLimiter, RateLimitExceededError
from figures.intake.writer import StaleCacheError, SubmissionWriter, ValidationContext
from portal import clock
from portal.accounts.api_keys import Caller, authenticate_api_key, record_api_key_usage
from portal.http.messages import RawRequest, RawResponse
from portal.http.problems import ProblemError
from portal.roles import SERVICE_ROLES

MAX_CACHED_API_KEYS = 10_000

type RequestOrResponse = IntakeRequest | RawResponse  # A pending request, or the response that has replaced it.
type ResponsesByRequest = dict[IntakeRequest, RawResponse]


class IntakeRoute(NamedTuple):
    name: str  # Must never change: it is hashed into `IdempotencyRecord.fingerprint`.
    parse_body: Callable[[RawRequest], ParsedBody]
    check_replays_first: bool  # Look up idempotency keys before validation, where validation costs more than a query.


SINGLE_FIGURE_ROUTE = IntakeRoute("figures", parse_figure_body, check_replays_first=False)
BATCH_ROUTE = IntakeRoute("figures/batch", parse_batch_body, check_replays_first=True)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.writer = SubmissionWriter()
        self.rate_limiter = RateLimiter()


class IntakePipeline:
    """Handles the requests of one route. Thread-safe.

    API keys and the validation context are cached without expiry. The writer verifies them in the statement that
    stores the figures. If any is stale, the caches are cleared and the requests are validated again.
    """

    def __init__(self, route: IntakeRoute) -> None:
        self.route = route
        self._thread_state = _ThreadState()
        self._callers_by_header: dict[str, Caller] = {}
        self._validation_context: ValidationContext | None = None

    def process_requests(self, raw_requests: Sequence[RawRequest]) -> list[RawResponse]:
        """Return one response for each request, in order. A client error fails only its own request."""
        # Read the clock after the requests have arrived, so that each one's timestamp is later than that of any
        # request that completed before it was sent.
        now = clock.now()
        items = [self._parse_request(raw_request) for raw_request in raw_requests]
        for request in _get_pending_requests(items):
            record_api_key_usage(request.caller)
        items = self._apply_rate_limits(items, now)
        while True:
            try:
                return _merge_responses(items, self._store_requests(_get_pending_requests(items), now))
            except StaleCacheError:
                self._callers_by_header.clear()
                self._validation_context = None
                now = clock.now()
                items = [self._refresh_caller(item, now) if isinstance(item, IntakeRequest) else item for item in items]

    def get_cached_service_id(self, raw_request: RawRequest) -> int | None:
        """Return the caller's service id if its API key is cached. Runs no query, so the event loop can call it."""
        caller = self._callers_by_header.get(raw_request.headers.get("authorization", ""))
        return caller.service_id if caller else None

    def _parse_request(self, raw_request: RawRequest) -> RequestOrResponse:
        """Authenticate and parse a request. Return an error response if either step fails."""
        authorization = raw_request.headers.get("authorization", "")
        try:
            caller = self._callers_by_header.get(authorization) or self._authenticate(raw_request)
        except ProblemError as problem:
            return problem.to_response(raw_request.id)
        try:
            body = self.route.parse_body(raw_request)
            return IntakeRequest(raw_request, caller, body, parse_idempotency_key(raw_request))
        except ProblemError as problem:
            return self._recheck_api_key(raw_request, problem.to_response(raw_request.id))

    def _apply_rate_limits(self, items: list[RequestOrResponse], now: datetime) -> list[RequestOrResponse]:
        """Consume quota for each pending request, and replace those that exceed their limit with a 429.

        A retry of a stored request stores nothing, so it gets its replay response even when over the limit.
        """
        if self.route.check_replays_first:
            items = _merge_responses(items, self._get_replays(_get_pending_requests(items)))
        responses = {}
        for request in _get_pending_requests(items):
            try:
                self._thread_state.rate_limiter.consume_quota(request.caller, len(request.body.payloads) or 1, now)
            except RateLimitExceededError as problem:
                response = problem.to_response(request.raw.id)
                responses[request] = response if problem.is_cached else self._recheck_api_key(request.raw, response)
        if responses and not self.route.check_replays_first:
            responses |= self._get_replays(list(responses))
        return _merge_responses(items, responses)

    def _refresh_caller(self, request: IntakeRequest, now: datetime) -> RequestOrResponse:
        """Authenticate `request` again. If its caller has changed, apply the caller's current rate limit."""
        try:
            caller = self._authenticate(request.raw)
        except ProblemError as problem:
            return problem.to_response(request.raw.id)
        if caller == request.caller:
            return request
        request.caller = caller
        return self._apply_rate_limits([request], now)[0]

    def _get_replays(self, requests: list[IntakeRequest]) -> ResponsesByRequest:
        """Return `get_replay_responses` for requests that will not reach the writer."""
        replays = get_replay_responses(self.route.name, requests)
        return {request: self._recheck_api_key(request.raw, response) for request, response in replays.items()}

    def _recheck_api_key(self, raw_request: RawRequest, response: RawResponse) -> RawResponse:
        """Return `response` if the API key is still valid, and the authentication error otherwise.

        A request that does not reach the writer needs this, because only the writer verifies cached keys.
        """
        try:
            self._authenticate(raw_request)
        except ProblemError as problem:
            return problem.to_response(raw_request.id)
        return response

    def _authenticate(self, raw_request: RawRequest) -> Caller:
        """Look up the API key in the database and update the cache. Raise `ProblemError` (401 or 403) on failure."""
        authorization = raw_request.headers.get("authorization", "")
        self._callers_by_header.pop(authorization, None)
        caller = authenticate_api_key(authorization)
        caller.require_roles(SERVICE_ROLES)
        if len(self._callers_by_header) > MAX_CACHED_API_KEYS:
            self._callers_by_header.clear()
        self._callers_by_header[authorization] = caller
        return caller

    def _store_requests(self, requests: list[IntakeRequest], now: datetime) -> ResponsesByRequest:
        """Validate and store `requests`, and return their responses. Raise `StaleCacheError` if the writer does."""
        if not requests:
            return {}
        context = self._validation_context = self._validation_context or ValidationContext.load_latest()
        validate_requests(requests, context.validator, now)
        stored_requests = self._thread_state.writer.write_requests(self.route.name, requests, context, now)
        record_decision_metrics(stored_requests)
        responses = {request: request.build_response() for request in stored_requests}
        retries = [request for request in requests if request not in responses]
        return responses | get_replay_responses(self.route.name, retries)


def _get_pending_requests(items: list[RequestOrResponse]) -> list[IntakeRequest]:
    return [item for item in items if isinstance(item, IntakeRequest)]


def _merge_responses(items: list[RequestOrResponse], responses: ResponsesByRequest) -> list[Any]:
    """Return `items` with each request that is in `responses` replaced by its response."""
    return [responses.get(item, item) if isinstance(item, IntakeRequest) else item for item in items]
