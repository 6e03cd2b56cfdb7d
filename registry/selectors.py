"""Read-only queries for revisions and changes, and their consistency checks."""

from collections.abc import Iterator
from itertools import starmap

from django.db.models import Case, QuerySet, When

from portal.http.problems import ProblemError
from registry.diffs import EntryDiff
from registry.invariants import FieldRef
from registry.models import ENTRY_MODELS, UPCOMING_STATES, Change, ChangeState, Revision
from registry.proposals import ScheduledChange
from registry.snapshot import Snapshot, format_entry_address, get_singular_name, serialize_entry


def get_current_snapshot() -> Snapshot:
    return Revision.objects.latest().snapshot


def get_revision(number: int) -> Revision:
    """Return the revision with this `number`, or raise a 404 `ProblemError`."""
    try:
        return Revision.objects.get(number=number)
    except Revision.DoesNotExist:
        raise ProblemError(404, "not_found", f"There is no revision {number}.") from None


def find_last_revision_for_field(field_ref: FieldRef) -> Revision | None:
    """Return the latest revision that modified the field, or None if none did."""
    for revision, [entry] in get_entry_history([format_entry_address(field_ref.kind, field_ref.id)]):
        if any(field.field == field_ref.field for field in entry.fields):
            return revision
    return None


def get_entry_history(addresses: list[str], *, after: int = 0) -> list[tuple[Revision, list[EntryDiff]]]:
    """Return `(revision, diffs)` for each revision that modified an entry in `addresses`, newest first.

    `diffs` covers only those entries. Revisions numbered `after` or lower are excluded.
    """
    return [
        (revision, [entry for entry in revision.diff if entry.address in addresses])
        for revision in Revision.objects.filter(number__gt=after, touched__overlap=addresses)
    ]


def get_upcoming_changes() -> QuerySet[Change]:
    """Return the scheduled changes in publication order, followed by the open ones, oldest first."""
    scheduled_time = Case(When(state=ChangeState.SCHEDULED, then="effective_at"))
    changes = Change.objects.filter(state__in=UPCOMING_STATES).select_related("author", "base").defer("base__document")
    return changes.order_by(scheduled_time.asc(nulls_last=True), "id")


def get_scheduled_changes() -> QuerySet[Change]:
    """Return the scheduled changes in publication order."""
    return Change.objects.filter(state=ChangeState.SCHEDULED).order_by("effective_at", "id")


def load_schedule() -> tuple[ScheduledChange, ...]:
    """Return immutable copies of the scheduled changes, in publication order."""
    return tuple(
        starmap(ScheduledChange, get_scheduled_changes().values_list("id", "version", "effective_at", "proposal"))
    )


def verify_live_entries() -> Iterator[str]:
    """Yield a message for each entry row that differs from the latest revision."""
    published = get_current_snapshot()
    for kind, model in ENTRY_MODELS.items():
        field_names = [field.name for field in model._meta.fields]
        live_entries = {row["id"]: row for row in model.objects.values(*field_names)}
        expected_entries = {entry_id: serialize_entry(entry) for entry_id, entry in published.get_entries(kind).items()}
        for entry_id in sorted(live_entries.keys() | expected_entries.keys()):
            if live_entries.get(entry_id) != expected_entries.get(entry_id):
                yield f"The live {get_singular_name(kind)} {entry_id} differs from revision {published.revision}."


def verify_published_changes() -> Iterator[str]:
    """Yield a message for each published change whose author, reason or diff differs from its sealed revision."""
    for revision in Revision.objects.filter(number__gt=1).select_related("change__author").iterator():
        change = getattr(revision, "change", None)
        change_values = change and (change.author.username, change.reason, change.diff)
        if change_values != (revision.author, revision.reason, revision.diff):
            yield f"The change that was published as {revision} differs from it."
