"""Receiver address checks and delivery errors, shared by the backends.

Loopback and private networks are allowed. Link-local and cloud metadata addresses, which serve instance credentials,
are blocked.
"""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, ip_address, ip_network

from portal import timeouts

DELIVERY_TIMEOUT_MESSAGE = f"The receiver did not respond within {timeouts.DELIVERY} seconds."
CONNECTION_FAILED_MESSAGE = "The receiver is unreachable or refused the connection."
UNTRUSTED_CERTIFICATE_MESSAGE = "The receiver's TLS certificate is not trusted."

# The cloud metadata endpoints that are not link-local.
CLOUD_METADATA_ADDRESSES = {ip_address(address) for address in ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200")}
# IPv4-mapped and NAT64 addresses, whose last 4 bytes are an IPv4 address.
IPV4_EMBEDDING_NETWORKS = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]


class DeliveryError(Exception):
    """An invalid receiver URL or a failed attempt. The message must never contain the URL or a response body."""


def format_status_failure(status_code: int) -> str:
    """Return the error message for an unsuccessful HTTP or SMTP `status_code`."""
    redirect_note = " Redirects are not followed." if 300 <= status_code < 400 else ""
    return f"The receiver responded with status {status_code}.{redirect_note}"


def check_ip_address(address_text: str) -> None:
    """Raise `DeliveryError` if `address_text` is a link-local or cloud metadata address."""
    address = ip_address(address_text)
    if any(address in network for network in IPV4_EMBEDDING_NETWORKS):
        address = IPv4Address(address.packed[-4:])
    if address.is_link_local or address in CLOUD_METADATA_ADDRESSES:
        raise DeliveryError("Link-local and cloud metadata addresses are not allowed.")


def check_ip_literal(host: str) -> None:
    """Raise `DeliveryError` if `host` is a blocked IP address in any notation. Host names pass without a DNS lookup."""
    with suppress(socket.gaierror, UnicodeError):
        _resolve_and_check(host.strip("[]").partition("%")[0], socket.AI_NUMERICHOST)


def resolve_allowed_addresses(host: str) -> list[str]:
    """Return the IP addresses of `host`. Raise `DeliveryError` if the lookup fails or any address is blocked."""
    try:
        return _resolve_and_check(host.strip("[]"))
    except socket.gaierror, UnicodeError:
        raise DeliveryError("The receiver's host name could not be resolved.") from None


def _resolve_and_check(host: str, flags: int = 0) -> list[str]:
    address_infos = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=flags)
    addresses = [str(socket_address[0]) for *_, socket_address in address_infos]
    for address in addresses:
        check_ip_address(address)
    return addresses
