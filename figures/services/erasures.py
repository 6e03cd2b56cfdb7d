"""Two-person erasure of submissions: one person requests it, and another confirms it.

A `SubmissionGroup` contains text from its senders. An erasure therefore also moves the submission to a group without
such text, and deletes the groups that are left empty.
"""

from collections import defaultdict
from datetime import datetime, timedelta
from hashlib import blake2b, sha256
from uuid import UUID

import msgspec
from django.db import connection, transaction
from django.db.models import Exists, Max, Min, OuterRef, QuerySet, Value
from django.db.models.functions import Greatest, Least
from django.shortcuts import get_object_or_404

from figures import actions
from figures.indexing import INDEXING_LOCK, process_index_queue
from figures.integrity.digests import compute_erasure_digest, compute_erasure_run_digests
from figures.integrity.outlines import build_outline, get_erased_column_values
from figures.integrity.receipts import ensure_log_index, seal_pending_for_request
from figures.integrity.seals import SEALING_LOCK
from figures.models import (
    Erasure,
    ErasureRequest,
    LogSegment,
    PostingList,
    Rollup,
    RollupGrain,
    Seal,
    Standing,
    Submission,
    SubmissionGroup,
    SubmissionStatus,
)
from figures.selectors.filters import SubmissionFilter
from figures.services.retractions import mark_retracted
from figures.storage import build_block_rewrite, read_decision_json
from figures.validation.codes import Code, ErrorCause
from figures.validation.decisions import Erased
from portal import clock
from portal.audit.services import record_audit_event
from portal.db.sql import AdvisoryLock
from portal.http.problems import ProblemError
from portal.ids import generate_id, get_id_timestamp
from portal.models import Person
from portal.roles import ADMIN_ROLES, AUDITOR_ROLES

ERASURE_ROLES = ADMIN_ROLES | AUDITOR_ROLES
GROUPING_LOCK = AdvisoryLock(15)  # `figures_record` holds it in shared mode from its group check until commit.

_COARSE_GRAINS = [RollupGrain.DAY, RollupGrain.HOUR]
_DURATION_BY_GRAIN: dict[str, timedelta] = {
    RollupGrain.HOUR: timedelta(hours=1),
    RollupGrain.DAY: timedelta(days=1),
    RollupGrain.GROUP_DAY: timedelta(days=1),
}


def get_pending_erasure_requests() -> QuerySet[ErasureRequest]:
    """Return the erasure requests whose requester is still active and still has one of `ERASURE_ROLES`."""
    requests = ErasureRequest.objects.filter(by__is_active=True, by__roles__overlap=list(ERASURE_ROLES))
    return requests.select_related("by")


def erase_submission(id: UUID, *, reason: str, actor: Person, allow_confirm: bool = True) -> Erasure | ErasureRequest:
    """Erase submission `id` if another person has requested it. Otherwise create or update the request of `actor`.

    Return the `Erasure` if the submission is erased, by this call or an earlier one, else the pending `ErasureRequest`.
    Raise `Http404` for an unknown `id`, and a 403 `ProblemError` if `actor` has none of `ERASURE_ROLES`.

    With `allow_confirm=False`, another person's request is returned unconfirmed. Pass it when `actor` was told that
    this is only a request, because a confirmation stores `reason` permanently.
    """
    _check_erasure_role(actor)
    get_object_or_404(Submission.objects.only("id"), id=id)
    process_index_queue()
    log_index = ensure_log_index(id)
    with transaction.atomic():
        INDEXING_LOCK.acquire()  # Serializes concurrent calls, so that the second sees the first's request.
        if erasure := Erasure.objects.filter(submission_id=id).first():
            return erasure
        if request := get_pending_erasure_requests().filter(submission=id).exclude(by=actor).first():
            return _execute_erasure(request, log_index, reason, actor) if allow_confirm else request
        values = {"by": actor, "reason": reason, "at": clock.now()}
        request, _ = ErasureRequest.objects.update_or_create(submission_id=id, defaults=values)
        # The audit event omits `reason`, which may quote the secret and must be deleted with the request.
        record_audit_event(actions.ERASURE_REQUESTED, id, actor=actor)
        return request


