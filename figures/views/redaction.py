"""Display a rejected payload as one line for each field, with its errors and without any amount.

A value is displayed only if it is valid and its field is not an amount field, and then it passes through
`AmountMasker`. Every other value is withheld, which also hides an amount in an unknown field or a mistyped one.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from figures.validation.codes import FigureError
from figures.validation.decisions import Decision
from figures.validation.fields import AmountField, GuardParamsField
from figures.validation.masking import AmountMasker
from figures.validation.rule_input import EVIDENCE_LINK_PATTERN
from figures.validation.serializers import FigureSerializer
from figures.validation.unknown_terms import get_known_terms
from portal.api.fields import FieldValidationError, StrictListField, get_field_parser, is_absent
from portal.api.serializers import StrictSerializer
from portal.utils import exactjson
from registry.snapshot import Snapshot

MAX_DISPLAYED_MEMBERS = 100
_ID_POINTER_PATTERN = re.compile(
    r"/(verdict|descriptor|basis/method|baseline/kind|approximations/\d+|guards/\d+/(name|label))"
)


@dataclass
class PayloadLine:
    """One object member or array item of a payload."""

    pointer: str
    name: str
    text: str = ""
    placeholder: str = ""  # "withheld" or "absent", displayed instead of `text`
    errors: list[FigureError] = field(default_factory=list)

    @property
    def depth(self) -> int:
        return self.pointer.count("/") - 1


class RedactedPayload:
    """The lines of a payload, which must be a JSON object, in document order."""

    def __init__(self, payload: bytes, snapshot: Snapshot) -> None:
        document = exactjson.decode_with_duplicates(payload)
        self.masker, self.known_terms = AmountMasker(payload), get_known_terms(snapshot)
        self.lines = list(self._iter_member_lines("", document, FigureSerializer()))

    def _iter_member_lines(self, pointer: str, container: Any, parent_field: Any) -> Iterator[PayloadLine]:
        """Yield the lines within `container`, the object or array at `pointer`, whose schema is `parent_field`."""
        members = container.items() if isinstance(container, dict) else enumerate(container)
        is_object = isinstance(parent_field, StrictSerializer)
        for key, value in islice(members, MAX_DISPLAYED_MEMBERS):
            child_field = parent_field.fields.get(str(key)) if is_object else parent_field.child
            name = self.masker.mask_name(str(key)) if child_field is None else str(key)
            line = PayloadLine(pointer + exactjson.format_json_pointer(name), name)
            yield from self._iter_value_lines(line, value, child_field)

    def _iter_value_lines(self, line: PayloadLine, value: Any, field: Any) -> Iterator[PayloadLine]:
        """Yield `line`, filled in from `value`, and then its descendants. `field` is None for an unknown member."""
        yield line
        if (type(value) is dict and isinstance(field, StrictSerializer)) or (
            type(value) is list and isinstance(field, StrictListField)
        ):
            line.text = "" if value else exactjson.encode(value).decode()
            yield from self._iter_member_lines(line.pointer, value, field)
        elif is_absent(value) or _is_displayable(value, field):
            line.text = exactjson.encode(self._mask_value(line.pointer, value, field)).decode()
        else:
            line.placeholder = "withheld"

    def _mask_value(self, pointer: str, value: Any, field: Any) -> Any:
        """Mask the amounts in a valid `value`. Known terms, the reference and an evidence link are unchanged."""
        if isinstance(field, GuardParamsField) and not is_absent(value):
            params = field.to_internal_value(value) or {}
            return {self.masker.mask_text(name): self.masker.mask_text(text) for name, text in params.items()}
        if type(value) is not str or value in self.known_terms or pointer == "/reference":
            return value
        if pointer == "/basis/evidence_ref" and EVIDENCE_LINK_PATTERN.fullmatch(value):
            return value
        return self.masker.mask_name(value) if _ID_POINTER_PATTERN.fullmatch(pointer) else self.masker.mask_text(value)

    def get_or_create_line(self, pointer: str) -> PayloadLine:
        """Return the line at `pointer`. If there is none, insert one after the last line within its parent."""
        parent, name = exactjson.split_json_pointer(pointer)
        # Older stored decisions have unmasked pointers.
        masked_pointer = parent + exactjson.format_json_pointer(self.masker.mask_name(name))
        for candidate in (pointer, masked_pointer):
            if line := next((line for line in self.lines if line.pointer == candidate), None):
                return line
        subtree_indexes = [
            index for index, line in enumerate(self.lines) if f"{line.pointer}/".startswith(f"{parent}/")
        ]
        line = PayloadLine(
            pointer,
            self.masker.mask_and_truncate(name),
            placeholder="withheld" if parent.endswith("/params") else "absent",
        )
        self.lines.insert(subtree_indexes[-1] + 1 if subtree_indexes else len(self.lines), line)
        return line


def build_redacted_lines(payload: bytes, decision: Decision, snapshot: Snapshot) -> list[PayloadLine]:
    """Return the lines of `payload` with the errors of `decision` attached, or [] if the body is not a figure."""
    if decision.has_body_error:
        return []
    redacted = RedactedPayload(payload, snapshot)
    for error in decision.errors:
        redacted.get_or_create_line(error["pointer"]).errors.append(error)
    return redacted.lines


def _is_displayable(value: Any, field: Any) -> bool:
    """Return whether `field` is a known field that holds no amount, and `value` is valid for it."""
    if field is None or isinstance(field, AmountField):
        return False
    try:
        get_field_parser(field)(value)
    except FieldValidationError:
        return False
    return True
