"""Generation of the JSON Patch that fixes a rejected figure, using only values from the figure and the registry."""

from collections.abc import Callable
from typing import Any

from jsonpatch import apply_patch
from jsonpointer import resolve_pointer

from figures.validation.codes import Code, Verdict
from figures.validation.engine import RuleResult
from figures.validation.rules import get_dropped_labels, get_unretired_entry
from portal.api.fields import is_absent
from portal.utils import exactjson
from portal.utils.text import MAX_SUGGESTION_COUNT
from registry.snapshot import Snapshot

type JSONPatch = list[dict[str, str]]

# Each iteration can expose the errors of the next: object names, nested field names, ids, and then rule violations.
MAX_REPAIR_ITERATIONS = 8
VERDICT_DOWNGRADE_CODES = {Code.METHOD_NOT_PROVEN_CAPABLE, Code.EVIDENCE_REQUIRED, Code.PROVEN_WITHOUT_ROWS}


def build_repair_patch(
    payload: bytes, result: RuleResult, registry: Snapshot, revalidate: Callable[[Any], RuleResult]
) -> JSONPatch | None:
    """Return an RFC 6902 patch that fixes every error of a rejected figure, or None if some error cannot be fixed.

    `result` is the validation result of `payload`. `revalidate` validates the decoded figure after each round of
    operations.
    """
    if not any(error.suggestion for error in result.errors) and not _build_rule_operations(result, registry):
        return None
    try:
        document = exactjson.decode(payload)
    except exactjson.MalformedJSONError:  # A member name is duplicated, so the intended value is ambiguous.
        return None
    patch: JSONPatch = []
    for _ in range(MAX_REPAIR_ITERATIONS):
        if len(result.errors) > MAX_SUGGESTION_COUNT:
            break
        operations = (
            _build_rename_operations(document, result)
            or _build_id_operations(result)
            or _build_rule_operations(result, registry)
        )
        if not operations:
            break
        apply_patch(document, operations, in_place=True)
        patch += operations
        result = revalidate(document)
        if not result.errors:
            return patch
    return None


def _build_rename_operations(document: Any, result: RuleResult) -> JSONPatch:
    """Return operations that move each unknown field to its suggested name."""
    operations_by_path = {}
    for error in result.errors:
        if error.code == Code.UNKNOWN_FIELD and error.suggestion:
            parent_pointer = error.pointer.rpartition("/")[0]
            # A move onto a field that is present would overwrite its value.
            if is_absent(resolve_pointer(document, parent_pointer).get(error.suggestion)):
                path = parent_pointer + exactjson.format_json_pointer(error.suggestion)
                operations_by_path[path] = {"op": "move", "from": error.pointer, "path": path}
    return list(operations_by_path.values())


def _build_id_operations(result: RuleResult) -> JSONPatch:
    """Return operations that replace each misspelled id or verdict with its suggestion."""
    return [
        {"op": "replace", "path": error.pointer, "value": error.suggestion}
        for error in result.errors
        if error.suggestion and error.code != Code.UNKNOWN_FIELD
    ]


def _build_rule_operations(result: RuleResult, registry: Snapshot) -> JSONPatch:
    """Return operations that set the baseline sentence, add mandatory labels and downgrade PROVEN to ESTIMATED.

    Return an empty patch if `result` has an error that none of these fixes.
    """
    rule_input, operations = result.rule_input, []
    baseline = get_unretired_entry(registry.baselines, rule_input.baseline)
    for code, pointer, _, _ in result.errors:
        if baseline and pointer == "/baseline/desc":
            operations.append({"op": "add", "path": pointer, "value": baseline.sentence})
        elif code == Code.LABEL_DROPPED:
            dropped_labels = get_dropped_labels(rule_input, registry)
            operations += [{"op": "add", "path": "/approximations/-", "value": label} for label in dropped_labels]
        elif code not in VERDICT_DOWNGRADE_CODES:
            return []
    if any(error.code in VERDICT_DOWNGRADE_CODES for error in result.errors):
        operations.append({"op": "replace", "path": "/verdict", "value": Verdict.ESTIMATED.value})
    return operations
