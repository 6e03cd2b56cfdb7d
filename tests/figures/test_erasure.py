"""Erasure: what it removes, what it preserves, and who can perform it."""

import io
from datetime import timedelta
from functools import partial
from uuid import UUID

import pytest
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction

from figures.indexing import process_index_queue
from figures.integrity.evidence import download_evidence_pack
from figures.integrity.formats import InclusionProof, VerifierKey, to_base64
from figures.integrity.log import get_log_index
from figures.integrity.merkle import ProofError, hash_leaf
from figures.integrity.packs import ENTRIES_FILENAME, format_erased_line, get_erasure_filename, verify_evidence_pack
from figures.integrity.receipts import get_latest_checkpoint
from figures.integrity.seals import seal_and_backfill, seal_pending_rows
from figures.integrity.verification import verify_history
from figures.models import Erasure, ErasureRequest, Submission, SubmissionGroup
from figures.selectors import submissions
from figures.storage import MAX_SHARED_DECISION_BYTES, unpack_block
from portal import clock
from portal.models import Person
from tests.factories import FAILING_GUARD, make_figure, make_padded_guard
from tests.support.databases import execute_sql, execute_without_triggers
from tests.support.gateway import run_concurrently
from tests.support.proofs import (
    build_zip,
    erase_submission,
    extract_zip_files,
    fetch_log_key,
    read_response_content,
    run_check_command,
)

SECRET = "hunter2"
ERASE_BODY = {"reason": "A test."}
PAYLOADS_WITH_SECRET = {
    "accepted": make_figure(reference=SECRET, basis__evidence_ref=f"https://example.com/{SECRET}"),
    "blocked": make_figure(guards=[FAILING_GUARD | {"reason": SECRET}]),
    "unknown ids": make_figure(verdict=SECRET, basis__method=SECRET, baseline__kind=SECRET, approximations=[SECRET]),
    "wrong sentence": make_figure(baseline__desc=SECRET),
    "unknown field": make_figure(**{SECRET: 1}),
    "not JSON": f"{{{SECRET}".encode(),
}


def dump_database():
    """Return every table row, the planner statistics, and the payloads and decompressed blocks, as one string."""
    tables = connection.introspection.table_names()
    rows = execute_sql(" UNION ALL ".join(f"SELECT t::text FROM {name} t" for name in tables))
    samples = execute_sql("SELECT t::text FROM pg_stats t WHERE schemaname = current_schema")
    binary_columns = Submission.objects.values_list("payload", "packed_decision")
    return repr([rows, samples, [(payload, unpack_block(block)) for payload, block in binary_columns]])


def get_findings():
    process_index_queue()
    return "\n".join(verify_history())


def fetch_verified_leaf(client, submission_id):
    receipt = read_response_content(client.get(f"submissions/{submission_id}/receipt"))
    return InclusionProof.parse_and_verify(receipt, VerifierKey.parse(fetch_log_key(client))).leaf


@pytest.fixture
def erased_ids(actors):
    """Store four attempts of one claim, retract the third, and erase the last three."""
    ids = [actors.router.send(make_figure(reference="rec"))["id"] for _ in range(4)]
    actors.router.post("retractions", {"ids": ids[2:3], "reason": "Wrong."})
    return [erase_submission(actors, id)["id"] for id in ids[1:]]


@pytest.fixture
def erase_path(actors):
    return f"submissions/{actors.router.send(make_figure())['id']}/erase"


@pytest.fixture
def page_path(actors):
    """Return the admin page of a submission whose erasure the admin has requested."""
    path = f"/admin/submissions/{actors.router.send(make_figure())['id']}/"
    actors.admin.admin_client.post(f"{path}erase/", {"reason": "Look at this."})
    return path


