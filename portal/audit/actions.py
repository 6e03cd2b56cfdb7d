"""The audit actions of accounts, exports and notifications."""

from portal.audit.services import AuditAction

SIGNED_IN = AuditAction("session.signed_in", "Signed in")
SIGN_IN_FAILED = AuditAction("session.sign_in_failed", "Failed to sign in")
LOCKED_OUT = AuditAction("session.locked_out", "Was locked out")
SIGNED_OUT = AuditAction("session.signed_out", "Signed out")
SIGN_IN_LINK_ISSUED = AuditAction("session.link_issued", "Issued a link to sign in with")
PERSON_CREATED = AuditAction("person.created", "Added a person")
PERSON_UPDATED = AuditAction("person.updated", "Changed a person's roles or state")
PERSON_LINKED = AuditAction("person.linked", "Linked a sign-on to a person")
PASSWORD_CHANGED = AuditAction("person.password_changed", "Changed a password")
SERVICE_CREATED = AuditAction("service.created", "Added a service")
SERVICE_UPDATED = AuditAction("service.updated", "Changed a service")
KEY_ISSUED = AuditAction("key.issued", "Issued a key")
KEY_REVOKED = AuditAction("key.revoked", "Revoked a key")
LIST_EXPORTED = AuditAction("list.exported", "Exported a list")
SUBSCRIPTION_CREATED = AuditAction("subscription.created", "Added a subscription")
SUBSCRIPTION_UPDATED = AuditAction("subscription.updated", "Changed a subscription")
SUBSCRIPTION_SECRET_ROTATED = AuditAction("subscription.secret_rotated", "Rotated a signing secret")
SUBSCRIPTION_TESTED = AuditAction("subscription.tested", "Sent a test message")
DELIVERY_RESENT = AuditAction("subscription.sent_again", "Sent a message again")
