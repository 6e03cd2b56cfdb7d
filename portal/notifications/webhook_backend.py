"""Sends webhooks in the Standard Webhooks format."""

import asyncio
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache

import httpx
from standardwebhooks import Webhook

from portal import clock, timeouts
from portal.models import Delivery
from portal.notifications.encryption import decrypt_secret
from portal.notifications.network import (
    CONNECTION_FAILED_MESSAGE,
    DELIVERY_TIMEOUT_MESSAGE,
    UNTRUSTED_CERTIFICATE_MESSAGE,
    DeliveryError,
    check_ip_literal,
    format_status_failure,
    resolve_allowed_addresses,
)
from portal.utils import exactjson

SECRET_ROTATION_GRACE_PERIOD = timedelta(days=1)


def parse_webhook_url(url: str) -> str:
    """Return the origin of `url`, which omits credentials, path and query. Raise `DeliveryError` if it is invalid."""
    try:
        parsed_url = httpx.URL(url)
        is_valid = (
            parsed_url.host
            and b"%" not in parsed_url.raw_host
            and (parsed_url.port is None or 0 < parsed_url.port < 2**16)
        )
    except httpx.InvalidURL, ValueError:
        is_valid = False
    if not is_valid:
        raise DeliveryError("The URL's host or port is missing or invalid.")
    check_ip_literal(parsed_url.host)
    return f"{parsed_url.scheme}://{parsed_url.netloc.decode()}"


def send_webhook(url: str, delivery: Delivery) -> None:
    """POST the signed `delivery` to `url`. Raise `DeliveryError` unless the response status is 2xx."""
    data = delivery.data | {"url": delivery.link}
    body = exactjson.encode({"type": delivery.type, "timestamp": clock.format_rfc3339(delivery.at), "data": data})
    now = datetime.now(UTC)
    message_id = str(delivery)
    signatures = [Webhook(secret).sign(message_id, now, body) for secret in _get_signing_secrets(delivery)]
    headers = {
        "content-type": "application/json",
        "user-agent": "figure-portal",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }
    parsed_url = httpx.URL(url)
    post_coroutine = _post_to_addresses(
        parsed_url, resolve_allowed_addresses(parsed_url.raw_host.decode()), headers, body
    )
    try:
        # httpx's timeouts apply to each read, so a slowly streamed response needs an overall deadline.
        status_code = asyncio.run(asyncio.wait_for(post_coroutine, timeouts.DELIVERY))
    except TimeoutError:
        raise DeliveryError(DELIVERY_TIMEOUT_MESSAGE) from None
    except httpx.HTTPError:
        raise DeliveryError("The receiver closed the connection or sent an invalid HTTP response.") from None
    if not httpx.codes.is_success(status_code):
        raise DeliveryError(format_status_failure(status_code))


def _get_signing_secrets(delivery: Delivery) -> list[str]:
    """Return the current secret and, within `SECRET_ROTATION_GRACE_PERIOD` of a rotation, the previous one."""
    subscription = delivery.subscription
    secrets = [decrypt_secret(subscription.encrypted_secret)]
    now = delivery.attempted_at  # Database time, since this thread has no connection to query the clock.
    if now and subscription.rotated_at and now < subscription.rotated_at + SECRET_ROTATION_GRACE_PERIOD:
        with suppress(DeliveryError):  # The old secret is undecryptable if `SECRET_KEY` has changed.
            secrets.append(decrypt_secret(subscription.encrypted_old_secret))
    return secrets


async def _post_to_addresses(url: httpx.URL, addresses: list[str], headers: dict[str, str], body: bytes) -> int:
    """POST to the first of `addresses` that accepts a connection, and return the response's status code.

    Connecting by address avoids a second DNS lookup, which could return addresses that were not checked.
    """
    error_message = CONNECTION_FAILED_MESSAGE
    async with httpx.AsyncClient(
        headers=headers | {"host": url.netloc.decode()},
        verify=_get_ssl_context(),
        timeout=httpx.Timeout(None, connect=timeouts.WEBHOOK_CONNECT),
        trust_env=False,
    ) as client:
        for address in addresses:
            address_url = url.copy_with(host=address)
            extensions = {"sni_hostname": url.raw_host.decode()}
            try:
                async with client.stream("POST", address_url, content=body, extensions=extensions) as response:
                    return response.status_code
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    error_message = UNTRUSTED_CERTIFICATE_MESSAGE
    raise DeliveryError(error_message)


@cache
def _get_ssl_context() -> ssl.SSLContext:
    """Return a context that uses the system's trust store, which includes any private certificate authority."""
    return ssl.create_default_context()
