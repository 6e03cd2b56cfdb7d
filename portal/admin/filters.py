"""Forms that validate the filters in a list page's query string."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any

from django import forms
from django.core.validators import MaxValueValidator, MinValueValidator
from django.http import QueryDict
from rest_framework.exceptions import ValidationError

from portal import clock
from portal.ids import ONE_MICROSECOND
from portal.utils.pagination import DEFAULT_SAMPLE_SIZE, MAX_SAMPLE_SIZE, MAX_SEED_LENGTH
from portal.utils.times import QueryDateTimeField

ONE_DAY = timedelta(days=1)
MIN_FILTER_DATE, MAX_FILTER_DATE = date(1970, 1, 1), date(2999, 12, 31)


def build_choice_field(label: str, choices: Iterable[tuple[Any, str]] = ()) -> forms.ChoiceField:
    """Return an optional select whose first choice, "Any", disables the filter."""
    return forms.ChoiceField(label=label, required=False, choices=[("", "Any"), *choices])


def build_date_field(label: str) -> forms.DateField:
    """Return an optional date input that accepts `MIN_FILTER_DATE` to `MAX_FILTER_DATE`."""
    validators = [MinValueValidator(MIN_FILTER_DATE), MaxValueValidator(MAX_FILTER_DATE)]
    return forms.DateField(label=label, required=False, validators=validators, widget=forms.DateInput({"type": "date"}))


class TimestampFormField(forms.Field):
    """Parses the API's timestamp formats, and clamps the value to `MIN_FILTER_DATE` and `MAX_FILTER_DATE`."""

    widget = forms.HiddenInput

    def to_python(self, value: Any) -> datetime | None:
        try:
            timestamp = QueryDateTimeField().to_internal_value(value) if value else None
        except ValidationError as error:
            raise forms.ValidationError(error.detail) from None  # type: ignore[arg-type]
        if timestamp is None:
            return None
        return min(max(timestamp, clock.get_day_start(MIN_FILTER_DATE)), clock.get_day_start(MAX_FILTER_DATE))


def get_period_presets() -> list[dict[str, Any]]:
    """Return the `name` and the `first` and `last` ISO dates of each period shortcut above a filter form."""
    today = clock.get_current_date()
    quarter_start = today.replace(month=today.month - (today.month - 1) % 3, day=1)
    last_quarter_end = quarter_start - ONE_DAY
    date_ranges = {
        "Today": (today, today),
        "7 days": (today - 6 * ONE_DAY, today),
        "30 days": (today - 29 * ONE_DAY, today),
        "This quarter": (quarter_start, today),
        "Last quarter": (last_quarter_end.replace(month=last_quarter_end.month - 2, day=1), last_quarter_end),
        "12 months": (today - 364 * ONE_DAY, today),
    }
    return [{"name": name, "first": str(first), "last": str(last)} for name, (first, last) in date_ranges.items()]


class PeriodFilterForm(forms.Form):
    """Filters by period. `first` and `last` are inclusive UTC dates, narrowed by the API's `since` and `until`.

    To relabel `first` or `last`, redeclare it with `build_date_field`, or set its `label` after `__init__`.
    """

    default_day_count: int | None = None  # length of the default period, or None for all time
    unaudited_fields: list[str] = []  # fields whose values are omitted from an export's audit event

    first = build_date_field("From (UTC)")
    last = build_date_field("To (UTC)")
    since = TimestampFormField(label="Since", required=False)
    until = TimestampFormField(label="Before", required=False)

    def __init__(self, query: QueryDict) -> None:
        query = query.copy()
        if self.default_day_count and not (query.get("since") or query.get("until")):
            query["last"] = query.get("last") or str(clock.get_current_date())
            with suppress(ValueError, OverflowError):  # Field validation reports an invalid `last`.
                first = date.fromisoformat(str(query["last"])) - (self.default_day_count - 1) * ONE_DAY
                query["first"] = query.get("first") or str(first)
        super().__init__(query, label_suffix="")

    def clean(self) -> None:
        if not self.errors and self.start and self.end and self.end <= self.start:
            self.add_error(
                "last" if self.cleaned_data["last"] else None,
                "The period ends before it starts. Choose a later end or an earlier start.",
            )

    @property
    def start(self) -> datetime | None:
        """The inclusive lower bound of the period, or None if it has none."""
        first, since = self.cleaned_data["first"], self.cleaned_data["since"]
        return max(filter(None, [first and clock.get_day_start(first), since]), default=None)

    @property
    def end(self) -> datetime | None:
        """The exclusive upper bound of the period, or None if it has none."""
        last, until = self.cleaned_data["last"], self.cleaned_data["until"]
        return min(filter(None, [last and clock.get_day_start(last + ONE_DAY), until]), default=None)

    def get_date_range(self, data_dates: Iterable[date]) -> tuple[date, date]:
        """Return the first and last date of a chart that covers the period and all `data_dates`.

        A period without an upper bound ends today.
        """
        bounds = [
            self.start and self.start.date(),
            (self.end - ONE_MICROSECOND).date() if self.end else clock.get_current_date(),
        ]
        dates = [*data_dates, *filter(None, bounds)]
        return min(dates), max(dates)

    @property
    def period_label(self) -> str:
        """The period as text, such as "2030-01-01 to 2030-03-31"."""
        start_label = self._format_bound(self.start, timestamp_field="since", date_field="first")
        end_label = self._format_bound(self.end, timestamp_field="until", date_field="last")
        return f"{start_label or 'the start'} to {end_label or clock.get_current_date()}"

    def _format_bound(self, bound: datetime | None, *, timestamp_field: str, date_field: str) -> str:
        """Format `bound` as a timestamp or a date, according to the field that determined it."""
        if bound is None:
            return ""
        if bound == self.cleaned_data[timestamp_field]:
            return clock.format_rfc3339(bound).replace(".000000", "")
        return str(self.cleaned_data[date_field])

    @property
    def active_filters(self) -> QueryDict:
        """The non-empty filter parameters, for links that preserve them."""
        filters = QueryDict(mutable=True)
        filters.update({name: self.data[name] for name in self.fields if self.data.get(name)})
        return filters

    @property
    def reset_query(self) -> str:
        """The query string that the Clear link preserves, because it identifies the page."""
        return ""


class SampleFilterForm(PeriodFilterForm):
    """Adds the `seed` and `size` of a reproducible random sample."""

    seed = forms.CharField(
        label="Sample with seed",
        required=False,
        max_length=MAX_SEED_LENGTH,
        widget=forms.TextInput({"placeholder": "Any text"}),
    )
    size = forms.IntegerField(
        label="Sample size",
        required=False,
        min_value=1,
        max_value=MAX_SAMPLE_SIZE,
        widget=forms.NumberInput({"placeholder": DEFAULT_SAMPLE_SIZE}),
    )

    def __init__(self, query: QueryDict) -> None:
        super().__init__(query)
        self.fields |= {name: self.fields.pop(name) for name in ("seed", "size")}  # Render these fields last.

    def clean(self) -> None:
        super().clean()
        if self.cleaned_data.get("size") and not self.data.get("seed"):
            self.add_error(
                "seed", "A sample size requires a seed, which makes the sample reproducible. Enter any text."
            )

    @property
    def sample_parameters(self) -> tuple[str, int] | None:
        """The `(seed, size)` of the requested sample, or None if no seed is given."""
        seed = self.cleaned_data["seed"]
        return (seed, self.cleaned_data["size"] or DEFAULT_SAMPLE_SIZE) if seed else None
