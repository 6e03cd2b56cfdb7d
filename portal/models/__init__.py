from portal.models.accounts import Identity, Key, KeyState, PendingSecret, Person, Service
from portal.models.audit import AppendOnlyModel, AuditEvent, SealQueueItem
from portal.models.forms import SubmittedForm
from portal.models.notifications import Channel, Delivery, DeliveryState, Subscription

__all__ = [
    "AppendOnlyModel",
    "AuditEvent",
    "Channel",
    "Delivery",
    "DeliveryState",
    "Identity",
    "Key",
    "KeyState",
    "PendingSecret",
    "Person",
    "SealQueueItem",
    "Service",
    "SubmittedForm",
    "Subscription",
]
