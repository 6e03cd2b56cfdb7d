"""The audit trail page and the Prometheus metrics endpoint."""

import json
from typing import Any

from django import forms
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from drf_spectacular.utils import extend_schema
from prometheus_client import CONTENT_TYPE_LATEST
from rest_framework.request import Request

from portal import clock
from portal.accounts.selectors import build_case_insensitive_pattern, parse_key_prefix, redact_query_keys
from portal.admin.exports import Exporter
from portal.admin.filters import SampleFilterForm, build_choice_field
from portal.admin.views import FilteredListView
from portal.api.views import PortalAPIView
from portal.audit.services import AUDIT_ACTION_LABELS
from portal.ids import get_min_id_at
from portal.models import AuditEvent
from portal.roles import READER_ROLES, STAFF_ROLES
from portal.server.metrics import render_metrics
from portal.utils import exactjson
from portal.utils.pagination import RowFetcher, make_queryset_fetcher, select_sample_ids

AUDIT_EXPORT_COLUMNS = ["id", "at", "actor", "action", "target", "details"]


def _format_csv_row(event: AuditEvent) -> list[str]:
    details = json.dumps(event.details, ensure_ascii=False)
    return [str(event.id), clock.format_rfc3339(event.at), event.actor, event.action, event.target, details]


def _encode_event_json(event: AuditEvent) -> bytes:
    return exactjson.encode({name: getattr(event, name) for name in AUDIT_EXPORT_COLUMNS})


def _build_name_condition(field_name: str, search_text: str) -> Q:
    """Return the condition that the `actor` or `target` field matches `search_text`.

    Text in double quotes, as in the page's own links, must match exactly. Other text is matched case-insensitively,
    and an API key or its prefix also matches the events whose details name that key.
    """
    if len(search_text) > 2 and search_text[0] == search_text[-1] == '"':
        return Q((field_name, search_text[1:-1]))
    condition = Q((f"{field_name}__regex", build_case_insensitive_pattern(search_text))) if search_text else Q()
    key = parse_key_prefix(search_text)
    return condition | Q(details__key=str(key)) if key else condition


def _build_name_field(label: str) -> forms.CharField:
    attributes = {"placeholder": "Name or key", "data-redact-keys": ""}  # See portal.js.
    return forms.CharField(label=label, required=False, max_length=200, widget=forms.TextInput(attributes))


class AuditTrailFilterForm(SampleFilterForm):
    actor = _build_name_field("Actor")
    action = build_choice_field("Action", sorted(AUDIT_ACTION_LABELS.items()))
    target = _build_name_field("Target")


class AuditTrailView(FilteredListView):
    title = "Audit trail"
    template_name = "portal/trail.html"
    form_class = AuditTrailFilterForm
    export = Exporter("audit-trail", AUDIT_EXPORT_COLUMNS, _format_csv_row, _encode_event_json)

    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        redact_query_keys(request)
        return super().get(request, *args, **kwargs)

    def get_row_fetcher(self) -> RowFetcher:
        return make_queryset_fetcher(self.get_queryset())

    def get_sample(self, seed: str, size: int) -> list[AuditEvent]:
        sample_ids = select_sample_ids(self.get_queryset(), seed, size)
        return list(AuditEvent.objects.filter(id__in=sample_ids).order_by("-id"))

    def get_queryset(self) -> QuerySet[AuditEvent]:
        form = self.form
        conditions = [_build_name_condition(name, form.cleaned_data[name]) for name in ("actor", "target")]
        lookups = {"action": form.cleaned_data["action"]}
        lookups["id__gte"] = form.start and get_min_id_at(form.start)
        lookups["id__lt"] = form.end and get_min_id_at(form.end)
        return AuditEvent.objects.filter(*conditions, **{lookup: value for lookup, value in lookups.items() if value})


@extend_schema(exclude=True)
class MetricsView(PortalAPIView):
    read_roles = STAFF_ROLES | READER_ROLES

    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(render_metrics(), CONTENT_TYPE_LATEST)
