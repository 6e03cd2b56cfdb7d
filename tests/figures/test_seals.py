"""Sealing, and the findings of `verify_history` on an altered database."""

from datetime import timedelta
from functools import partial

import pytest

from figures import jobs
from figures.indexing import process_index_queue
from figures.integrity import seals
from figures.integrity.digests import VOID_LEAF_HASH, read_seal_contents
from figures.integrity.log import get_log_size
from figures.integrity.seals import SealKeyMismatchError, get_latest_seal, get_sealed_models, seal_pending_rows
from figures.integrity.tree import MerkleTree
from figures.integrity.verification import verify_history
from figures.models import IndexQueueItem, LogSegment, Seal, Submission
from portal import clock
from portal.models import SealQueueItem
from tests.factories import make_figure
from tests.support.databases import execute_sql, execute_without_triggers
from tests.support.proofs import erase_submission

ALTERED_VALUE_SQL_BY_COLUMN = {
    "id": "gen_random_uuid()",
    "received_at": "received_at + '1 microsecond'",
    "service_id": "service_id + 1",
    "revision_id": "1",
    "profile_id": "gen_random_uuid()",
    "reference": "NULL",
    "payload": "payload || ' '",
    "decision": "'{}'",
    "packed_decision": "set_byte(packed_decision, 40, get_byte(packed_decision, 40) # 1)",
}


@pytest.fixture
def sealed_ids(actors):
    """Return the ids of three indexed submissions of one claim, each under its own seal."""
    actors.publish(labels=[{"id": "new"}])
    ids = []
    for _ in range(3):
        ids.append(actors.router.send(make_figure(reference="rec"))["id"])
        seal_pending_rows()
    process_index_queue()
    return ids


def get_findings(expected_digest=None):
    return "\n".join(verify_history(expected_digest))


def test_history_verifies_with_unsealed_rows(actors, sealed_ids):
    actors.router.send(make_figure())
    assert get_findings(get_latest_seal().digest) == ""


def test_history_verifies_after_queue_is_sealed(actors, sealed_ids):
    actors.router.send(make_figure())
    seal_pending_rows()
    assert get_findings() == ""
    assert not SealQueueItem.objects.exists()


def test_every_history_table_is_sealed(actors, sealed_ids):
    actors.router.post("retractions", {"ids": sealed_ids, "reason": "A test."})
    erase_submission(actors, sealed_ids[0])
    seal_pending_rows()
    assert {seal.table for seal in Seal.objects.all()} == {model._meta.db_table for model in get_sealed_models()}


