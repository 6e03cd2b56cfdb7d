"""Pages for one decision: a stored submission with its downloads, or a dry run."""

import json
from typing import Any
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from figures.examples import ESTIMATED_FIGURE_EXAMPLE, EXAMPLE_FIGURES
from figures.integrity.receipts import download_receipt
from figures.models import Submission
from figures.selectors.submissions import get_decisions_by_ids
from figures.services.erasures import ERASURE_ROLES, get_pending_erasure_requests
from figures.services.payloads import download_payload
from figures.validation.codes import RULE_DESCRIPTIONS
from figures.validation.decisions import Decision
from figures.validation.validator import MAX_FIGURE_BYTES, get_validator
from figures.views.base import IndexedHistoryView
from figures.views.redaction import build_redacted_lines
from portal import clock
from portal.admin.views import AdminView
from portal.roles import AUDITOR_ROLES, REVIEWER_ROLES
from registry.selectors import get_current_snapshot, get_revision, load_schedule
from registry.snapshot import ENTRY_TYPES, Snapshot, format_entry_address, serialize_entry


class SubmissionDetailView(IndexedHistoryView):
    template_name = "figures/submission.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        submission = get_object_or_404(Submission.objects.select_related("group", "service"), id=self.kwargs["id"])
        [stored] = get_decisions_by_ids([submission.id])
        if stored.erased:
            self.template_name = "figures/erased.html"
            return super().get_context_data(
                title=f"Erased figure from {stored.decision.service}", stored=stored, decision=stored.decision
            )
        decision, payload = stored.decision, bytes(submission.payload)
        can_erase = self.person.has_any_role(ERASURE_ROLES)
        original_snapshot, current_snapshot = get_revision(decision.revision).snapshot, get_current_snapshot()
        entry_addresses = {
            *submission.group.names,
            *(format_entry_address("labels", label) for label in submission.group.labels),
        }
        return super().get_context_data(
            title=f"{decision.outcome.capitalize()} figure from {decision.service}",
            stored=stored,
            owner=submission.service.owner,
            is_obsolete=stored.standing != "current",
            exposure=stored.exposed,
            can_retract=self.person.has_any_role(REVIEWER_ROLES) and not stored.retraction,
            can_download=self.person.has_any_role(AUDITOR_ROLES),
            can_erase=can_erase,
            erasure_request=can_erase and get_pending_erasure_requests().filter(submission=submission).first(),
            entries=_serialize_entries(entry_addresses, original_snapshot, current_snapshot),
            revalidation=_revalidate_payload(decision, payload, current_snapshot),
            **build_decision_context(decision, payload, original_snapshot),
        )


class ReceiptDownloadView(AdminView):
    def get(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return download_receipt(kwargs["id"])


class PayloadDownloadView(AdminView):
    """Accepts only POST, because a download is audited and a link or prefetch must not trigger one."""

    allowed_roles = AUDITOR_ROLES
    http_method_names = ["post"]

    def post(self, request: HttpRequest, id: UUID) -> HttpResponse:
        return download_payload(id, actor=self.person)


class FigureDryRunView(AdminView):
    """Validates a pasted figure without storing it."""

    title = "Try a figure"
    template_name = "figures/try.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        example = EXAMPLE_FIGURES.get(self.request.GET.get("example", ""), ESTIMATED_FIGURE_EXAMPLE)
        return super().get_context_data(examples=EXAMPLE_FIGURES, example_json=json.dumps(example, indent=2))

    def post(self, request: HttpRequest) -> HttpResponse:
        """Render only the decision fragment for htmx, so that the response never echoes a withheld amount."""
        payload = request.POST.get("figure", "").encode()
        context: dict[str, Any] = {"max_figure_bytes": MAX_FIGURE_BYTES}
        if len(payload) <= MAX_FIGURE_BYTES:
            snapshot = get_current_snapshot()
            validator = get_validator(snapshot, load_schedule())
            decision, _ = validator.validate_payload(payload, clock.format_rfc3339(clock.now()))
            context = build_decision_context(decision, payload, snapshot)
        return render(request, "figures/try.html#decision", context)


def build_decision_context(decision: Decision, payload: bytes, snapshot: Snapshot) -> dict[str, Any]:
    """Return the context of `figures/parts/decision.html`. `snapshot` is the one that validated `payload`."""
    label_ids = decision.figure.approximations if decision.figure else ()
    violated_rules = {error["rule"] for error in decision.errors}
    return {
        "decision": decision,
        "labels": [snapshot.labels[label_id] for label_id in label_ids],
        "guards": [(result, snapshot.guards[result.name]) for result in decision.guards],
        "lines": build_redacted_lines(payload, decision, snapshot) if decision.errors else [],
        "rules": {number: description for number, description in RULE_DESCRIPTIONS.items() if number in violated_rules},
        "repair": decision.repair and _format_json_patch(decision.repair),
    }


def _format_json_patch(patch: list[dict[str, str]]) -> str:
    """Return `patch` as JSON with one operation on each line."""
    return "[" + ",\n ".join(json.dumps(operation, ensure_ascii=False) for operation in patch) + "]"


def _serialize_entries(addresses: set[str], original: Snapshot, current: Snapshot) -> list[dict[str, Any]]:
    """Serialize the entries of `original` at `addresses`, setting `has_changed` if one differs in `current`."""
    return [
        {"kind": kind, "has_changed": entry != current.get_entries(kind)[entry.id], **serialize_entry(entry)}
        for kind in ENTRY_TYPES
        for entry in original.get_entries(kind).values()
        if format_entry_address(kind, entry.id) in addresses
    ]


def _revalidate_payload(decision: Decision, payload: bytes, snapshot: Snapshot) -> dict[str, Any]:
    """Return the outcome and messages of `payload` under `snapshot`. Omit the figure, whose amount may be withheld."""
    if not decision.has_body_error:  # A body error is the same under every snapshot.
        decision, _ = get_validator(snapshot).validate_payload(payload, decision.received_at)
    return {"revision": snapshot.revision, "outcome": decision.outcome, "messages": decision.errors or decision.notes}
