"""The filter forms of the submission pages, built from the declarations in `SubmissionFilter`."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.forms.utils import ErrorList
from django.http import QueryDict

from figures.selectors.filters import Filter, FilterType, Interface, SubmissionFilter, get_filters
from figures.templatetags.figures import render_backticks
from figures.validation.codes import Outcome
from portal.admin.filters import PeriodFilterForm, SampleFilterForm, TimestampFormField
from registry.selectors import get_current_snapshot
from registry.snapshot import Snapshot

BLANK_CHOICE = ("", "Any")


class BacktickErrorList(ErrorList):
    """Renders the backticks in each error message as `<code>`."""

    def __getitem__(self, index: Any) -> Any:
        return render_backticks(super().__getitem__(index))


def _normalize_reference(reference: str) -> str:
    """Strip the whitespace that pasting adds, unless a stored reference matches `reference` exactly."""
    stripped = reference.strip()
    if stripped == reference or SubmissionFilter(reference=reference).get_matching_rows().exists():
        return reference
    return stripped


def build_form_field(declaration: Filter) -> forms.Field:
    options: dict[str, Any] = {"label": declaration.label, "required": False}
    match declaration.type:
        case FilterType.TEXT:
            return forms.CharField(strip=False, **options)
        case FilterType.CHOICE:
            values = {str(value): value for value in declaration.choices}
            choices = declaration.page_choices or [(text, text) for text in values]
            return forms.TypedChoiceField(choices=[BLANK_CHOICE, *choices], coerce=values.get, **options)
        case FilterType.NUMBER:
            return forms.IntegerField(min_value=1, max_value=2**31 - 1, **options)
        case FilterType.BOOLEAN:
            return forms.TypedChoiceField(
                choices=[BLANK_CHOICE, ("true", "yes"), ("false", "no")], coerce=lambda text: text == "true", **options
            )
        case FilterType.INSTANT:
            return TimestampFormField(**options)


class ServicePeriodFilterForm(PeriodFilterForm):
    """Has a field for each filter that `interface` accepts."""

    interface = Interface.SUMMARY_PAGES
    hidden_field_names: list[str] = []  # In addition to the filters that are declared with `is_hidden`.

    def __init__(self, query: QueryDict) -> None:
        super().__init__(query)
        self.error_class = BacktickErrorList
        self.fields["first"].label = "Received from (UTC)"
        self.fields["last"].label = "Received to (UTC)"
        for name, declaration in get_filters(self.interface).items():
            field = self.fields[name] = build_form_field(declaration)
            if declaration.is_hidden or name in self.hidden_field_names:
                field.widget = forms.HiddenInput()
            elif declaration.get_suggestions:
                field.widget = self.build_dropdown(name, declaration.get_suggestions())
            elif declaration.registry:
                field.widget = self.build_dropdown(name, self.snapshot.get_entries(declaration.registry))
        self.order_fields(self.field_order)

    @cached_property
    def snapshot(self) -> Snapshot:
        return get_current_snapshot()

    def build_dropdown(self, name: str, suggestions: Iterable[str]) -> forms.Select:
        """Offer `suggestions` and the URL's value for `name`, so that resubmitting the form keeps that value."""
        values = sorted({*suggestions, self.data.get(name, "")})
        return forms.Select(choices=[BLANK_CHOICE, *((value, value) for value in values if value)])

    def build_filter(self, **overrides: Any) -> SubmissionFilter:
        """Return the filter for the cleaned data, with `overrides` taking precedence. The form must be valid."""
        values = {name: self.cleaned_data[name] for name in get_filters(self.interface)}
        values = {name: value for name, value in values.items() if value not in ("", None)}
        values |= {"since": self.start, "until": self.end}
        return SubmissionFilter(**values | overrides)


class MonthFilterForm(ServicePeriodFilterForm):
    default_day_count = 30


class SubmissionFilterForm(ServicePeriodFilterForm):
    """Has every list filter. A hidden one is displayed only when the URL sets it."""

    interface = Interface.LIST_PAGES
    unaudited_fields = ["q", "reference"]  # A reference may have to be erased, and audit events are immutable.

    def clean_reference(self) -> str:
        return _normalize_reference(self.cleaned_data["reference"])


class RejectionFilterForm(SubmissionFilterForm):
    default_day_count: int | None = 30
    hidden_field_names = ["outcome", "exposed"]
    fixed_filters = {"outcome": Outcome.REJECTED.value}

    def clean(self) -> None:
        super().clean()
        for name, value in self.fixed_filters.items():
            if self.cleaned_data.get(name) not in (None, "", value):
                self.add_error(None, f"On this page, `{name}` can only be {value}. Remove that filter.")

    def build_filter(self, **overrides: Any) -> SubmissionFilter:
        return super().build_filter(**self.fixed_filters | overrides)


class UnresolvedFilterForm(RejectionFilterForm):
    default_day_count = None
    hidden_field_names = [*RejectionFilterForm.hidden_field_names, "standing"]
    fixed_filters = RejectionFilterForm.fixed_filters | {"standing": "current"}


class SubmissionSearchForm(SubmissionFilterForm):
    q = forms.CharField(label="Id or reference", required=False, strip=False, widget=forms.SearchInput)

    field_order = ["q", "first", "last", "service"]

    def clean(self) -> None:
        super().clean()
        if reference := _normalize_reference(self.cleaned_data.get("q", "")):
            if self.cleaned_data.get("reference") not in (None, "", reference):
                self.add_error("q", "This search conflicts with the `reference` filter. Clear one of them.")
            self.cleaned_data["reference"] = reference


class SubmissionListForm(SampleFilterForm, SubmissionSearchForm):
    @property
    def reset_query(self) -> str:
        """The filters that select the sidebar's Accepted, Blocked or Exposed list, which the Clear link keeps."""
        query = {
            name: self.data[name]
            for name in ("outcome", "exposed")
            if name in self.active_filters and name not in self.errors
        }
        if query and self.data.get("standing") == "current":
            query["standing"] = "current"
        return urlencode(query)
