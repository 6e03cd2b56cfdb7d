"""The admin pages of subscriptions and deliveries."""

from datetime import timedelta

import pytest

from portal import clock
from portal.models import AuditEvent, Delivery, Subscription
from portal.notifications.delivery import deliver_notifications
from tests.support.forms import extract_secret, parse_forms, parse_last_form
from tests.support.receivers import WEBHOOK_RESPONSE_BODY, WEBHOOK_URL_TOKEN

LIST_URL = "/admin/portal/subscription/"
ADD_URL = f"{LIST_URL}add/"


@pytest.fixture
def client(actors):
    return actors.admin.admin_client


def get_change_url(subscription):
    return f"{LIST_URL}{subscription.pk}/change/"


def click_button(client, subscription, name):
    """Submit the button called `name` on the subscription's deliveries page."""
    forms = parse_forms(client.get(subscription.deliveries_url))
    form, button = next((form, button) for form in forms for button in form.buttons if button.get("name") == name)
    return form.send(client, button, follow=True)


def test_add_form_rejects_unsupported_url_scheme(client):
    response = parse_last_form(client.get(ADD_URL)).send(client, url="ftp://example.com")
    assert "must start with" in response.text


def test_add_form_rejects_service_with_only_unscoped_events(actors, client, receiver):
    form = parse_last_form(client.get(ADD_URL))
    response = form.send(client, url=receiver.url, service=actors.router.account.pk, events=["sealing.behind"])
    assert "for one service must include at least one of" in response.text


def test_failing_webhook_is_reported_without_secrets_and_recovers_on_retry(actors, client, receiver):
    receiver.status = 503
    form = parse_last_form(client.get(ADD_URL))
    secret = extract_secret(form.send(client, url=receiver.url, note="Pager", follow=True))
    subscription = Subscription.objects.get()

    click_button(client, subscription, "test")
    for minutes in range(3):
        assert "keep failing" not in client.get("/admin/").text
        with clock.freeze_time(clock.now() + timedelta(minutes=minutes)):
            deliver_notifications()
    dashboard = actors.auditor.admin_client.get("/admin/").text
    assert "(Pager) keep failing. The receiver responded with status 503." in dashboard
    for url in (LIST_URL, get_change_url(subscription), subscription.deliveries_url, "/admin/audit/"):
        html = client.get(url).text
        assert receiver.address in html
        assert WEBHOOK_URL_TOKEN not in html
        assert secret not in html
        assert WEBHOOK_RESPONSE_BODY.decode() not in html

    receiver.status = 200
    new_secret = extract_secret(click_button(client, subscription, "rotate"))
    click_button(client, subscription, "again")
    deliver_notifications()
    assert receiver.received[0].verify_signature(secret) == receiver.received[-1].verify_signature(new_secret)
    assert Delivery.objects.get().state == "delivered"
    assert "keep failing" not in client.get("/admin/").text
    audit_events = AuditEvent.objects.filter(target=str(subscription), actor="admin").order_by("id")
    assert [event.action for event in audit_events] == [
        "subscription.created",
        "subscription.tested",
        "subscription.secret_rotated",
        "subscription.sent_again",
    ]


def test_stale_form_saves_only_edited_fields(client, subscribe, mailbox):
    subscription = subscribe()
    first_form, stale_form, conflicting_form = (
        parse_last_form(client.get(get_change_url(subscription))) for _ in range(3)
    )
    first_form.send(client, note="Pager", events=["change.proposed"])
    stale_form.send(client, new_url=mailbox.url)
    assert "It is now: Pager" in conflicting_form.send(client, note="Inbox").text
    subscription.refresh_from_db()
    assert subscription.note == "Pager"
    assert subscription.events == ["change.proposed"]
    assert subscription.channel == "mail"


@pytest.mark.parametrize("actor_name", ["author", "auditor"])
def test_subscription_pages_return_403_without_admin_role(actors, subscribe, actor_name):
    subscription = subscribe()
    client = getattr(actors, actor_name).admin_client
    urls = [LIST_URL, ADD_URL, get_change_url(subscription), subscription.deliveries_url]
    assert {url: client.get(url).status_code for url in urls} == dict.fromkeys(urls, 403)


def test_invalid_cursor_returns_400(client, subscribe):
    assert client.get(subscribe().deliveries_url, {"before": "x"}).status_code == 400


def test_retry_with_invalid_delivery_id_queues_nothing(client, subscribe):
    form = parse_last_form(client.get(subscribe().deliveries_url))
    assert form.send(client, again="x", follow=True).status_code == 200
    assert not Delivery.objects.exists()
