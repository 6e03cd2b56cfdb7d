"""Format the diagnostics and the summary line of `lint` and `submit`. Scripts parse both formats."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypedDict

import msgspec

from figures.cli.reader import InputFigure
from figures.validation.codes import Outcome
from figures.validation.decisions import Decision
from portal.utils.text import escape_unprintable


class _Diagnostic(TypedDict):
    code: str  # Not an enum, because the server may be newer than this client.
    pointer: str
    issue: str


class _GuardResult(msgspec.Struct):
    name: str
    passed: bool
    reason: str = ""


class DecisionDiagnostics(msgspec.Struct, gc=False):
    """The members of a decision that `format_diagnostics` prints. Skipping the others makes decoding faster."""

    errors: Sequence[_Diagnostic] = ()
    notes: Sequence[_Diagnostic] = ()
    guards: Sequence[_GuardResult] = ()


def format_diagnostics(figure: InputFigure, decision: Decision | DecisionDiagnostics) -> Iterator[str]:
    """Yield a `file:line: level: message` line for each error, note and failed guard in `decision`."""
    for level, diagnostics in (("error", decision.errors), ("note", decision.notes)):
        for diagnostic in diagnostics:
            prefix = diagnostic["pointer"] and f"{diagnostic['pointer']}: "
            message = f"{prefix}{diagnostic['issue']} [{diagnostic['code']}]"
            yield escape_unprintable(f"{figure.location}: {level}: {message}")
    for guard in decision.guards:
        if not guard.passed:
            yield escape_unprintable(f"{figure.location}: blocked: {guard.name}: {guard.reason}")


def format_figure_count(count: int) -> str:
    return f"{count:,} {'figure' if count == 1 else 'figures'}"


def format_outcome_summary(outcome_counts: Counter[str]) -> str:
    """Return a line such as `3 figures: 2 accepted, 0 blocked, 1 rejected`."""
    breakdown = ", ".join(f"{outcome_counts[outcome]:,} {outcome}" for outcome in Outcome)
    return f"{format_figure_count(outcome_counts.total())}: {breakdown}"
