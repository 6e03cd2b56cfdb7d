"""Sends mail, Slack and Teams messages through Apprise."""

import logging
import re
from typing import Any
from urllib.parse import unquote

from apprise import Apprise, AppriseAsset, NotifyFormat
from apprise.plugins.email import NotifyEmail
from apprise.plugins.slack import NotifySlack
from apprise.plugins.workflows import NotifyWorkflows

from portal import timeouts
from portal.models import Channel, Delivery
from portal.notifications.events import get_event_title
from portal.notifications.network import (
    CONNECTION_FAILED_MESSAGE,
    DELIVERY_TIMEOUT_MESSAGE,
    UNTRUSTED_CERTIFICATE_MESSAGE,
    DeliveryError,
    check_ip_literal,
    format_status_failure,
    resolve_allowed_addresses,
)
from portal.utils.text import escape_unprintable

APPRISE_CHANNELS = {NotifyEmail: Channel.MAIL, NotifySlack: Channel.SLACK, NotifyWorkflows: Channel.TEAMS}
# Apprise's other options read files, fetch templates, follow redirects or suppress failures.
ALLOWED_APPRISE_OPTIONS = {
    *("to", "from", "name", "cc", "bcc", "reply", "smtp", "mode", "user", "pass", "verify", "format"),
    *("blocks", "footer", "image", "timestamp", "token"),
    *("api-version", "pa", "route", "sig", "sp", "sv", "tenantid", "wrap"),
}
# Chat services interpret <!channel>, <at>…</at> and @here as mentions, and [text](url) as a link.
CHAT_ESCAPE_TABLE = str.maketrans(
    {
        "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
        ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
        "@": "@\N{ZERO WIDTH SPACE}",
        "]": "]\N{ZERO WIDTH SPACE}",
    }
)

for logger_name in ("apprise", "urllib3"):  # Their warnings contain URLs and response bodies.
    logging.getLogger(logger_name).propagate = False
logging.getLogger("apprise").setLevel(logging.DEBUG)  # `_extract_failure_message` parses the debug log.


def is_chat_url(url: str) -> bool:
    """Return whether `url` is a native https webhook URL of Slack or Teams."""
    return bool(NotifySlack.parse_native_url(url) or NotifyWorkflows.parse_native_url(url))


def parse_apprise_url(url: str) -> tuple[Channel, str]:
    """Return the channel of `url` and a description without credentials. Raise `DeliveryError` if it is invalid."""
    plugin = _build_plugin(url)
    match channel := APPRISE_CHANNELS[type(plugin)]:
        case Channel.MAIL:
            if plugin.invalid_targets:
                raise DeliveryError("One of the URL's recipients is not a valid mail address.")
            check_ip_literal(plugin.smtp_host)
            return channel, ", ".join(address for _, address in plugin.targets)
        case Channel.TEAMS:
            check_ip_literal(plugin.host)
    return channel, channel.label


def send_apprise_message(url: str, delivery: Delivery) -> None:
    """Send `delivery` to `url` as one line of text and a link. Raise `DeliveryError` on failure."""
    plugin = _build_plugin(url)
    text = escape_unprintable(" ".join(delivery.sentence.split()))
    if isinstance(plugin, NotifyEmail):
        resolve_allowed_addresses(plugin.smtp_host)
    else:
        text = text.translate(CHAT_ESCAPE_TABLE)
    if isinstance(plugin, NotifyWorkflows):
        resolve_allowed_addresses(plugin.host)
    title_suffix = f": {delivery.data['service']}" if "service" in delivery.data else ""
    log_messages: list[str] = []
    succeeded = Apprise(plugin).notify(
        f"{text}\n\n{delivery.link}",
        title=get_event_title(delivery.type) + title_suffix,
        body_format=NotifyFormat.TEXT,
        timeout=timeouts.DELIVERY,
        log_callback=lambda entry, _: log_messages.append(entry.message),
        log_level=logging.DEBUG,
    )
    if not succeeded:
        raise DeliveryError(_extract_failure_message("\n".join(log_messages)))


def _build_plugin(url: str) -> Any:
    """Return the Apprise plugin for `url`. Raise `DeliveryError` if it is malformed or has a disallowed option."""
    for option in filter(None, re.split("[&;]", url.partition("?")[2])):
        if unquote(option.partition("=")[0]).lower() not in ALLOWED_APPRISE_OPTIONS:
            raise DeliveryError(f"The URL's options may only be: {', '.join(sorted(ALLOWED_APPRISE_OPTIONS))}.")
    asset = AppriseAsset(app_id="Figure portal", http_redirects=False, image_url_mask="", image_url_logo="")
    plugin = Apprise.instantiate(url, asset=asset)
    if type(plugin) not in APPRISE_CHANNELS:
        raise DeliveryError(
            "The URL is incomplete. A mail URL has the form "
            "mailtos://USER:PASSWORD@smtp.example.com?from=portal@example.com&to=team@example.com"
        )
    return plugin


def _extract_failure_message(log: str) -> str:
    """Map Apprise's `log`, its only report of the cause, to an error message.

    The log may contain the receiver's response body, so only a status code is copied from it.
    """
    if status_match := re.search(r"error=(\d{3})\b|Socket Exception: .*?\((\d{3}), b|was refused: (\d{3})", log):
        status_code = next(filter(None, status_match.groups()))
        return format_status_failure(int(status_code))
    if "CERTIFICATE_VERIFY_FAILED" in log:
        return UNTRUSTED_CERTIFICATE_MESSAGE
    if "timed out" in log:
        return DELIVERY_TIMEOUT_MESSAGE
    return (
        CONNECTION_FAILED_MESSAGE if "connection error" in log.lower() else "The receiver did not accept the message."
    )
