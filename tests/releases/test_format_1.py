"""A database that commit 3b8d857 wrote upgrades without loss."""

import hashlib
import subprocess

import pytest

from figures.storage import pack_decisions
from portal.db.programs import get_program_path
from portal.utils import exactjson
from tests.factories import make_figure
from tests.releases.comparison import drop_new_members
from tests.releases.conftest import FORMAT_1_DIRECTORY
from tests.support.processes import SHARED_KEY_SETTINGS


def test_reads_are_unchanged(upgraded_node, recorded_release):
    auditor = upgraded_node.make_api_client(recorded_release["keys"]["auditor"])
    for path, text in recorded_release["reads"].items():
        expected, actual = exactjson.decode(text.encode()), exactjson.decode(auditor.get(path).content)
        assert drop_new_members(expected, actual) == expected, path


def test_each_submission_has_unchanged_payload_and_page(upgraded_node, recorded_release):
    auditor = upgraded_node.make_api_client(recorded_release["keys"]["auditor"])
    admin_client = upgraded_node.make_admin_client("auditor", recorded_release["passwords"]["auditor"])
    for id, digest in recorded_release["payload_digests"].items():
        assert hashlib.sha256(auditor.get(f"submissions/{id}/payload").content).hexdigest() == digest
        assert admin_client.get(f"/admin/submissions/{id}/").status_code == 200


def test_retries_replay_recorded_responses(upgraded_node, recorded_release):
    for retry in recorded_release["retries"]:
        sender = upgraded_node.make_api_client(recorded_release["keys"][retry["by"]])
        response = sender.post(retry["path"], content=retry["body"], headers={"Idempotency-Key": retry["key"]})
        assert response.status_code == retry["status"]
        assert response.text == retry["answer"]
        assert response.headers["Idempotent-Replayed"] == "true"


def test_only_active_api_keys_work(upgraded_node, recorded_release):
    statuses = {
        name: upgraded_node.make_api_client(key).get("registry").status_code
        for name, key in recorded_release["keys"].items()
    }
    assert statuses == {name: 401 if name in ("gone", "retired") else 200 for name in recorded_release["keys"]}


def test_passwords_of_active_people_work(upgraded_node, recorded_release):
    for name in recorded_release["passwords"].keys() - {"gone"}:
        admin_client = upgraded_node.make_admin_client(name, recorded_release["passwords"][name])
        assert admin_client.get("/admin/").status_code == 200, name


def test_recorded_seals_verify_after_new_revision_and_figure(upgraded_node, recorded_release):
    reviewer = upgraded_node.make_api_client(recorded_release["keys"]["reviewer"])
    open_change = reviewer.get("changes?state=open").json()["results"][0]
    assert reviewer.post(f"changes/{open_change['id']}/approve", json={"version": 1}).json()["published_revision"] == 5
    router = upgraded_node.make_api_client(recorded_release["keys"]["router"])
    assert router.post("figures", content=exactjson.encode(make_figure())).json()["revision"] == 5
    upgraded_node.wait_until_sealed()
    for digest in recorded_release["digests"]:
        assert "whole" in upgraded_node.run_checked("verify", "--seal", digest)


@pytest.mark.empty_database
def test_upgraded_schema_equals_new_schema(upgraded_node, node, postgres):
    """The schemas differ if a released migration was edited."""

    def dump_schema(url):
        dump = subprocess.run(
            [get_program_path("pg_dump"), "--schema-only", url], capture_output=True, text=True, check=True
        )
        return [line for line in dump.stdout.splitlines() if not line.startswith("\\")]

    # A restore rewrites some expressions, so the new database is also backed up and restored.
    node.run_checked("migrate")
    node.run_checked("backup", "new.dump")
    node.environment["DATABASE_URL"] = postgres.create_database()
    node.run_checked("restore", "new.dump")
    assert dump_schema(node.environment["DATABASE_URL"]) == dump_schema(upgraded_node.environment["DATABASE_URL"])


def test_quoted_idempotency_key_replays_without_quotes(upgraded_node, recorded_release):
    [retry] = [request for request in recorded_release["retries"] if request["key"] == '"quoted"']
    sender = upgraded_node.make_api_client(recorded_release["keys"][retry["by"]])
    assert sender.post("figures", content=retry["body"], headers={"Idempotency-Key": "quoted"}).text == retry["answer"]


@pytest.mark.parametrize(("is_erased", "is_empty"), [(False, False), (True, False), (False, True)])
@pytest.mark.empty_database
def test_block_added_to_format_1_row_fails_verification(node, postgres, recorded_release, is_erased, is_empty):
    node.environment |= {"DATABASE_URL": postgres.create_database(), **SHARED_KEY_SETTINGS}
    node.run_checked("restore", FORMAT_1_DIRECTORY / "portal.dump")
    [(id,)] = node.query(
        "SELECT row_ids[1] FROM figures_seal WHERE \"table\" = 'figures_submission' AND row_count > 1 LIMIT 1"
    )
    if is_erased:
        for key in (
            recorded_release["keys"]["auditor"],
            node.run_checked("create_user", "second", "--role", "admin", "--token"),
        ):
            with node.start("--workers", 1).make_api_client(key) as client:
                client.post(f"submissions/{id}/erase", json={"reason": "A test."}).raise_for_status()
            node.stop()
    with node.connect_database() as database:
        database.execute("SET session_replication_role = replica")
        database.execute("DELETE FROM figures_treehead; DELETE FROM figures_tilerun")  # the state after an upgrade
        block = b"" if is_empty else pack_decisions([b"\n", b"{}\n"])[0]
        database.execute("UPDATE figures_submission SET packed_decision = %s WHERE id = %s", [block, id])
    assert "figures_submission: something was altered" in node.run("verify").stdout