@transaction.atomic
def decline_erasure(id: UUID, *, actor: Person) -> bool:
    """Delete the erasure request for submission `id`, and return whether there was one.

    Raise a 403 `ProblemError` if `actor` has none of `ERASURE_ROLES`.
    """
    _check_erasure_role(actor)
    INDEXING_LOCK.acquire()
    deleted_count, _ = ErasureRequest.objects.filter(submission=id).delete()
    if deleted_count:
        record_audit_event(actions.ERASURE_DECLINED, id, actor=actor)
    return bool(deleted_count)


def _check_erasure_role(actor: Person) -> None:
    if not actor.has_any_role(ERASURE_ROLES):
        raise ProblemError(403, "forbidden", "Erasing a submission requires the admin or auditor role.")


def _execute_erasure(request: ErasureRequest, log_index: int, reason: str, actor: Person) -> Erasure:
    """Replace the submission with its outline, and delete `request` and the service's unused groups.

    The caller must hold `INDEXING_LOCK`. The `Erasure` is saved before the history rows change, because the append-only
    triggers allow only the changes that it records.
    """
    SEALING_LOCK.acquire()
    submission = Submission.objects.defer("payload").select_related("group").get(id=request.submission_id)
    erasure = Erasure(
        id=generate_id(),
        at=clock.now(),
        service_id=submission.service_id,
        submission_id=submission.id,
        index=log_index,
        requested_by=str(request.by),
        by=str(actor),
        reason=reason,
    )
    erased = Erased(
        at=clock.format_rfc3339(erasure.at), by=erasure.by, reason=reason, requested_by=erasure.requested_by
    )
    outline = build_outline(read_decision_json(submission.id), erased)
    erasure.outline = outline.to_json().decode()
    erasure.group_id = _get_or_create_outline_group(submission.group).id
    erasure.claim = _move_erased_submission(submission, group_id=erasure.group_id, cause=erasure.id)

    candidate_group_ids = _get_empty_group_ids_for_service(submission.service_id)
    seal_pending_for_request()  # A group must be sealed before it is deleted. This also checks the seal key.
    seals = Seal.objects.defer("row_ids")
    submission_seal = seals.get(
        number=LogSegment.objects.filter(stop__gt=log_index).order_by("stop").values("seal")[:1]
    )
    group_seals = list(seals.filter(table=SubmissionGroup._meta.db_table, row_ids__overlap=candidate_group_ids))
    unused_group_ids = _lock_unused_groups(candidate_group_ids)

    erasure.sealed_as = defaultdict(dict)
    for seal, row_ids in [(submission_seal, [submission.id]), *((seal, unused_group_ids) for seal in group_seals)]:
        for row_id, run_digests in compute_erasure_run_digests(seal, row_ids).items():
            erasure.sealed_as[str(row_id)][str(seal.number)] = run_digests
    if rewrite := build_block_rewrite(submission.id):
        erasure.block_digest = sha256(
            rewrite.row_id.bytes + sha256(rewrite.old_block).digest() + rewrite.new_block
        ).digest()
    erasure.digest = compute_erasure_digest(erasure)
    erasure.save(force_insert=True)

    Submission.objects.filter(id=submission.id).update(**get_erased_column_values(erasure))
    if rewrite:
        Submission.objects.filter(id=rewrite.row_id).update(packed_decision=rewrite.new_block)
    _delete_groups(unused_group_ids)
    request.delete()
    record_audit_event(
        actions.SUBMISSION_ERASED, submission, actor=actor, requested_by=erasure.requested_by, reason=reason
    )
    return erasure


def _get_or_create_outline_group(group: SubmissionGroup) -> SubmissionGroup:
    """Return the group that has the service, revision, outcome and codes of `group`, but no sender text."""
    retained_values = {name: getattr(group, name) for name in ("service_id", "revision_id", "outcome", "codes")}
    causes = [str(ErrorCause(Code(code), "(erased)")) for code in group.codes]
    group_id = UUID(bytes=blake2b(msgspec.json.encode(retained_values), digest_size=16).digest())
    erased_values = {"causes": causes, "labels": [], "names": [], "shows_dollar": False}
    return SubmissionGroup.objects.get_or_create(id=group_id, defaults=retained_values | erased_values)[0]


def _move_erased_submission(submission: Submission, *, group_id: UUID, cause: UUID) -> UUID | None:
    """Retract `submission`, move it to the group `group_id` and return the digest of its claim, if any.

    It remains an attempt of that claim, so the standing of other attempts does not change. `cause` is the erasure's id.
    The caller must hold `INDEXING_LOCK`.
    """
    mark_retracted([submission.id], SubmissionStatus.RETRACTED_BY_PERSON, cause=cause)
    standing = Standing.objects.get(id=submission.id)
    standing.group_id = group_id
    standing.save(update_fields=["group"])
    _narrow_rollup_time_bounds(submission.group, submission.received_at)
    return standing.claim


