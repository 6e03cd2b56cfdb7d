from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any
from uuid import UUID

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q
from django.urls import reverse

from portal import clock
from portal.models import AppendOnlyModel, Person
from portal.models.fields import InsertTimeField
from registry.conflicts import MergeResult, merge_proposal
from registry.diffs import EntryDiff, diff_snapshots
from registry.proposals import apply_proposal
from registry.snapshot import ENTRY_ID_PATTERN, Answers, EntryState, Snapshot

MAX_TEXT_LENGTH = 2000
MAX_SENTENCE_LENGTH = 500


def _build_choices(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(str(value), value.capitalize()) for value in values]


class Entry(models.Model):
    """A registry entry as of the latest revision. Only `services.create_next_revision` writes these rows."""

    id = models.CharField(
        primary_key=True,
        max_length=80,
        help_text="The name that senders use, from a-z, 0-9, hyphen, underscore and dot. It can't be changed.",
    )
    description = models.TextField(
        blank=True, max_length=MAX_TEXT_LENGTH, help_text="What it means, for those who read a figure."
    )
    state = models.CharField(
        max_length=20,
        choices=_build_choices(EntryState),
        default=EntryState.ACTIVE.value,
        help_text="A figure that names a deprecated entry gets a note. One that names a retired entry is rejected.",
    )
    replaced_by = models.ForeignKey(
        "self",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        help_text="The entry to send instead. The note or error names it.",
    )

    objects: models.Manager[Any] = models.Manager()

    class Meta:
        abstract = True
        ordering = ["id"]
        constraints = [
            models.CheckConstraint(name="%(class)s_id_is_plain", condition=Q(id__regex=ENTRY_ID_PATTERN)),
            models.CheckConstraint(
                name="%(class)s_state_is_known", condition=Q(state__in=[state.value for state in EntryState])
            ),
        ]

    def __str__(self) -> str:
        return self.id


class Method(Entry):
    answers = models.CharField(
        max_length=20,
        choices=_build_choices(Answers),
        help_text="Whether the method measures dollars or safety. It can't be changed once published.",
    )
    proven_capable = models.BooleanField(
        "proven-capable",
        default=False,
        help_text="Its figures may have the verdict PROVEN. Not allowed for a safety method.",
    )
    simulation = models.BooleanField(
        default=False, help_text="Its results are modelled, so it needs at least one mandatory label."
    )
    labels = ArrayField(
        models.CharField(max_length=80),
        verbose_name="mandatory labels",
        blank=True,
        help_text="A sender may add labels, but can't drop these.",
    )

    class Meta(Entry.Meta):
        constraints = [
            *Entry.Meta.constraints,
            models.CheckConstraint(
                name="safety_method_is_not_proven_capable",
                condition=Q(answers="dollars") | Q(answers="safety", proven_capable=False),
            ),
            models.CheckConstraint(
                name="only_a_simulation_has_labels",
                condition=Q(simulation=True, labels__len__gt=0) | Q(simulation=False, labels__len=0),
            ),
        ]


class Baseline(Entry):
    sentence = models.CharField(
        max_length=MAX_SENTENCE_LENGTH, help_text="Shown next to the dollar amount. Senders must match it exactly."
    )
    former_sentences = ArrayField(
        models.CharField(max_length=MAX_SENTENCE_LENGTH), blank=True, help_text="Still accepted, with a note."
    )
    savings = models.BooleanField(default=True, help_text="Its dollars are savings, not forecasts of spend.")

    class Meta(Entry.Meta):
        constraints = [
            *Entry.Meta.constraints,
            models.CheckConstraint(name="sentence_is_not_blank", condition=Q(sentence__regex=r"\S")),
            # Deferred, so that one change may swap two sentences.
            models.UniqueConstraint(
                name="sentence_is_not_shared", fields=["sentence"], deferrable=models.Deferrable.DEFERRED
            ),
        ]


class Label(Entry):
    pass


class Guard(Entry):
    pass


class Descriptor(Entry):
    method = models.ForeignKey(
        Method,
        models.PROTECT,
        help_text="The method that licenses its quality. It is not compared with a figure's method.",
    )
    guards = ArrayField(
        models.CharField(max_length=80),
        blank=True,
        help_text="A figure with this descriptor must carry a result for each of these.",
    )


ENTRY_MODELS: dict[str, type[Entry]] = {
    "methods": Method,
    "baselines": Baseline,
    "labels": Label,
    "guards": Guard,
    "descriptors": Descriptor,
}


class RevisionManager(models.Manager["Revision"]):
    """Defers the large `document` column, which `Revision.snapshot` loads through a cache."""

    def get_queryset(self) -> models.QuerySet[Revision]:
        return super().get_queryset().defer("document")


