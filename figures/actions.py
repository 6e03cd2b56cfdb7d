"""Audit actions of the figures app."""

from portal.audit.services import AuditAction

SERVICE_THROTTLED_ACTION = AuditAction("service.throttled", "Reached its rate limit")
PAYLOAD_DOWNLOADED = AuditAction("submission.payload_downloaded", "Downloaded a payload")
SUBMISSION_RETRACTED = AuditAction("submission.retracted", "Retracted submissions")
EVIDENCE_DOWNLOADED = AuditAction("evidence.downloaded", "Downloaded an evidence pack")
ERASURE_REQUESTED = AuditAction("submission.erasure_requested", "Asked to erase a submission")
ERASURE_DECLINED = AuditAction("submission.erasure_declined", "Dropped a request to erase")
SUBMISSION_ERASED = AuditAction("submission.erased", "Erased a submission")
