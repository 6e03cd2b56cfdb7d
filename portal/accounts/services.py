"""Create and update people and services. Invalid input raises `ValidationError`."""

import secrets
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from axes.utils import reset as reset_lockouts
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F

from portal import clock
from portal.accounts.selectors import build_case_insensitive_pattern
from portal.audit import actions
from portal.audit.services import Actor, record_audit_event
from portal.db.sql import AdvisoryLock
from portal.models import Person, Service
from portal.roles import ADMIN_ROLES, REVIEWER_ROLES, Role
from portal.utils.merging import FieldValues, apply_edit

# Serializes the checks that span rows. Without it, two admins could concurrently demote each other and leave no admin,
# or create names that differ only by case.
ACCOUNTS_LOCK = AdvisoryLock(5)


def _generate_password() -> str:
    return secrets.token_hex(12)


def _save_person(person: Person) -> None:
    person.has_been_reviewer |= not REVIEWER_ROLES.isdisjoint(person.roles)
    person.full_clean()
    person.save()


def _reserve_name(account: Person | Service, field_name: str) -> None:
    """Validate the unsaved `account`, acquire `ACCOUNTS_LOCK`, and check that its name is unique, ignoring case.

    This is not a database constraint, because existing rows may have names that differ only by case.
    """
    account.full_clean(validate_constraints=False)  # Also normalizes a username.
    ACCOUNTS_LOCK.acquire()
    pattern = f"^{build_case_insensitive_pattern(str(account))}$"
    if duplicate := type(account).objects.filter(**{f"{field_name}__regex": pattern}).first():
        raise ValidationError({field_name: f"{duplicate} exists already. Names must differ by more than case."})


def _lock_person(person: Person) -> Person:
    """Return a fresh instance of `person`, with its row locked until the transaction ends."""
    return Person.objects.select_for_update(no_key=True).get(pk=person.pk)


def _insert_person(person: Person, actor: Actor) -> None:
    _reserve_name(person, "username")
    _save_person(person)
    record_audit_event(actions.PERSON_CREATED, person, actor=actor, roles=person.roles)


def _require_sso(person: Person) -> None:
    """Disable the password of `person` and renew `keys_expire_at`, without saving.

    A person who is removed from the identity provider then has no password, and their API keys expire.
    """
    assert settings.OIDC
    # Each unusable password is random, so setting another would invalidate the person's sessions.
    if not person.password or person.has_usable_password():
        person.set_unusable_password()
    person.keys_expire_at = clock.now() + timedelta(days=settings.OIDC.key_lifetime_days)


def get_person_by_name(name: str) -> Person:
    """Return the person whose username is `name`, or else the only one that matches it ignoring case.

    Raise `ValidationError` if there is no match, or if the match is ambiguous.
    """
    name = Person.normalize_username(name)
    candidates = Person.objects.filter(username__regex=f"^{build_case_insensitive_pattern(name[:200])}$")
    match [person for person in candidates if person.username == name] or list(candidates):
        case [person]:
            return person
        case []:
            raise ValidationError(f"No person is named {name}.")
    raise ValidationError(f"The name {name} is ambiguous. Specify {' or '.join(map(str, candidates))}.")


@transaction.atomic
def create_person(name: str, roles: Iterable[str], *, actor: Actor) -> tuple[Person, str]:
    """Create a person with a generated password. Return the person and the plaintext password."""
    person = Person(username=name, roles=sorted({str(role) for role in roles}))
    password = _generate_password()
    person.set_password(password)
    _insert_person(person, actor)
    return person, password


@transaction.atomic
def create_sso_person(name: str, roles: list[str], *, actor: Actor) -> Person:
    """Create a person who has no password and signs in through SSO."""
    person = Person(username=name, roles=roles)
    _require_sso(person)
    _insert_person(person, actor)
    return person


@transaction.atomic
def convert_to_sso_person(person: Person) -> Person:
    """Make `person` sign in only through SSO, and return the updated row. The caller records the audit event."""
    person = _lock_person(person)
    _require_sso(person)
    _save_person(person)
    return person


