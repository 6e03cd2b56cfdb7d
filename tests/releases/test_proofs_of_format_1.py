from portal.utils import exactjson
from tests.support.proofs import run_check_command


def test_recorded_submissions_have_receipts_and_can_be_erased(upgraded_node, recorded_release, tmp_path):
    auditor = upgraded_node.make_api_client(recorded_release["keys"]["auditor"])
    admin_key = upgraded_node.run_checked("create_user", "second", "--role", "admin", "--token")
    admin = upgraded_node.make_api_client(admin_key)
    key, ids = auditor.get("log/key").text, list(recorded_release["payload_digests"])
    for id in ids:
        receipt = auditor.get(f"submissions/{id}/receipt").content
        assert id in run_check_command("verify_receipt", receipt, key, tmp_path)

    for id in ids:
        assert auditor.post(f"submissions/{id}/erase", json={"reason": "A test."}).status_code == 202
        assert admin.post(f"submissions/{id}/erase", json={"reason": "A test."}).status_code == 200
    for retry in recorded_release["retries"]:
        sender = upgraded_node.make_api_client(recorded_release["keys"][retry["by"]])
        response = sender.post(retry["path"], content=retry["body"], headers={"Idempotency-Key": retry["key"]})
        body = exactjson.decode(response.content)
        assert response.status_code == retry["status"]
        assert all("erased" in decision for decision in body.get("results", [body]))
    with upgraded_node.connect_database() as database:
        assert database.execute("SELECT FROM figures_profile WHERE names <> '{}' OR claim IS NOT NULL").fetchall() == []
    assert upgraded_node.run_checked("verify").startswith(f"{len(ids)} submissions were erased")
    pack = auditor.get("evidence").content
    assert f"with {len(ids)} erased" in run_check_command("verify_evidence", pack, key, tmp_path)