@pytest.mark.parametrize("payload", PAYLOADS_WITH_SECRET.values(), ids=PAYLOADS_WITH_SECRET)
def test_erasure_removes_secret_from_storage_and_responses(actors, payload):
    actors.router.send(make_figure())
    send = partial(actors.router.post, "figures", payload, idempotency_key="k")
    original = send()
    id = original.body["id"]
    actors.publish(labels=[{"id": "new"}])
    send()  # The retry is validated against the new revision before its idempotency key is detected as a duplicate.
    assert SECRET in dump_database()
    execute_sql("ANALYZE")
    outline = erase_submission(actors, id, f"It says {SECRET}.")

    for retry in (send(), send()):
        assert retry.status_code == original.status_code
        assert outline.items() <= retry.body.items()
    submission = actors.router.get(f"submissions/{id}").body
    assert outline.items() <= submission.items()
    assert submission["standing"] == "retracted"
    assert actors.auditor.get(f"submissions/{id}/payload").status_code == 410
    assert actors.auditor.get(f"submissions/{id}/receipt").status_code == 410
    assert get_findings() == ""
    seal_pending_rows()
    assert SECRET not in dump_database()
    pages = ["", "rejections/", "submissions/", f"submissions/{id}/", "submissions/?export=csv", "report/", "erasures/"]
    for path in ("feed", "summary", "submissions", *(f"/admin/{page}" for page in pages)):
        client = actors.auditor.admin_client if path.startswith("/") else actors.auditor
        assert SECRET.encode() not in read_response_content(client.get(path)), path
    assert actors.router.get("summary").body["totals"][outline["outcome"]] >= 1


@pytest.mark.parametrize("payload", PAYLOADS_WITH_SECRET.values(), ids=PAYLOADS_WITH_SECRET)
def test_outline_keeps_metadata_and_error_codes(actors, payload):
    decision = actors.router.send(payload)
    outline = erase_submission(actors, decision["id"])
    names = ["id", "received_at", "service", "revision", "outcome"]
    assert {name: outline[name] for name in names} == {name: decision[name] for name in names}
    assert {error["code"] for error in outline["errors"]} == {error["code"] for error in decision["errors"]}
    assert outline["erased"]["requested_by"] == "admin"
    assert outline["erased"]["by"] == "auditor"
    assert outline["figure"] is None


def test_batch_replay_returns_outline_for_erased_figure(actors):
    send = partial(
        actors.router.post,
        "figures/batch",
        [make_figure(), PAYLOADS_WITH_SECRET["unknown field"], make_figure()],
        idempotency_key="k",
    )
    expected = send().body
    expected["results"][1] = erase_submission(actors, expected["results"][1]["id"])
    assert send().body == expected


@pytest.mark.parametrize("padding", [0, MAX_SHARED_DECISION_BYTES], ids=["shared block", "one block per row"])
def test_other_rows_of_batch_keep_decisions_and_receipts(actors, tmp_path, padding):
    figures = [make_figure(reference=f"r{index}", guards=[make_padded_guard(padding)]) for index in range(130)]
    erased_indexes = [5, 0, 63, 6, 64, 129, 128]
    for index in erased_indexes:
        figures[index]["reference"] = f"{SECRET}-{index}"
    send = partial(actors.router.post, "figures/batch", figures, idempotency_key="k")
    expected = send().body["results"]
    for index in erased_indexes:
        expected[index] = erase_submission(actors, expected[index]["id"])
        assert send().body["results"] == expected
    assert SECRET not in dump_database()
    assert get_findings() == ""
    assert [
        entry["data"] for entry in actors.router.get("feed").body["results"] if entry["type"] == "decision"
    ] == expected
    for index in (1, 7, 65):
        receipt = read_response_content(actors.router.get(f"submissions/{expected[index]['id']}/receipt"))
        assert f"r{index}" in run_check_command("verify_receipt", receipt, fetch_log_key(actors.router), tmp_path)


