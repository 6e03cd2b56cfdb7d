from collections.abc import Iterator
from typing import IO

import msgspec

from figures.cli.verification import OfflineVerificationCommand
from figures.integrity.formats import InclusionProof, VerifierKey
from figures.integrity.merkle import ProofError
from figures.integrity.packs import MAX_EVIDENCE_ITEM_BYTES
from figures.validation.decisions import CanonicalFigure, Decision, decode_decision


class Command(OfflineVerificationCommand):
    help = "Check a receipt offline, and print its decision."

    def verify_file(self, file: IO[bytes], key: VerifierKey) -> Iterator[str]:
        proof = InclusionProof.parse_and_verify(file.read(MAX_EVIDENCE_ITEM_BYTES), key)
        try:
            decision = decode_decision(proof.leaf)
        except msgspec.DecodeError:
            raise ProofError("The proof is valid, but its entry is not a decision.") from None
        yield f"The receipt is valid: entry {proof.position} of {proof.checkpoint.size} in the log {key.name}."
        for label, value in _iter_decision_fields(decision):
            if value:
                yield f"  {label:12}{value}"
        yield "It proves that the portal made this decision, not that it still stands. It may have been retracted."


def _iter_decision_fields(decision: Decision) -> Iterator[tuple[str, object]]:
    """Yield the `(label, value)` pairs to print for `decision`. The caller skips empty values."""
    yield "Outcome", f"{decision.outcome}, under revision {decision.revision} of the registries"
    yield "Service", decision.service
    yield "Received", decision.received_at
    yield "Id", decision.id
    yield "Reference", decision.reference
    yield "Descriptor", decision.descriptor
    if decision.figure:
        yield from _iter_figure_fields(decision.figure)
    for guard in decision.guards:
        yield "Guard", f"{guard.name} {'passed' if guard.passed else 'failed'}. {guard.reason or ''}".strip()
    for label, items in (("Error", decision.errors), ("Note", decision.notes)):
        for item in items:
            yield label, f"{item['issue']} [{item['code']}]"


def _iter_figure_fields(figure: CanonicalFigure) -> Iterator[tuple[str, object]]:
    amount = "no dollar is claimed" if figure.usd is None else f"{figure.usd:f} USD"
    yield "Figure", f"{figure.verdict}, {amount}{' (an estimate)' if figure.estimated else ''}"
    yield "Baseline", figure.baseline.desc
    yield "Interval", figure.ci and f"{figure.ci.lo_usd:f} to {figure.ci.hi_usd:f} USD, at {figure.ci.level:f}"
    yield "Method", f"{figure.basis.method}, on {figure.basis.rows:,} rows"
    yield "Window", " ".join(f"{name} {value}" for name, value in (figure.basis.window or {}).items())
    yield "Evidence", figure.basis.evidence_ref
    yield "Reason", figure.basis.reason
    yield "Disclosure", figure.disclosure
    yield "Labels", ", ".join(figure.approximations)
