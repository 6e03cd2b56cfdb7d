"""Masking of a figure's withheld amounts wherever they occur in the sender's free text."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

from figures.validation.fields import MAX_FRACTION_DIGITS, MAX_INTEGER_DIGITS
from portal.api.fields import MAX_TEXT_LENGTH
from portal.utils.exactjson import decode_with_duplicates, to_decimal
from portal.utils.text import find_closest_name

WITHHELD_PLACEHOLDER = "[withheld]"
MAX_ECHOED_NAME_LENGTH = 200
MAX_MASKED_AMOUNTS = 20
AMOUNT_FIELD_NAMES = ["usd", "ci"]

_has_digit = re.compile(r"[0-9]").search
# The `timestamp` group consumes dates and times, so that their digits are not matched as numbers.
_NUMBER_PATTERN = re.compile(
    r"""
    (?P<timestamp> \d{4}-\d\d-\d\d (?: [T ] \d\d:\d\d (?: :\d\d (?:\.\d+)? )? (?: [+-]\d\d:\d\d )? )? )
    | (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? (?:e[+-]?\d{1,3}\b)?
    | (?<![\w.]) \.\d+
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
_IDENTIFIER_PREFIX_PATTERN = re.compile(r"(\w|[^\W\d]-)\Z")
_DECIMAL_COMMA_PATTERN = re.compile(r"(?<![\d.,])(\d{1,3}(?:\.\d{3})+|\d+),(\d\d?)(?!\d)", re.ASCII)


class AmountMasker:
    """Mask the amounts of one figure whose decision must not show them.

    `payload` is the figure's JSON. It is decoded only when a text to mask contains a digit, and must then be an object.
    """

    def __init__(self, payload: bytes) -> None:
        self.payload = payload

    @cached_property
    def amounts(self) -> set[Decimal]:
        """The absolute values of the non-zero numbers in `usd` and `ci`.

        A number is included even if its field name is misspelled or its value has the wrong type, as in "$41.07".
        """
        amounts: set[Decimal] = set()
        for name, value in decode_with_duplicates(self.payload).items():
            if (
                value is not None
                and len(name) < 8
                and (name in AMOUNT_FIELD_NAMES or find_closest_name(name, AMOUNT_FIELD_NAMES))
            ):
                for number in _iter_numbers(value):
                    if number and _has_safe_exponent(number) and len(amounts) < MAX_MASKED_AMOUNTS:
                        amounts.add(number.copy_abs())
        return amounts

    @cached_property
    def _integer_parts(self) -> set[str]:
        """The digits of each amount rounded down and up, which rule out most numbers without parsing them."""
        return {str(int(amount) + increment).lstrip("0") for amount in self.amounts for increment in (0, 1)}

    def mask_text(self, text: str) -> str:
        """Replace each number in `text` that matches a withheld amount with `WITHHELD_PLACEHOLDER`.

        The placeholder can lengthen the text, so masked text is truncated to `MAX_TEXT_LENGTH`.
        """
        if not (_has_digit(text) and self.amounts):
            return text
        text = _DECIMAL_COMMA_PATTERN.sub(
            lambda match: WITHHELD_PLACEHOLDER if _parse_decimal_comma(match) in self.amounts else match[0], text
        )
        text = _NUMBER_PATTERN.sub(lambda match: WITHHELD_PLACEHOLDER if self._is_amount(match) else match[0], text)
        return _truncate(text, MAX_TEXT_LENGTH)

    def mask_name(self, name: str) -> str:
        """Mask an unknown field name or id, and truncate it to `MAX_ECHOED_NAME_LENGTH`.

        Every standalone number is masked too, because `name` may be a whole figure that was sent as a member name.
        """
        # This first slice only bounds the work. Truncating to the final length before masking could split a number.
        name = name[: 2 * MAX_ECHOED_NAME_LENGTH]
        if _has_digit(name):
            name = _NUMBER_PATTERN.sub(
                lambda match: WITHHELD_PLACEHOLDER if _is_standalone_number(match) else match[0], self.mask_text(name)
            )
        return _truncate(name, MAX_ECHOED_NAME_LENGTH)

    def mask_and_truncate(self, text: str) -> str:
        """Apply `mask_text`, and truncate the result to `MAX_ECHOED_NAME_LENGTH`."""
        return _truncate(self.mask_text(text), MAX_ECHOED_NAME_LENGTH)

    def _is_amount(self, match: re.Match[str]) -> bool:
        """Return whether a match of `_NUMBER_PATTERN` is a withheld amount, exact or rounded."""
        integer_part, _, fraction = match[0].partition(".")
        is_plain_decimal = integer_part.isdigit() and (not fraction or fraction.isdigit())
        if match["timestamp"] or (is_plain_decimal and integer_part.lstrip("0") not in self._integer_parts):
            return False
        prefix = match.string[max(match.start() - 3, 0) : match.start()]
        has_currency = prefix.rstrip().endswith("$") or prefix.upper() == "USD"
        number, fraction_digits = _parse_number(match), len(fraction)
        is_identifier_suffix = prefix[-1:].isalpha() and not (fraction_digits or has_currency)  # As in "p95".
        if is_identifier_suffix or not _has_safe_exponent(number):
            return False
        if number in self.amounts:
            return True
        # A rounded amount matches only if it has at least two fraction digits or a currency prefix.
        tolerance = Decimal("0.5").scaleb(-fraction_digits)
        return bool(
            number
            and (fraction_digits >= 2 or has_currency)
            and any(abs(number - amount) <= tolerance for amount in self.amounts)
        )


def _is_standalone_number(match: re.Match[str]) -> bool:
    """Return False for a timestamp, or for a number inside an identifier, as in `p95`, `retry_2` and `gpt-4`.

    A number with a decimal point is always standalone, unless it is a version such as `v1.5`.
    """
    if match["timestamp"]:
        return False
    prefix = match.string[max(match.start() - 2, 0) : match.start()]
    next_char = match.string[match.end() : match.end() + 1]
    if "." in match[0]:
        return prefix[-1:] not in ("v", "V")
    return not (_IDENTIFIER_PREFIX_PATTERN.search(prefix) or next_char.isalnum() or next_char == "_")


def _iter_numbers(value: Any) -> Iterator[Decimal]:
    """Yield every number in the JSON `value`, including those in strings. Skip `level`, which is not an amount."""
    stack = [value]
    while stack:
        match value := stack.pop():
            case bool():
                pass
            case int() | Decimal():
                yield to_decimal(value)
            case str():
                yield from map(_parse_decimal_comma, _DECIMAL_COMMA_PATTERN.finditer(value))
                matches = _NUMBER_PATTERN.finditer(_DECIMAL_COMMA_PATTERN.sub(" ", value))
                yield from (_parse_number(match) for match in matches if not match["timestamp"])
            case dict():
                stack += [child for name, child in value.items() if name != "level"]
            case list():
                stack += value


def _parse_number(match: re.Match[str]) -> Decimal:
    """Parse a match of `_NUMBER_PATTERN`, such as "1,200.50"."""
    return to_decimal(match[0].replace(",", ""))


def _parse_decimal_comma(match: re.Match[str]) -> Decimal:
    """Parse a match of `_DECIMAL_COMMA_PATTERN`, such as "1.200,50"."""
    return to_decimal(f"{match[1].replace('.', '')}.{match[2]}")


def _has_safe_exponent(number: Decimal) -> bool:
    """Return whether `number` is finite, with an exponent small enough that arithmetic on it cannot overflow."""
    return number.is_finite() and abs(number.adjusted()) <= MAX_INTEGER_DIGITS + MAX_FRACTION_DIGITS


def _truncate(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
