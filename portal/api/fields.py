"""Strict DRF fields, which do not coerce types, report every error with a JSON pointer, and keep partial values.

The fields hold no state between calls, so one bound instance serves every request on every thread.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Final

from django.core.exceptions import ValidationError as DjangoValidationError
from msgspec import Meta
from rest_framework import serializers
from rest_framework.exceptions import ErrorDetail
from rest_framework.fields import empty, get_error_detail
from rest_framework.settings import api_settings

from portal.http.problems import ErrorItem
from portal.utils.exactjson import DuplicateValues, format_json_pointer

MAX_ERROR_COUNT = 50
MAX_TEXT_LENGTH = 2000
MAX_INT64 = 2**63 - 1

# Replaces a null or blank list item, so that later items keep their indexes.
ABSENT_ITEM: Final = ""

type FieldParser = Callable[[Any], Any]


class FieldValidationError(serializers.ValidationError):
    """The validation errors of one field.

    The pointers in `errors` are relative to that field. `partial_value` holds the parts of an object or list that were
    valid, and is None for a scalar.
    """

    def __init__(self, errors: Sequence[ErrorItem], partial_value: Any = None) -> None:
        self.errors = errors
        self.partial_value = partial_value

    @cached_property
    def detail(self) -> dict[str, list[ErrorDetail]]:  # type: ignore[override]
        """The errors in DRF's format, keyed by JSON pointer."""
        detail: dict[str, list[ErrorDetail]] = {}
        for error in self.errors:
            detail.setdefault(error.pointer, []).append(ErrorDetail(error.issue, error.code))
        return detail

    def get_prefixed_errors(self, key: object) -> list[ErrorItem]:
        """Return the errors with pointers relative to the parent, where this field has the name or index `key`."""
        prefix = format_json_pointer(key)
        return [
            ErrorItem(code, prefix + pointer, issue, suggestion) for code, pointer, issue, suggestion in self.errors
        ]


def build_field_error(code: str, issue: str) -> FieldValidationError:
    """Return an exception with a single error, which points at the field itself."""
    return FieldValidationError([ErrorItem(code, "", issue)])


@contextmanager
def convert_validation_errors(partial_value: Any = None) -> Iterator[None]:
    """Re-raise a DRF or Django `ValidationError` as a `FieldValidationError` that carries `partial_value`."""
    try:
        yield
    except FieldValidationError:
        raise
    except serializers.ValidationError as error:
        raise FieldValidationError(list(_flatten_error_detail(error.detail)), partial_value) from None
    except DjangoValidationError as error:
        raise FieldValidationError(list(_flatten_error_detail(get_error_detail(error))), partial_value) from None


def _flatten_error_detail(detail: Any, pointer: str = "") -> Iterator[ErrorItem]:
    """Yield an `ErrorItem` for each message in DRF's nested error structure."""
    if isinstance(detail, ErrorDetail):
        yield ErrorItem(str(detail.code), pointer, str(detail))
    elif isinstance(detail, Mapping):
        for key, child in detail.items():
            yield from _flatten_error_detail(child, pointer + _convert_key_to_pointer(str(key)))
    else:
        for index, child in enumerate(detail):
            suffix = "" if isinstance(child, ErrorDetail) else format_json_pointer(index)
            yield from _flatten_error_detail(child, pointer + suffix)


def _convert_key_to_pointer(key: str) -> str:
    if key == api_settings.NON_FIELD_ERRORS_KEY:
        return ""
    # The keys of `FieldValidationError.detail` are already pointers.
    return key if key[:1] in ("", "/") else format_json_pointer(key)


def is_absent(value: Any) -> bool:
    """Return whether `value` is null or a blank string. Fields of every type treat both as omitted."""
    return value is None or (type(value) is str and not value.strip())


def describe_field(field: serializers.Field) -> str:
    """Return the subject of an error message about `field`. It holds only declared names, never request data."""
    if field.field_name:
        return f"`{field.field_name}`"
    if list_name := getattr(field.parent, "field_name", None):
        return f"Each item of `{list_name}`"
    return str(field.label or "The value")


def _reject_duplicate_member(field: serializers.Field, value: Any) -> None:
    if type(value) is DuplicateValues:
        issue = f"{describe_field(field)} appears more than once in the same object. Remove the duplicate member."
        raise build_field_error("duplicate_field", issue)


