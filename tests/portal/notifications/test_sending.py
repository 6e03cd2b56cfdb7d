"""Delivery to real receivers on loopback: retries, leases, TLS, escaping and URL validation."""

import socket
import ssl
import subprocess
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise
from threading import Thread

import pytest
from apprise.plugins.slack import NotifySlack
from django.core.exceptions import ValidationError
from django.db import connection
from standardwebhooks import WebhookVerificationError

from portal import clock, timeouts
from portal.audit.services import OPERATOR_ACTOR
from portal.models import Delivery, Subscription
from portal.notifications.backends import parse_receiver_url
from portal.notifications.delivery import (
    DELIVERY_LEASE_DURATION,
    DeliveryWorker,
    compute_retry_delay,
    deliver_notifications,
)
from portal.notifications.network import (
    CLOUD_METADATA_ADDRESSES,
    CONNECTION_FAILED_MESSAGE,
    DELIVERY_TIMEOUT_MESSAGE,
    UNTRUSTED_CERTIFICATE_MESSAGE,
    DeliveryError,
    check_ip_address,
)
from portal.notifications.services import retry_delivery, rotate_signing_secret, send_test_event, update_subscription
from portal.notifications.webhook_backend import _get_ssl_context
from tests.support.processes import wait_until
from tests.support.receivers import WEBHOOK_RESPONSE_BODY, WEBHOOK_URL_TOKEN, WebhookReceiver

INJECTION_TEXT = "<!channel> @here <at>All</at> [click](http://example.com)\r\nBcc: spy@example.com"
REDIRECT_MESSAGE = "The receiver responded with status 307. Redirects are not followed."


def deliver_test_event(subscription):
    """Queue a test message, run the delivery job, and return the updated delivery."""
    delivery = send_test_event(subscription, actor=OPERATOR_ACTOR)
    deliver_notifications()
    return Delivery.objects.get(pk=delivery.pk)


@contextmanager
def run_background_worker():
    """Run a second worker on its own thread and connection, as another node would."""

    def run_worker():
        DeliveryWorker().send_due_deliveries()
        connection.close()

    thread = Thread(target=run_worker)
    thread.start()
    yield
    thread.join(60)


