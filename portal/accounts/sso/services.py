"""Link SSO identities to people, authorize their sign-ins, and issue the operator's single-use sign-in links."""

from contextlib import suppress

from django.core import signing
from django.core.exceptions import ValidationError
from django.db import transaction
from django.urls import reverse
from django.utils.crypto import constant_time_compare, salted_hmac

from portal.accounts.selectors import build_case_insensitive_pattern
from portal.accounts.services import (
    ACCOUNTS_LOCK,
    convert_to_sso_person,
    create_sso_person,
    invalidate_sessions,
    sync_sso_person,
)
from portal.accounts.sso.config import OIDCConfig
from portal.audit import actions
from portal.audit.services import IDENTITY_PROVIDER_ACTOR, Actor, record_audit_event
from portal.models import Identity, Person
from portal.roles import STAFF_ROLES
lazy from portal.accounts.sso.client import CONTACT_ADMIN_ADVICE, CONTACT_PROVIDER_ADVICE, OIDCProfile, SignInError

SIGNING_SALT = "portal.access.sso.links"  # Issued links depend on this exact value.
SIGN_IN_LINK_TTL_MINUTES = 10


def authorize_sso_sign_in(config: OIDCConfig, profile: OIDCProfile, *, ip_address: str | None) -> Person:
    """Return the person for a verified `profile`, after updating their roles from its groups.

    Raise `SignInError` if the identity is unlinked, or if its person is deactivated or has no staff role. Call this
    outside a transaction: it commits any role change and the failure's audit event before it raises.
    """
    with transaction.atomic():
        ACCOUNTS_LOCK.acquire()
        roles = config.get_roles_for_groups(profile.groups or [])
        identity = _update_or_create_identity(config, profile, roles)
        person = identity.person
        if person and person.is_active:
            person = sync_sso_person(person, roles=roles, actor=IDENTITY_PROVIDER_ACTOR)
            if person.is_staff:
                return person
        error = _build_sign_in_error(config, profile, identity)
        # Usernames have no spaces, so the audit trail can't confuse an unlinked identity with a person.
        actor = person or f"{identity} (not linked)"
        record_audit_event(actions.SIGN_IN_FAILED, actor, actor=actor, address=ip_address, reason=error.reason)
    raise error


def _update_or_create_identity(config: OIDCConfig, profile: OIDCProfile, roles: list[str]) -> Identity:
    """Return the identity for `profile`, with its current name, email and `roles`. Requires `ACCOUNTS_LOCK`.

    A new identity with no staff role is returned unsaved. Any other new identity is linked to a new person if its name
    is available. An existing unlinked identity stays unlinked until an admin links it, even if its name changes.
    """
    lookup = {"issuer": config.issuer, "subject": profile.subject}
    identity = Identity.objects.filter(**lookup).first() or Identity(**lookup)
    identity.name, identity.email, identity.roles = profile.name, profile.email, roles
    if not identity.pk:
        if STAFF_ROLES.isdisjoint(roles):
            return identity
        if not _has_similar_username(identity):
            with suppress(ValidationError):  # The name is in use, or is not a valid username.
                identity.person = create_sso_person(identity.name, roles, actor=IDENTITY_PROVIDER_ACTOR)
                _record_link_event(identity, actor=IDENTITY_PROVIDER_ACTOR)
    identity.save()
    return identity


def _has_similar_username(identity: Identity) -> bool:
    """Return whether a person who is not linked to this issuer may be the same user as `identity`.

    A username matches if, ignoring case, it is the identity's email, or its name with a domain added or removed.
    """
    name = Person.normalize_username(identity.name)
    local_part, at_sign, _ = name.partition("@")
    patterns = [
        build_case_insensitive_pattern(identity.email),
        build_case_insensitive_pattern(local_part) if at_sign else f"{build_case_insensitive_pattern(name)}@.*",
    ]
    unlinked_people = Person.objects.exclude(identities__issuer=identity.issuer)
    return unlinked_people.filter(username__regex=f"^({'|'.join(patterns)})$").exists()


