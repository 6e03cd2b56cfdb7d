"""Serializers that validate the structure of a figure. `FigureSerializer` then evaluates the rules."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from rest_framework.fields import empty

from figures.validation.codes import Code
from figures.validation.decoder import FastDecoder
from figures.validation.engine import RuleEngine, RuleResult
from figures.validation.fields import (
    AmountField,
    GuardParamsField,
    InvalidWindowError,
    WindowBoundField,
    validate_window_bounds,
)
from figures.validation.rule_input import extract_rule_input
from portal.api.fields import (
    FieldValidationError,
    StrictBooleanField,
    StrictCharField,
    StrictIntegerField,
    StrictListField,
)
from portal.api.serializers import StrictSerializer
from portal.http.problems import ErrorItem

NOT_AN_OBJECT_ERROR = ErrorItem(Code.WRONG_TYPE, "", "A figure must be a single JSON object.")


class WindowSerializer(StrictSerializer):
    is_cacheable = True

    since = WindowBoundField(help_text="An RFC 3339 timestamp or a date.")
    until = WindowBoundField(help_text="An RFC 3339 timestamp, or a date, which includes the whole day.")
    tz = StrictCharField(help_text="The IANA time zone of dates, and of timestamps without a UTC offset.")

    def check_fields(self, values: dict[str, Any]) -> ErrorItem | None:
        if ("since" in values) != ("until" in values):
            return ErrorItem(Code.INVALID_WINDOW, "", "`window` must have both `since` and `until`, or neither.")
        if "since" in values and None not in values.values():
            try:
                validate_window_bounds(values["since"], values["until"], values.get("tz"))
            except InvalidWindowError as error:
                return ErrorItem(Code.INVALID_WINDOW, "", str(error))
        return None


class BasisSerializer(StrictSerializer):
    method = StrictCharField(required=True, help_text="The id of a registered method.")
    rows = StrictIntegerField(required=True, help_text="The number of rows that the figure was computed from.")
    window = WindowSerializer()
    evidence_ref = StrictCharField(help_text="A link to the evidence. Required when `verdict` is PROVEN.")
    reason = StrictCharField(help_text="Which evidence was missing. Required when `verdict` is UNPROVABLE.")


class BaselineSerializer(StrictSerializer):
    kind = StrictCharField(required=True, help_text="The id of a registered baseline.")
    desc = StrictCharField(required=True, help_text="The exact registered sentence of the baseline.")


class IntervalSerializer(StrictSerializer):
    lo_usd = AmountField(required=True, required_error=None)
    hi_usd = AmountField(required=True, required_error=None)
    level = AmountField(
        required=True, required_error=None, help_text="The confidence level, between 0 and 1 exclusive."
    )

    def check_fields(self, values: dict[str, Any]) -> ErrorItem | None:
        if len(values) < len(self.fields):
            return ErrorItem(
                Code.INVALID_CI, "", "`ci` requires `lo_usd`, `hi_usd` and `level`. Send all three, or omit `ci`."
            )
        low, high, level = values["lo_usd"], values["hi_usd"], values["level"]
        if low is not None and high is not None and low > high:
            return ErrorItem(Code.INVALID_CI, "", "`ci.lo_usd` must not exceed `ci.hi_usd`. Swap or correct them.")
        if level is not None and not 0 < level < 1:
            return ErrorItem(Code.INVALID_CI, "", "`ci.level` must be greater than 0 and less than 1, such as 0.95.")
        return None


class GuardResultSerializer(StrictSerializer):
    name = StrictCharField(required=True, help_text="The id of a registered guard.")
    passed = StrictBooleanField(required=True)
    params = GuardParamsField(
        required=True,
        required_error=(
            Code.GUARD_PARAMS_REQUIRED,
            "A guard's `params` must have at least one value. Send its inputs, even if it had no data to compare.",
        ),
    )
    reason = StrictCharField(help_text="Why the guard failed. Required when `passed` is false.")
    repriced = StrictBooleanField()
    label = StrictCharField(  # type: ignore[assignment]
        help_text="The id of the label that the guard adds. Required when `repriced` is true."
    )


class ParsedFigure(NamedTuple):
    figure: Any  # A struct with the fields of `FigureSerializer`. See `StructSpec`.
    rule_result: RuleResult


class FigureSerializer(StrictSerializer):
    """Validate a figure. `context["rule_engine"]` must be a `RuleEngine`.

    The validated data, and the `partial_value` of a validation error, have a `ParsedFigure` under "parsed_figure".
    """

    usd = AmountField(help_text="Required unless the figure is unpriced, UNPROVABLE or blocked.")
    estimated = StrictBooleanField(help_text="Whether token counts or rates were approximated.")
    unpriced = StrictBooleanField(help_text="True if the figure claims no amount.")
    verdict = StrictCharField(required=True, help_text="PROVEN, ESTIMATED or UNPROVABLE.")
    basis = BasisSerializer(required=True)
    baseline = BaselineSerializer(required=True)
    unpriced_excluded = StrictIntegerField(
        required=True,
        required_error=(
            Code.UNPRICED_EXCLUDED_REQUIRED,
            "`unpriced_excluded` is required. Send the number of rows excluded as unpriced, even if it is 0.",
        ),
        help_text="The number of rows excluded because they have no price.",
    )
    excluded_rows = StrictIntegerField(
        help_text="The number of rows excluded because they do not license the baseline."
    )
    disclosure = StrictCharField(help_text="Ignored. The portal derives it from the two counts of excluded rows.")
    approximations = StrictListField(
        StrictCharField(), max_length=64, help_text="Label ids. If omitted, defaults to the mandatory labels."
    )
    ci = IntervalSerializer()
    reference = StrictCharField(
        max_length=200, help_text="Your identifier for the claim. All attempts at one claim share it."
    )
    descriptor = StrictCharField(help_text="The id of a registered descriptor.")
    guards = StrictListField(GuardResultSerializer(), max_length=32)

    @cached_property
    def _rule_engine(self) -> RuleEngine:
        return self.context["rule_engine"]

    @cached_property
    def _decoder(self) -> FastDecoder:
        return FastDecoder(self)

    @cached_property
    def has_hooks(self) -> bool:
        """Whether this serializer has custom validation that the fast decoder would skip."""
        return self._decoder.spec.has_hooks or type(self).run_validation is not FigureSerializer.run_validation

    def run_validation(self, data: Any = empty) -> dict[str, Any]:
        """Validate the fields, then evaluate the rules even if a field is invalid, so that all errors are reported."""
        values: dict[str, Any]
        field_errors: Sequence[ErrorItem]
        if type(data) is not dict:
            values = {"parsed_figure": self.build_parse_failure(NOT_AN_OBJECT_ERROR)}
        else:
            try:
                values, field_errors = super().run_validation(data), []
            except FieldValidationError as error:
                values, field_errors = error.partial_value, error.errors
            figure = self._decoder.spec.build_struct(values)
            rule_result = self._rule_engine.evaluate_rules(extract_rule_input(figure, field_errors))
            values["parsed_figure"] = ParsedFigure(figure, rule_result)
        if errors := values["parsed_figure"].rule_result.errors:
            raise FieldValidationError(errors, values)
        return values

    def try_fast_decode(self, payloads: Sequence[bytes]) -> list[ParsedFigure | None]:
        """Return the `ParsedFigure` that `run_validation` would produce for each payload, using the fast decoder.

        An item is None if the payload may have a field error or a hook must run. Use `run_validation` for those.
        """
        if self.has_hooks:
            return [None] * len(payloads)
        figures = self._decoder.decode_many(payloads)
        return [
            figure and ParsedFigure(figure, self._rule_engine.evaluate_rules(extract_rule_input(figure, ())))
            for figure in figures
        ]

    def build_parse_failure(self, error: ErrorItem) -> ParsedFigure:
        """Return an empty figure that is rejected with `error`, for a payload that could not be parsed."""
        return ParsedFigure(self._decoder.spec.build_struct({}), self._rule_engine.evaluate_parse_error(error))
