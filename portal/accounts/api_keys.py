"""Issue, revoke and authenticate API keys. Only a key's prefix and SHA-256 digest are stored."""

import hashlib
import logging
import secrets
import time
from collections.abc import Set
from dataclasses import dataclass
from datetime import datetime

from django.db import Error, connection, transaction

from portal import clock
from portal.audit import actions
from portal.audit.services import Actor, record_audit_event
from portal.db.sql import load_sql
from portal.http.problems import ProblemError
from portal.models import Key, Person, Service
from portal.roles import Role

logger = logging.getLogger(__name__)

KEY_USAGE_UPDATE_INTERVAL_SECONDS = 300
_RECORD_USAGE_SQL = load_sql("portal", "record_key_usage")
_next_usage_update_at: dict[int, float] = {}  # Key id -> `time.monotonic()` value. Per process.


@dataclass(frozen=True, slots=True)
class Caller:
    """The service or person that an API key authenticated.

    The SQL function `figures_record` reads `key_id` and `figures_per_minute` by name from this class's JSON form.
    """

    key_id: int
    service_id: int | None
    person_id: int | None
    figures_per_minute: int | None
    name: str
    roles: list[str]

    def require_roles(self, allowed_roles: Set[Role]) -> None:
        """Raise a 403 `ProblemError` unless the caller has at least one of `allowed_roles`."""
        if allowed_roles.isdisjoint(self.roles):
            role_names = " or ".join(sorted(allowed_roles))
            raise ProblemError(403, "forbidden", f"This request requires the {role_names} role.")

    @property
    def person(self) -> Person:
        """The key's owner, fetched on each access. Not available for a service's key."""
        assert self.person_id
        return Person.objects.get(pk=self.person_id)


def _hash_secret(secret: str) -> bytes:
    # A key is 256 random bits, so a slow or salted hash would add no security.
    return hashlib.sha256(secret.encode()).digest()


def authenticate_api_key(authorization: str) -> Caller:
    """Return the caller for an `Authorization` header value. Query the database on every call.

    Raise a 401 `ProblemError` if the scheme is not Bearer or the key is not live.
    """
    scheme, _, secret = authorization.partition(" ")
    if scheme.lower() != "bearer":
        raise _build_unauthenticated_error("Send your API key in the header `Authorization: Bearer KEY`.")
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT id, service_id, person_id, figures_per_minute, name, roles FROM portal_live_key WHERE digest = %s",
            [_hash_secret(secret.strip())],
        )
        row = cursor.fetchone()
    if row is None:
        raise _build_unauthenticated_error(
            "The API key is unknown, expired or revoked, or its owner is deactivated or is overdue to sign in."
        )
    return Caller(*row)


def record_api_key_usage(caller: Caller) -> None:
    """Update the key's `last_used_at`, at most once per `KEY_USAGE_UPDATE_INTERVAL_SECONDS` in each process.

    A database error is logged, not raised. Call this outside a transaction, which such an error would abort.
    """
    now = time.monotonic()
    if now < _next_usage_update_at.get(caller.key_id, now):
        return
    _next_usage_update_at[caller.key_id] = now + KEY_USAGE_UPDATE_INTERVAL_SECONDS
    try:
        with connection.cursor() as cursor:
            cursor.execute(_RECORD_USAGE_SQL, [caller.key_id])
    except Error as error:
        logger.warning("a key's use was not noted", extra={"cause": type(error).__name__})


def _build_unauthenticated_error(detail: str) -> ProblemError:
    return ProblemError(401, "unauthenticated", detail, headers={"WWW-Authenticate": "Bearer"})


@transaction.atomic
def issue_api_key(
    owner: Service | Person, *, actor: Actor, note: str = "", expires_at: datetime | None = None
) -> tuple[Key, str]:
    """Create a key for `owner`. Return it with its plaintext secret, which is not stored."""
    secret = f"fp_{secrets.token_urlsafe(32)}"
    key = Key.objects.create(
        digest=_hash_secret(secret),
        prefix=secret[:9],
        service=owner if isinstance(owner, Service) else None,
        person=owner if isinstance(owner, Person) else None,
        note=note,
        expires_at=expires_at,
    )
    record_audit_event(actions.KEY_ISSUED, owner, actor=actor, key=str(key), expires_at=expires_at)
    return key, secret


@transaction.atomic
def revoke_api_key(key: Key, *, actor: Actor) -> bool:
    """Revoke `key`. Return False if it was already revoked."""
    if row_count := Key.objects.filter(pk=key.pk, revoked_at=None).update(revoked_at=clock.now()):
        record_audit_event(actions.KEY_REVOKED, key.owner, actor=actor, key=str(key))
    return bool(row_count)
