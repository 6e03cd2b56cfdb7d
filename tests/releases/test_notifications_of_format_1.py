"""Notifications on a database that was upgraded from storage format 1."""

from tests.support.processes import wait_until
from tests.support.receivers import WebhookReceiver


def test_upgrade_publishes_no_events_for_existing_history(upgraded_node, recorded_release):
    with WebhookReceiver() as receiver:
        secret = upgraded_node.run_checked("subscribe", receiver.url)
        api_client = upgraded_node.make_api_client(upgraded_node.run_checked("create_service", "new-service"))
        decision = api_client.post("figures", content=b"{", headers={"Content-Type": "application/json"}).json()
        message = wait_until(lambda: receiver.received)[0].verify_signature(secret)
    assert message["data"]["sample"] == decision["id"]
    assert upgraded_node.query("SELECT data->>'service' FROM portal_delivery") == [("new-service",)]
