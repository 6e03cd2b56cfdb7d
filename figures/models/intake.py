"""State that intake keeps between requests."""

from django.db import models

from figures.models.submissions import UNCONSTRAINED_FK_OPTIONS
from portal.models import Service


class IdempotencyRecord(models.Model):
    """A used `Idempotency-Key`, with the data needed to replay its original response."""

    pk = models.CompositePrimaryKey("service", "key")
    service = models.ForeignKey(Service, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    key = models.TextField(db_collation="C")
    fingerprint = models.BinaryField(help_text="The SHA-256 of the route name and the decompressed body.")
    first_id = models.UUIDField(help_text="The first of the request's `size` consecutive submission ids.")
    size = models.PositiveSmallIntegerField()
    status = models.PositiveSmallIntegerField()
    request_id = models.TextField()

    class Meta:
        db_table = "figures_attempt"


class RateLimitWindow(models.Model):
    """A service's rate limit usage in its most recent minute.

    `minute` counts from the Unix epoch, and `granted` is the number of figures that workers have reserved. `refused`
    is set by the minute's first denial, so that only one audit event is recorded.
    """

    service = models.OneToOneField(Service, models.PROTECT, primary_key=True, related_name="+")
    minute = models.BigIntegerField(default=0)
    granted = models.BigIntegerField(default=0)
    refused = models.BooleanField(default=False)

    class Meta:
        db_table = "figures_allowance"


class RejectionSignature(models.Model):
    """A digest of the unknown terms in a service's rejection. `figures.intake.groups` limits how many are stored."""

    pk = models.CompositePrimaryKey("service", "digest")
    service = models.ForeignKey(Service, models.DO_NOTHING, **UNCONSTRAINED_FK_OPTIONS)
    digest = models.BinaryField()
    day = models.DateField(help_text="The date on which the signature was stored.")

    class Meta:
        db_table = "figures_wording"
