"""Checkpoints, receipts, consistency proofs and evidence packs."""

import io
import json
import os
import subprocess
from datetime import timedelta
from itertools import combinations_with_replacement
from pathlib import Path
from random import Random
from uuid import UUID

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from figures.integrity import merkle, tree
from figures.integrity.digests import VOID_LEAF_HASH
from figures.integrity.formats import Checkpoint, InclusionProof, NoteSigner, VerifierKey, to_base64
from figures.integrity.log import get_log_index, get_log_size
from figures.integrity.merkle import ProofError
from figures.integrity.packs import CHECKPOINT_FILENAME, ENTRIES_FILENAME, REPORT_FILENAME, verify_evidence_pack
from figures.integrity.receipts import get_latest_checkpoint
from figures.integrity.seals import count_unsealed_rows, run_tree_backfill_batch, seal_and_backfill, seal_pending_rows
from figures.integrity.tree import CorruptTreeError, MerkleTree
from figures.integrity.verification import verify_history
from figures.models import Submission
from figures.storage import DECISIONS_PER_BLOCK, pack_decisions, unpack_block
from portal import clock, timeouts
from portal.models import AuditEvent
from portal.utils import exactjson
from tests.factories import DATA_DIRECTORY, FAILING_GUARD, make_figure
from tests.support.databases import execute_without_triggers
from tests.support.gateway import run_concurrently
from tests.support.proofs import build_zip, extract_zip_files, fetch_log_key, read_response_content, run_check_command

GOPATH = Path("/usr/share/gocode")
TREE_SIZES = [*range(1, 18), 255, 256, 257, 511, 512, 777, 65_535, 65_536, 65_537, 65_792, 66_001]
DELETE_TREE_SQL = "DELETE FROM figures_treehead; DELETE FROM figures_tilerun"  # the state after an upgrade


@pytest.fixture(scope="session")
def verify_with_go(find_program, tmp_path_factory):
    """Return a function that reports whether Go's independent tlog implementation accepts every given proof."""
    go, checker = find_program("go"), tmp_path_factory.mktemp("go") / "check_proofs"
    if not (GOPATH / "src/golang.org/x/mod").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("golang-golang-x-mod-dev is not installed")
    environment = os.environ | {"GOPATH": str(GOPATH), "GO111MODULE": "off", "CGO_ENABLED": "0"}
    subprocess.run([go, "build", "-o", checker, DATA_DIRECTORY / "check_proofs.go"], env=environment, check=True)

    def verify_proofs(key, receipts=(), pairs=()):
        input_json = json.dumps(
            {"key": str(key), "receipts": [receipt.decode() for receipt in receipts], "pairs": pairs}
        )
        result = subprocess.run([checker], input=input_json, capture_output=True, text=True)
        return result.stdout == f"{len(receipts) + len(pairs)}\n"

    return verify_proofs


def fetch_receipt(client, decision):
    return read_response_content(client.get(f"submissions/{decision['id']}/receipt"))


def fetch_verified_proof(client, decision):
    return InclusionProof.parse_and_verify(fetch_receipt(client, decision), VerifierKey.parse(fetch_log_key(client)))


def extend_tree(merkle_tree, size):
    """Append leaves whose content is their index until the tree has `size` leaves, and return the root."""
    return merkle_tree.append([merkle.hash_leaf(b"%d" % index) for index in range(merkle_tree.size, size)])


