"""Tables derived from submissions: standing, posting lists and counts."""

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q

from figures.models.submissions import UNCONSTRAINED_FK_OPTIONS, SubmissionGroup


class SubmissionStatus(models.TextChoices):
    """A submission's standing, with the distinctions that the period report needs."""

    CURRENT = "current"
    SUPERSEDED = "superseded"  # by an attempt that was not rejected
    REJECTED_AGAIN = "rejected_again"
    RETRACTED_BY_PERSON = "retracted_by_person"
    RETRACTED_BY_SENDER = "retracted_by_sender"


class Claim(models.Model):
    """The attempts of one service and reference that no later attempt supersedes. They may be retracted."""

    digest = models.UUIDField(primary_key=True, help_text="The digest of the service and reference.")
    latest = models.UUIDField()
    passed = models.UUIDField(null=True, help_text="If `latest` was rejected, the latest attempt that was not.")


class Standing(models.Model):
    """The status of a submission that is no longer current. Current submissions have no row."""

    id = models.UUIDField(primary_key=True)
    group = models.ForeignKey(SubmissionGroup, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    received_at = models.DateTimeField()
    claim = models.UUIDField(null=True, help_text="The digest of its `Claim`.")
    cause = models.UUIDField(help_text="The id of the attempt that superseded it, or of its retraction.")
    status = models.TextField(choices=SubmissionStatus, db_collation="C")

    class Meta:
        indexes = [models.Index(fields=["claim", "id"], name="standing_by_claim")]


class ClaimAttempt(models.Model):
    """A database view of every submission that has a claim, for lookups by claim digest."""

    id = models.UUIDField(primary_key=True)
    group = models.ForeignKey(SubmissionGroup, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    received_at = models.DateTimeField()
    claim = models.UUIDField()
    status = models.TextField(choices=SubmissionStatus)
    is_current = models.BooleanField(help_text="Filtering on this selects one of the view's two source tables.")

    class Meta:
        managed = False
        db_table = "figures_claimattempt"


class PostingList(models.Model):
    """The ids of up to 64 submissions of one group and status that were received within seconds of each other.

    This is the index for list queries, and each indexed submission is in exactly one list. Under load, one row for many
    submissions is much cheaper to write than a B-tree entry for each.
    """

    pk = models.CompositePrimaryKey("group", "status", "last_id", "first_id")
    group = models.ForeignKey(SubmissionGroup, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    first_id = models.UUIDField()
    last_id = models.UUIDField()
    status = models.TextField(choices=SubmissionStatus, db_collation="C")
    ids = ArrayField(models.UUIDField(), help_text="Newest first.")


class Posting(models.Model):
    """A database view with one row for each id of each `PostingList`."""

    id = models.UUIDField(primary_key=True)
    group = models.ForeignKey(SubmissionGroup, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    first_id = models.UUIDField()
    last_id = models.UUIDField()
    status = models.TextField(choices=SubmissionStatus)

    class Meta:
        managed = False
        db_table = "figures_posting"


class IndexQueueItem(models.Model):
    """Submissions that await indexing: those of one INSERT statement, or of one seal from before an upgrade."""

    size = models.IntegerField()
    first_ids = ArrayField(models.UUIDField(), null=True, help_text="The first id of each run of consecutive ids.")
    last_ids = ArrayField(models.UUIDField(), null=True)
    seal = models.BigIntegerField(null=True)

    class Meta:
        db_table = "figures_unranked"


class RollupGrain(models.TextChoices):
    """What one rollup row counts.

    A DAY or HOUR row covers all the groups that share a service, revision, outcome, verdict and causes,
    and its `group` is any one of them.
    """

    GROUP = "profile"  # over all time
    GROUP_DAY = "profile_day"
    DAY = "day"
    HOUR = "hour"


class Rollup(models.Model):
    """A count of indexed submissions, maintained by a trigger. A status change moves the count to another row."""

    pk = models.CompositePrimaryKey("grain", "start", "key", "status")
    grain = models.TextField(choices=RollupGrain, db_collation="C")
    start = models.DateTimeField()
    key = models.UUIDField(help_text="The group's id, or a digest of what its groups share.")
    status = models.TextField(choices=SubmissionStatus, db_collation="C")
    group = models.ForeignKey(SubmissionGroup, models.DO_NOTHING, db_column="profile_id", **UNCONSTRAINED_FK_OPTIONS)
    count = models.BigIntegerField()
    first_at = models.DateTimeField(help_text="With `last_at`, bounds every submission that the row ever counted.")
    last_at = models.DateTimeField()

    class Meta:
        indexes = [models.Index(fields=["group", "start"], name="rollup_by_profile", condition=Q(grain="profile_day"))]