@pytest.mark.parametrize("padding", [0, MAX_SHARED_DECISION_BYTES], ids=["shared block", "one block per row"])
def test_restoring_old_block_is_rejected_and_reported(actors, padding):
    decisions = actors.router.post("figures/batch", [make_figure(guards=[make_padded_guard(padding)])] * 3).body[
        "results"
    ]
    first_id, second_id, third_id = (decision["id"] for decision in decisions)
    erase_submission(actors, second_id)
    block_row_id = third_id if padding else first_id
    block = Submission.objects.get(id=block_row_id).packed_decision
    erase_submission(actors, third_id)
    restore_sql = f"UPDATE figures_submission SET packed_decision = '\\x{block.hex()}' WHERE id = '{block_row_id}'"
    with pytest.raises(IntegrityError, match="is refused"), transaction.atomic():
        execute_sql(restore_sql)
    execute_without_triggers(restore_sql)
    assert f"row {third_id} differs from the outline" in get_findings()


@pytest.mark.parametrize("erased_before_change", [0, 1, 2])
def test_erasure_does_not_mask_altered_row_in_same_run(actors, erased_before_change):
    *ids, altered_id = (
        decision["id"] for decision in actors.router.post("figures/batch", [make_figure()] * 3).body["results"]
    )
    seal_pending_rows()
    for id in ids[:erased_before_change]:
        erase_submission(actors, id)
    assert get_findings() == ""
    execute_without_triggers(f"UPDATE figures_submission SET payload = payload || ' ' WHERE id = '{altered_id}'")
    for id in ids[erased_before_change:]:
        erase_submission(actors, id)
    assert "figures_submission: something was altered" in get_findings()


def test_request_reason_is_not_kept_in_planner_statistics(actors):
    ids = [actors.router.send(make_figure())["id"] for _ in range(2)]
    for id in ids:
        actors.admin.post(f"submissions/{id}/erase", {"reason": f"It says {SECRET}."})
    execute_sql("ANALYZE")
    for id in ids:
        erase_submission(actors, id)
    assert SECRET not in dump_database()


def test_group_is_deleted_with_last_submission_and_can_be_recreated(actors):
    ids = []
    for days in (3, 2, 2, 0):
        with clock.freeze_time(clock.now() - timedelta(days)):
            ids.append(actors.router.send(PAYLOADS_WITH_SECRET["wrong sentence"])["id"])
            actors.router.send(make_figure(baseline__desc="Another error, which shares its coarse rollups."))
    for iteration in range(2):
        for id in ids:
            assert SECRET in dump_database()
            erase_submission(actors, id)
            assert get_findings() == ""
        assert SECRET not in dump_database()
        assert actors.router.get("summary").body["totals"]["rejected"] == 8 + iteration
        ids = [actors.router.send(PAYLOADS_WITH_SECRET["wrong sentence"])["id"]]
        assert get_findings() == ""


@pytest.mark.django_db(transaction=True)
def test_concurrent_intake_never_references_deleted_group(actors):
    send = partial(actors.router.send, PAYLOADS_WITH_SECRET["unknown field"])
    ids = [send()["id"]]
    for _ in range(4):
        _, *decisions = run_concurrently(lambda: [erase_submission(actors, id) for id in ids], send, send)  # noqa: B023
        ids = [decision["id"] for decision in decisions]
    assert not Submission.objects.exclude(group__in=SubmissionGroup.objects.all()).exists()
    assert get_findings() == ""


def test_impact_tolerates_concurrently_deleted_group(actors, monkeypatch):
    decision = actors.router.send(make_figure())
    change = actors.author.propose(methods=[{"id": decision["claimed"]["method"], "state": "retired"}]).body
    get_newest_ids = submissions.get_newest_ids_by_group

    def erase_then_get_newest_ids(*arguments):
        monkeypatch.undo()
        erase_submission(actors, decision["id"])
        return get_newest_ids(*arguments)

    monkeypatch.setattr(submissions, "get_newest_ids_by_group", erase_then_get_newest_ids)
    [group] = actors.reviewer.get(f"changes/{change['id']}/impact").body["groups"]
    assert group["samples"] == []


