"""People, services and their credentials."""

from collections.abc import Set
from uuid import uuid4

from django.conf import settings
from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.contrib.auth.validators import UnicodeUsernameValidator
from django.contrib.postgres.fields import ArrayField
from django.core.validators import MinValueValidator, RegexValidator
from django.db import models
from django.db.models import Q

from portal.models.fields import InsertTimeField
from portal.roles import PERSON_ROLE_CHOICES, STAFF_ROLES


class Person(AbstractBaseUser):
    """A user account. `roles` is the only source of permissions: there is no superuser."""

    username = models.CharField("name", max_length=150, unique=True, validators=[UnicodeUsernameValidator()])
    roles = ArrayField(models.CharField(max_length=20, choices=PERSON_ROLE_CHOICES), blank=True)
    is_active = models.BooleanField(
        "active",
        default=True,
        help_text="Deactivation immediately ends their sessions, and suspends their API keys until reactivation.",
    )
    # Never reset, so that demoting the other reviewers does not let the remaining one approve their own changes.
    has_been_reviewer = models.BooleanField(default=False, editable=False)
    # Part of the session auth hash. Incrementing it invalidates all of the person's sessions.
    deactivations = models.PositiveIntegerField(default=0, editable=False)
    # Null unless the person uses SSO. Each sign-in extends it, so API keys expire after removal from the provider.
    keys_expire_at = models.DateTimeField(null=True, editable=False)
    created_at = InsertTimeField(editable=False)

    objects = BaseUserManager()

    USERNAME_FIELD = "username"

    class Meta:
        verbose_name_plural = "people"
        ordering = ["username"]
        constraints = [
            models.CheckConstraint(
                name="reviewers_are_remembered",
                condition=Q(has_been_reviewer=True) | ~Q(roles__overlap=["admin", "maintainer"]),
            )
        ]

    def get_session_auth_hash(self) -> str:
        """Include `deactivations`, so that reactivation does not restore earlier sessions."""
        return f"{super().get_session_auth_hash()}:{self.deactivations}"

    @property
    def is_staff(self) -> bool:
        """Whether the person may sign in to the admin site."""
        return self.has_any_role(STAFF_ROLES)

    @property
    def signs_in_with(self) -> str:
        """The authentication method, as the access review displays and exports it."""
        if self.keys_expire_at:
            return "single sign-on"
        return "password" if settings.PASSWORD_LOGIN_ENABLED and not STAFF_ROLES.isdisjoint(self.roles) else "nothing"

    def has_any_role(self, roles: Set[str]) -> bool:
        """Return whether the person is active and has at least one of `roles`."""
        return self.is_active and not roles.isdisjoint(self.roles)


class Identity(models.Model):
    """An account at the identity provider, with the claims of its last sign-in.

    While `person` is null, it can't sign in, and an admin must link it.
    """

    issuer = models.TextField()
    subject = models.TextField()
    name = models.TextField()
    email = models.TextField()
    roles = ArrayField(models.TextField(), verbose_name="roles from its groups")
    person = models.ForeignKey(Person, models.PROTECT, null=True, blank=True, related_name="identities")
    created_at = InsertTimeField(editable=False)

    class Meta:
        verbose_name = "sign-on"
        constraints = [models.UniqueConstraint(name="one_identity_for_a_subject", fields=["issuer", "subject"])]

    def __str__(self) -> str:
        return self.name or self.subject


class Service(models.Model):
    """A program that submits figures, and authenticates with API keys."""

    name = models.CharField(
        max_length=80,
        unique=True,
        validators=[
            RegexValidator(
                r"\A[A-Za-z0-9][A-Za-z0-9_.-]*\Z",
                "Start with a letter or digit, and use only those, dots, hyphens and underscores.",
            )
        ],
        help_text="Stored in every decision, so it can't be changed later.",
    )
    description = models.CharField(max_length=500, blank=True)
    owner = models.CharField(max_length=200, blank=True, help_text="The team or person responsible for this service.")
    is_active = models.BooleanField(
        "active",
        default=True,
        help_text="Deactivation immediately suspends this service's API keys. Its history is kept.",
    )
    figures_per_minute = models.PositiveIntegerField(
        null=True,
        blank=True,
        validators=[MinValueValidator(1)],
        help_text="Above this rate limit, requests get a 429 until the next minute. Leave blank for the default.",
    )
    created_at = InsertTimeField(editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Key(models.Model):
    """An API key of one service or one person. Only the SHA-256 `digest` and `prefix` of its secret are stored."""

    digest = models.BinaryField(unique=True)
    prefix = models.CharField(max_length=12, editable=False)
    service = models.ForeignKey(Service, models.PROTECT, null=True, blank=True, related_name="keys")
    person = models.ForeignKey(Person, models.PROTECT, null=True, blank=True, related_name="keys")
    note = models.CharField(max_length=200, blank=True, help_text="Where this key is used.")
    created_at = InsertTimeField(editable=False)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, editable=False)
    last_used_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        ordering = ["-id"]
        constraints = [
            models.CheckConstraint(
                name="key_has_one_owner",
                condition=Q(service__isnull=True) ^ Q(person__isnull=True),
                violation_error_message="Choose a service or a person, not both.",
            )
        ]

    def __str__(self) -> str:
        return f"{self.prefix}…"

    @property
    def owner(self) -> Service | Person:
        owner = self.service or self.person
        assert owner
        return owner


class KeyState(models.Model):
    """A database view of each key's state: live, revoked, expired, owner deactivated or sign-in overdue."""

    key = models.OneToOneField(Key, models.DO_NOTHING, primary_key=True, db_column="id", related_name="status")
    state = models.TextField()
    roles = ArrayField(models.TextField())
    expires_at = models.DateTimeField(null=True)  # The earlier of `Key.expires_at` and `Person.keys_expire_at`.

    class Meta:
        managed = False
        db_table = "portal_key_state"


class PendingSecret(models.Model):
    """A new secret awaiting display. Decrypting it requires the CSRF cookie of the browser that requested it."""

    id = models.UUIDField(primary_key=True, default=uuid4)
    title = models.TextField()
    encrypted = models.TextField()
    back = models.TextField()  # The URL to redirect to after the secret is dismissed.
    expires_at = models.DateTimeField()

    class Meta:
        db_table = "portal_waitingsecret"
