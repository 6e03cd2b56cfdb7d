"""Outlines: the non-sensitive part of a decision that is kept when its submission is erased."""

from typing import Any
from uuid import UUID

import msgspec

from figures.integrity import merkle
from figures.integrity.formats import to_base64
from figures.models import Erasure
from figures.validation.codes import FigureError
from figures.validation.decisions import Claimed, Decision, Erased, decode_decision
from portal.http.problems import ProblemError


class Outline(Decision, kw_only=True):
    """An erased decision. It subclasses `Decision`, so that code which reads decisions also reads outlines."""

    leaf_hash: str
    erased: Erased


decode_outline = msgspec.json.Decoder(Outline).decode


def build_outline(leaf: bytes, erased: Erased) -> Outline:
    """Return the outline of the decision JSON `leaf`.

    Members are copied by allowlist, so a member that is later added to `Decision` is erased by default.
    """
    decision = decode_decision(leaf)
    rule_by_code = {error["code"]: error["rule"] for error in decision.errors}
    return Outline(
        id=decision.id,
        received_at=decision.received_at,
        service=decision.service,
        revision=decision.revision,
        outcome=decision.outcome,
        reference=None,
        descriptor=None,
        claimed=Claimed(None, None, None),
        figure=None,
        guards=[],
        errors=[FigureError(code=code, rule=rule, pointer="", issue="(erased)") for code, rule in rule_by_code.items()],
        notes=[],
        repair=None,
        leaf_hash=to_base64(merkle.hash_leaf(leaf)),
        erased=erased,
    )


def get_erased_column_values(erasure: Erasure) -> dict[str, Any]:
    """Return the `Submission` field values that `erasure` sets. The trigger in `erasure.v1.sql` allows no others."""
    return {"reference": None, "payload": b"", "decision": erasure.outline, "group_id": erasure.group_id}


def check_not_erased(submission_id: UUID) -> None:
    """Raise a 410 `ProblemError` if the submission was erased.

    Call this after reading the submission, so that a concurrent erasure is detected.
    """
    if Erasure.objects.filter(submission_id=submission_id).exists():
        raise ProblemError(410, "erased", "This submission was erased. Only its outline is kept.")
