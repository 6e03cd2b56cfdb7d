"""The base class of the serializers that validate request data."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from rest_framework import serializers
from rest_framework.fields import empty

from portal.api.fields import (
    MAX_ERROR_COUNT,
    FieldParser,
    FieldValidationError,
    StrictField,
    build_field_error,
    convert_validation_errors,
    get_field_parser,
)
from portal.http.problems import ErrorItem, ProblemError
from portal.utils.exactjson import format_json_pointer
from portal.utils.text import MAX_SUGGESTION_COUNT, find_closest_name, format_suggestion, quote_input

type CrossFieldCheck = Callable[[dict[str, Any]], ErrorItem | None]


class ValidationPlan(NamedTuple):
    """The lookups that `to_internal_value` needs, computed once for each serializer instance."""

    parsers: dict[str, FieldParser]
    required_errors: list[tuple[str, ErrorItem]]
    defaults: list[tuple[str, Callable[[], Any]]]
    cross_field_check: CrossFieldCheck | None


class StrictSerializer(StrictField, serializers.Serializer):
    """A serializer that rejects unknown fields, so that the value of a misspelled field is never silently dropped.

    The validated values omit absent fields. In the `partial_value` of an error, an invalid scalar field is None.
    DRF's own fields, `validators=`, `validate_<field>` and `validate` work as usual, and add no overhead when unused.
    `partial=True`, and `source=` on a writable field, raise `ImproperlyConfigured`.
    """

    # A subclass may define this method. Unlike `validate`, it also runs when a field is invalid (its value is None).
    check_fields: CrossFieldCheck | None = None
    is_cacheable = False  # True if requests repeat a few values, so that a decoder should cache the parsed results.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.check_field_sources(cls._declared_fields)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._check_not_partial()

    @classmethod
    def check_field_sources(cls, fields: Mapping[str, serializers.Field]) -> None:
        """Reject `source=` on a writable field: validated values are always keyed by field name."""
        for name, field in fields.items():
            if not field.read_only and field.source not in (None, name):
                raise ImproperlyConfigured(
                    f"{cls.__name__}.{name} has source={field.source!r}, which is only supported with read_only=True."
                )

    def _check_not_partial(self) -> None:
        # DRF reads `partial` from the root serializer. `self.root` would be cached before this field is bound.
        serializer: Any = self
        while serializer is not None:
            if getattr(serializer, "partial", False):
                raise ImproperlyConfigured(
                    f"{type(self).__name__} does not support partial=True. Declare its fields with required=False."
                )
            serializer = serializer.parent

    @property
    def has_validators(self) -> bool:
        overrides = (
            getattr(type(self), name) is not getattr(StrictSerializer, name) for name in ("validate", "run_validation")
        )
        return bool(self.validators) or any(overrides)

    @property
    def has_custom_validation(self) -> bool:
        """Whether the serializer has object-level validators, or overrides `validate` or `to_internal_value`."""
        return self._has_object_validators or type(self).to_internal_value is not StrictSerializer.to_internal_value

    @cached_property
    def _has_object_validators(self) -> bool:
        return bool(self.validators) or type(self).validate is not StrictSerializer.validate

    def run_validation(self, data: Any = empty) -> Any:
        values = self.to_internal_value(data)
        if values is None:
            if self.parent is None:
                raise build_field_error("wrong_type", "The value must be a JSON object.")
        elif self._has_object_validators:
            with convert_validation_errors(values):
                self.run_validators(values)
                values = self.validate(values)
            assert values is not None, ".validate() should return the validated data"
        return values

    def to_internal_value(self, data: Any) -> dict[str, Any] | None:
        if type(data) is not dict:
            return self.reject_unless_absent(data, "a JSON object")
        values: dict[str, Any] = {}
        errors: list[ErrorItem] = []
        parsers, required_errors, defaults, cross_field_check = self._plan
        for name, raw_value in data.items():
            if name not in parsers:
                if len(errors) < MAX_ERROR_COUNT:
                    errors.append(self._build_unknown_field_error(name, suggest=len(errors) < MAX_SUGGESTION_COUNT))
                continue
            try:
                if (value := parsers[name](raw_value)) is not None:
                    values[name] = value
            except FieldValidationError as error:
                errors += error.get_prefixed_errors(name)
                values[name] = error.partial_value
        for name, required_error in required_errors:
            if name not in values:
                errors.append(required_error)
        for name, get_default in defaults:
            if name not in values:
                values[name] = get_default()
        if cross_field_check and (cross_field_error := cross_field_check(values)):
            errors.append(cross_field_error)
        if errors:
            raise FieldValidationError(errors, values)
        return values

    @cached_property
    def _plan(self) -> ValidationPlan:
        # Checked again for a parent serializer's `partial`, and for fields that were added at run time.
        self._check_not_partial()
        self.check_field_sources(self.fields)
        fields = {name: field for name, field in self.fields.items() if not field.read_only}
        return ValidationPlan(
            parsers={name: self._build_parser(name, field) for name, field in fields.items()},
            required_errors=[
                (name, error) for name, field in fields.items() if (error := _build_required_error(name, field))
            ],
            defaults=[(name, field.get_default) for name, field in fields.items() if field.default is not empty],
            cross_field_check=self.check_fields,
        )

    def _build_parser(self, name: str, field: serializers.Field) -> FieldParser:
        """Return the field's parser, followed by the `validate_<name>` method if there is one."""
        parse_value = get_field_parser(field)
        validate_value = getattr(self, f"validate_{name}", None)
        if validate_value is None:
            return parse_value

        def parse_and_validate(data: Any) -> Any:
            value = parse_value(data)
            with convert_validation_errors():
                return None if value is None else validate_value(value)

        return parse_and_validate

    def _build_unknown_field_error(self, name: str, *, suggest: bool) -> ErrorItem:
        suggestion = find_closest_name(name, self.fields) if suggest else None
        # `name` is request data. Callers that mask it replace only the first `quote_input(name)` in the message.
        issue = f"Unknown field {quote_input(name)}. Remove or rename it.{format_suggestion(suggestion, name)}"
        return ErrorItem("unknown_field", format_json_pointer(name), issue, suggestion)


def _build_required_error(name: str, field: serializers.Field) -> ErrorItem | None:
    """Return the error to report when `field` is absent, or None if its absence is not reported."""
    required_error = field.required_error if isinstance(field, StrictField) else empty
    if not field.required or required_error is None:
        return None
    if required_error is empty:
        required_error = ("field_required", f"`{name}` is required, and must not be null or blank.")
    code, issue = required_error
    return ErrorItem(code, format_json_pointer(name), issue)


def validate_or_raise(serializer: StrictSerializer, status: int, code: str, detail: str) -> dict[str, Any]:
    """Return the validated values of `serializer.initial_data`.

    If the data is invalid, raise a `ProblemError` with `status`, `code`, `detail` and up to `MAX_ERROR_COUNT` errors.
    """
    try:
        return serializer.run_validation(serializer.initial_data)
    except FieldValidationError as error:
        raise ProblemError(status, code, detail, errors=error.errors[:MAX_ERROR_COUNT]) from None