@transaction.atomic
def sync_sso_person(person: Person, *, roles: list[str], actor: Actor) -> Person:
    """Replace the roles of `person` and renew their API keys, at an SSO sign-in. Return the updated row.

    Unlike `update_person`, this may demote the last admin, because the identity provider can grant the role again.
    """
    person = _lock_person(person)
    before, after = apply_edit(person, {"roles": roles}, None)
    _require_sso(person)
    _save_person(person)
    if after:
        record_audit_event(actions.PERSON_UPDATED, person, actor=actor, before=before, after=after)
    return person


def invalidate_sessions(person: Person) -> None:
    """End all sessions of `person`, by incrementing the counter in their session auth hash."""
    Person.objects.filter(pk=person.pk).update(deactivations=F("deactivations") + 1)


@transaction.atomic
def update_person(
    person: Person, *, roles: Iterable[str], is_active: bool, initial_values: FieldValues | None = None, actor: Actor
) -> bool:
    """Update `roles` and `is_active`, and return whether either changed. Deactivation ends the person's sessions.

    `initial_values` is the base of a three-way merge with concurrent edits: the field values that the editor started
    from. Raise `EditConflictError` if the edits conflict, and `ValidationError` if no active admin would remain.
    """
    ACCOUNTS_LOCK.acquire()
    person = _lock_person(person)
    was_admin = person.has_any_role(ADMIN_ROLES)
    before, after = apply_edit(person, {"roles": sorted(roles), "is_active": is_active}, initial_values)
    if after:
        person.deactivations += not person.is_active
        _save_person(person)
        if was_admin and not Person.objects.filter(is_active=True, roles__contains=[Role.ADMIN]).exists():
            raise ValidationError(f"{person} is the only active admin. Give the admin role to another person first.")
        record_audit_event(actions.PERSON_UPDATED, person, actor=actor, before=before, after=after)
    return bool(after)


@transaction.atomic
def change_password(person: Person, password: str, *, actor: Actor) -> None:
    """Set the password of `person`, and clear their lockouts and the SSO expiry of their API keys.

    Raise `ValidationError` if the person is linked to the configured identity provider.
    """
    if settings.OIDC and _lock_person(person).identities.filter(issuer=settings.OIDC.issuer).exists():
        raise ValidationError(
            f"{person} uses single sign-on and can't have a password, which would remain valid after their removal "
            "from the identity provider. If the provider is unavailable, the operator can run sign_in_link."
        )
    person.set_password(password)
    person.keys_expire_at = None
    person.save(update_fields=["password", "keys_expire_at"])
    reset_lockouts(username=person.username)
    record_audit_event(actions.PASSWORD_CHANGED, person, actor=actor)


def reset_password(person: Person, *, actor: Actor) -> str:
    """Set a generated password with `change_password`, and return it."""
    password = _generate_password()
    change_password(person, password, actor=actor)
    return password


@transaction.atomic
def create_service(name: str, *, actor: Actor, **values: Any) -> Service:
    """Create a service, with no API key. `values` are its other model fields."""
    service = Service(name=name, **values)
    _reserve_name(service, "name")
    service.full_clean()
    service.save()
    record_audit_event(actions.SERVICE_CREATED, service, actor=actor, **values)
    return service


@transaction.atomic
def update_service(service: Service, *, initial_values: FieldValues | None = None, actor: Actor, **values: Any) -> bool:
    """Set the fields in `values`, and return whether any changed.

    `initial_values` is the base of a three-way merge with concurrent edits, as in `update_person`.
    """
    service = Service.objects.select_for_update(no_key=True).get(pk=service.pk)
    before, after = apply_edit(service, values, initial_values)
    if after:
        service.full_clean()
        service.save()
        record_audit_event(actions.SERVICE_UPDATED, service, actor=actor, before=before, after=after)
    return bool(after)
