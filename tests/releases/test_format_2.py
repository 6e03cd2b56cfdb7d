"""A database that commit ae6715c wrote upgrades without loss."""

import fcntl
import hashlib
import json
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from portal.utils import exactjson
from tests.factories import make_figure
from tests.releases.comparison import drop_new_members
from tests.releases.record_format_2 import (
    ENVIRONMENT,
    ERASED_TEXT,
    OUTPUT_DIRECTORY,
    PROVIDER_PORT,
    RECEIVER_PORT,
    sign_in_with_sso,
)
from tests.support.oidc_provider import OIDCProvider
from tests.support.processes import Node, wait_until
from tests.support.proofs import run_check_command
from tests.support.receivers import WebhookReceiver

RECORDED = json.loads((OUTPUT_DIRECTORY / "expected.json").read_text())
KEYS, IDS = RECORDED["keys"], RECORDED["ids"]
FEED = exactjson.decode(RECORDED["feed"].encode())


@pytest.fixture(scope="module")
def lock_recorded_ports():
    """The backup stores PROVIDER_PORT and RECEIVER_PORT, so concurrent test runs must serve it one at a time."""
    with Path(tempfile.gettempdir(), f"figure-portal-format-2-{os.getuid()}.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


@contextmanager
def serve_backup(directory, postgres):
    with Node(directory, DATABASE_URL=postgres.create_database(), **ENVIRONMENT) as node:
        node.run_checked("restore", OUTPUT_DIRECTORY / "portal.dump")
        node.start("--workers", 1).wait_until_sealed()
        yield node


@pytest.fixture(scope="module")
def read_only_node(tmp_path_factory, postgres, lock_recorded_ports):
    """Yield the node that is shared by the tests that store no figure and change no registry."""
    with serve_backup(tmp_path_factory.mktemp("restored"), postgres) as node:
        yield node


@pytest.fixture(scope="module")
def writable_node(tmp_path_factory, postgres, lock_recorded_ports):
    with serve_backup(tmp_path_factory.mktemp("writable"), postgres) as node:
        yield node


@pytest.fixture
def auditor(read_only_node):
    return read_only_node.make_api_client(KEYS["auditor"])


@pytest.mark.parametrize("path", RECORDED["reads"])
def test_read_is_unchanged(auditor, path):
    expected = exactjson.decode(RECORDED["reads"][path].encode())
    assert drop_new_members(expected, exactjson.decode(auditor.get(path).content)) == expected


def test_payloads_are_unchanged(auditor):
    payloads = {id: auditor.get(f"submissions/{id}/payload").content for id in RECORDED["payload_digests"]}
    assert {id: hashlib.sha256(payload).hexdigest() for id, payload in payloads.items()} == RECORDED["payload_digests"]


def test_each_kind_of_submission_has_a_page(read_only_node):
    admin_client = read_only_node.make_admin_client("auditor", RECORDED["passwords"]["auditor"])
    assert {admin_client.get(f"/admin/submissions/{id}/").status_code for id in IDS.values()} == {200}


@pytest.mark.parametrize("retry", RECORDED["retries"], ids=lambda retry: retry["key"])
def test_retry_replays_the_same_bytes(read_only_node, retry):
    headers = {"Idempotency-Key": retry["key"], "X-Request-ID": "recorded"}
    response = read_only_node.make_api_client(KEYS[retry["by"]]).post(
        retry["path"], content=retry["body"], headers=headers
    )
    assert response.status_code == retry["status"]
    assert response.text == retry["answer"]
    assert response.headers["Idempotent-Replayed"] == "true"


@pytest.mark.parametrize("name", KEYS)
def test_api_key_works(read_only_node, name):
    assert read_only_node.make_api_client(KEYS[name]).get("registry").status_code == 200


@pytest.mark.parametrize("name", RECORDED["passwords"])
def test_password_works(read_only_node, name):
    assert read_only_node.make_admin_client(name, RECORDED["passwords"][name]).get("/admin/").status_code == 200


@pytest.mark.parametrize("name", RECORDED["sessions"])
def test_unexpired_session_works(writable_node, name):
    session_id = RECORDED["sessions"][name]
    # A sign-in deletes expired sessions, so no other test signs in to this node.
    writable_node.query("UPDATE django_session SET expire_date = now() + interval '1 hour' RETURNING 1")
    assert (
        f"<strong>{name}</strong>" in httpx.get(f"{writable_node.url}/admin/", cookies={"sessionid": session_id}).text
    )


@pytest.mark.parametrize("name", ["newcomer", "linked"])
def test_linked_identity_signs_in_as_its_person(read_only_node, name):
    with OIDCProvider(PROVIDER_PORT) as provider:
        assert f"<strong>{name}</strong>" in sign_in_with_sso(read_only_node, provider, name).get("/admin/").text


def test_unlinked_identity_stays_unlinked(read_only_node):
    assert read_only_node.query("SELECT name FROM portal_identity WHERE person_id IS NULL") == [("author",)]


def test_erased_submission_stays_erased(auditor):
    assert auditor.get(f"submissions/{IDS['erased']}/payload").status_code == 410
    assert ERASED_TEXT not in auditor.get("feed").text


def test_feed_starts_with_the_recorded_entries(auditor):
    entries = exactjson.decode(auditor.get("feed").content)["results"]
    assert drop_new_members(FEED["results"], entries[: len(FEED["results"])]) == FEED["results"]


def test_feed_cursor_resumes_at_the_row_that_was_unsealed(auditor):
    entry = auditor.get("feed", params={"after": FEED["cursor"]}).json()["results"][0]
    assert entry["index"] == len(FEED["results"])
    assert entry["data"]["id"] == IDS["unsealed"]


def test_verifier_key_is_unchanged(auditor):
    assert auditor.get("log/key").text == RECORDED["log_key"]


@pytest.mark.parametrize("id", RECORDED["receipts"], ids=["current", "retracted", "erasure requested"])
def test_old_and_new_receipts_prove_the_same_leaf(auditor, tmp_path, id):
    old_receipt, new_receipt = RECORDED["receipts"][id].encode(), auditor.get(f"submissions/{id}/receipt").content
    assert id in run_check_command("verify_receipt", old_receipt, RECORDED["log_key"], tmp_path)
    assert id in run_check_command("verify_receipt", new_receipt, RECORDED["log_key"], tmp_path)
    assert old_receipt.splitlines()[:3] == new_receipt.splitlines()[:3]  # the format, the leaf and its index


def test_recorded_evidence_pack_verifies(tmp_path):
    pack = (OUTPUT_DIRECTORY / "evidence.zip").read_bytes()
    assert "with 1 erased" in run_check_command("verify_evidence", pack, RECORDED["log_key"], tmp_path)


def test_new_evidence_pack_verifies(auditor, tmp_path):
    pack = auditor.get("evidence").content
    assert "with 1 erased" in run_check_command("verify_evidence", pack, RECORDED["log_key"], tmp_path)


@pytest.mark.parametrize("digest", RECORDED["digests"], ids=["figures", "erasure", "registries"])
def test_recorded_seal_verifies(read_only_node, digest):
    result = read_only_node.run("verify", "--seal", digest)
    assert result.returncode == 0, result.stdout + result.stderr


def test_new_attempt_supersedes_a_recorded_one(writable_node):
    router = writable_node.make_api_client(KEYS["router"])
    decision = router.post("figures", content=exactjson.encode(make_figure(reference="fixed"))).json()
    assert router.get(f"submissions/{IDS['fixed']}").json()["superseded_by"] == decision["id"]


def test_scheduled_change_warns_senders(writable_node):
    decision = (
        writable_node.make_api_client(KEYS["router"]).post("figures", content=exactjson.encode(make_figure())).json()
    )
    assert "will_be_rejected" in [note["code"] for note in decision["notes"]]


def test_subscription_delivers_with_its_recorded_secret(writable_node):
    with WebhookReceiver(port=RECEIVER_PORT) as receiver:
        proposal = {"revision": 3, "reason": "After the upgrade.", "labels": [{"id": "later"}]}
        writable_node.make_api_client(KEYS["author"]).post("changes", json=proposal).raise_for_status()
        event = wait_until(lambda: receiver.received)[0].verify_signature(RECORDED["webhook_secret"])
    assert event["type"] == "change.proposed"
    assert event["data"]["reason"] == "After the upgrade."


def test_pending_erasure_completes_and_history_verifies(writable_node):
    path = f"submissions/{IDS['erasure requested']}/erase"
    assert writable_node.make_api_client(KEYS["auditor"]).post(path, json={"reason": "A test."}).status_code == 200
    writable_node.wait_until_sealed()
    assert writable_node.run_checked("verify").startswith("2 submissions were erased")
