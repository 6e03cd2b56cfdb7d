import pytest

from portal.audit.services import OPERATOR_ACTOR
from portal.notifications.services import create_subscription
from tests.support.receivers import SMTPReceiver, WebhookReceiver


@pytest.fixture
def receiver():
    with WebhookReceiver() as receiver:
        yield receiver


@pytest.fixture
def mailbox():
    with SMTPReceiver().serve() as mailbox:
        yield mailbox


@pytest.fixture
def subscribe(db, receiver):
    """Return a factory of subscriptions. Each has its plaintext signing secret in the extra attribute `secret`."""

    def make_subscription(url=receiver.url, *events, service=None):
        subscription, secret = create_subscription(
            url,
            events=events,
            service=service and service.account,
            portal_url="http://testserver",
            actor=OPERATOR_ACTOR,
        )
        subscription.secret = secret
        return subscription

    return make_subscription
