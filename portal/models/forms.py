"""Records that make admin forms idempotent."""

from django.db import models
from django.db.models.functions import Now


class SubmittedForm(models.Model):
    """A processed form submission, with the redirect and messages to replay for a duplicate."""

    digest = models.TextField(primary_key=True)
    location = models.TextField()
    messages = models.TextField()
    sent_at = models.DateTimeField(db_default=Now(), db_index=True)

    class Meta:
        db_table = "portal_sentform"
