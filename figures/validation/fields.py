"""Serializer fields that are specific to figures, and validation of the `basis.window` bounds."""

import re
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import cache, lru_cache
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from msgspec import Meta

from figures.validation.codes import Code
from portal.api.fields import FieldValidationError, StrictCharField, StrictField, build_field_error, describe_field
from portal.utils.exactjson import JSON_NUMBER_PATTERN, to_decimal
from portal.utils.times import normalize_timestamp

MAX_INTEGER_DIGITS = 15
MAX_FRACTION_DIGITS = 60

_WINDOW_BOUND_PATTERN = re.compile(
    r"(\d{4}-\d\d-\d\d)"
    r"(?:[Tt]((?:[01]\d|2[0-3]):\d\d):([0-5]\d|60)(?:\.(\d+))?([Zz]|[+-](?:[01]\d|2[0-3]):[0-5]\d)?)?",
    re.ASCII,
)
_MAX_FRACTION_SORT_KEY = "~"  # Sorts after every string of digits.


class AmountField(StrictField):
    """An exact decimal, from a JSON number or from a string in JSON number syntax."""

    # The string variant is first, because most client generators map a number to a float regardless of its format.
    json_schema = {
        "oneOf": [
            {"type": "string", "format": "decimal", "pattern": f"^{JSON_NUMBER_PATTERN.pattern}$"},
            {"type": "number", "format": "decimal"},
        ],
        "x-go-type": "json.Number",
    }

    def to_internal_value(self, data: Any) -> Decimal | None:
        if type(data) is int or (type(data) is str and JSON_NUMBER_PATTERN.fullmatch(data)):
            data = to_decimal(data)
        elif type(data) is not Decimal:
            return self.reject_unless_absent(data, "a number, or a string that contains only a number")
        exponent = data.as_tuple().exponent  # The string "F" for an infinity.
        if type(exponent) is str or exponent < -MAX_FRACTION_DIGITS or (data and data.adjusted() >= MAX_INTEGER_DIGITS):
            issue = (
                f"{describe_field(self)} must have at most {MAX_INTEGER_DIGITS} digits before the decimal point"
                f" and {MAX_FRACTION_DIGITS} after it."
            )
            raise build_field_error(Code.OUT_OF_RANGE, issue)
        # Expand a positive exponent, so that clients receive 1000 instead of 1E+3.
        return data if exponent <= 0 else Decimal(int(data))


class GuardParamsField(StrictField):
    """An object with string values. Numbers and booleans become strings, and null or blank values are dropped."""

    MAX_PARAM_COUNT = 64
    json_schema = {
        "type": "object",
        "maxProperties": MAX_PARAM_COUNT,
        "additionalProperties": {"type": ["string", "number", "boolean"]},
    }
    needs_conversion = True
    # Error messages use this label instead of the param name, which is request data.
    _parse_string = StrictCharField(label="A param").to_internal_value

    def _get_native_type(self) -> Any:
        string_type: Any = StrictCharField().native_type
        return Annotated[dict[string_type, string_type], Meta(min_length=1, max_length=self.MAX_PARAM_COUNT)]

    def to_internal_value(self, data: Any) -> dict[str, str] | None:
        if type(data) is not dict:
            return self.reject_unless_absent(data, "a JSON object whose values are strings, numbers or booleans")
        if len(data) > self.MAX_PARAM_COUNT:
            issue = f"{describe_field(self)} must have at most {self.MAX_PARAM_COUNT} members."
            raise build_field_error(Code.OUT_OF_RANGE, issue)
        params, errors = {}, []
        for name, value in data.items():
            if type(value) is str:
                pass
            elif type(value) is bool:
                value = "true" if value else "false"
            elif type(value) is int:
                value = str(value)
            elif type(value) is Decimal:
                value = f"{value:f}" if abs(value.adjusted()) <= MAX_FRACTION_DIGITS else str(value)
            try:
                if text := self._parse_string(value):
                    self._parse_string(name)
                    params[name] = text
            except FieldValidationError as error:
                errors += error.get_prefixed_errors(name)
        if errors:
            raise FieldValidationError(errors)
        return params or None


class WindowBoundField(StrictCharField):
    """The `since` or `until` of a window, normalized to RFC 3339. `validate_window_bounds` validates the pair."""

    def to_internal_value(self, data: Any) -> str | None:
        text = super().to_internal_value(data)
        return text and normalize_timestamp(text)


class InvalidWindowError(ValueError):
    """The window is invalid. The message is the `issue` to report."""


@lru_cache(maxsize=1024)  # Most figures of a service share a few windows.
def validate_window_bounds(since: str, until: str, tz: str | None) -> None:
    """Raise `InvalidWindowError` if `tz` is not an IANA zone, a bound is malformed, or `until` precedes `since`."""
    if tz and tz not in _get_zone_names():
        raise InvalidWindowError("`tz` must be an IANA time zone name, such as UTC or Europe/Paris.")
    zone = ZoneInfo(tz) if tz else None
    if _parse_window_bound("since", since, zone) > _parse_window_bound("until", until, zone):
        raise InvalidWindowError("`until` must not be earlier than `since`. Swap or correct them.")


@cache
def _get_zone_names() -> set[str]:
    return available_timezones() - {"localtime"}


def _parse_window_bound(field_name: str, text: str, zone: tzinfo | None) -> tuple[float, str, str]:
    """Return a sort key for the bound `text`: the Unix time of its minute, its second, and its fraction digits.

    The last two are strings, because `datetime` supports neither leap seconds nor more than six fraction digits.
    `field_name` is "since" or "until". `zone` applies if `text` has no UTC offset, and defaults to UTC for a date.
    """
    try:
        match = _WINDOW_BOUND_PATTERN.fullmatch(text)
        if match is None:
            raise ValueError
        day, hour_minute, second, fraction, offset = match.groups("")
        if hour_minute:
            minute_start = datetime.fromisoformat(f"{day}T{hour_minute}{offset.upper()}")
        elif field_name == "until":  # A date includes the whole day.
            minute_start, second, fraction = datetime.fromisoformat(f"{day}T23:59"), "60", _MAX_FRACTION_SORT_KEY
        else:
            minute_start, second = datetime.fromisoformat(day), "00"
    except ValueError:
        raise InvalidWindowError(
            f"`{field_name}` must be a date such as 2027-01-02, or an RFC 3339 timestamp such as 2027-01-02T09:30:00Z."
        ) from None
    if not offset:
        if hour_minute and zone is None:
            raise InvalidWindowError(f"`{field_name}` has no UTC offset. Append one, such as Z or +01:00, or set `tz`.")
        minute_start = minute_start.replace(tzinfo=zone or UTC, fold=int(field_name == "until" and not hour_minute))
    return minute_start.timestamp(), second, fraction.rstrip("0")