@pytest.mark.parametrize("column", [field.column for field in Submission._meta.fields])
def test_verify_reports_row_with_altered_column(sealed_ids, column):
    value_sql = ALTERED_VALUE_SQL_BY_COLUMN[column]
    execute_without_triggers(f"UPDATE figures_submission SET {column} = {value_sql} WHERE id = '{sealed_ids[1]}'")
    report = get_findings()
    assert sealed_ids[1] in report
    assert sealed_ids[0] not in report


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("DELETE FROM figures_submission WHERE id = '{}'", "row {} removed"),
        (
            "INSERT INTO figures_submission SELECT (jsonb_populate_record(s, "
            "jsonb_build_object('id', gen_random_uuid()))).* FROM figures_submission s WHERE id = '{}'",
            "not sealed or queued",
        ),
        ("UPDATE figures_profile SET outcome = 'blocked'", "figures_profile: something was altered"),
        ("UPDATE registry_revision SET reason = 'x'", "registry_revision: something was altered"),
        ("UPDATE registry_review SET reviewer = 'x'", "registry_review: something was altered"),
        ("DELETE FROM portal_auditevent WHERE action = 'key.issued'", "portal_auditevent: 6 rows"),
        ("DELETE FROM figures_seal WHERE number = 2", "Seals 2 to 2 were removed"),
        ("UPDATE figures_segment SET start = start + 1", "indexes don't follow the seals"),
        ("UPDATE figures_segment SET last_id = first_id", "indexes don't follow the seals"),
        ("UPDATE figures_treehead SET root = sha256(root)", "tree was altered"),
        ("UPDATE figures_tilerun SET hashes = sha256(hashes)", "tree was altered"),
        ("UPDATE figures_standing SET status = 'current' WHERE id = '{}'", "standing of row {} differs"),
        ("DELETE FROM figures_standing WHERE id = '{}'", "standing of row {} differs"),
        ("DELETE FROM figures_postinglist WHERE '{}' = ANY (ids)", "{} differs from a replay"),
        ("UPDATE figures_postinglist SET ids = ids || ids WHERE '{}' = ANY (ids)", "{} differs from a replay"),
        ("UPDATE figures_postinglist SET last_id = group_id WHERE '{}' = ANY (ids)", "{} differs from a replay"),
        (
            "INSERT INTO figures_postinglist (group_id, status, first_id, last_id, ids) "
            "SELECT group_id, 'current', id, id, '{{}}' FROM figures_standing WHERE id = '{}'",
            "standing of row {} differs",
        ),
        ("UPDATE figures_claim SET passed = '{}'", "standing of row {} differs"),
        ("DELETE FROM figures_claim", "differs from a replay"),
        ("DELETE FROM figures_seal", "not sealed or queued"),
        (
            "INSERT INTO figures_seal SELECT (jsonb_populate_record(s, "
            "jsonb_build_object('number', 0, 'digest', 'x'))).* FROM figures_seal s WHERE number = 1",
            "Seal 0 was altered or inserted",
        ),
        ("UPDATE figures_seal SET columns = '{{NULL}}' WHERE number = 2", "Seal 2 was altered"),
        ("UPDATE registry_change SET reason = 'x'", "published as revision 2 differs"),
        ("UPDATE figures_rollup SET first_at = now() - interval '1 day'", "differ from a recount"),
        ("UPDATE figures_seal SET sealed_at = now() WHERE number = 2", "Seal 2 was altered"),
        ("UPDATE figures_seal SET row_ids = '{{}}' WHERE number = 2", "Seal 2 has an invalid"),
        ("UPDATE figures_seal SET row_ids = row_ids || row_ids[1] WHERE number = 2", "Seal 2 has an invalid"),
        ("UPDATE figures_seal SET row_ids = ARRAY[row_ids, row_ids]", "Seal 2 has an invalid"),
        ("UPDATE figures_seal SET row_ids = ARRAY[row_ids], rows_digest = ''", "Seal 2 was altered"),
        ('UPDATE figures_seal SET "table" = \'x"; --\' WHERE number = 2', "Seal 2 was altered"),
        ("UPDATE registry_method SET proven_capable = true WHERE id = 'linear-burn-v1'", "live method linear-burn-v1"),
        ("DELETE FROM registry_label WHERE id = 'new'", "live label new"),
        ("UPDATE figures_rollup SET count = count + 1 WHERE grain = 'day'", "differ from a recount"),
    ],
)
def test_verify_reports_tampering(sealed_ids, statement, expected):
    execute_without_triggers(statement.format(sealed_ids[1]))
    assert expected.format(sealed_ids[1]) in get_findings()


def test_corrupt_block_fails_every_read_and_verification(actors):
    send = partial(actors.router.post, "figures/batch", [make_figure()] * 3, idempotency_key="k")
    first_id, second_id, _ = (decision["id"] for decision in send().body["results"])
    seal_pending_rows()
    execute_without_triggers(f"UPDATE figures_submission SET packed_decision = '\\x00' WHERE id = '{first_id}'")
    responses = [actors.router.get(path) for path in ("feed", "submissions", f"submissions/{second_id}")]
    responses.append(send())
    assert {response.status_code for response in responses} == {409}
    assert {response.body["code"] for response in responses} == {"history_altered"}
    assert actors.auditor.admin_client.get("/admin/submissions/").status_code == 409
    assert f"altered in row {second_id}" in get_findings()


