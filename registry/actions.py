from portal.audit.services import AuditAction

CHANGE_PROPOSED = AuditAction("change.proposed", "Proposed a change")
CHANGE_EDITED = AuditAction("change.edited", "Edited a change")
CHANGE_COMMENTED = AuditAction("change.commented", "Commented on a change")
CHANGE_APPROVED = AuditAction("change.approved", "Approved a change")
CHANGE_SCHEDULED = AuditAction("change.scheduled", "Scheduled a change")
CHANGE_REOPENED = AuditAction("change.reopened", "Reopened a scheduled change")
CHANGE_DECLINED = AuditAction("change.declined", "Declined a change")
CHANGE_WITHDRAWN = AuditAction("change.withdrawn", "Withdrew a change")
REVISION_PUBLISHED = AuditAction("revision.published", "Published a revision")