def test_erasure_preserves_standing_and_receipts_of_other_attempts(actors):
    ids = [actors.router.send(make_figure(reference="rec"))["id"] for _ in range(4)]
    actors.router.post("retractions", {"ids": ids[2:3], "reason": "Wrong."})
    original = actors.router.get(f"submissions/{ids[0]}").body
    original_leaf = fetch_verified_leaf(actors.router, ids[0])
    for id in ids[1:]:
        erase_submission(actors, id)
    assert actors.router.get("submissions?reference=rec").body["results"] == [original]
    assert actors.auditor.get("submissions?reference=rec&seed=1").body["results"] == [original]
    assert actors.router.get("submissions?standing=current").body["results"] == []
    assert actors.router.get(f"submissions/{ids[2]}").body["retraction"]["reason"] == "Wrong."
    assert fetch_verified_leaf(actors.router, ids[0]) == original_leaf
    assert actors.router.send(make_figure(reference="rec"))["outcome"] == "accepted"
    assert get_findings() == ""


def test_tree_rebuilt_after_erasures_has_same_checkpoint(actors, erased_ids):
    seal_pending_rows()
    checkpoint = get_latest_checkpoint()
    execute_without_triggers("DELETE FROM figures_treehead; DELETE FROM figures_tilerun")
    seal_and_backfill()
    assert get_latest_checkpoint() == checkpoint


@pytest.mark.django_db(transaction=True)
def test_verify_command_prints_erasure_count(erased_ids):
    call_command("verify", stdout=(output := io.StringIO()))
    assert "3 submissions were erased" in output.getvalue()


def test_requester_cannot_confirm_own_request(actors, erase_path):
    assert actors.admin.post(erase_path, ERASE_BODY).status_code == 202
    assert actors.admin.post(erase_path, ERASE_BODY).status_code == 202
    assert not Erasure.objects.exists()


def test_confirmation_with_blank_reason_returns_422(actors, erase_path):
    actors.admin.post(erase_path, ERASE_BODY)
    assert actors.auditor.post(erase_path, {"reason": " "}).status_code == 422
    assert not Erasure.objects.exists()


def test_request_of_deactivated_person_cannot_be_confirmed(actors, erase_path):
    assert actors.admin.post(erase_path, ERASE_BODY).status_code == 202
    Person.objects.filter(username="admin").update(is_active=False)
    assert actors.auditor.post(erase_path, ERASE_BODY).status_code == 202
    assert not Erasure.objects.exists()


def test_erasing_unknown_submission_returns_404(actors):
    assert actors.auditor.post(f"submissions/{UUID(int=0)}/erase", ERASE_BODY).status_code == 404


@pytest.mark.django_db(transaction=True)
def test_concurrent_requests_create_one_erasure(actors, erase_path):
    calls = [partial(client.post, erase_path, ERASE_BODY) for client in (actors.admin, actors.auditor)]
    assert sorted(response.status_code for response in run_concurrently(*calls)) == [200, 202]
    assert actors.admin.post(erase_path, ERASE_BODY).body == actors.auditor.post(erase_path, ERASE_BODY).body
    assert Erasure.objects.count() == 1


def test_request_reason_is_shown_only_to_erasure_roles(actors, page_path):
    assert "Look at this." in actors.auditor.admin_client.get("/admin/erasures/").text
    assert "Look at this." not in actors.author.admin_client.get(page_path).text


def test_stale_request_form_does_not_confirm(actors, page_path):
    response = actors.auditor.admin_client.post(f"{page_path}erase/", {"reason": "From a stale tab."}, follow=True)
    assert "meanwhile" in response.text
    assert not Erasure.objects.exists()


def test_second_person_declines_on_page(actors, page_path):
    assert "is dropped" in actors.auditor.admin_client.post(f"{page_path}erase/decline/", follow=True).text
    assert not ErasureRequest.objects.exists()


def test_second_person_confirms_renewed_request_on_page(actors, page_path):
    actors.auditor.admin_client.post(f"{page_path}erase/decline/")
    actors.admin.admin_client.post(f"{page_path}erase/", {"reason": "Look again."})
    response = actors.auditor.admin_client.post(f"{page_path}erase/", {"reason": "Yes.", "confirm": "yes"}, follow=True)
    assert "was erased" in response.text


