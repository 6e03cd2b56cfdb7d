"""The structs of a decision and its canonical figure, which define the API response, storage and OpenAPI schema.

msgspec copies class docstrings into the OpenAPI schema, so internal documentation of these classes is in comments.
"""

from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import force_setattr

from figures.validation.codes import Code, FigureError, Note, Outcome, Verdict
from figures.validation.engine import RuleResult
from portal.utils import exactjson

ExactDecimal = Annotated[Decimal, Meta(description="An exact number. Parse it as a decimal, not as a float.")]
DateTimeString = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]


class CanonicalBasis(Struct, frozen=True, omit_defaults=True, gc=False):
    method: str
    rows: int
    window: dict[str, str] | None = None
    evidence_ref: str | None = None
    reason: str | None = None


class CanonicalBaseline(Struct, frozen=True, gc=False):
    kind: str
    desc: str


class CanonicalInterval(Struct, frozen=True, gc=False):
    lo_usd: ExactDecimal
    hi_usd: ExactDecimal
    level: ExactDecimal


class CanonicalFigure(Struct, frozen=True, omit_defaults=True, gc=False):
    usd: ExactDecimal | None
    estimated: bool
    unpriced: bool
    verdict: Verdict
    basis: CanonicalBasis
    baseline: CanonicalBaseline
    unpriced_excluded: int
    excluded_rows: int = 0
    disclosure: str | None = None
    approximations: tuple[str, ...] = ()
    ci: CanonicalInterval | None = None

    def __post_init__(self) -> None:
        # Enforced in the type, so that no constructed or decoded UNPROVABLE or unpriced figure can have an amount.
        if self.unpriced or self.verdict == Verdict.UNPROVABLE:
            force_setattr(self, "usd", None)
            force_setattr(self, "ci", None)
            force_setattr(self, "unpriced", True)


# The verdict, method id and baseline id as sent, even if rejected. Each is None if absent or invalid.
class Claimed(Struct, gc=False):
    verdict: str | None
    method: str | None
    baseline: str | None


# `FigureValidator` uses the struct derived from `GuardResultSerializer` instead, so their fields must match.
class DecidedGuard(Struct):
    name: str
    passed: bool
    params: dict[str, str]
    reason: str | UnsetType = UNSET
    repriced: bool | UnsetType = UNSET
    label: str | UnsetType = UNSET


class ExposureCause(TypedDict):
    cause: Code
    revision: int
    issue: str


class Exposure(ExposureCause):
    """`cause` and `revision` come from the oldest item of `causes`. `issue` joins the issues of all items."""

    causes: list[ExposureCause]


# The time, actor and reason of a retraction. `Erased` has the same fields for an erasure.
class Retracted(TypedDict):
    at: DateTimeString
    by: str
    reason: str


class Erased(Retracted):
    requested_by: str


class Decision(Struct, gc=False):
    id: Annotated[str | None, Meta(description="Null in a dry run.")]
    received_at: DateTimeString
    service: Annotated[str | None, Meta(description="Null in a dry run by a person.")]
    revision: int
    outcome: Outcome
    reference: str | None
    descriptor: str | None
    claimed: Claimed
    figure: Annotated[CanonicalFigure | None, Meta(description="Null unless accepted.")]
    guards: Sequence[DecidedGuard]
    errors: Sequence[FigureError]
    notes: Sequence[Note]
    repair: Annotated[list[dict[str, str]] | None, Meta(description="An RFC 6902 patch.")]
    # These two are set only in the outline of an erased decision.
    leaf_hash: Annotated[str, Meta(description="The base64 leaf hash of the original decision.")] | UnsetType = UNSET
    erased: Erased | UnsetType = UNSET
    # The remaining fields are never stored. The /submissions endpoints add them.
    standing: Literal["current", "superseded", "retracted"] | UnsetType = UNSET
    superseded_by: str | UnsetType = UNSET
    retraction: Retracted | UnsetType = UNSET
    exposed: Exposure | UnsetType = UNSET

    @property
    def has_body_error(self) -> bool:
        """Whether the whole payload is unusable: malformed, too large or not a JSON object."""
        return any(error["pointer"] == "" and error["code"] != Code.INVALID for error in self.errors)

    def to_json(self) -> bytes:
        return exactjson.encode(self)


class Batch(Struct):
    results: list[Decision]
    accepted: int
    blocked: int
    rejected: int


decode_decision = msgspec.json.Decoder(Decision).decode


def _format_row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


@lru_cache(maxsize=1024)
def format_disclosure(unpriced_row_count: int, unlicensed_row_count: int) -> str:
    """Return the `disclosure` sentence. At least one of the counts must be positive."""
    clauses = []
    if unpriced_row_count:
        clauses.append(f"{_format_row_count(unpriced_row_count)} that could not be priced")
    if unlicensed_row_count:
        clauses.append(f"{_format_row_count(unlicensed_row_count)} that could not license this baseline")
    return f"Leaves out {' and '.join(clauses)}."


def build_canonical_figure(figure: Any, result: RuleResult) -> CanonicalFigure:
    """Return the canonical form of an accepted figure. The arguments are the two fields of its `ParsedFigure`."""
    basis, usd = figure.basis, figure.usd
    unpriced_rows, excluded_rows = figure.unpriced_excluded, figure.excluded_rows or 0
    window = basis.window if basis.window and "since" in basis.window else None
    return CanonicalFigure(
        usd=None if usd is UNSET else usd,
        estimated=figure.estimated or False,
        unpriced=figure.unpriced or False,
        verdict=figure.verdict,
        basis=CanonicalBasis(basis.method, basis.rows, window, basis.evidence_ref or None, basis.reason or None),
        baseline=CanonicalBaseline(figure.baseline.kind, result.baseline_sentence),
        unpriced_excluded=unpriced_rows,
        excluded_rows=excluded_rows,
        disclosure=format_disclosure(unpriced_rows, excluded_rows) if unpriced_rows or excluded_rows else None,
        approximations=result.labels,
        ci=CanonicalInterval(**figure.ci) if figure.ci else None,
    )
