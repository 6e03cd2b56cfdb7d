"""Evaluation of the rules against a registry snapshot, with caching of the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import msgspec

from figures.validation.codes import Note, Outcome, normalize_error_code
from figures.validation.rule_input import RuleInput
from figures.validation.rules import (
    check_rules,
    generate_notes,
    generate_scheduled_change_notes,
    get_mandatory_labels,
    has_dollar_claim,
    is_blocked,
)
from figures.validation.unknown_terms import find_unknown_terms, get_known_terms
from portal.api.fields import MAX_ERROR_COUNT
from portal.http.problems import ErrorItem
from registry.proposals import ScheduledChange
from registry.snapshot import Snapshot

MAX_RULE_CACHE_BYTES = 16 * 1024 * 1024


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class RuleResult:
    """The result of evaluating the rules on one `RuleInput`.

    Instances are shared between figures, and are compared and hashed by identity so that they are cheap cache keys.
    """

    rule_input: RuleInput
    outcome: Outcome
    errors: tuple[ErrorItem, ...] = ()  # Each code is a value of `Code`.
    notes: tuple[Note, ...] = ()
    labels: tuple[str, ...] = ()  # This and the next two fields are set only for an accepted figure.
    baseline_sentence: str = ""
    shows_dollar: bool = False
    unknown_terms: tuple[str, ...] = ()  # Set only for a rejected figure.

    @property
    def estimated_bytes(self) -> int:
        """The approximate memory use of this result, for bounding caches."""
        return 600 + 3 * len(msgspec.json.encode(self.rule_input)) + 400 * len(self.errors)


class RuleEngine:
    """Evaluate the rules against one registry snapshot, and cache the results."""

    def __init__(self, registry: Snapshot, scheduled_changes: Sequence[ScheduledChange] = ()) -> None:
        self.registry = registry
        self.known_terms = get_known_terms(registry)
        _, *snapshots = accumulate(
            scheduled_changes, lambda snapshot, change: change.apply_to(snapshot), initial=registry
        )
        self._future_snapshots = list(zip(scheduled_changes, snapshots, strict=True))
        self._cache: dict[RuleInput, RuleResult] = {}
        self._cache_bytes = 0

    def evaluate_rules(self, rule_input: RuleInput) -> RuleResult:
        """Return the result for `rule_input`. The cache is cleared when it exceeds `MAX_RULE_CACHE_BYTES`."""
        result = self._cache.get(rule_input)
        if result is None:
            if self._cache_bytes > MAX_RULE_CACHE_BYTES:
                self._cache, self._cache_bytes = {}, 0
            result = self._compute_result(rule_input)
            self._cache[rule_input] = result
            self._cache_bytes += result.estimated_bytes
        return result

    def evaluate_parse_error(self, error: ErrorItem) -> RuleResult:
        """Return the rejection of a payload that could not be parsed, with `error` as its only error."""
        return self.evaluate_rules(RuleInput(faults=(error,)))

    def _compute_result(self, rule_input: RuleInput) -> RuleResult:
        registry = self.registry
        if errors := (*map(normalize_error_code, rule_input.faults), *check_rules(rule_input, registry)):
            unknown_terms = find_unknown_terms(rule_input, self.known_terms)
            return RuleResult(
                rule_input, Outcome.REJECTED, errors=errors[:MAX_ERROR_COUNT], unknown_terms=unknown_terms
            )
        notes = (
            *generate_notes(rule_input, registry),
            *generate_scheduled_change_notes(rule_input, self._future_snapshots),
        )
        if is_blocked(rule_input):
            return RuleResult(rule_input, Outcome.BLOCKED, notes=notes)
        assert rule_input.baseline
        labels = get_mandatory_labels(rule_input, registry) if rule_input.labels is None else rule_input.labels
        return RuleResult(
            rule_input,
            Outcome.ACCEPTED,
            notes=notes,
            labels=tuple(dict.fromkeys(filter(None, labels))),
            baseline_sentence=registry.baselines[rule_input.baseline].sentence,
            shows_dollar=has_dollar_claim(rule_input),
        )