@pytest.fixture
def tls_identity(tmp_path, find_program):
    """Yield a server's SSL context for localhost, and the path of its self-signed certificate."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    command = [find_program("openssl"), *options.split(), "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    yield context, certificate
    _get_ssl_context.cache_clear()


@pytest.fixture
def assert_failure_logged_without_token(caplog):
    yield
    log = str([vars(record) for record in caplog.get_records("call") if record.name.startswith("portal")])
    assert "delivery failed" in log
    assert WEBHOOK_URL_TOKEN not in log


def test_retries_back_off_for_one_day_and_reuse_the_message_id(subscribe, receiver):
    receiver.status = 500
    subscription = subscribe()
    delivery = deliver_test_event(subscription)
    attempt_times = [delivery.attempted_at]
    while delivery.state == "pending":
        attempt_times.append(delivery.due_at)
        with clock.freeze_time(delivery.due_at):
            deliver_notifications()
        delivery.refresh_from_db()
    delays = [after - before for before, after in pairwise(attempt_times)]
    assert compute_retry_delay(1) < timedelta(seconds=10)
    assert delays[1:] == sorted(delays[1:])
    assert timedelta(hours=23.9) < attempt_times[-1] - attempt_times[0] < timedelta(hours=25)
    assert delivery.state == "failed"
    assert delivery.failure == "The receiver responded with status 500."
    assert list(Subscription.objects.filter_failing()) == [subscription]

    receiver.status = 200
    retry_delivery(delivery, actor=OPERATOR_ACTOR)
    deliver_notifications()
    assert len(receiver.received) == len(attempt_times) + 1
    assert len({(request.headers["webhook-id"], request.body) for request in receiver.received}) == 1
    assert Delivery.objects.get().state == "delivered"
    assert not Subscription.objects.filter_failing().exists()


def test_deliveries_are_deleted_after_30_days(subscribe):
    subscription = subscribe()
    deliver_test_event(subscription)
    with clock.freeze_time(clock.now() + timedelta(days=31)):
        new_delivery = deliver_test_event(subscription)
    assert list(Delivery.objects.all()) == [new_delivery]


@pytest.mark.django_db(transaction=True)
def test_hung_receiver_keeps_its_lease_and_blocks_no_other(subscribe, receiver, monkeypatch):
    monkeypatch.setattr(timeouts, "DELIVERY", 60)
    with WebhookReceiver() as hung_receiver:
        hung_receiver.responses_enabled.clear()
        hung_delivery = send_test_event(subscribe(hung_receiver.url), actor=OPERATOR_ACTOR)
        healthy_subscription = subscribe()
        with run_background_worker():
            wait_until(lambda: hung_receiver.received)
            for _ in range(3):
                send_test_event(healthy_subscription, actor=OPERATOR_ACTOR)
            wait_until(lambda: healthy_subscription.deliveries.filter(state="delivered").count() == 3)
            with clock.freeze_time(clock.now() + DELIVERY_LEASE_DURATION * 2):
                wait_until(lambda: Delivery.objects.get(pk=hung_delivery.pk).due_at > clock.now())
                deliver_notifications()
            hung_receiver.responses_enabled.set()
        assert len(hung_receiver.received) == 1


@pytest.mark.django_db(transaction=True)
def test_concurrent_workers_send_each_delivery_once(subscribe, receiver):
    subscription = subscribe()
    message_ids = [str(send_test_event(subscription, actor=OPERATOR_ACTOR)) for _ in range(20)]
    with run_background_worker(), run_background_worker():
        deliver_notifications()
    assert sorted(request.headers["webhook-id"] for request in receiver.received) == message_ids


@pytest.mark.usefixtures("assert_failure_logged_without_token")
def test_webhook_redirect_is_not_followed(subscribe, receiver):
    receiver.status = 307
    assert deliver_test_event(subscribe()).failure == REDIRECT_MESSAGE
    assert [request.path for request in receiver.received] == [f"/hook/{WEBHOOK_URL_TOKEN}"]


@pytest.mark.usefixtures("assert_failure_logged_without_token")
def test_smtp_failure_reports_only_the_status(subscribe, mailbox):
    mailbox.smtp_response = f"550 {WEBHOOK_RESPONSE_BODY.decode()}"
    assert deliver_test_event(subscribe(mailbox.url)).failure == "The receiver responded with status 550."


@pytest.mark.usefixtures("assert_failure_logged_without_token")
@pytest.mark.parametrize(
    "url_template", ["http://{address}/{token}", "mailto://me:{token}@{address}?from=a@example.com"]
)
def test_refused_connection_is_reported(subscribe, url_template):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # Without `listen`, the port refuses connections.
        url = url_template.format(address=f"127.0.0.1:{bound_socket.getsockname()[1]}", token=WEBHOOK_URL_TOKEN)
        assert deliver_test_event(subscribe(url)).failure == CONNECTION_FAILED_MESSAGE


@pytest.mark.usefixtures("assert_failure_logged_without_token")
def test_webhook_timeout_is_reported(subscribe, receiver, monkeypatch):
    monkeypatch.setattr(timeouts, "DELIVERY", 0.2)
    receiver.responses_enabled.clear()
    assert deliver_test_event(subscribe()).failure == DELIVERY_TIMEOUT_MESSAGE


def test_https_verifies_host_name_when_connecting_by_address(subscribe, tls_identity, monkeypatch):
    context, certificate = tls_identity
    with WebhookReceiver(context) as receiver:
        subscription = subscribe(f"https://me:secret@localhost:{receiver.server_port}/hook?token={WEBHOOK_URL_TOKEN}")
        assert subscription.receiver == f"https://localhost:{receiver.server_port}"
        assert deliver_test_event(subscription).failure == UNTRUSTED_CERTIFICATE_MESSAGE
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        _get_ssl_context.cache_clear()
        assert deliver_test_event(subscription).state == "delivered"
        assert deliver_test_event(subscribe(f"https://{receiver.address}/")).failure == UNTRUSTED_CERTIFICATE_MESSAGE
    request = receiver.received[0]
    assert request.path == f"/hook?token={WEBHOOK_URL_TOKEN}"
    assert request.headers["host"] == f"localhost:{receiver.server_port}"
    assert request.headers["authorization"] == "Basic bWU6c2VjcmV0"


def test_mail_has_text_and_link_and_no_injected_header(actors, subscribe, mailbox, settings):
    subscribe(mailbox.url)
    settings.PUBLIC_URL = "http://figures.example.com"
    actors.author.propose(labels=[{"id": "new"}], reason=f"Für {INJECTION_TEXT}")
    deliver_notifications()
    [(recipients, mail)] = mailbox.received
    assert recipients == ["team@example.com"]
    assert mail["Subject"] == "A change awaits review"
    assert mail["Bcc"] is None
    assert mail.get_body(["plain"]).get_content().splitlines() == [
        f"author proposed change 1: “Für {' '.join(INJECTION_TEXT.split())}”",
        "",
        "http://figures.example.com/admin/changes/1/",
    ]


def test_teams_escapes_mentions_and_follows_no_redirect(actors, subscribe, tls_identity, monkeypatch):
    context, certificate = tls_identity
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("no_proxy", "*")
    with WebhookReceiver(context) as teams_receiver:
        teams_receiver.status = 202
        subscription = subscribe(f"workflows://localhost:{teams_receiver.server_port}/flow/{WEBHOOK_URL_TOKEN}")
        actors.author.propose(labels=[{"id": "new"}], reason=INJECTION_TEXT)
        deliver_notifications()
        teams_receiver.status = 307
        assert deliver_test_event(subscription).failure == REDIRECT_MESSAGE
    request, _ = teams_receiver.received
    text = request.json["attachments"][0]["content"]["body"][-1]["text"]
    assert text.endswith("http://testserver/admin/changes/1/")
    assert "channel" in text
    assert "<" not in text
    assert "@here" not in text
    assert "](" not in text


def test_slack_escapes_mentions(actors, subscribe, receiver, monkeypatch):
    monkeypatch.setattr(NotifySlack, "webhook_url", f"http://{receiver.address}")
    monkeypatch.setenv("no_proxy", "*")
    receiver.status = 404
    subscription = subscribe("slack://T1/B1/abc?mode=hook")
    actors.author.propose(labels=[{"id": "new"}], reason=INJECTION_TEXT)
    deliver_notifications()
    [attachment] = receiver.received[0].json["attachments"]
    assert attachment["text"].endswith("http://testserver/admin/changes/1/")
    assert "channel" in attachment["text"]
    assert "<!" not in attachment["text"]
    assert "@here" not in attachment["text"]
    assert subscription.deliveries.get().failure == "The receiver responded with status 404."


def test_previous_secret_signs_for_one_day_after_rotation(subscribe, receiver):
    subscription = subscribe()
    secret = rotate_signing_secret(subscription, actor=OPERATOR_ACTOR)
    deliver_test_event(subscription)
    with clock.freeze_time(clock.now() + timedelta(hours=25)):
        deliver_test_event(subscription)
    request_in_grace_period, request_after_grace_period = receiver.received
    assert request_in_grace_period.verify_signature(secret) == request_in_grace_period.verify_signature(
        subscription.secret
    )
    assert request_after_grace_period.verify_signature(secret)["type"] == "subscription.test"
    with pytest.raises(WebhookVerificationError):
        request_after_grace_period.verify_signature(subscription.secret)


def test_changed_secret_key_fails_delivery_until_url_and_secret_are_replaced(subscribe, receiver, settings):
    subscription = subscribe()
    settings.SECRET_KEY = "another key"
    assert "different FIGURE_PORTAL_SECRET_KEY" in deliver_test_event(subscription).failure
    update_subscription(subscription, {}, new_url=receiver.url, actor=OPERATOR_ACTOR)
    secret = rotate_signing_secret(subscription, actor=OPERATOR_ACTOR)
    deliver_notifications()
    assert [request.verify_signature(secret)["type"] for request in receiver.received] == ["subscription.test"]


def test_pausing_cancels_pending_deliveries(subscribe, receiver):
    subscription = subscribe()
    send_test_event(subscription, actor=OPERATOR_ACTOR)
    update_subscription(subscription, {"is_active": False}, actor=OPERATOR_ACTOR)
    with pytest.raises(ValidationError, match="paused"):
        retry_delivery(Delivery.objects.get(), actor=OPERATOR_ACTOR)
    deliver_notifications()
    assert receiver.received == []
    assert Delivery.objects.get().state == "failed"


# The remaining tests only parse URLs and addresses. They make no DNS lookup and open no connection.


@pytest.mark.parametrize(
    "address",
    [
        "169.254.0.1",
        "fe80::1",
        "::ffff:169.254.0.1",
        "64:ff9b::169.254.0.1",
        *sorted(map(str, CLOUD_METADATA_ADDRESSES)),
    ],
)
def test_link_local_and_metadata_addresses_are_rejected(address):
    with pytest.raises(DeliveryError, match="Link-local"):
        check_ip_address(address)


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("http://169.254.0.1/", "Link-local"),
        ("http://2851995649/", "Link-local"),
        ("http://0xa9fe0001/", "Link-local"),
        ("https://[fe80::1]/", "Link-local"),
        ("mailto://example.com?from=a@example.com&smtp=169.254.0.1", "Link-local"),
        ("workflows://169.254.0.1/flow/signature", "Link-local"),
        ("file:///etc/passwd", "must start with"),
        ("json://example.com", "must start with"),
        ("example.com", "must start with"),
        ("http://", "host or port"),
        ("http://example.com:99999", "host or port"),
        ("http://example.com:0", "host or port"),
        ("http://xn--/", "host or port"),
        ("http://[", "host or port"),
        ("http://example.com/\r\nHost: x", "control characters"),
        ("slack://", "incomplete"),
        ("mailto://[", "incomplete"),
        ("mailto://example.com?from=a@example.com&to=nobody", "recipients"),
        ("slack://T1/B1/abc?template=/etc/passwd", "options"),
        ("slack://T1/B1/abc?image=no;%72edirect=yes", "options"),
    ],
)
def test_invalid_url_is_rejected(url, expected_message):
    with pytest.raises(DeliveryError, match=expected_message):
        parse_receiver_url(url)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("HTTP://10.0.0.7:81/a?b=c", ("webhook", "http://10.0.0.7:81")),
        ("slack://T1/B1/abc", ("slack", "Slack")),
        ("https://hooks.slack.com/services/T1/B1/abc", ("slack", "Slack")),
        (
            "https://a.b.logic.azure.com:443/workflows/f/triggers/manual/paths/invoke?api-version=2016-06-01&sig=x",
            ("teams", "Teams"),
        ),
        ("mailtos://me:secret@example.com?to=a@example.com,b@example.com", ("mail", "a@example.com, b@example.com")),
    ],
)
def test_receiver_description_omits_credentials(url, expected):
    assert parse_receiver_url(url) == expected
