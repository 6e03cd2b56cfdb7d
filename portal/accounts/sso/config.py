"""OpenID Connect settings, validated at startup."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from portal.roles import PERSON_ROLE_CHOICES


@dataclass(frozen=True)
class OIDCConfig:
    """The `FIGURE_PORTAL_OIDC_*` settings. An invalid value raises `ImproperlyConfigured`."""

    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    role_mapping: str  # group=role,group=role
    groups_claim: str
    key_lifetime_days: int

    def __post_init__(self) -> None:
        if not is_secure_url(self.issuer):
            raise ImproperlyConfigured("FIGURE_PORTAL_OIDC_ISSUER must be an https URL, or an http URL on loopback.")
        if not (self.client_id and self.client_secret):
            raise ImproperlyConfigured(
                "Single sign-on requires FIGURE_PORTAL_OIDC_CLIENT_ID and FIGURE_PORTAL_OIDC_CLIENT_SECRET."
            )
        valid_roles = dict(PERSON_ROLE_CHOICES)
        for group, role in self._parse_role_mapping():
            if not group or role not in valid_roles:
                raise ImproperlyConfigured(
                    "FIGURE_PORTAL_OIDC_ROLES must look like finance-audit=auditor,platform=admin, "
                    f"not {self.role_mapping!r}. The roles are {', '.join(valid_roles)}."
                )

    def get_roles_for_groups(self, groups: Collection[object]) -> list[str]:
        return sorted({role for group, role in self._parse_role_mapping() if group in groups})

    def _parse_role_mapping(self) -> list[tuple[str, str]]:
        """Return `(group, role)` pairs. A group name may contain `=`."""
        pairs = (entry.rpartition("=") for entry in self.role_mapping.split(","))
        return [(group.strip(), role.strip()) for group, _, role in pairs]


def is_secure_url(url: str) -> bool:
    """Return whether `url` is a valid https URL, or an http URL with a loopback host."""
    with suppress(ValueError):
        parts = urlsplit(url)
        host = parts.hostname
        if host and parts.port != 0 and parts.scheme in ("http", "https"):  # An invalid `port` raises ValueError.
            return parts.scheme == "https" or host == "localhost" or ip_address(host).is_loopback
    return False
