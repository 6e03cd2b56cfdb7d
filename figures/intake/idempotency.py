"""Handle the `Idempotency-Key` header: store a request once, and replay its response for each retry."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from uuid import UUID

from figures.intake.requests import IntakeRequest, build_intake_response
from figures.models import IdempotencyRecord, Submission
from figures.storage import iter_decision_json
from portal.http.messages import RawRequest, RawResponse
from portal.http.problems import ProblemError

MAX_IDEMPOTENCY_KEY_LENGTH = 255
REPLAYED_HEADER = "Idempotent-Replayed"
IDEMPOTENCY_KEY_REUSED_ERROR = ProblemError(
    409,
    "idempotency_key_reused",
    "This `Idempotency-Key` was already used with a different body or path. Use a new key for each attempt.",
)

_QUOTED_STRING_PATTERN = re.compile(r'"((?:[^"\\]|\\["\\])+)"')  # An RFC 8941 string.


def parse_idempotency_key(raw_request: RawRequest) -> str | None:
    """Return the unquoted key, or `None` if it is absent or empty. Raise `ProblemError` (400) if it is too long."""
    key = _get_header_value(raw_request)
    if match := key.startswith('"') and _QUOTED_STRING_PATTERN.fullmatch(key):
        key = re.sub(r"\\(.)", r"\1", match[1])
    if len(key) > MAX_IDEMPOTENCY_KEY_LENGTH:
        detail = f"`Idempotency-Key` exceeds {MAX_IDEMPOTENCY_KEY_LENGTH} characters. Use a shorter key."
        raise ProblemError(400, "invalid_idempotency_key", detail)
    return key or None


def compute_request_fingerprint(route_name: str, request: IntakeRequest) -> bytes:
    """Return the SHA-256 of the route name and the decompressed body, which a retry must match."""
    digest = hashlib.sha256(f"{route_name}\n".encode())
    digest.update(request.body.content)
    return digest.digest()


def get_replay_responses(route_name: str, requests: Sequence[IntakeRequest]) -> dict[IntakeRequest, RawResponse]:
    """Return a response for each request whose key is already stored, and omit the other requests.

    The response is the original one if the fingerprints match, and a 409 otherwise. One query looks up all keys.
    """
    requests_by_key = defaultdict(list)
    for request in requests:
        if request.idempotency_key:
            # Storage format 1 did not unquote keys, so the quoted and unquoted forms can each have a record.
            for key in {request.idempotency_key, _get_header_value(request.raw)}:
                requests_by_key[request.caller.service_id, key].append(request)
    if not requests_by_key:
        return {}

    records = IdempotencyRecord.objects.filter(
        service__in={service_id for service_id, _ in requests_by_key}, key__in={key for _, key in requests_by_key}
    )
    responses = {}
    for record in records:
        for request in requests_by_key[record.service_id, record.key]:
            if record.fingerprint == compute_request_fingerprint(route_name, request):
                responses[request] = _build_replay_response(record, request.raw.id)
            else:
                responses.setdefault(request, IDEMPOTENCY_KEY_REUSED_ERROR.to_response(request.raw.id))
    return responses


def _get_header_value(raw_request: RawRequest) -> str:
    return raw_request.headers.get("idempotency-key", "").strip()


def _build_replay_response(record: IdempotencyRecord, request_id: str) -> RawResponse:
    """Rebuild the original response from the stored decisions. `request_id` is the retry's, for an error response."""
    id_range = range(record.first_id.int, record.first_id.int + record.size)
    submissions = Submission.objects.filter(id__gte=record.first_id, id__lt=UUID(int=id_range.stop))
    outcomes = list(submissions.values_list("group__outcome", flat=True))
    try:
        decisions_json = b",".join(iter_decision_json(id_range))
    except ProblemError as problem:  # Fail only this request, not the others that are processed with it.
        return problem.to_response(request_id)
    response = build_intake_response(record.status, decisions_json, outcomes, record.request_id)
    response.headers[REPLAYED_HEADER] = "true"
    return response
