"""Submissions, and the retractions and erasures that follow them."""

from typing import Any

from django.contrib.postgres.fields import ArrayField
from django.contrib.postgres.indexes import GinIndex
from django.db import models
from django.urls import reverse

from figures.validation.codes import Outcome
from portal.models import AppendOnlyModel, Person, Service
from portal.models.fields import InsertTimeField
from registry.models import Revision

# A foreign key constraint would lock the same referenced row for every figure. Intake checks once per statement.
UNCONSTRAINED_FK_OPTIONS: dict[str, Any] = {"db_constraint": False, "db_index": False, "related_name": "+"}


class SubmissionGroup(AppendOnlyModel):
    """The attributes that many submissions share: service, revision, rule input and rule result.

    Every filter except time and reference is evaluated on this small table. The id is a digest of the other fields. The
    table and its foreign key columns keep the name "profile", because seals record table and column names.
    """

    service = models.ForeignKey(Service, models.PROTECT, related_name="+")
    revision = models.ForeignKey(Revision, models.PROTECT, to_field="number", related_name="+")
    outcome = models.TextField(choices=[(outcome.value, outcome.value) for outcome in Outcome])
    verdict = models.TextField(blank=True)
    method = models.TextField(blank=True)
    baseline = models.TextField(blank=True)
    labels = ArrayField(models.TextField(), help_text="The labels of the accepted figure.")
    shows_dollar = models.BooleanField()
    codes = ArrayField(models.TextField())
    causes = ArrayField(models.TextField(), help_text="Each error's code and field, separated by a space.")
    names = ArrayField(models.TextField(), help_text="The addresses of the registry entries that it references.")
    facts = models.JSONField(
        db_column="claim",
        null=True,
        help_text="The `RuleInput`. Null after a schema error, which no registry change can fix.",
    )

    class Meta:
        db_table = "figures_profile"
        indexes = [GinIndex(fields=["names"], name="profile_by_name")]


class Submission(AppendOnlyModel):
    """One received figure and its decision. The id starts with `received_at`, so a period is a primary key range."""

    received_at = models.DateTimeField()
    service = models.ForeignKey(Service, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    revision = models.ForeignKey(Revision, models.DO_NOTHING, to_field="number", **UNCONSTRAINED_FK_OPTIONS)
    group = models.ForeignKey(SubmissionGroup, models.DO_NOTHING, db_column="profile_id", **UNCONSTRAINED_FK_OPTIONS)
    reference = models.TextField(null=True, db_collation="C")  # noqa: DJ001
    payload = models.BinaryField(help_text="The bytes as received. Only an auditor can download them.")
    decision = models.TextField(  # noqa: DJ001
        null=True, help_text="The decision JSON of a format 1 row, or the outline of an erased row."
    )
    packed_decision = models.BinaryField(null=True, help_text="A block of decisions: see `figures.storage`.")

    def __str__(self) -> str:
        return str(self.id)

    def get_absolute_url(self) -> str:
        return reverse("submission", args=[self.id])


class Retraction(AppendOnlyModel):
    """The withdrawal of one or more submissions of one service."""

    at = InsertTimeField(editable=False)
    service = models.ForeignKey(Service, models.PROTECT, related_name="+")
    submission_ids = ArrayField(models.UUIDField())
    by = models.TextField()
    by_sender = models.BooleanField(help_text="Whether `by` is the service. A person can have the same name.")
    reason = models.TextField()


class Erasure(AppendOnlyModel):
    """The replacement of a submission by its outline, with the digests that keep its seals and leaf verifiable."""

    at = InsertTimeField(editable=False)
    service = models.ForeignKey(Service, models.PROTECT, related_name="+")
    submission_id = models.UUIDField(unique=True)
    index = models.BigIntegerField(unique=True, help_text="The submission's log index.")
    requested_by = models.TextField()
    by = models.TextField()
    reason = models.TextField()
    outline = models.TextField(help_text="The JSON that replaces the decision.")
    group_id = models.UUIDField(help_text="The group that the submission moved to.")
    claim = models.UUIDField(null=True, help_text="The claim digest, kept because the reference is erased.")
    sealed_as = models.JSONField(
        help_text="By row id and seal number: the digest of the row's run as sealed, and without the erased rows."
    )
    block_digest = models.BinaryField(null=True, help_text="Identifies the one block rewrite that the trigger allows.")
    digest = models.TextField(help_text="An HMAC, so that database access alone cannot forge an erasure.")


class ErasureRequest(models.Model):
    """An erasure that awaits a second person's approval. Not append-only, because `reason` may quote the secret."""

    submission = models.OneToOneField(
        Submission, models.DO_NOTHING, primary_key=True, db_constraint=False, related_name="+"
    )
    at = models.DateTimeField()
    by = models.ForeignKey(Person, models.PROTECT, related_name="+")
    reason = models.TextField()
