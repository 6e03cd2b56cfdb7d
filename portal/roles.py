"""Roles, and the sets of roles that permission checks use."""

from django.db import models


class Role(models.TextChoices):
    SERVICE = "service"
    MAINTAINER = "maintainer"
    AUDITOR = "auditor"
    ADMIN = "admin"
    READER = "reader"


ALL_ROLES = frozenset(Role)
SERVICE_ROLES = frozenset({Role.SERVICE})
READER_ROLES = frozenset({Role.READER})  # Read-only API access, such as for a data warehouse or metrics scraper.
STAFF_ROLES = ALL_ROLES - SERVICE_ROLES - READER_ROLES  # May sign in to the admin site.
REVIEWER_ROLES = frozenset({Role.MAINTAINER, Role.ADMIN})
AUDITOR_ROLES = frozenset({Role.AUDITOR})
ADMIN_ROLES = frozenset({Role.ADMIN})
ACCESS_REVIEW_ROLES = ADMIN_ROLES | AUDITOR_ROLES

PERSON_ROLE_CHOICES = [(role.value, role.label) for role in Role if role not in SERVICE_ROLES]
