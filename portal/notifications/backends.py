"""Selects the backend for a receiver URL. Backends are imported lazily, to keep process startup fast."""

from portal.models import Channel, Delivery
from portal.notifications.encryption import decrypt_secret
from portal.notifications.network import DeliveryError
lazy from portal.notifications.apprise_backend import is_chat_url, parse_apprise_url, send_apprise_message
lazy from portal.notifications.webhook_backend import parse_webhook_url, send_webhook

MAX_URL_LENGTH = 2000
HTTP_SCHEMES = ("http", "https")
ALLOWED_URL_SCHEMES = (*HTTP_SCHEMES, "mailto", "mailtos", "slack", "workflows")


def parse_receiver_url(url: str) -> tuple[Channel, str]:
    """Return the channel of `url` and a description of its destination that contains no credentials or tokens.

    Raise `DeliveryError` if `url` is invalid or its host is a blocked IP address. No DNS lookup is made.
    """
    scheme, separator, _ = url.lower().partition("://")
    if not separator or scheme not in ALLOWED_URL_SCHEMES:
        prefixes = ", ".join(f"{name}://" for name in ALLOWED_URL_SCHEMES)
        raise DeliveryError(f"The URL must start with one of: {prefixes}.")
    if len(url) > MAX_URL_LENGTH or " " in url or not url.isprintable():
        raise DeliveryError(
            f"The URL must have at most {MAX_URL_LENGTH:,} characters, and no spaces or control characters."
        )
    if scheme in HTTP_SCHEMES and not is_chat_url(url):
        return Channel.WEBHOOK, parse_webhook_url(url)
    return parse_apprise_url(url)


def send_delivery(delivery: Delivery) -> None:
    """Make one attempt to send `delivery`. Raise `DeliveryError` unless the receiver accepts it.

    This runs no query, so `delivery.subscription` must already be loaded.
    """
    subscription = delivery.subscription
    send_message = send_webhook if subscription.channel == Channel.WEBHOOK else send_apprise_message
    send_message(decrypt_secret(subscription.encrypted_url), delivery)