def _get_empty_group_ids_for_service(service_id: int) -> list[UUID]:
    """Return the ids of all of the service's empty groups.

    In format 1, a retried request could create a group that contains its text but has no submission.
    """
    return _get_empty_group_ids(SubmissionGroup.objects.filter(service=service_id))


def _lock_unused_groups(group_ids: list[UUID]) -> list[UUID]:
    """Return those of `group_ids` that are still empty once `GROUPING_LOCK` is held.

    The lock blocks intake until commit, so that no submission is stored in a group that is about to be deleted. The
    queue is also processed before locking, to shorten that wait. The caller must hold `INDEXING_LOCK`.
    """
    if group_ids:
        process_index_queue(unbounded=True)
        GROUPING_LOCK.acquire()
        process_index_queue(unbounded=True)
    return _get_empty_group_ids(SubmissionGroup.objects.filter(id__in=group_ids))


def _delete_groups(group_ids: list[UUID]) -> None:
    """Delete the groups that `_lock_unused_groups` returned, and delete or reassign their rollups."""
    rollups = Rollup.objects.filter(group__in=group_ids)
    # A coarse rollup references an arbitrary one of the groups that it counts, so reassign it to a remaining group.
    for group in SubmissionGroup.objects.filter(id__in=rollups.values("group")):
        if replacement := _get_coarse_rollup_groups(group).exclude(id__in=group_ids).first():
            rollups.filter(group=group, grain__in=_COARSE_GRAINS).update(group=replacement)
    rollups.delete()
    SubmissionGroup.objects.filter(id__in=group_ids).delete()
    if group_ids:
        with connection.cursor() as cursor:
            cursor.execute("SELECT nextval('figures_grouping')")  # Invalidates every writer's group cache.
        transaction.on_commit(_refresh_group_statistics, robust=True)


def _refresh_group_statistics() -> None:
    """Run ANALYZE on the group table, because `pg_stats` can contain sampled text from deleted groups."""
    with connection.cursor() as cursor:
        cursor.execute(f"ANALYZE {SubmissionGroup._meta.db_table}")


def _get_empty_group_ids(groups: QuerySet[SubmissionGroup]) -> list[UUID]:
    return list(groups.exclude(Exists(PostingList.objects.filter(group=OuterRef("id")))).values_list("id", flat=True))


def _get_coarse_rollup_groups(group: SubmissionGroup) -> QuerySet[SubmissionGroup]:
    """Return the groups that share DAY and HOUR rollups with `group`, including `group` itself."""
    key_fields = ("service_id", "revision_id", "outcome", "verdict", "causes")
    return SubmissionGroup.objects.filter(**{name: getattr(group, name) for name in key_fields})


def _narrow_rollup_time_bounds(group: SubmissionGroup, received_at: datetime) -> None:
    """Recompute `first_at` and `last_at` of the rollups of `group` after a submission at `received_at` has left it.

    The triggers move the count, but only ever widen those bounds. Rollups with no submissions left are deleted.
    """
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM figures_grains(%s, date_bin('1 hour', %s, 'epoch'))", [group.id, received_at])
        grains = cursor.fetchall()
    for grain, start, key in grains:
        rollups = Rollup.objects.filter(grain=grain, start=start, key=key)
        if received_at not in rollups.aggregate(Min("first_at"), Max("last_at")).values():
            continue
        period = (
            SubmissionFilter(since=start, until=start + _DURATION_BY_GRAIN[grain])
            if grain in _DURATION_BY_GRAIN
            else SubmissionFilter()
        )
        min_id, max_id = period.get_id_bounds()
        groups = _get_coarse_rollup_groups(group) if grain in _COARSE_GRAINS else [group]
        posting_lists = PostingList.objects.filter(
            group__in=groups, status__in=list(SubmissionStatus), last_id__range=(min_id, max_id)
        )
        if oldest_list := posting_lists.order_by("first_id").first():
            first_at = get_id_timestamp(oldest_list.first_id)
            last_at = get_id_timestamp(posting_lists.latest("last_id").last_id)
            rollups.update(
                **{field: Least(Greatest(field, Value(first_at)), Value(last_at)) for field in ("first_at", "last_at")}
            )
        else:
            rollups.delete()
