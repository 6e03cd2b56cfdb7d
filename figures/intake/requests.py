"""A parsed intake request, the validation of its figures, and its response.

Responses are assembled from decisions that are already encoded, so a replay is byte-identical to the original.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from io import BytesIO
from itertools import chain, islice, repeat

from figures.intake.parsing import ParsedBody
from figures.validation.codes import Code, Outcome
from figures.validation.engine import RuleResult
from figures.validation.validator import FigureEnvelope, FigureValidator
from portal import clock
from portal.accounts.api_keys import Caller
from portal.http.messages import PROBLEM_CONTENT_TYPE, RawRequest, RawResponse
from portal.http.problems import ProblemError
from portal.ids import ONE_MICROSECOND, generate_ids
from portal.utils import exactjson

BATCH_STATUS_CODE = 200
VALIDATION_CHUNK_BYTES = 32 * 1024  # Average payload bytes per chunk. Bounds the memory of decoded figures.
MAX_VALIDATION_CHUNK_FIGURES = 100  # Even a tiny payload can produce many errors.

# These texts are not stored, so changing them would change the bytes of a replayed response.
_REJECTION_PROBLEMS = {
    400: ProblemError(400, "malformed_json", "The body is not JSON: see `errors`."),
    422: ProblemError(422, "rejected", "The figure was rejected: see `errors`, and `repair` if it is not null."),
}


@dataclass(slots=True, eq=False)
class IntakeRequest:
    """An authenticated, parsed request. `validate_requests` fills its parallel lists, with one item per figure."""

    raw: RawRequest
    caller: Caller
    body: ParsedBody
    idempotency_key: str | None = None
    received_at: str = ""
    ids: list[str] = field(default_factory=list)
    references: list[str | None] = field(default_factory=list)
    decisions: list[bytes] = field(default_factory=list)  # Newline-terminated JSON.
    outcomes: list[Outcome] = field(default_factory=list)
    # A dry run keeps only the first rule result, because they can be large.
    rule_results: list[RuleResult] = field(default_factory=list)

    @property
    def status_code(self) -> int:
        return BATCH_STATUS_CODE if self.body.is_batch else get_status_code(self.rule_results[0])

    def assign_ids(self, now: datetime, *, dry_run: bool) -> Iterator[FigureEnvelope]:
        """Set `received_at` and `ids`, and return an iterator of envelopes, whose ids are `None` in a dry run."""
        figure_count = len(self.body.payloads)
        self.received_at = clock.format_rfc3339(now)
        self.ids = generate_ids(now, figure_count or 1)  # An empty batch needs one for `IdempotencyRecord.first_id`.
        service_name = self.caller.name if self.caller.service_id else None
        submission_ids = repeat(None, figure_count) if dry_run else self.ids[:figure_count]
        return zip(submission_ids, repeat(self.received_at), repeat(service_name), repeat(self.body.parse_error))

    def build_response(self) -> RawResponse:
        decisions_json = b"".join(self.decisions)[:-1].replace(b"\n", b",")
        return build_intake_response(self.status_code, decisions_json, self.outcomes, self.raw.id)


def validate_requests(
    requests: Sequence[IntakeRequest], validator: FigureValidator, now: datetime, *, dry_run: bool = False
) -> None:
    """Validate every figure in `requests`, and set the ids and results on each request.

    Chunks span requests, so that single figures are validated as fast as those of a batch. The requests get
    timestamps one microsecond apart, starting at `now`.
    """
    envelopes = chain.from_iterable(
        [request.assign_ids(now + index * ONE_MICROSECOND, dry_run=dry_run) for index, request in enumerate(requests)]
    )
    references: list[str | None] = []
    decision_lines: list[bytes] = []
    outcomes: list[Outcome] = []
    rule_results: list[RuleResult] = []
    for chunk in _iter_chunks([*chain.from_iterable(request.body.payloads for request in requests)]):
        decisions, chunk_results = validator.validate_payloads(chunk, islice(envelopes, len(chunk)))
        references += [decision.reference for decision in decisions]
        decision_lines += BytesIO(exactjson.encode_lines(decisions)).readlines()
        outcomes += [decision.outcome for decision in decisions]
        if not dry_run:
            rule_results += chunk_results
        elif not rule_results:
            rule_results += chunk_results[:1]

    start = 0
    for request in requests:
        end = start + len(request.body.payloads)
        request.references = references[start:end]
        request.decisions = decision_lines[start:end]
        request.outcomes = outcomes[start:end]
        request.rule_results = rule_results[start:end]
        start = end


def _iter_chunks(payloads: list[bytes]) -> Iterator[list[bytes]]:
    """Split `payloads` into chunks of equal length that average about `VALIDATION_CHUNK_BYTES`."""
    total_bytes = sum(map(len, payloads))
    chunk_length = min(len(payloads) * VALIDATION_CHUNK_BYTES // (total_bytes + 1), MAX_VALIDATION_CHUNK_FIGURES) or 1
    return (payloads[start : start + chunk_length] for start in range(0, len(payloads), chunk_length))


def get_status_code(rule_result: RuleResult) -> int:
    """Return the HTTP status for a single figure: 201 if accepted or blocked, 400 if not JSON, and otherwise 422."""
    if not rule_result.errors:
        return 201
    return 400 if rule_result.errors[0].code == Code.MALFORMED_JSON else 422


def build_intake_response(status: int, decisions_json: bytes, outcomes: Sequence[str], request_id: str) -> RawResponse:
    """Build a batch response, a rejection or a plain decision, according to `status`.

    `decisions_json` is comma-separated JSON objects. A rejection merges its decision with RFC 9457 problem members.
    """
    if status == BATCH_STATUS_CODE:
        counts_json = exactjson.encode({outcome.value: outcomes.count(outcome) for outcome in Outcome})
        return RawResponse(status, b'{"results":[%b],%b' % (decisions_json, counts_json[1:]))
    if problem := _REJECTION_PROBLEMS.get(status):
        body = exactjson.merge_json_objects(decisions_json, problem.to_response(request_id).body)
        return RawResponse(status, body, {}, PROBLEM_CONTENT_TYPE)
    return RawResponse(status, decisions_json)
