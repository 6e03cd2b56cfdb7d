"""The base class of append-only tables, their seal queue, and the audit trail."""

from typing import Any, ClassVar

from django.contrib.postgres.fields import ArrayField
from django.core.serializers.json import DjangoJSONEncoder
from django.db import models

from portal.models.fields import InsertTimeField, TimeOrderedIdField


class AppendOnlyModel(models.Model):
    """A history row. Database triggers reject updates and deletes, and a background job seals it."""

    id = TimeOrderedIdField(primary_key=True, editable=False)

    objects: ClassVar[models.Manager[Any]] = models.Manager()

    class Meta:
        abstract = True


class SealQueueItem(models.Model):
    """The ids that one statement inserted into an append-only table. A trigger inserts it, and sealing deletes it."""

    table = models.TextField()
    ids = ArrayField(models.UUIDField())
    queued_at = models.DateTimeField()

    class Meta:
        db_table = "portal_unsealed"


class AuditEvent(AppendOnlyModel):
    """An entry in the audit trail. It stores names, not foreign keys, so changes to other rows never alter it."""

    at = InsertTimeField(editable=False)
    actor = models.TextField()
    action = models.TextField()
    target = models.TextField()
    details = models.JSONField(default=dict, encoder=DjangoJSONEncoder)

    class Meta:
        indexes = [
            models.Index(fields=["actor", "id"], name="audit_by_actor"),
            models.Index(fields=["action", "id"], name="audit_by_action"),
            models.Index(fields=["target", "id"], name="audit_by_target"),
        ]

    def __str__(self) -> str:
        return f"{self.actor}: {self.action} {self.target}"
