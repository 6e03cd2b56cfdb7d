"""Notifications end to end, with real server processes and the `subscribe` command."""

import subprocess
import sys

from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.processes import PROJECT_ROOT, wait_until
from tests.support.receivers import WEBHOOK_RESPONSE_BODY, WEBHOOK_URL_TOKEN


def test_delivery_survives_crash_and_leaks_no_secret_to_log_or_dump(node, receiver, mailbox, find_program):
    key = node.run_checked("create_service", "router")
    assert "Did you mean" in node.run("subscribe", receiver.url, "--service", "ruoter").stderr
    assert "Did you mean" in node.run("subscribe", receiver.url, "--event", "change.publish").stderr
    secret = node.run_checked("subscribe", receiver.url, "--service", "router", "--event", "rejections.started")
    node.run_checked("subscribe", mailbox.url, "--service", "router")
    receiver.status = 500
    node.environment["FIGURE_PORTAL_LOG_LEVEL"] = "debug"
    api_client = node.start("--workers", 1).make_api_client(key)
    api_client.post("figures", content=exactjson.encode(make_figure(basis__method="unknown")))
    wait_until(lambda: receiver.received and mailbox.received)
    receiver.status = 200
    receiver.responses_enabled.clear()
    wait_until(lambda: len(receiver.received) == 2)
    node.kill()
    receiver.responses_enabled.set()
    node.start("--workers", 1)
    wait_until(lambda: node.query("SELECT DISTINCT state FROM portal_delivery") == [("delivered",)])

    assert len({request.headers["webhook-id"] for request in receiver.received}) == 1
    assert receiver.received[2].verify_signature(secret)["data"]["url"].startswith(f"{node.url}/admin/submissions/")
    assert [mail["Subject"] for _, mail in mailbox.received] == ["Rejections have started: router"]
    dump = subprocess.check_output([find_program("pg_dump"), node.environment["DATABASE_URL"]], text=True)
    assert receiver.address in dump
    dump_and_log = dump + node.read_log()
    assert WEBHOOK_URL_TOKEN not in dump_and_log
    assert secret.removeprefix("whsec_") not in dump_and_log
    assert WEBHOOK_RESPONSE_BODY.decode() not in dump_and_log


def test_node_with_invalid_seal_key_publishes_sealing_behind(node, receiver):
    node.run_checked("create_service", "router")
    node.run_checked("seal")
    secret = node.run_checked("subscribe", receiver.url)
    node.query("UPDATE portal_unsealed SET queued_at = now() - interval '2 minutes' RETURNING id")
    node.environment["FIGURE_PORTAL_SEAL_KEY"] = "a different key"
    node.start("--workers", 1)
    assert wait_until(lambda: receiver.received)[0].verify_signature(secret)["type"] == "sealing.behind"


def test_backend_libraries_are_not_imported_at_startup(node):
    script = (
        "import django, sys; django.setup(); import portal.urls; "
        "print({'apprise', 'standardwebhooks'} & {*sys.modules})"
    )
    environment = node.environment | {"DJANGO_SETTINGS_MODULE": "portal.settings"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=PROJECT_ROOT, text=True)
    assert output == "set()\n"
