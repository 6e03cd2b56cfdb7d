"""The enumerations of a decision (verdicts, outcomes, error codes and note codes), and the formats of its errors."""

import re
from enum import StrEnum, auto
from typing import NamedTuple, TypedDict

from portal.http.problems import ErrorItem, IssueText, JSONPointer

RULE_DESCRIPTIONS = {
    1: "A figure names its verdict, a registered method, its row count, and a registered baseline with its sentence.",
    2: "PROVEN takes a proven-capable method, a link to the evidence, and at least one row.",
    3: "UNPROVABLE says what was missing, and shows no number.",
    4: "A figure carries every label that its method and its passing guards make mandatory.",
    5: "A figure says how many rows were left out as unpriced, even when that is none.",
}

MAX_CAUSE_FIELD_LENGTH = 200
BODY_FIELD_PLACEHOLDER = "(body)"
FOLDED_PLACEHOLDER = "(other)"  # Replaces unknown terms in a folded group. See `figures.intake.groups`.

_LIST_INDEX_PATTERN = re.compile(r"\A(/approximations|/guards)/[0-9]+")


class Verdict(StrEnum):
    PROVEN = "PROVEN"
    ESTIMATED = "ESTIMATED"
    UNPROVABLE = "UNPROVABLE"


class Outcome(StrEnum):
    ACCEPTED = auto()
    BLOCKED = auto()
    REJECTED = auto()


# An error code, with the number of the rule that it enforces (if any) and a description.
class Code(StrEnum):
    rule: int | None
    description: str

    def __new__(cls, value: str, rule: int | None = None, description: str = "") -> Code:
        code = str.__new__(cls, value)
        code._value_, code.rule, code.description = value, rule, description
        return code

    MALFORMED_JSON = "malformed_json", None, "The body is not valid JSON."
    WRONG_TYPE = "wrong_type", None, "A value has the wrong type for its field."
    UNKNOWN_FIELD = "unknown_field", None, "A field name is unknown."
    DUPLICATE_FIELD = "duplicate_field", None, "An object has duplicate member names."
    OUT_OF_RANGE = "out_of_range", None, "A count is negative, or a value exceeds its limit."
    INVALID_TEXT = "invalid_text", None, "A string contains U+0000."
    INVALID = "invalid", None, "A value fails a check that has no code of its own."
    INVALID_WINDOW = (
        "invalid_window",
        None,
        "The window lacks a bound, is malformed, or ends before it starts.",
    )
    INVALID_CI = "invalid_ci", None, "The interval is incomplete or invalid, or does not contain the amount."
    USD_REQUIRED = "usd_required", None, "A priced figure has no amount."
    USD_ON_UNPRICED = "usd_on_unpriced", None, "An unpriced figure has an amount."
    FIELD_REQUIRED = "field_required", 1, "A required field is absent."
    VERDICT_UNREGISTERED = "verdict_unregistered", 1, "The verdict is not PROVEN, ESTIMATED or UNPROVABLE."
    METHOD_UNREGISTERED = "method_unregistered", 1, "The method is not registered."
    METHOD_RETIRED = "method_retired", 1, "The method is retired."
    BASELINE_UNREGISTERED = "baseline_unregistered", 1, "The baseline is not registered."
    BASELINE_RETIRED = "baseline_retired", 1, "The baseline is retired."
    BASELINE_DESC_MISMATCH = "baseline_desc_mismatch", 1, "The sentence does not match the baseline."
    METHOD_NOT_PROVEN_CAPABLE = "method_not_proven_capable", 2, "The method is not proven-capable."
    EVIDENCE_REQUIRED = "evidence_required", 2, "A PROVEN figure has no evidence link."
    EVIDENCE_NOT_LINK = "evidence_not_link", 2, "The evidence is not a link."
    PROVEN_WITHOUT_ROWS = "proven_without_rows", 2, "A PROVEN figure has a row count of 0."
    REASON_REQUIRED = "reason_required", 3, "An UNPROVABLE figure has no reason."
    LABEL_UNREGISTERED = "label_unregistered", 4, "A label is not registered."
    LABEL_RETIRED = "label_retired", 4, "A label is retired."
    LABEL_DROPPED = "label_dropped", 4, "A mandatory label is missing."
    UNPRICED_EXCLUDED_REQUIRED = "unpriced_excluded_required", 5, "The count of unpriced rows is absent."
    DESCRIPTOR_UNREGISTERED = "descriptor_unregistered", None, "The descriptor is not registered."
    DESCRIPTOR_RETIRED = "descriptor_retired", None, "The descriptor is retired."
    GUARD_UNREGISTERED = "guard_unregistered", None, "A guard is not registered."
    GUARD_RETIRED = "guard_retired", None, "A guard is retired."
    GUARD_DUPLICATE = "guard_duplicate", None, "A guard has more than one result."
    GUARD_NOT_EVALUATED = "guard_not_evaluated", None, "A guard that the descriptor declares has no result."
    GUARD_PARAMS_REQUIRED = "guard_params_required", None, "A guard result has no params."
    GUARD_REASON_REQUIRED = "guard_reason_required", None, "A failing guard has no reason."
    GUARD_LABEL_REQUIRED = "guard_label_required", None, "A guard that repriced has no label."


class NoteCode(StrEnum):
    USD_WITHHELD = auto()
    LABELS_FILLED = auto()
    DEPRECATED = auto()
    DOLLAR_ON_SAFETY_METHOD = auto()
    PROVEN_FORECAST = auto()
    WILL_BE_REJECTED = auto()


# The wire format of an `ErrorItem` in a decision.
class FigureError(TypedDict):
    code: Code
    rule: int | None
    pointer: JSONPointer
    issue: IssueText


class Note(TypedDict):
    code: NoteCode
    pointer: JSONPointer
    issue: IssueText


def normalize_error_code(error: ErrorItem) -> ErrorItem:
    """Replace a code that is not in `Code`, such as DRF's `max_value`, with `Code.INVALID`."""
    return error if error.code in Code else error._replace(code=Code.INVALID)


def serialize_error(error: ErrorItem) -> FigureError:
    """Return the wire format of `error`, whose code must be a value of `Code`."""
    code = Code(error.code)
    return FigureError(code=code, rule=code.rule, pointer=error.pointer, issue=error.issue)


class ErrorCause(NamedTuple):
    """The key by which rejections are grouped: an error code, and a JSON pointer with `*` for its list index."""

    code: Code
    field: str

    @classmethod
    def from_error(cls, error: ErrorItem) -> ErrorCause:
        field = _LIST_INDEX_PATTERN.sub(r"\1/*", error.pointer[:MAX_CAUSE_FIELD_LENGTH]) or BODY_FIELD_PLACEHOLDER
        return cls(Code(error.code), field.replace("\0", "\N{REPLACEMENT CHARACTER}"))

    @classmethod
    def parse(cls, text: str) -> ErrorCause:
        """Parse the stored format, which `__str__` produces."""
        code, _, field = text.partition(" ")
        return cls(Code(code), field)

    @property
    def is_folded(self) -> bool:
        """Whether the field name was replaced with `FOLDED_PLACEHOLDER`."""
        return self.field.endswith(FOLDED_PLACEHOLDER)

    def __str__(self) -> str:
        return f"{self.code} {self.field}"
