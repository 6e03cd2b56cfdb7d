"""Registers audit actions and records audit events."""

from typing import Any

from portal.models import AuditEvent, Person, Service

# These cannot collide with the name of a person or service, which never contains a space.
OPERATOR_ACTOR = "command line"
IDENTITY_PROVIDER_ACTOR = "identity provider"

type Actor = Person | Service | str

AUDIT_ACTION_LABELS: dict[str, str] = {}  # keyed by action name


class AuditAction:
    """A type of audit event, registered on construction. `name` is stored in each event, so it must never change."""

    def __init__(self, name: str, label: str) -> None:
        assert name not in AUDIT_ACTION_LABELS, f"The audit action {name} is already registered."
        self.name = name
        AUDIT_ACTION_LABELS[name] = label


def record_audit_event(action: AuditAction, target: object, *, actor: Actor, **details: Any) -> None:
    """Append an event to the audit trail. Call this in the transaction of the write that it describes.

    `target` and `actor` are stored as their `str()`, and `details` as JSON.
    """
    AuditEvent.objects.create(actor=str(actor), action=action.name, target=str(target), details=details)