def send_batch(client, count):
    """Send `count` figures, alternately accepted and rejected, and return their decisions."""
    return client.post("figures/batch", [make_figure(), make_figure(usd="x")] * (count // 2)).body["results"]


def alter_stored_decision(id):
    block_id = UUID(int=UUID(id).int & -DECISIONS_PER_BLOCK)
    lines = unpack_block(Submission.objects.get(id=block_id).packed_decision)
    lines[UUID(id).int - block_id.int] += b" "
    block = pack_decisions([line + b"\n" for line in lines])[0]
    execute_without_triggers(
        f"UPDATE figures_submission SET packed_decision = '\\x{block.hex()}' WHERE id = '{block_id}'"
    )


@pytest.mark.usefixtures("db")
def test_go_verifier_accepts_proofs_across_tile_boundaries(verify_with_go):
    signer, merkle_tree, random = NoteSigner("a/log", bytes(32)), MerkleTree(0), Random(1)
    checkpoints, receipts = [], []
    for size in TREE_SIZES:
        root = extend_tree(merkle_tree, size)
        checkpoints.append(Checkpoint.sign(size, root, signer))
        assert merkle_tree.compute_root() == root
    trees = {checkpoint.size: MerkleTree(checkpoint.size) for checkpoint in checkpoints}
    for checkpoint in checkpoints:
        size = checkpoint.size
        for index in {0, size - 1, *random.choices(range(size), k=6)}:
            path = trees[size].build_inclusion_proof((index, index + 1))
            receipts.append(InclusionProof(b"%d" % index, index, path, checkpoint).to_bytes())
    pairs = [
        {
            "old": old.note,
            "new": new.note,
            "proof": list(map(to_base64, trees[new.size].build_consistency_proof(old.size))),
        }
        for old, new in combinations_with_replacement(checkpoints, 2)
    ]
    assert verify_with_go(signer.key, receipts, pairs)
    assert not verify_with_go(signer.key, [receipts[-1].replace(b"index ", b"index 1")])


@pytest.mark.usefixtures("db")
def test_find_corrupt_tiles_returns_range_of_altered_tile():
    merkle_tree = MerkleTree(0)
    for size in TREE_SIZES:
        extend_tree(merkle_tree, size)
    assert list(merkle_tree.find_corrupt_tiles()) == []
    execute_without_triggers("UPDATE figures_tilerun SET hashes = sha256(hashes) WHERE level = 0 AND start = 256")
    assert list(MerkleTree(merkle_tree.size).find_corrupt_tiles()) == [(256, 512)]


def test_go_verifier_accepts_api_proofs(actors, verify_with_go):
    receipts, notes = [], []
    for count in (2, 300, 4):
        receipts.append(fetch_receipt(actors.router, send_batch(actors.router, count)[-1]))
        notes.append(actors.reader.get("log/checkpoint").text)
    pairs = []
    for old, new in combinations_with_replacement(notes, 2):
        old_size, new_size = old.split()[1], new.split()[1]
        proof = actors.reader.get(f"log/consistency?old={old_size}&new={new_size}").body
        pairs.append({"old": old, "new": new, **proof})
    assert verify_with_go(fetch_log_key(actors.reader), receipts, pairs)


@pytest.mark.parametrize("query", ["old=2&new=1", "old=1&new=99999999999999999999", "old=-1&new=1", "old=1", "old=a"])
def test_invalid_consistency_sizes_return_invalid_query(actors, query):
    seal_pending_rows()
    assert actors.router.get(f"log/consistency?{query}").body["code"] == "invalid_query"


def test_receipt_is_available_immediately_and_contains_response_body(actors):
    response = actors.router.post("figures", make_figure(reference="rec\u202e7"))
    assert fetch_verified_proof(actors.router, response.body).leaf == response.content


def test_receipt_of_another_service_returns_404(actors):
    decision = actors.router.send(make_figure())
    assert actors.cache.get(f"submissions/{decision['id']}/receipt").status_code == 404


def test_admin_page_serves_same_receipt_as_api(actors):
    decision = actors.router.send(make_figure())
    receipt = fetch_receipt(actors.router, decision)
    response = actors.author.admin_client.get(f"/admin/submissions/{decision['id']}/receipt/")
    assert response.content.startswith(receipt[:200])


def test_verify_receipt_prints_decision_with_control_characters_escaped(actors, tmp_path):
    receipt = fetch_receipt(actors.router, actors.router.send(make_figure(reference="rec\u202e7")))
    output = run_check_command("verify_receipt", receipt, fetch_log_key(actors.router), tmp_path)
    assert "accepted" in output
    assert "41.07 USD" in output
    assert "router" in output
    assert r"rec\u202e7" in output
    assert "not that it still stands" in output


def test_verify_receipt_fails_with_another_key(actors, tmp_path):
    receipt = fetch_receipt(actors.router, actors.router.send(make_figure()))
    with pytest.raises(SystemExit, match="no signature by this key"):
        run_check_command("verify_receipt", receipt, str(NoteSigner("other", bytes(32)).key), tmp_path)


def test_large_decision_has_valid_receipt(actors):
    unknown_fields = {Random(number).randbytes(40).hex(): 1 for number in range(50)}
    guards = [FAILING_GUARD | {"reason": Random(number).randbytes(900).hex()} for number in range(8)]
    figures = [make_figure(**unknown_fields), make_figure(guards=guards), make_figure()]
    decisions = actors.router.post("figures/batch", figures).body["results"]
    leaves = [fetch_verified_proof(actors.router, decision).leaf for decision in decisions]
    assert list(map(exactjson.decode, leaves)) == decisions


@pytest.mark.django_db(transaction=True)
def test_concurrent_receipts_use_same_tree(actors):
    receipts = run_concurrently(*[lambda: fetch_receipt(actors.router, actors.router.send(make_figure()))] * 5)
    key = VerifierKey.parse(fetch_log_key(actors.router))
    for receipt in receipts:
        checkpoint = InclusionProof.parse_and_verify(receipt, key).checkpoint
        assert checkpoint.root == MerkleTree(checkpoint.size).compute_root()
    assert list(verify_history()) == []


def test_sealing_continues_during_tree_backfill(actors, monkeypatch):
    for _ in range(4):
        old_decisions = send_batch(actors.router, 4)
        seal_pending_rows()
    old_checkpoint = get_latest_checkpoint()
    execute_without_triggers(DELETE_TREE_SQL)
    monkeypatch.setattr(tree, "MAX_SEALS_PER_BACKFILL", 2)
    assert run_tree_backfill_batch()
    new_decision = actors.router.send(make_figure())
    seal_pending_rows()
    assert 0 < get_latest_checkpoint().size < old_checkpoint.size == get_log_size() - 1
    assert list(verify_history()) == []
    monkeypatch.setattr(timeouts, "CHECKPOINT", -1)
    assert actors.router.get(f"submissions/{new_decision['id']}/receipt").body["code"] == "catching_up"
    seal_and_backfill()
    assert fetch_receipt(actors.router, old_decisions[0])
    assert MerkleTree(old_checkpoint.size).compute_root() == old_checkpoint.root
    assert get_latest_checkpoint().size == get_log_size()


def test_row_altered_before_backfill_gets_void_leaf(actors):
    _, decision = send_batch(actors.router, 2)
    seal_pending_rows()
    index = get_log_index(decision["id"])
    execute_without_triggers(DELETE_TREE_SQL)
    alter_stored_decision(decision["id"])
    assert fetch_receipt(actors.router, actors.router.send(make_figure()))
    assert MerkleTree(get_log_size()).get_leaf_hashes(index, index + 1) == [VOID_LEAF_HASH]
    assert actors.router.get(f"submissions/{decision['id']}/receipt").body["code"] == "history_altered"


def test_verify_reports_exact_row_of_altered_decision(actors):
    decisions = send_batch(actors.router, 10)
    seal_pending_rows()
    alter_stored_decision(decisions[5]["id"])
    [finding] = verify_history()
    assert [decision for decision in decisions if decision["id"] in finding] == [decisions[5]]
    assert actors.router.get(f"submissions/{decisions[5]['id']}/receipt").status_code == 409


@pytest.mark.parametrize("change", ["figures_treehead SET root = sha256(root)", "figures_tilerun SET hashes = 'x'"])
def test_altered_tree_is_not_signed_and_sealing_continues(actors, change):
    seal_pending_rows()
    valid_checkpoint = actors.router.get("log/checkpoint").text
    execute_without_triggers(f"UPDATE {change}")
    decision = actors.router.send(make_figure())
    with pytest.raises(CorruptTreeError):
        seal_and_backfill()
    assert count_unsealed_rows() == 0
    assert actors.router.get(f"submissions/{decision['id']}/receipt").body["code"] == "history_altered"
    response = actors.router.get("log/checkpoint")
    assert response.status_code == 409 or response.text == valid_checkpoint


@pytest.mark.parametrize("path", ["log/key", "log/checkpoint", "evidence", "submissions/{id}/receipt"])
def test_signing_endpoint_fails_with_wrong_seal_key(actors, settings, path):
    decision = actors.router.send(make_figure())
    seal_pending_rows()
    settings.SEAL_KEY = "another"
    assert actors.auditor.get(path.format(id=decision["id"])).body["code"] == "wrong_seal_key"


def test_seals_page_reports_wrong_seal_key(actors, settings):
    seal_pending_rows()
    settings.SEAL_KEY = "another"
    assert "lacks the seal key" in actors.auditor.admin_client.get("/admin/seals/").text


@pytest.mark.parametrize("path", ["/admin/seals/", "/admin/report/"])
def test_page_shows_verifier_key_and_checkpoint(actors, path):
    actors.router.send(make_figure())
    admin_client = actors.auditor.admin_client
    seal_pending_rows()
    html = admin_client.get(path).text
    assert fetch_log_key(actors.auditor) in html
    assert actors.auditor.get("log/checkpoint").text in html


def test_report_page_links_to_valid_evidence_pack(actors, tmp_path):
    actors.router.send(make_figure())
    assert "/admin/report/evidence/" in actors.auditor.admin_client.get("/admin/report/").text
    pack = read_response_content(actors.auditor.admin_client.get("/admin/report/evidence/"))
    assert "router: 1 figure" in run_check_command("verify_evidence", pack, fetch_log_key(actors.auditor), tmp_path)


def test_evidence_download_by_maintainer_returns_403(actors):
    assert actors.author.admin_client.get("/admin/report/evidence/").status_code == 403


@pytest.fixture
def period_query(actors):
    """Return the query string for a day whose entries are interleaved in the log with those of other days."""
    day = clock.get_day_start(clock.get_current_date() - timedelta(5))
    for batches in [[(-1, 2), (1, 4)], [(30, 2)], [(2, 2), (40, 2)]]:
        for hours, count in batches:
            with clock.freeze_time(day + timedelta(hours=hours)):
                send_batch(actors.router, count)
        with clock.freeze_time(day + timedelta(hours=batches[0][0], minutes=1)):
            actors.cache.send(make_figure(guards=[FAILING_GUARD], usd=987654))
        seal_pending_rows()
    return f"since={day.date()}&until={day.date() + timedelta(1)}"


@pytest.fixture
def period_pack(actors, period_query):
    return read_response_content(actors.auditor.get(f"evidence?{period_query}"))


def test_pack_outcome_counts_match_report(actors, period_pack, tmp_path):
    output = run_check_command("verify_evidence", period_pack, fetch_log_key(actors.auditor), tmp_path)
    assert "router: 6 figures: 3 accepted, 0 blocked, 3 rejected" in output
    assert "cache: 1 figure: 0 accepted, 1 blocked" in output
    assert b">6</a>" in extract_zip_files(period_pack)[REPORT_FILENAME]


def test_pack_omits_withheld_amounts(period_pack):
    assert b"987654" not in b"".join(extract_zip_files(period_pack).values())


def test_pack_contains_range_and_checkpoint_of_its_audit_event(actors, period_pack):
    files = extract_zip_files(period_pack)
    details = AuditEvent.objects.get(action="evidence.downloaded").details
    feed = actors.auditor.get("feed").body["results"][details["first_index"] : details["last_index"] + 1]
    assert list(map(exactjson.decode, files[ENTRIES_FILENAME].splitlines())) == [entry["data"] for entry in feed]
    assert details["since"] <= feed[0]["data"]["received_at"] < details["until"]
    assert details["since"] <= feed[-1]["data"]["received_at"] < details["until"]
    assert details["checkpoint"].encode() == files[CHECKPOINT_FILENAME]


@pytest.mark.parametrize("query", ["since=2001-01-01&until=2001-02-01", "since=2999-01-01", "until=0001-01-02"])
def test_empty_period_has_valid_pack(actors, tmp_path, query):
    pack = read_response_content(actors.auditor.get(f"evidence?{query}"))
    assert "no entries" in run_check_command("verify_evidence", pack, fetch_log_key(actors.auditor), tmp_path)


@st.composite
def mutate_content(draw, content):
    """Generate `content` with one byte or line changed, added, moved or deleted."""
    parts = content.splitlines(True) if draw(st.booleans()) else [bytes([byte]) for byte in content]
    index, other_index = (draw(st.integers(0, len(parts) - 1)) for _ in range(2))
    match draw(st.sampled_from(["change", "add", "move", "delete"])):
        case "change":
            parts[index] = parts[other_index]
        case "add":
            parts.insert(index, parts[other_index])
        case "move":
            parts.insert(index, parts.pop(other_index))
        case "delete":
            del parts[index]
    mutated = b"".join(parts)
    # A duplicated signature line and a missing final newline do not change the meaning, so they may verify.
    assume(mutated not in (content, content[:-1], content + content.splitlines(True)[-1]))
    return mutated


def test_mutated_receipt_fails_verification(actors):
    key = VerifierKey.parse(fetch_log_key(actors.auditor))
    receipt = fetch_receipt(actors.router, send_batch(actors.router, 6)[2])
    assert InclusionProof.parse_and_verify(receipt, key)

    @given(mutate_content(receipt))
    def check_receipt(mutated_receipt):
        with pytest.raises(ProofError):
            InclusionProof.parse_and_verify(mutated_receipt, key)

    check_receipt()


def test_pack_with_mutated_file_fails_verification(actors, period_pack):
    key, files = VerifierKey.parse(fetch_log_key(actors.auditor)), extract_zip_files(period_pack)
    assert verify_evidence_pack(io.BytesIO(build_zip(files)), key)

    @given(st.sampled_from(sorted(files)), st.data())
    def check_pack(sampled_name, data):
        for name in (sampled_name, ENTRIES_FILENAME):
            mutated_pack = build_zip(files | {name: data.draw(mutate_content(files[name]))})
            with pytest.raises(ProofError):
                verify_evidence_pack(io.BytesIO(mutated_pack), key)

    check_pack()


def test_pack_without_any_one_file_fails_verification(actors, period_pack):
    key, files = VerifierKey.parse(fetch_log_key(actors.auditor)), extract_zip_files(period_pack)
    for missing_name in files:
        pack = build_zip({name: content for name, content in files.items() if name != missing_name})
        with pytest.raises(ProofError, match=f"{missing_name} is missing"):
            verify_evidence_pack(io.BytesIO(pack), key)


@pytest.mark.parametrize(
    "build_pack",
    [
        pytest.param(lambda files: build_zip(files | {"extra.html": b""}), id="extra file"),
        pytest.param(lambda files: build_zip(files)[:-30], id="truncated"),
        pytest.param(lambda files: b"", id="empty"),
    ],
)
def test_malformed_pack_fails_verification(actors, period_pack, build_pack):
    pack = build_pack(extract_zip_files(period_pack))
    with pytest.raises(ProofError):
        verify_evidence_pack(io.BytesIO(pack), VerifierKey.parse(fetch_log_key(actors.auditor)))
