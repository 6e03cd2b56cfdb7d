"""The entry point of validation, which turns a figure's JSON bytes into a `Decision`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from figures.validation.codes import Code, Outcome, serialize_error
from figures.validation.decisions import Claimed, Decision, build_canonical_figure
from figures.validation.engine import RuleEngine, RuleResult
from figures.validation.masking import AmountMasker
from figures.validation.repairs import JSONPatch, build_repair_patch
from figures.validation.serializers import FigureSerializer, ParsedFigure
from figures.validation.unknown_terms import rewrite_unknown_terms
from portal.api.fields import FieldValidationError
from portal.http.problems import ErrorItem
from portal.utils import exactjson
from registry.proposals import ScheduledChange
from registry.snapshot import Snapshot

MAX_FIGURE_BYTES = 64 * 1024
FIGURE_TOO_LARGE_ERROR = ErrorItem(
    Code.OUT_OF_RANGE, "", f"A figure must be at most {MAX_FIGURE_BYTES:,} bytes of JSON."
)

# (submission_id, received_at, service, body_error). `body_error` is set if a batch could not be split into figures.
type FigureEnvelope = tuple[str | None, str, str | None, ErrorItem | None]


def build_malformed_json_error(cause: exactjson.MalformedJSONError) -> ErrorItem:
    return ErrorItem(Code.MALFORMED_JSON, "", f"The JSON is malformed: {cause}.")


class FigureValidator:
    """Validate figures against one registry snapshot, without database access.

    `scheduled_changes` are the approved changes that are not in effect yet, in the order that they take effect. They
    produce only `will_be_rejected` notes.
    """

    def __init__(self, registry: Snapshot, scheduled_changes: Sequence[ScheduledChange] = ()) -> None:
        self.registry = registry
        self.rule_engine = RuleEngine(registry, scheduled_changes)
        self.serializer = FigureSerializer(context={"rule_engine": self.rule_engine})
        self._repair_cache: WeakKeyDictionary[RuleResult, JSONPatch | None] = WeakKeyDictionary()

    def validate_payload(self, payload: bytes, received_at: str) -> tuple[Decision, RuleResult]:
        """Validate one figure. The decision has no submission id and no service."""
        [decision], [result] = self.validate_payloads([payload], [(None, received_at, None, None)])
        return decision, result

    def validate_payloads(
        self, payloads: Sequence[bytes], envelopes: Iterable[FigureEnvelope]
    ) -> tuple[list[Decision], list[RuleResult]]:
        """Return the decision and the rule result of each payload, in order. `envelopes` has one item per payload.

        Invalid input gives a rejected decision, not an exception. All payloads are decoded in one pass first, which is
        faster than running every step for one payload at a time.
        """
        decisions, results, revision = [], [], self.registry.revision
        parsed_figures = self.serializer.try_fast_decode(
            [b"" if len(payload) > MAX_FIGURE_BYTES else payload for payload in payloads]
        )
        for payload, parsed, envelope in zip(payloads, parsed_figures, envelopes, strict=True):
            submission_id, received_at, service, body_error = envelope
            figure, result = parsed if parsed and not body_error else self._parse_payload(payload, body_error)
            repair = None
            if not result.shows_dollar:
                masker = AmountMasker(payload)
                repair = self._get_repair_patch(payload, result, masker) if result.errors else None
                result = self._mask_amounts(masker, figure, result)
            rule_input = result.rule_input
            decision = Decision(
                id=submission_id,
                received_at=received_at,
                service=service,
                revision=revision,
                outcome=result.outcome,
                reference=figure.reference or None,
                descriptor=rule_input.descriptor,
                claimed=Claimed(rule_input.verdict, rule_input.method, rule_input.baseline),
                figure=build_canonical_figure(figure, result) if result.outcome is Outcome.ACCEPTED else None,
                guards=[*filter(None, figure.guards)] if rule_input.guards and not result.errors else (),
                errors=[serialize_error(error) for error in result.errors] if result.errors else (),
                notes=result.notes,
                repair=repair,
            )
            decisions.append(decision)
            results.append(result)
        return decisions, results

    def _parse_payload(self, payload: bytes, body_error: ErrorItem | None) -> ParsedFigure:
        """Validate `payload` with the serializer. This is the slow path, which reports every error."""
        if body_error or len(payload) > MAX_FIGURE_BYTES:
            return self.serializer.build_parse_failure(body_error or FIGURE_TOO_LARGE_ERROR)
        try:
            return self._parse_document(exactjson.decode_with_duplicates(payload))
        except exactjson.MalformedJSONError as cause:
            return self.serializer.build_parse_failure(build_malformed_json_error(cause))

    def _parse_document(self, document: Any) -> ParsedFigure:
        # Call `run_validation` directly, as `ListSerializer` does. `is_valid` needs a new serializer for each document.
        try:
            return self.serializer.run_validation(document)["parsed_figure"]
        except FieldValidationError as error:
            return error.partial_value["parsed_figure"]

    def _evaluate_document(self, document: Any) -> RuleResult:
        return self._parse_document(document).rule_result

    def _mask_amounts(self, masker: AmountMasker, figure: Any, result: RuleResult) -> RuleResult:
        """Mask the withheld amounts in all sender text that reaches a decision or a submission group.

        For a rejected figure, return the result of evaluating the masked rule input. For any other, mask the reasons
        and guard params of `figure` in place, and return `result`.
        """
        if result.errors:
            if all(masker.mask_name(term) == term for term in result.unknown_terms):
                return result
            masked_input = rewrite_unknown_terms(
                result.rule_input,
                self.rule_engine.known_terms,
                rewrite_name=masker.mask_name,
                rewrite_sentence=masker.mask_text,
                rewrite_param=masker.mask_and_truncate,
            )
            return self.rule_engine.evaluate_rules(masked_input)
        if figure.usd or figure.ci:
            guards = [guard for guard in figure.guards or () if guard]
            for struct in (figure.basis, *guards):
                struct.reason = struct.reason and masker.mask_text(struct.reason)
            for guard in guards:
                guard.params = {masker.mask_text(name): masker.mask_text(value) for name, value in guard.params.items()}
        return result

    def _get_repair_patch(self, payload: bytes, result: RuleResult, masker: AmountMasker) -> JSONPatch | None:
        """Return the repair patch, or None if there is none or it would reveal a field name that `masker` masks."""
        if result in self._repair_cache:
            return self._repair_cache[result]
        patch = build_repair_patch(payload, result, self.registry, self._evaluate_document)
        # Without serializer errors or hooks, the patch depends only on the rule input, so it can be cached.
        if not (result.rule_input.faults or self.serializer.has_hooks):
            self._repair_cache[result] = patch
        moved_names = [
            exactjson.split_json_pointer(operation["from"])[1] for operation in patch or () if "from" in operation
        ]
        return patch if all(masker.mask_name(name) == name for name in moved_names) else None


@lru_cache(maxsize=4)
def get_validator(registry: Snapshot, scheduled_changes: tuple[ScheduledChange, ...] = ()) -> FigureValidator:
    """Return a shared validator for these arguments, so that its caches are reused across requests."""
    return FigureValidator(registry, scheduled_changes)
