"""Base classes of the admin pages that are not model admins."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import redirect
from django.views.generic import TemplateView

from portal import clock
from portal.admin.exports import EXPORT_CONTENT_TYPES, EXPORT_QUERY_ROW_COUNT, Exporter
from portal.admin.filters import PeriodFilterForm, get_period_presets
from portal.admin.permissions import get_request_person, has_any_role
from portal.http.handlers import build_error_response
from portal.http.problems import ProblemError
from portal.models import Person
from portal.roles import STAFF_ROLES, Role
from portal.utils.pagination import RowFetcher, fetch_page, iter_pages, make_list_fetcher
from portal.utils.text import find_closest_name, format_suggestion, quote_input

ADMIN_PAGE_SIZE = 50


class AdminView(TemplateView):
    """A page of the admin site that requires any one of `allowed_roles`."""

    title = ""
    allowed_roles: Set[Role] = STAFF_ROLES

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., Any]:
        return admin.site.admin_view(super().as_view(**initkwargs))

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not has_any_role(request, self.allowed_roles):
            raise PermissionDenied
        return super().dispatch(request, *args, **kwargs)

    def http_method_not_allowed(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        headers = {"Allow": super().http_method_not_allowed(request)["Allow"]}
        detail = f"This URL does not accept {request.method} requests. Allowed methods: {headers['Allow']}."
        return build_error_response(request, ProblemError(405, "method_not_allowed", detail, headers=headers))

    @property
    def person(self) -> Person:
        return get_request_person(self.request)

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return admin.site.each_context(self.request) | {"title": self.title} | context


class PaginationForm(forms.Form):
    """The query parameters of a list page that are not filters: the keyset cursor and the export format."""

    before = forms.UUIDField(required=False)
    export = forms.ChoiceField(required=False, choices=[(name, name) for name in EXPORT_CONTENT_TYPES])


def build_pagination_context(fetch_rows: RowFetcher, before: Any) -> dict[str, Any]:
    """Fetch the page of `rows` below the cursor `before`, with the context for the `keyset_pagination` partial."""
    rows, next_cursor = fetch_page(fetch_rows, before, ADMIN_PAGE_SIZE)
    return {"rows": rows, "next_cursor": next_cursor, "is_first_page": before is None}


class FilteredListView(AdminView):
    """A list page whose filters, cursor, sample and export format are all in the query string.

    A subclass sets `form_class`, and implements `get_row_fetcher` or overrides `get_results_context`. Setting
    `export` enables downloads.
    """

    form_class: type[PeriodFilterForm]
    export: Exporter[Any] | None = None
    form: Any

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if error_response := self.validate_filters():
            return error_response
        if self.sample_parameters and not (self.form.end and self.form.end <= clock.now()):
            # Later rows would change the sample, so pin `until` to keep the URL reproducible.
            query = request.GET.copy()
            query["until"] = clock.format_rfc3339(clock.now())
            return redirect(f"{request.path}?{query.urlencode()}")
        if self.export and self.export_format:
            return self._build_export_response(self.export)
        return self.render_to_response(self.get_context_data() | self.get_results_context())

    def validate_filters(self) -> HttpResponse | None:
        """Set `form`, `cursor` and `export_format` from the query string. Return a 400 page if it is invalid.

        An unknown or repeated parameter is an error, so that no filter is silently ignored.
        """
        self.form = self.form_class(self.request.GET)
        self.form.full_clean()
        pagination_form = PaginationForm(self.request.GET)
        pagination_form.full_clean()
        for message in self._iter_query_errors(pagination_form):
            self.form.add_error(None, message)
        if self.form.errors:
            return self.render_to_response(self.get_context_data(), status=400)
        self.cursor = pagination_form.cleaned_data["before"]
        self.export_format = pagination_form.cleaned_data["export"]
        return None

    @property
    def sample_parameters(self) -> tuple[str, int] | None:
        """The `(seed, size)` of the requested sample, or None."""
        return getattr(self.form, "sample_parameters", None)

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return super().get_context_data(
            form=self.form, filters=self.form.active_filters, period_presets=get_period_presets(), **context
        )

    def get_results_context(self) -> dict[str, Any]:
        """Return the context that requires a valid form: by default, one page of rows."""
        return {"sample": self.sample_parameters, **build_pagination_context(self._select_row_fetcher(), self.cursor)}

    def get_row_fetcher(self) -> RowFetcher:
        """Return the fetcher of the rows that match `form`, newest first."""
        raise NotImplementedError

    def get_sample(self, seed: str, size: int) -> Sequence[Any]:
        """Return up to `size` matching rows, newest first. Required if `form_class` is a `SampleFilterForm`."""
        raise NotImplementedError

    def get_export_title(self, export: Exporter[Any]) -> str:
        """Return the first part of the export's file name."""
        return export.name

    def iter_export_chunks(self) -> Iterable[Sequence[Any]]:
        """Return all matching rows, in chunks of one query each."""
        return iter_pages(self._select_row_fetcher(), EXPORT_QUERY_ROW_COUNT)

    def _select_row_fetcher(self) -> RowFetcher:
        """Return a fetcher of the sample if one is requested, else of all matching rows."""
        if self.sample_parameters:
            return make_list_fetcher(self.get_sample(*self.sample_parameters))
        return self.get_row_fetcher()

    def _iter_query_errors(self, pagination_form: PaginationForm) -> Iterator[str]:
        """Yield a message for each unknown or repeated parameter, and each invalid one of `pagination_form`."""
        allowed_names = [*self.form.fields, "before", *(["export"] if self.export else [])]
        for name, values in self.request.GET.lists():
            if name not in allowed_names:
                suggestion = format_suggestion(find_closest_name(name, allowed_names))
                yield f"This page has no filter named {quote_input(name)}.{suggestion}"
            elif len(values) > 1:
                yield f"The URL has the parameter {quote_input(name)} more than once. Keep only one value."
            elif name in pagination_form.errors:
                yield f"The URL parameter {quote_input(name)} has an invalid value. Correct or remove it."

    def _build_export_response(self, export: Exporter[Any]) -> Any:
        form = self.form
        name_parts = [
            self.get_export_title(export),
            form.cleaned_data.get("service"),
            form.period_label,
            self.sample_parameters and "sample",
        ]
        audited_filters = {
            name: "(not kept)" if name in form.unaudited_fields else value
            for name, value in form.active_filters.items()
        }
        return export.build_response(
            self.export_format,
            self.iter_export_chunks(),
            file_name=" ".join(filter(None, name_parts)),
            filters=audited_filters,
            actor=self.person,
        )
