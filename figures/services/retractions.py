"""Retraction of submissions."""

from collections import defaultdict
from collections.abc import Sequence
from uuid import UUID

from django.db import connection, transaction

from figures import actions
from figures.indexing import INDEXING_LOCK, STATUSES_BY_STANDING, process_index_queue
from figures.models import Retraction, Submission, SubmissionStatus
from portal import clock
from portal.audit.services import record_audit_event
from portal.db.sql import load_sql
from portal.http.problems import ErrorItem, ProblemError
from portal.ids import generate_id
from portal.models import Person, Service
from portal.roles import REVIEWER_ROLES

MAX_RETRACTION_IDS = 1000  # per API request and per `Retraction` row
UNRETRACTED_STATUSES = [*STATUSES_BY_STANDING["current"], *STATUSES_BY_STANDING["superseded"]]

_RETRACT_SQL = load_sql("figures", "retract")


def retract_submissions(ids: Sequence[UUID], *, reason: str, actor: Person | Service) -> int:
    """Retract the submissions `ids` atomically, and return how many were not already retracted.

    Raise `ProblemError`: 403 if `actor` is a person with none of `REVIEWER_ROLES`, or 422 if an id is unknown. If
    `actor` is a service, the ids of other services count as unknown.
    """
    if isinstance(actor, Person) and not actor.has_any_role(REVIEWER_ROLES):
        raise ProblemError(403, "forbidden", "Only the sender, a maintainer or an admin can retract a submission.")
    ids_by_service = _group_ids_by_service(ids, actor)
    process_index_queue()
    with transaction.atomic():
        INDEXING_LOCK.acquire()
        return sum(
            _create_retraction(submission_ids[start : start + MAX_RETRACTION_IDS], service, reason, actor)
            for service, submission_ids in ids_by_service.items()
            for start in range(0, len(submission_ids), MAX_RETRACTION_IDS)
        )


def _group_ids_by_service(ids: Sequence[UUID], actor: Person | Service) -> dict[Service, list[UUID]]:
    """Group `ids` by their service, or raise a 422 `ProblemError` that lists those that `actor` cannot access."""
    service_filter = {"service": actor} if isinstance(actor, Service) else {}
    service_id_by_submission: dict[UUID, int] = {}
    for start in range(0, len(ids), MAX_RETRACTION_IDS):
        submissions = Submission.objects.filter(id__in=ids[start : start + MAX_RETRACTION_IDS], **service_filter)
        service_id_by_submission |= dict(submissions.values_list("id", "service"))
    issue = "There is no such submission."
    if errors := [
        ErrorItem("unknown_id", f"/ids/{index}", issue)
        for index, id in enumerate(ids)
        if id not in service_id_by_submission
    ]:
        raise ProblemError(422, "invalid_body", "Nothing was retracted: see errors.", errors=errors)
    services = Service.objects.in_bulk(set(service_id_by_submission.values()))
    ids_by_service = defaultdict(list)
    for id, service_id in service_id_by_submission.items():
        ids_by_service[services[service_id]].append(id)
    return ids_by_service


def _create_retraction(ids: list[UUID], service: Service, reason: str, actor: Person | Service) -> int:
    """Retract `ids` and return how many changed. If any did, save a `Retraction` and an audit event."""
    retraction = Retraction(
        id=generate_id(), at=clock.now(), service=service, by=str(actor), by_sender=actor == service, reason=reason
    )
    status = SubmissionStatus.RETRACTED_BY_SENDER if retraction.by_sender else SubmissionStatus.RETRACTED_BY_PERSON
    retraction.submission_ids = mark_retracted(ids, status, cause=retraction.id)
    retracted_count = len(retraction.submission_ids)
    if retracted_count:
        retraction.save(force_insert=True)
        record_audit_event(actions.SUBMISSION_RETRACTED, service, actor=actor, count=retracted_count, reason=reason)
    return retracted_count


def mark_retracted(ids: list[UUID], status: SubmissionStatus, *, cause: UUID) -> list[UUID]:
    """Set `status` on those of `ids` that are not yet retracted, and return their ids in ascending order.

    `cause` is the id of the retraction or erasure. The submissions must be indexed, and the caller must hold
    `INDEXING_LOCK`.
    """
    unretracted_statuses = [status.value for status in UNRETRACTED_STATUSES]
    with connection.cursor() as cursor:
        cursor.execute(
            _RETRACT_SQL, {"ids": ids, "unretracted": unretracted_statuses, "cause": cause, "status": status.value}
        )
        return sorted(id for (id,) in cursor.fetchall())