def test_erasure_appears_only_in_feed_of_its_service(actors):
    outline = erase_submission(actors, actors.router.send(make_figure())["id"])
    seal_pending_rows()
    decision, erasure = [entry for entry in actors.router.get("feed").body["results"] if entry["type"] != "revision"]
    assert decision["data"] == erasure["data"]["outline"] == outline
    assert erasure["type"] == "erasure"
    assert erasure["data"]["index"] == decision["index"]
    assert {entry["type"] for entry in actors.cache.get("feed").body["results"]} == {"revision"}


@pytest.fixture
def pack_with_erasures(actors):
    """Return a pack of three decisions, and the response of the last, which is the only one that is not erased.

    The first is erased before the download starts, and the second while the pack is streamed.
    """
    first, second, third = (
        actors.router.post("figures", PAYLOADS_WITH_SECRET["accepted"] | {"reference": name}) for name in "abc"
    )
    erase_submission(actors, first.body["id"])
    streaming_response = download_evidence_pack(None, None, actor=actors.auditor.account)
    erase_submission(actors, second.body["id"])
    return streaming_response.getvalue(), third


def test_pack_counts_erased_entries_without_their_content(actors, pack_with_erasures, tmp_path):
    pack, unerased = pack_with_erasures
    output = run_check_command("verify_evidence", pack, fetch_log_key(actors.auditor), tmp_path)
    assert "with 2 erased" in output
    assert "router: 3 figures: 3 accepted" in output
    lines = extract_zip_files(pack)[ENTRIES_FILENAME].splitlines()
    assert [line for line in lines if SECRET.encode() in line] == [unerased.content]


@pytest.mark.parametrize("copy_proof", [False, True], ids=["no proof", "proof of another erasure"])
def test_pack_with_unerased_entry_replaced_by_hash_fails(actors, pack_with_erasures, copy_proof):
    pack, unerased = pack_with_erasures
    files, key = extract_zip_files(pack), VerifierKey.parse(fetch_log_key(actors.auditor))
    erased_line = format_erased_line(to_base64(hash_leaf(unerased.content)))
    files[ENTRIES_FILENAME] = files[ENTRIES_FILENAME].replace(unerased.content, erased_line)
    if copy_proof:
        index = get_log_index(unerased.body["id"])
        files[get_erasure_filename(index)] = files[get_erasure_filename(index - 1)]
    with pytest.raises(ProofError):
        verify_evidence_pack(io.BytesIO(build_zip(files)), key)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE figures_submission SET payload = 'x' WHERE id = '{erased_id}'",
        "UPDATE figures_submission SET revision_id = 2 WHERE id = '{erased_id}'",
        "UPDATE figures_submission SET payload = '', reference = NULL WHERE id = '{other_id}'",
        "UPDATE figures_submission SET packed_decision = (SELECT packed_decision FROM figures_submission "
        "WHERE id = '{erased_id}') WHERE id = '{other_id}'",
        "DELETE FROM figures_submission WHERE id = '{erased_id}'",
        "DELETE FROM figures_profile",
        "UPDATE figures_erasure SET reason = 'x'",
    ],
)
def test_triggers_reject_other_changes_after_erasure(actors, statement):
    erased_id, other_id = (actors.router.send(make_figure())["id"] for _ in range(2))
    erase_submission(actors, erased_id)
    with pytest.raises(IntegrityError, match="is refused"), transaction.atomic():
        execute_sql(statement.format(erased_id=erased_id, other_id=other_id))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("DELETE FROM figures_erasure", "something was altered in row {}"),
        (
            "UPDATE figures_erasure SET digest = 'forged'",
            "erasure of row {} was altered, or was not made by the portal",
        ),
        (
            "UPDATE figures_submission SET decision = replace(decision, 'accepted', 'blocked')",
            "row {} differs from the outline",
        ),
        ("UPDATE figures_submission SET received_at = now()", "row {} differs from the outline"),
        ("DELETE FROM figures_submission", "row {} differs from the outline"),
    ],
)
def test_verify_reports_altered_erasure_or_outline(actors, statement, expected):
    id = erase_submission(actors, actors.router.send(make_figure())["id"])["id"]
    execute_without_triggers(statement)
    assert expected.format(id) in get_findings()