class StrictField(serializers.Field):
    """The base class of strict fields. `to_internal_value` returns None for an absent value (see `is_absent`).

    `required_error` is the `(code, issue)` to report when a required field is absent. It defaults to `field_required`.
    Pass None if the serializer's `check_fields` reports the absence instead.
    """

    json_schema: dict[str, Any]
    needs_conversion = False  # True if valid input often does not match `native_type`.

    def __init__(
        self, *, required: bool = False, required_error: tuple[str, str] | Any = empty, **options: Any
    ) -> None:
        super().__init__(required=required, allow_null=not required, **options)
        self.required_error = required_error

    def run_validation(self, data: Any = empty) -> Any:
        value = self.to_internal_value(data)
        if value is not None:
            with convert_validation_errors():
                self.run_validators(value)
        return value

    def reject_unless_absent(self, data: Any, expected_type: str) -> Any:
        """Handle `data` that is not of the field's type: return None if it is absent, and raise otherwise.

        `expected_type` completes the sentence "The value must be ...".
        """
        if is_absent(data):
            return None
        _reject_duplicate_member(self, data)
        raise build_field_error("wrong_type", f"{describe_field(self)} must be {expected_type}.")

    @property
    def native_type(self) -> Any:
        """A msgspec type whose values `to_internal_value` would return unchanged, or None if there is no such type.

        A subclass that overrides `to_internal_value` has no native type unless it also defines `_get_native_type`.
        """
        owner = next(cls for cls in type(self).__mro__ if "to_internal_value" in vars(cls))
        return owner._get_native_type(self) if "_get_native_type" in vars(owner) else None  # type: ignore[attr-defined]

    @property
    def has_validators(self) -> bool:
        """Whether `run_validation` does more than call `to_internal_value`."""
        return bool(self.validators) or type(self).run_validation is not StrictField.run_validation


def get_field_parser(field: serializers.Field) -> FieldParser:
    """Return a function that is equivalent to `field.run_validation`, but raises `FieldValidationError`."""
    if isinstance(field, StrictField) and not field.has_validators:
        return field.to_internal_value

    def parse_value(data: Any) -> Any:
        _reject_duplicate_member(field, data)
        with convert_validation_errors():
            return field.run_validation(data)

    return parse_value


class StrictCharField(StrictField):
    """A string of at most `max_length` characters, without U+0000. Surrounding whitespace is kept."""

    def __init__(self, *, max_length: int = MAX_TEXT_LENGTH, **options: Any) -> None:
        super().__init__(**options)
        self.max_length = max_length
        self.json_schema = {"type": "string", "maxLength": max_length}

    def _get_native_type(self) -> Any:
        # This type admits blank strings and U+0000, so a decoder must check for those separately.
        return Annotated[str, Meta(min_length=1, max_length=self.max_length)]

    def to_internal_value(self, data: Any) -> str | None:
        if type(data) is not str:
            return self.reject_unless_absent(data, "a string")
        if not data or data.isspace():
            return None
        if "\0" in data:
            raise build_field_error("invalid_text", f"{describe_field(self)} must not contain the character U+0000.")
        if len(data) > self.max_length:
            issue = f"{describe_field(self)} must have at most {self.max_length:,} characters."
            raise build_field_error("out_of_range", issue)
        return data


class StrictBooleanField(StrictField):
    json_schema = {"type": "boolean"}

    def _get_native_type(self) -> Any:
        return bool

    def to_internal_value(self, data: Any) -> bool | None:
        return data if type(data) is bool else self.reject_unless_absent(data, "a boolean: true or false")


class StrictIntegerField(StrictField):
    """A non-negative 64-bit integer. A string of digits and an integral decimal such as 3.0 are also accepted."""

    json_schema = {"type": "integer", "format": "int64", "minimum": 0, "maximum": MAX_INT64}

    def _get_native_type(self) -> Any:
        return Annotated[int, Meta(ge=0, le=MAX_INT64)]

    def to_internal_value(self, data: Any) -> int | None:
        if type(data) is not int:
            if type(data) is str and data.isascii() and data.isdigit():  # Protobuf encodes an int64 as a JSON string.
                data = Decimal(data)
            elif not (type(data) is Decimal and data == data.to_integral_value()):
                return self.reject_unless_absent(data, "a non-negative integer")
        if not 0 <= data <= MAX_INT64:
            raise build_field_error("out_of_range", f"{describe_field(self)} must be between 0 and {MAX_INT64}.")
        return int(data)


class StrictListField(StrictField):
    """An array. A null or blank item is an error if `child` is required, and becomes `ABSENT_ITEM` otherwise."""

    def __init__(self, child: serializers.Field, *, max_length: int, **options: Any) -> None:
        super().__init__(**options)
        self.child = child
        self.max_length = max_length
        child.bind("", self)  # type: ignore[arg-type]

    def build_list_type(self, item_type: Any) -> Any:
        """Return the msgspec type of a list of `item_type` with this field's `max_length`."""
        return Annotated[list[item_type], Meta(max_length=self.max_length)]

    @cached_property
    def _item_parser(self) -> FieldParser:
        return get_field_parser(self.child)

    def to_internal_value(self, data: Any) -> list[Any] | None:
        if type(data) is not list:
            return self.reject_unless_absent(data, "an array")
        if len(data) > self.max_length:
            issue = f"{describe_field(self)} must have at most {self.max_length:,} items."
            raise build_field_error("out_of_range", issue)
        items: list[Any] = []
        errors: list[ErrorItem] = []
        parse_item = self._item_parser
        for item in data:
            try:
                value = parse_item(item)
                if value is None and self.child.required:
                    issue = f"{describe_field(self)} must not contain a null or blank item. Remove the item."
                    raise build_field_error("field_required", issue)
                items.append(ABSENT_ITEM if value is None else value)
            except FieldValidationError as error:
                errors += error.get_prefixed_errors(len(items))
                items.append(error.partial_value)
                if len(errors) >= MAX_ERROR_COUNT:
                    break  # Further errors would not be reported.
        if errors:
            raise FieldValidationError(errors, items)
        return items