class Revision(AppendOnlyModel):
    """An immutable published version of the registries.

    It stores usernames instead of foreign keys, so later changes to accounts don't alter it.
    """

    number = models.PositiveIntegerField(unique=True)
    document = models.JSONField()
    touched = ArrayField(models.TextField(), help_text="The addresses of the entries that it added or changed.")
    published_at = InsertTimeField(editable=False)
    author = models.TextField()
    approvers = ArrayField(models.TextField())
    reason = models.TextField()
    unreviewed = models.BooleanField(default=False)

    objects = RevisionManager()  # type: ignore[misc]

    class Meta:
        ordering = ["-number"]
        get_latest_by = "number"

    def __str__(self) -> str:
        return f"revision {self.number}"

    def get_absolute_url(self) -> str:
        return reverse("revision", args=[self.number])

    @cached_property
    def snapshot(self) -> Snapshot:
        return _load_snapshot(self.id)

    @cached_property
    def diff(self) -> list[EntryDiff]:
        """The differences from the previous revision. In revision 1, every entry is added."""
        if self.number == 1:
            return diff_snapshots(Snapshot.from_document({"revision": 0}), self.snapshot)
        return diff_snapshots(Revision.objects.get(number=self.number - 1).snapshot, self.snapshot)


@lru_cache(maxsize=32)
def _load_snapshot(revision_id: UUID) -> Snapshot:
    """Load a revision's snapshot. Revisions are immutable, so the cache needs no invalidation."""
    return Snapshot.from_document(Revision.objects.values_list("document", flat=True).get(id=revision_id))


class ChangeState(models.TextChoices):
    OPEN = "open"
    SCHEDULED = "scheduled"
    PUBLISHED = "published"
    DECLINED = "declined"
    WITHDRAWN = "withdrawn"


UPCOMING_STATES = (ChangeState.OPEN, ChangeState.SCHEDULED)


class Change(models.Model):
    """A proposal under review. Each edit increments `version`, which voids earlier approvals."""

    author = models.ForeignKey(Person, models.PROTECT, related_name="changes")
    reason = models.TextField(max_length=MAX_TEXT_LENGTH)
    base = models.ForeignKey(Revision, models.PROTECT, to_field="number", related_name="+")
    proposal = models.JSONField(help_text="Only the fields in which it differs from its base.")
    version = models.PositiveIntegerField(default=1)
    state = models.CharField(max_length=20, choices=ChangeState, default=ChangeState.OPEN, db_index=True)
    published_revision = models.OneToOneField(
        Revision, models.PROTECT, to_field="number", null=True, related_name="change"
    )
    created_at = InsertTimeField(editable=False)
    effective_at = models.DateTimeField(
        null=True, help_text="If approved earlier, the change is scheduled for this time."
    )
    approvers = ArrayField(
        models.TextField(),
        default=list,
        db_default=[],
        help_text="The usernames whose approvals scheduled or published it.",
    )
    revises = models.OneToOneField("self", models.PROTECT, null=True, related_name="revised_as")

    class Meta:
        ordering = ["-id"]
        constraints = [
            models.CheckConstraint(
                name="only_a_published_change_has_a_revision",
                condition=Q(state="published") ^ Q(published_revision__isnull=True),
            ),
            models.CheckConstraint(
                name="a_scheduled_change_has_a_time",
                condition=~Q(state="scheduled") | Q(effective_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"change {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("change", args=[self.pk])

    @property
    def is_open(self) -> bool:
        return self.state == ChangeState.OPEN

    @property
    def is_closed(self) -> bool:
        return self.state not in UPCOMING_STATES

    @property
    def is_future_dated(self) -> bool:
        return self.effective_at is not None and self.effective_at > clock.now()

    @property
    def diff(self) -> list[EntryDiff]:
        """The differences from the base revision, which may no longer be the current one."""
        return diff_snapshots(self.base.snapshot, apply_proposal(self.proposal, self.base.snapshot))

    def merge_onto(self, snapshot: Snapshot) -> MergeResult:
        """Merge the proposal with `snapshot`, a revision at or after the base."""
        return merge_proposal(self.proposal, self.base.snapshot, snapshot)

    def apply_to(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with the merged proposal applied. In a conflict, the proposed value is used."""
        return apply_proposal(self.merge_onto(snapshot).proposal, snapshot)


class ReviewOutcome(models.TextChoices):
    APPROVED = "approved"
    DECLINED = "declined"
    WITHDRAWN = "withdrawn"
    COMMENTED = "commented"


class Review(AppendOnlyModel):
    """An approval, decline, withdrawal or comment on one version of a change."""

    change = models.ForeignKey(Change, models.PROTECT, related_name="reviews")
    version = models.PositiveIntegerField()
    reviewer = models.TextField()
    decision = models.CharField(max_length=20, choices=ReviewOutcome)
    comment = models.TextField(blank=True)
    at = InsertTimeField(editable=False)
    impact = models.JSONField(null=True, help_text="For an approval, the impact at that time.")

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.reviewer} {self.decision} change {self.change_id}"
