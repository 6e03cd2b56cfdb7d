"""`RuleInput`: the properties of a figure that the rules depend on. It holds no amounts.

Many figures have equal rule inputs. One cached result therefore serves them all, and the impact of a proposed registry
on millions of stored figures is computed from their few distinct inputs.

Rule inputs are stored as JSON and hashed into group ids. Do not rename a field, and give a new field a default that is
correct for the stored inputs. An input with `faults` is never stored, so error messages can be reworded.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct

from figures.validation.codes import Code
from portal.api.fields import ABSENT_ITEM
from portal.http.problems import ErrorItem

# A URI with any scheme but javascript, data and vbscript, or a path that starts with exactly one slash.
EVIDENCE_LINK_PATTERN = re.compile(
    r"(?:(?!(?ai:javascript|data|vbscript):)[A-Za-z][A-Za-z0-9+.-]*:(?=.)|/(?!/))[^\s\\\x00-\x1f\x7f-\x9f]*"
)


class GuardRuleInput(Struct, frozen=True, omit_defaults=True, gc=False):
    """One guard result. None has the same meaning as in `RuleInput`."""

    name: str | None = None
    passed: bool | None = None
    label: str | None = None  # `ABSENT_ITEM` if the guard has no label.
    repriced: bool | None = None
    has_reason: bool | None = None


class RuleInput(Struct, frozen=True, omit_defaults=True, gc=False):
    """None means that a value is invalid or unavailable, and rules skip the checks that depend on it."""

    verdict: str | None = None
    method: str | None = None
    baseline: str | None = None
    sentence: str | None = None
    descriptor: str | None = None
    labels: tuple[str | None, ...] | None = None  # None if `approximations` is absent, (None,) if it is invalid.
    guards: tuple[GuardRuleInput | None, ...] = ()  # None represents a null item.
    unpriced: bool | None = None
    has_usd: bool | None = None
    has_rows: bool | None = None
    has_reason: bool | None = None
    has_evidence: bool | None = None
    evidence_is_link: bool = False
    has_interval: bool = False
    usd_outside_interval: bool = False
    faults: tuple[ErrorItem, ...] = ()  # The serializer's errors, which do not depend on the registry.


_INVALID_GUARD = GuardRuleInput()


def _is_present(value: Any) -> bool | None:
    """Return whether a field is present, or None if its value is invalid."""
    return None if value is None else value is not UNSET


def _extract_guard_input(guard: Any) -> GuardRuleInput | None:
    """Return None for a null item of `guards`."""
    if guard is ABSENT_ITEM:
        return None
    if guard is None:
        return _INVALID_GUARD
    return GuardRuleInput(
        name=guard.name or None,
        passed=None if guard.passed is UNSET else guard.passed,
        label=ABSENT_ITEM if guard.label is UNSET else guard.label,
        repriced=False if guard.repriced is UNSET else guard.repriced,
        has_reason=_is_present(guard.reason),
    )


def _is_outside_interval(usd: Any, interval: Any, errors: Sequence[ErrorItem]) -> bool:
    """Return whether `usd` and `interval` are both valid, and `usd` is outside the interval."""
    if interval is None or usd is UNSET or any(error.code == Code.INVALID_CI for error in errors):
        return False
    low, high = interval["lo_usd"], interval["hi_usd"]
    return None not in (usd, low, high) and not low <= usd <= high


def extract_rule_input(figure: Any, errors: Sequence[ErrorItem]) -> RuleInput:
    """Build the rule input from the serializer's `errors` and its values as a struct (see `StructSpec`)."""
    basis, baseline, usd, unpriced = figure.basis, figure.baseline, figure.usd, figure.unpriced
    labels, guards, interval = figure.approximations, figure.guards, figure.ci
    method, rows, evidence, reason = (
        (basis.method, basis.rows, basis.evidence_ref, basis.reason) if basis else [None] * 4
    )
    return RuleInput(
        verdict=figure.verdict or None,
        method=method or None,
        baseline=(baseline and baseline.kind) or None,
        sentence=(baseline and baseline.desc) or None,
        descriptor=figure.descriptor or None,
        labels=None if labels is UNSET else (None,) if labels is None else tuple(labels),
        guards=(_INVALID_GUARD,) if guards is None else tuple(map(_extract_guard_input, guards or ())),
        unpriced=False if unpriced is UNSET else unpriced,
        has_usd=_is_present(usd),
        has_rows=None if rows is None or rows is UNSET else rows > 0,
        has_reason=_is_present(reason),
        has_evidence=_is_present(evidence),
        evidence_is_link=bool(evidence and EVIDENCE_LINK_PATTERN.fullmatch(evidence)),
        has_interval=interval is not UNSET,
        usd_outside_interval=interval is not UNSET and _is_outside_interval(usd, interval, errors),
        faults=tuple(errors),
    )