@pytest.mark.parametrize("index", [0, 1, 63, 64, 69])
def test_seal_covers_each_row_of_batch(actors, index):
    id = actors.router.post("figures/batch", [make_figure()] * 70).body["results"][index]["id"]
    seal_pending_rows()
    execute_without_triggers(f"UPDATE figures_submission SET payload = payload || ' ' WHERE id = '{id}'")
    assert "something was altered in 70 rows" in get_findings()
    execute_without_triggers(f"DELETE FROM figures_submission WHERE id = '{id}'")
    assert f"row {id} removed" in get_findings()


def test_row_deleted_before_sealing_voids_leaves_of_its_seal(actors):
    _, id, _ = (decision["id"] for decision in actors.router.post("figures/batch", [make_figure()] * 3).body["results"])
    execute_without_triggers(f"DELETE FROM figures_submission WHERE id = '{id}'")
    seal_pending_rows()
    size = get_log_size()
    seal = Seal.objects.get(table="figures_submission")
    assert MerkleTree(size).get_leaf_hashes(LogSegment.objects.get(seal=seal).start, size)[:3] == [VOID_LEAF_HASH] * 3


def test_consistent_truncation_is_detected_only_with_expected_digest(sealed_ids):
    last_seal = get_latest_seal()
    execute_without_triggers(f"DELETE FROM figures_submission WHERE id = '{sealed_ids[2]}'")
    execute_without_triggers(f"DELETE FROM figures_seal WHERE number = {last_seal.number}")
    execute_without_triggers(f"DELETE FROM figures_segment WHERE seal_id = {last_seal.number}")
    assert "the seals cover only" in get_findings()
    execute_without_triggers("DELETE FROM figures_treehead; DELETE FROM figures_tilerun")
    execute_without_triggers("TRUNCATE figures_rollup, figures_standing, figures_claim, figures_postinglist")
    execute_sql("INSERT INTO figures_unranked (size, first_ids, last_ids) VALUES (2, %s, %s)", [sealed_ids[:2]] * 2)
    process_index_queue()
    assert get_findings() == ""
    assert "truncated" in get_findings(last_seal.digest)


def test_late_commit_is_sealed_and_verifies(actors, sealed_ids):
    with clock.freeze_time(clock.now() - timedelta(hours=1)):
        late_id = actors.router.send(make_figure())["id"]
    seal_pending_rows()
    assert list(map(str, get_latest_seal().row_ids)) == [late_id]
    assert get_findings() == ""


def test_added_column_is_covered_only_by_new_seals(actors, sealed_ids):
    execute_without_triggers("ALTER TABLE figures_submission ADD origin text DEFAULT 'api'")
    new_id = actors.router.send(make_figure())["id"]
    seal_pending_rows()
    assert get_findings() == ""
    execute_without_triggers("UPDATE figures_submission SET origin = 'other'")
    assert get_findings() == f"figures_submission: something was altered in row {new_id} ({get_latest_seal()})."


def test_digests_do_not_depend_on_session_settings(sealed_ids):
    execute_sql("SET timezone = 'Asia/Tokyo'; SET bytea_output = escape")
    assert all(read_seal_contents(seal).digest == seal.rows_digest for seal in Seal.objects.all())


@pytest.mark.parametrize("operation", [seal_pending_rows, get_findings], ids=["seal", "verify"])
def test_wrong_seal_key_raises_and_leaves_rows_queued(actors, sealed_ids, settings, operation):
    settings.SEAL_KEY = "another"
    actors.router.send(make_figure())
    with pytest.raises(SealKeyMismatchError):
        operation()
    assert SealQueueItem.objects.exists()


def test_indexing_works_with_wrong_seal_key(actors, sealed_ids, settings):
    settings.SEAL_KEY = "another"
    actors.router.send(make_figure())
    jobs.run_indexing()
    assert not IndexQueueItem.objects.exists()


def test_long_queue_is_sealed_in_batches(actors, monkeypatch):
    monkeypatch.setattr(seals, "MAX_SEAL_BATCH_ROWS", 4)
    for _ in range(5):
        actors.router.post("figures/batch", [make_figure()] * 3)
    seal_pending_rows()
    row_counts = Seal.objects.filter(table="figures_submission").values_list("row_count", flat=True)
    assert sum(row_counts) == 15
    assert max(row_counts) == 6
    assert get_findings() == ""