def _build_sign_in_error(config: OIDCConfig, profile: OIDCProfile, identity: Identity) -> SignInError:
    """Return the error that explains why `identity` may not sign in."""
    if identity.person and not identity.person.is_active:
        return SignInError(f"The account {identity.person} is deactivated.", CONTACT_ADMIN_ADVICE)
    if profile.groups is None:
        reason = "The identity provider sent no groups claim, so you have no role in this portal."
        return SignInError(reason, CONTACT_PROVIDER_ADVICE, cause=f"There is no claim named {config.groups_claim}.")
    if STAFF_ROLES.isdisjoint(identity.roles):
        return SignInError("None of your groups has a role that may sign in here.", CONTACT_PROVIDER_ADVICE)
    return SignInError(
        f"The name “{identity}” is already in use, is similar to an existing name, or is not a valid username.",
        "Contact a portal admin, who can link your sign-on to an existing or new account under Sign-ons.",
    )


@transaction.atomic
def link_identity(
    identity: Identity, person_or_name: Person | str, *, expected_person_id: int | None, actor: Actor
) -> Person | None:
    """Link `identity` to an existing person, or to a new person with the given name.

    End the sessions of the previously linked person. Return the linked person, or None if the link is unchanged.
    Raise `ValidationError` if the current link is not `expected_person_id`, which means that it changed concurrently.
    """
    ACCOUNTS_LOCK.acquire()
    identity = Identity.objects.get(pk=identity.pk)
    previous_person = identity.person
    if previous_person == person_or_name:
        return None
    if identity.person_id != expected_person_id:
        raise ValidationError(
            f"This sign-on was linked to {previous_person} after you opened the form. Reload the page."
        )
    if isinstance(person_or_name, str):
        identity.person = create_sso_person(person_or_name, [], actor=actor)  # The next sign-in sets the roles.
    else:
        identity.person = convert_to_sso_person(person_or_name)
    identity.save()
    if previous_person:
        invalidate_sessions(previous_person)
    _record_link_event(identity, actor=actor, was=str(previous_person or ""))
    return identity.person


def _record_link_event(identity: Identity, *, actor: Actor, **details: str) -> None:
    identity_details = {"issuer": identity.issuer, "subject": identity.subject, "name": identity.name}
    record_audit_event(actions.PERSON_LINKED, identity.person, actor=actor, **identity_details, **details)


def get_unlinked_identity_badge(request: object) -> str:
    """Return the sidebar badge: the number of unlinked identities, or "" if there are none."""
    return str(Identity.objects.filter(person=None).count() or "")


def issue_sign_in_link(person: Person, *, actor: Actor) -> str:
    """Return the path and query of a single-use link that signs `person` in without a password or SSO.

    Raise `ValidationError` if the person is deactivated or has no staff role.
    """
    if not person.is_staff:
        raise ValidationError(f"{person} is deactivated, or has no role that may sign in.")
    record_audit_event(actions.SIGN_IN_LINK_ISSUED, person, actor=actor)
    token = signing.dumps([person.pk, _hash_login_state(person)], salt=SIGNING_SALT)
    return reverse("sign_in_link", query={"token": token})


def verify_sign_in_token(token: str) -> Person:
    """Return the person for a sign-in link's `token`. Raise `SignInError` if it is invalid, expired or used.

    Call this in the transaction that signs the person in. It locks their row, so a concurrent request with the same
    token reads the new `last_login` and fails.
    """
    error = SignInError(
        "This sign-in link is invalid, expired or already used.", "Contact the portal's operator for a new link."
    )
    try:
        person_id, state_hash = signing.loads(token, salt=SIGNING_SALT, max_age=SIGN_IN_LINK_TTL_MINUTES * 60)
    except signing.BadSignature:
        raise error from None
    person = Person.objects.select_for_update(no_key=True).filter(pk=person_id).first()
    if not (person and person.is_staff and constant_time_compare(state_hash, _hash_login_state(person))):
        raise error
    return person


def _hash_login_state(person: Person) -> str:
    """Return an HMAC that changes when `person` signs in or their sessions are invalidated."""
    state = f"{person.last_login} {person.get_session_auth_hash()}"
    return salted_hmac(SIGNING_SALT, state, algorithm="sha256").hexdigest()
