"""Audited download of submitted payloads."""

from uuid import UUID

from django.http import HttpResponse
from django.shortcuts import get_object_or_404

from figures import actions
from figures.integrity.outlines import check_not_erased
from figures.models import Submission
from portal.audit.services import record_audit_event
from portal.models import Person


def download_payload(id: UUID, *, actor: Person) -> HttpResponse:
    """Return the raw payload of submission `id` as an attachment, after recording an audit event.

    This is the only way to read a withheld amount. The caller must check the role of `actor`. Raise `Http404` for an
    unknown `id`, and a 410 `ProblemError` if the submission was erased.
    """
    submission = get_object_or_404(Submission.objects.only("payload"), id=id)
    check_not_erased(id)
    record_audit_event(actions.PAYLOAD_DOWNLOADED, submission, actor=actor)
    headers = {"Content-Disposition": f'attachment; filename="{id}.bin"', "Cache-Control": "no-store"}
    return HttpResponse(submission.payload, "application/octet-stream", headers=headers)
