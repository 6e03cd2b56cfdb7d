"""The validation rules, which yield errors, and the notes about a figure that has no errors.

Each rule is a pure function of a `RuleInput` and a registry snapshot. Numbered rules refer to `RULE_DESCRIPTIONS`.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from itertools import islice

from figures.validation.codes import Code, Note, NoteCode, Verdict
from figures.validation.rule_input import GuardRuleInput, RuleInput
from portal.api.fields import ABSENT_ITEM, MAX_ERROR_COUNT
from portal.http.problems import ErrorItem
from portal.utils.text import (
    MAX_SUGGESTION_COUNT,
    describe_invisible_difference,
    find_closest_name,
    format_suggestion,
    quote_input,
)
from registry.proposals import ScheduledChange
from registry.snapshot import Answers, EntryState, Snapshot, SnapshotEntry, get_singular_name

PRICED_VERDICTS = (Verdict.PROVEN, Verdict.ESTIMATED)


def get_unretired_entry[AnyEntry: SnapshotEntry](
    entries: Mapping[str, AnyEntry], entry_id: str | None
) -> AnyEntry | None:
    """Return the entry with `entry_id`, or None if the id is None, unregistered or retired."""
    entry = entries.get(entry_id or ABSENT_ITEM)
    return entry if entry and not entry.is_retired else None


def iter_guards(rule_input: RuleInput) -> Iterator[tuple[str, GuardRuleInput]]:
    """Yield the JSON pointer and the value of each non-null guard result."""
    return ((f"/guards/{index}", guard) for index, guard in enumerate(rule_input.guards) if guard)


def iter_registry_references(rule_input: RuleInput) -> Iterator[tuple[str, str, str]]:
    """Yield `(kind, pointer, entry_id)` for each registry id in the figure, whether or not it is registered."""
    references = [
        ("methods", "/basis/method", rule_input.method),
        ("baselines", "/baseline/kind", rule_input.baseline),
        *(("labels", f"/approximations/{index}", label) for index, label in enumerate(rule_input.labels or ())),
        ("descriptors", "/descriptor", rule_input.descriptor),
    ]
    for pointer, guard in iter_guards(rule_input):
        references += [("guards", f"{pointer}/name", guard.name), ("labels", f"{pointer}/label", guard.label)]
    return ((kind, pointer, entry_id) for kind, pointer, entry_id in references if entry_id)


def is_blocked(rule_input: RuleInput) -> bool:
    """Return whether any guard failed."""
    return any(guard.passed is False for _, guard in iter_guards(rule_input))


def has_dollar_claim(rule_input: RuleInput) -> bool:
    """Return whether the figure claims an amount: it is PROVEN or ESTIMATED, not `unpriced`, and every guard passed."""
    all_guards_passed = all(guard.passed for _, guard in iter_guards(rule_input))
    return rule_input.verdict in PRICED_VERDICTS and rule_input.unpriced is False and all_guards_passed


def get_mandatory_labels(rule_input: RuleInput, registry: Snapshot) -> list[str]:
    """Return the label ids that the method and the passing guards require, or [] for an unknown or retired method."""
    method = get_unretired_entry(registry.methods, rule_input.method)
    if method is None:
        return []
    guard_labels = [
        get_unretired_entry(registry.labels, guard.label) for _, guard in iter_guards(rule_input) if guard.passed
    ]
    return list(dict.fromkeys([*method.labels, *(label.id for label in guard_labels if label)]))


def get_dropped_labels(rule_input: RuleInput, registry: Snapshot) -> list[str]:
    """Return the mandatory labels that `approximations` lacks, or [] if that field is absent or invalid."""
    if rule_input.labels is None or None in rule_input.labels:
        return []
    return [label for label in get_mandatory_labels(rule_input, registry) if label not in rule_input.labels]


def format_replacement_hint(entry: SnapshotEntry) -> str:
    """Return a sentence, with a leading space, that names the entry's replacement, or "" if it has none."""
    return f" Use “{entry.replaced_by}” instead." if entry.replaced_by else ""


