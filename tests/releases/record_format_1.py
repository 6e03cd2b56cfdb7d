"""Record `format-1/` by running the release through its HTTP API and command line.

    python -m tests.releases.record_format_1 CHECKOUT_OF_3b8d857

Never re-record to make a test pass: users' databases contain what the release wrote.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

from portal.utils import exactjson
from tests.factories import (
    EXTENSION_PROPOSAL,
    FAILING_GUARD,
    OMIT,
    PASSING_GUARD,
    make_figure,
    make_proven_figure,
    make_unprovable_figure,
)
from tests.support.processes import SHARED_KEY_SETTINGS, Node

OUTPUT_DIRECTORY = Path(__file__).parent / "format-1"
ROLES = {"author": "maintainer", "reviewer": "maintainer", "auditor": "auditor", "Auditor": "auditor", "gone": "admin"}


class Recorder:
    def __init__(self, node):
        self.node = node.start("--workers", 1)
        self.passwords = {"admin": re.search(r"Password: (\S+)", node.read_log())[1]}
        self.keys = {name: node.run_checked("create_service", name) for name in ("router", "cache", "retired")}
        for name, role in ROLES.items():
            created = node.run("create_user", name, "--role", role, "--token")
            self.passwords[name], self.keys[name] = created.stdout.splitlines()[-2:]
        self.retries, self.digests = [], []

    def post(self, name, path, body, key=None):
        content = body if isinstance(body, bytes) else exactjson.encode(body)
        headers = {"Idempotency-Key": key} if key else {}
        response = self.node.make_api_client(self.keys[name]).post(path, content=content, headers=headers)
        assert response.status_code in (200, 201, 400, 422), response.text
        if key:
            request = {"by": name, "path": path, "key": key, "body": content.decode()}
            self.retries.append(request | {"status": response.status_code, "answer": response.text})
        return response.json()

    def propose(self, **entries):
        revision = self.node.make_api_client(self.keys["author"]).get("registry").json()["revision"]
        return self.post("author", "changes", {"revision": revision, "reason": "Recorded."} | entries)["id"]

    def publish(self, **entries):
        change = self.post("reviewer", f"changes/{self.propose(**entries)}/approve", {"version": 1, "comment": "Yes."})
        assert change["state"] == "published"

    def send_figures(self):
        self.post("router", "figures", make_figure(reference="corrected", usd="41070"), "accepted")
        self.post("router", "figures", make_figure(reference="corrected"), '"quoted"')
        self.post("router", "figures", make_figure(reference="mended", approximations=[]), "rejected")
        self.post("router", "figures", b'{"usd": 7654.321,', "malformed")
        self.post("router", "figures/batch", [], "empty")
        batch = [
            make_figure(reference="mended"),
            make_figure(reference="blocked later", guards=[PASSING_GUARD]),
            make_figure(reference="blocked later", guards=[FAILING_GUARD]),
            make_figure(reference="never mended", unpriced_excluded=OMIT),
            make_figure(reference="never mended", verdict="estimated"),
            make_proven_figure(reference="exposed", ci={"lo_usd": 1, "hi_usd": "99.50", "level": "0.9"}),
            make_unprovable_figure(usd="7654.321", basis__reason="Too few rows for 7654.321, café \U0001f600"),
            make_figure(approximations=OMIT, basis__window={"since": "2026-12-01", "until": "2026-12-07T09:00:00Z"}),
            make_figure(ci={"41.07": 1}, **{"\0": 1}),
            7,
        ]
        self.post("router", "figures/batch", batch, "batch")
        self.post("cache", "figures/batch", batch)
        self.post("cache", "figures", b'{"verdict": "PROVEN", "verdict": null, "usd": "\xff"}')
        self.post("cache", "figures", exactjson.encode(make_figure(guards=[FAILING_GUARD]))[:-1] + b',"guards":null}')
        self.post("cache", "figures/batch", [make_figure(reference="huge", **{"x" * 70_000: 1})])
        self.post("retired", "figures", make_figure(reference="corrected"))

    def change_registries(self):
        self.publish(**EXTENSION_PROPOSAL)
        self.propose(methods=[{"id": "realized-counterfactual-v1", "description": "Overtaken."}])
        self.publish(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}])
        self.publish(
            labels=[{"id": "a", "replaced_by": "b"}, {"id": "b", "replaced_by": "a"}, {"id": ".."}],
            guards=[{"id": "old", "state": "retired"}, {"id": "older", "state": "deprecated", "replaced_by": "old"}],
            baselines=[{"id": "odd", "sentence": "vs  two spaces\xa0and more "}],
        )
        self.post("reviewer", f"changes/{self.propose(labels=[{'id': 'declined'}])}/decline", {})
        self.post("author", f"changes/{self.propose(labels=[{'id': 'withdrawn'}])}/withdraw", {"comment": "No."})
        self.propose(labels=[{"id": "awaited"}])

    def use_admin_pages(self):
        admin_client = self.node.make_admin_client("admin", self.passwords["admin"])
        admin_client.get("/admin/submissions/?q=corrected&export=csv").raise_for_status()
        csrf_data = {"csrfmiddlewaretoken": admin_client.cookies["csrftoken"]}
        [(person_id,)] = self.node.query("SELECT id FROM portal_person WHERE username = 'gone'")
        [(key_id,)] = self.node.query(f"SELECT id FROM portal_key WHERE prefix = '{self.keys['retired'][:9]}'")
        person_path = f"/admin/portal/person/{person_id}/change/"
        assert admin_client.post(person_path, data=csrf_data | {"roles": "admin"}).is_redirect
        assert admin_client.post(f"/admin/portal/key/{key_id}/change/", data=csrf_data | {"revoke": "on"}).is_redirect

    def get_reads(self):
        auditor = self.node.make_api_client(self.keys["auditor"])
        paths = ["submissions", "submissions?exposed=true", "submissions?reference=corrected", "summary", "changes"]
        paths += [f"registry?revision={number}" for number in range(1, 5)]
        return {path: auditor.get(path).raise_for_status().text for path in paths}


def record_release(checkout):
    program = [sys.executable, str(Path(checkout, "manage.py").resolve())]
    with tempfile.TemporaryDirectory() as directory, Node(Path(directory), program, **SHARED_KEY_SETTINGS) as node:
        recorder = Recorder(node)
        for step in (recorder.send_figures, recorder.change_registries, recorder.use_admin_pages):
            step()
            recorder.digests.append(node.run_checked("seal"))
        with node.connect_database() as database, database.transaction():
            # Holding the sealing lock leaves the last figure in the queue, as in a backup that is taken under load.
            database.execute("SELECT pg_advisory_xact_lock(hashtext('figure-portal'), 3)")
            recorder.post(
                "router", "figures", make_figure(reference="unsealed", descriptor="tier-downshift"), "unsealed"
            )
            node.run_checked("backup", OUTPUT_DIRECTORY / "portal.dump")
        payloads = node.query("SELECT id::text, encode(sha256(payload), 'hex') FROM figures_submission")
        expected = {name: getattr(recorder, name) for name in ("passwords", "keys", "digests", "retries")}
        expected |= {"reads": recorder.get_reads(), "payload_digests": dict(payloads)}
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    record_release(sys.argv[1])