def _format_ids(entry_ids: Sequence[str]) -> str:
    return ", ".join(map(quote_input, entry_ids))


def check_verdict_registered(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rule 1: `verdict` must be a `Verdict`. Suggest one only if it differs just in case or surrounding whitespace."""
    if rule_input.verdict and rule_input.verdict not in Verdict.__members__:
        suggestion = Verdict.__members__.get(rule_input.verdict.strip().upper())
        issue = (
            f"`verdict` must be PROVEN, ESTIMATED or UNPROVABLE, not {quote_input(rule_input.verdict)}."
            f"{format_suggestion(suggestion)}"
        )
        yield ErrorItem(Code.VERDICT_UNREGISTERED, "/verdict", issue, suggestion and suggestion.value)


def check_registry_references(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rules 1 and 4: every method, baseline, label, descriptor and guard id must be registered and not retired."""
    unregistered_count = 0
    for kind, pointer, entry_id in iter_registry_references(rule_input):
        noun, entries = get_singular_name(kind), registry.get_entries(kind)
        if entry_id not in entries:
            unregistered_count += 1
            suggestion = None
            if unregistered_count <= MAX_SUGGESTION_COUNT:
                suggestion = find_closest_name(entry_id, registry.preferred_ids[kind])
            hint = (
                format_suggestion(suggestion, entry_id) or " Use a registered id, or ask a maintainer to add this one."
            )
            issue = f"{quote_input(entry_id)} is not a registered {noun}.{hint}"
            yield ErrorItem(Code(f"{noun}_unregistered"), pointer, issue, suggestion)
        elif entries[entry_id].is_retired:
            hint = format_replacement_hint(entries[entry_id]) or f" Use an active {noun} from the registry."
            yield ErrorItem(Code(f"{noun}_retired"), pointer, f"The {noun} “{entry_id}” is retired.{hint}")


def check_baseline_sentence(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rule 1: `baseline.desc` must equal the baseline's current sentence or one of its former sentences."""
    baseline = get_unretired_entry(registry.baselines, rule_input.baseline)
    sentence = rule_input.sentence
    if baseline and sentence and sentence not in (baseline.sentence, *baseline.former_sentences):
        issue = f"`baseline.desc` must exactly match the registered sentence of “{baseline.id}”: “{baseline.sentence}”."
        issue += describe_invisible_difference(sentence, baseline.sentence)
        yield ErrorItem(Code.BASELINE_DESC_MISMATCH, "/baseline/desc", issue)


def check_proven_requirements(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rule 2: a PROVEN figure requires a proven-capable method, `basis.evidence_ref` and at least one row."""
    if rule_input.verdict != Verdict.PROVEN:
        return
    method = get_unretired_entry(registry.methods, rule_input.method)
    if method and not method.proven_capable:
        issue = (
            f"The method “{method.id}” is not proven-capable, so `verdict` cannot be PROVEN."
            " Set `verdict` to ESTIMATED, or use a proven-capable method."
        )
        yield ErrorItem(Code.METHOD_NOT_PROVEN_CAPABLE, "/basis/method", issue)
    if rule_input.has_evidence is False:
        issue = (
            "`basis.evidence_ref` is required when `verdict` is PROVEN."
            " Add a link to the evidence, or set `verdict` to ESTIMATED."
        )
        yield ErrorItem(Code.EVIDENCE_REQUIRED, "/basis/evidence_ref", issue)
    if rule_input.has_rows is False:
        issue = (
            "`basis.rows` must be at least 1 when `verdict` is PROVEN."
            " Send the number of rows measured, or change `verdict`."
        )
        yield ErrorItem(Code.PROVEN_WITHOUT_ROWS, "/basis/rows", issue)


def check_evidence_link(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rule 2: if present, `basis.evidence_ref` must match `EVIDENCE_LINK_PATTERN`, for any verdict."""
    if rule_input.has_evidence and not rule_input.evidence_is_link:
        issue = (
            "`basis.evidence_ref` must be a URI such as https://example.com/runs/7, or an absolute path such as"
            " /runs/7. Whitespace, backslashes and the javascript, data and vbscript schemes are not allowed."
        )
        yield ErrorItem(Code.EVIDENCE_NOT_LINK, "/basis/evidence_ref", issue)


def check_unprovable_reason(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rule 3: an UNPROVABLE figure requires `basis.reason`."""
    if rule_input.verdict == Verdict.UNPROVABLE and rule_input.has_reason is False:
        issue = "`basis.reason` is required when `verdict` is UNPROVABLE. State which evidence was missing."
        yield ErrorItem(Code.REASON_REQUIRED, "/basis/reason", issue)


def check_mandatory_labels(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Rule 4: if present, `approximations` must include every mandatory label."""
    if dropped_labels := get_dropped_labels(rule_input, registry):
        issue = f"`approximations` must include every mandatory label. Add {_format_ids(dropped_labels)}."
        yield ErrorItem(Code.LABEL_DROPPED, "/approximations", issue)


def check_amount_consistency(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Check that `usd` is consistent with `verdict`, `unpriced` and `ci`."""
    if rule_input.has_usd is False and has_dollar_claim(rule_input):
        issue = f"`usd` is required when `verdict` is {rule_input.verdict}. Send the amount, or set `unpriced` to true."
        yield ErrorItem(Code.USD_REQUIRED, "/usd", issue)
    if rule_input.has_usd and rule_input.unpriced and rule_input.verdict in PRICED_VERDICTS:
        issue = "`usd` is not allowed when `unpriced` is true. Remove `usd`, or set `unpriced` to false."
        yield ErrorItem(Code.USD_ON_UNPRICED, "/usd", issue)
    if rule_input.usd_outside_interval and has_dollar_claim(rule_input):
        issue = "`usd` must be between `ci.lo_usd` and `ci.hi_usd`. Correct the amount or the interval."
        yield ErrorItem(Code.INVALID_CI, "/ci", issue)


def check_guard_results(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Check that each guard occurs once, with a `reason` if it failed and a `label` if it repriced."""
    previous_names = set()
    for pointer, guard in iter_guards(rule_input):
        if guard.name in previous_names and get_unretired_entry(registry.guards, guard.name):
            issue = f"`guards` has more than one result for “{guard.name}”. Remove the duplicate."
            yield ErrorItem(Code.GUARD_DUPLICATE, f"{pointer}/name", issue)
        previous_names.add(guard.name)
        if guard.passed is False and guard.has_reason is False:
            issue = "A guard's `reason` is required when `passed` is false. State why the guard failed."
            yield ErrorItem(Code.GUARD_REASON_REQUIRED, f"{pointer}/reason", issue)
        if guard.repriced and guard.label == ABSENT_ITEM:
            issue = (
                "A guard's `label` is required when `repriced` is true. Set it to the label that the repricing adds."
            )
            yield ErrorItem(Code.GUARD_LABEL_REQUIRED, f"{pointer}/label", issue)


def check_declared_guards(rule_input: RuleInput, registry: Snapshot) -> Iterator[ErrorItem]:
    """Check that `guards` has a result for each guard that the descriptor declares, unless a guard name is invalid."""
    descriptor = get_unretired_entry(registry.descriptors, rule_input.descriptor)
    evaluated_names = {guard.name for _, guard in iter_guards(rule_input)}
    if descriptor is None or None in evaluated_names:
        return
    if missing_names := [name for name in descriptor.guards if name not in evaluated_names]:
        issue = (
            f"`guards` must have a result for every guard that the descriptor “{descriptor.id}” declares."
            f" Add {_format_ids(missing_names)}."
        )
        yield ErrorItem(Code.GUARD_NOT_EVALUATED, "/guards", issue)


RULE_CHECKS = [
    check_verdict_registered,
    check_registry_references,
    check_baseline_sentence,
    check_proven_requirements,
    check_evidence_link,
    check_unprovable_reason,
    check_mandatory_labels,
    check_amount_consistency,
    check_guard_results,
    check_declared_guards,
]


def check_rules(rule_input: RuleInput, registry: Snapshot) -> list[ErrorItem]:
    """Run `RULE_CHECKS` in order, and return the first `MAX_ERROR_COUNT` errors."""
    return list(islice((error for check in RULE_CHECKS for error in check(rule_input, registry)), MAX_ERROR_COUNT))


def generate_notes(rule_input: RuleInput, registry: Snapshot) -> Iterator[Note]:
    """Yield warnings about a figure, and the adjustments made to it. It must have no errors under `registry`."""
    assert rule_input.method
    assert rule_input.baseline
    method, baseline = registry.methods[rule_input.method], registry.baselines[rule_input.baseline]

    for kind, pointer, entry_id in iter_registry_references(rule_input):
        entry = registry.get_entries(kind)[entry_id]
        if entry.state is EntryState.DEPRECATED:
            issue = f"The {get_singular_name(kind)} “{entry_id}” is deprecated.{format_replacement_hint(entry)}"
            yield Note(code=NoteCode.DEPRECATED, pointer=pointer, issue=issue)
    if rule_input.sentence != baseline.sentence:
        issue = f"`baseline.desc` is a former sentence of “{baseline.id}”. Use “{baseline.sentence}” instead."
        yield Note(code=NoteCode.DEPRECATED, pointer="/baseline/desc", issue=issue)

    if is_blocked(rule_input):
        return  # The remaining notes describe the canonical figure, which a blocked decision does not have.

    if rule_input.verdict == Verdict.UNPROVABLE and (rule_input.has_usd or rule_input.has_interval):
        issue = "`usd` and `ci` are withheld when `verdict` is UNPROVABLE. Omit them."
        yield Note(code=NoteCode.USD_WITHHELD, pointer="/usd" if rule_input.has_usd else "/ci", issue=issue)
    if rule_input.labels is None and (mandatory_labels := get_mandatory_labels(rule_input, registry)):
        issue = f"`approximations` was omitted, so it was set to the mandatory labels: {', '.join(mandatory_labels)}."
        yield Note(code=NoteCode.LABELS_FILLED, pointer="/approximations", issue=issue)
    if method.answers is Answers.SAFETY and has_dollar_claim(rule_input):
        issue = f"The method “{method.id}” measures whether a change is safe. It does not measure the savings in `usd`."
        yield Note(code=NoteCode.DOLLAR_ON_SAFETY_METHOD, pointer="/basis/method", issue=issue)
    if rule_input.verdict == Verdict.PROVEN and not baseline.savings:
        issue = f"“{baseline.id}” is not a savings baseline, so a PROVEN `verdict` does not establish a saving."
        yield Note(code=NoteCode.PROVEN_FORECAST, pointer="/baseline/kind", issue=issue)


def generate_scheduled_change_notes(
    rule_input: RuleInput, future_snapshots: Sequence[tuple[ScheduledChange, Snapshot]]
) -> Iterator[Note]:
    """Yield a note about the first scheduled change that will reject the figure, if there is one.

    `future_snapshots` pairs each change with the registry that it will produce, in the order that they take effect.
    """
    for change, registry in future_snapshots:
        if errors := check_rules(rule_input, registry):
            effective_at = f"{change.effective_at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
            summary = f"From {effective_at}, change {change.id} will reject this figure."
            issue = " ".join([summary, *(error.issue for error in errors)])
            yield Note(code=NoteCode.WILL_BE_REJECTED, pointer=errors[0].pointer, issue=issue)
            return
