"""Record `format-2/` by running the release through its HTTP API and command line.

    python -m tests.releases.record_format_2 PYTHON_WITH_ITS_REQUIREMENTS CHECKOUT_OF_ae6715c

Never re-record to make a test pass: users' databases contain what the release wrote.
"""

import json
import sys
import tempfile
from pathlib import Path

import httpx

from portal.utils import exactjson
from tests.factories import (
    EXTENSION_PROPOSAL,
    FAILING_GUARD,
    OMIT,
    PASSING_GUARD,
    make_figure,
    make_padded_guard,
    make_proven_figure,
    make_unprovable_figure,
)
from tests.support.forms import HTMLDocument
from tests.support.oidc_provider import CLIENT_ID, CLIENT_SECRET, OIDCProvider
from tests.support.processes import SHARED_KEY_SETTINGS, Node, wait_until
from tests.support.receivers import WebhookReceiver

OUTPUT_DIRECTORY = Path(__file__).parent / "format-2"
ROLES = {
    "author": "maintainer",
    "reviewer": "maintainer",
    "auditor": "auditor",
    "admin": "admin",
    "warehouse": "reader",
    "linked": "auditor",
}
# The backup holds both addresses, so the tests listen on them again. They are below the ephemeral range.
PROVIDER_PORT, RECEIVER_PORT = 28731, 28732
ERASED_TEXT = "password=hunter2"
ENVIRONMENT = SHARED_KEY_SETTINGS | {
    "FIGURE_PORTAL_OIDC_ISSUER": f"http://127.0.0.1:{PROVIDER_PORT}",
    "FIGURE_PORTAL_OIDC_CLIENT_ID": CLIENT_ID,
    "FIGURE_PORTAL_OIDC_CLIENT_SECRET": CLIENT_SECRET,
    "FIGURE_PORTAL_OIDC_ROLES": "audit=auditor",
}


def sign_in_with_sso(node, provider, name):
    """Return a client that has been through the provider as the subject `id of NAME`."""
    client = httpx.Client(base_url=node.url, timeout=60)
    authorization_url = client.get("/admin/sso/").headers["Location"]
    query = provider.authorize(authorization_url, sub=f"id of {name}", preferred_username=name, groups=["audit"])
    client.get("/admin/sso/callback/", params=query)
    return client


class Recorder:
    def __init__(self, node):
        self.node = node
        self.keys = {name: node.run_checked("create_service", name) for name in ("router", "cache")}
        self.passwords = {}
        for name, role in ROLES.items():
            lines = node.run("create_user", name, "--role", role, "--token").stdout.splitlines()
            self.keys[name] = lines[-1]
            if role != "reader":
                self.passwords[name] = lines[-2]
        self.requests, self.digests, self.ids = [], [], {}
        node.start("--workers", 1)

    def get(self, name, path):
        return self.node.make_api_client(self.keys[name]).get(path).raise_for_status()

    def send(self, request):
        headers = {"Idempotency-Key": request["key"], "X-Request-ID": "recorded"} if request["key"] else {}
        client = self.node.make_api_client(self.keys[request["by"]])
        return client.post(request["path"], content=request["body"], headers=headers)

    def post(self, name, path, body, key=None):
        content = body if isinstance(body, bytes) else exactjson.encode(body)
        request = {"by": name, "path": path, "key": key, "body": content.decode()}
        response = self.send(request)
        assert response.is_success or "outcome" in response.json(), response.text
        if key:
            self.requests.append(request)
        return response.json()

    def propose(self, **entries):
        revision = self.get("author", "registry").json()["revision"]
        return self.post("author", "changes", {"revision": revision, "reason": "Recorded."} | entries)["id"]

    def approve(self, change_id):
        rejected_count = self.get("reviewer", f"changes/{change_id}/impact").json()["newly_rejected"]
        return self.post("reviewer", f"changes/{change_id}/approve", {"version": 1, "rejects": rejected_count})

    def send_figures(self):
        self.post("router", "figures", make_figure(reference="corrected", usd="41070"), "accepted")
        self.post("router", "figures", make_figure(reference="corrected"))
        self.post("router", "figures", make_figure(reference="fixed", approximations=[]), "rejected")
        self.post("router", "figures", b'{"usd": 7654.321,', "malformed")
        window = {"since": "2026-12-01T00:00:00Z", "until": "2026-12-08T00:00:00Z", "tz": "UTC"}
        batch = [
            make_figure(reference="fixed", basis__window=window),
            make_figure(reference="blocked later", guards=[PASSING_GUARD]),
            make_figure(reference="blocked later", guards=[FAILING_GUARD]),
            make_figure(reference="unresolved", unpriced_excluded=OMIT),
            make_figure(reference="closed", verdict="estimated"),
            make_figure(reference="retracted"),
            make_figure(reference="erased", usd=1),
            make_figure(reference="erased", basis__reason=ERASED_TEXT),
            make_figure(reference="erasure requested"),
            make_figure(reference="padded"),
            make_figure(reference="padded "),
            make_proven_figure(reference="exposed", ci={"lo_usd": 1, "hi_usd": "99.50", "level": "0.9"}),
            make_unprovable_figure(usd="7654.321", basis__reason="Too few rows for 7654.321, café \U0001f600"),
            7,
        ]
        decisions = self.post("router", "figures/batch", batch, "batch")["results"]
        self.ids = {decision["reference"]: decision["id"] for decision in decisions if decision["reference"]}
        # More than one compressed block and one sealed run of 64 rows, then a decision too large to share a block.
        self.post(
            "cache", "figures/batch", [make_figure(reference=f"week {index % 60}", usd=index) for index in range(70)]
        )
        self.post("cache", "figures/batch", [make_figure(guards=[make_padded_guard(5000)]), make_figure()])

    def retract_and_erase(self):
        self.post("router", "retractions", {"ids": [self.ids["retracted"]], "reason": "The price list was wrong."})
        self.post("author", "retractions", {"ids": [self.ids["closed"]], "reason": "It will not be sent again."})
        for name in ("admin", "auditor"):
            self.post(name, f"submissions/{self.ids['erased']}/erase", {"reason": "It held a password."})
        self.post("admin", f"submissions/{self.ids['erasure requested']}/erase", {"reason": "It names a customer."})

    def change_registries(self):
        self.approve(self.propose(**EXTENSION_PROPOSAL))
        self.approve(self.propose(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}]))
        retirement = {"id": "shadow-measured-delta-v1", "state": "retired"}
        change = self.approve(self.propose(methods=[retirement], effective_at="2099-01-01T00:00:00Z"))
        assert change["state"] == "scheduled"
        self.post("reviewer", f"changes/{self.propose(labels=[{'id': 'declined'}])}/decline", {"comment": "No."})
        self.propose(labels=[{"id": "awaited"}])

    def link_identities(self, provider):
        """Return the session ids of a password sign-in and of a single sign-on."""
        sso_client = sign_in_with_sso(self.node, provider, "newcomer")
        for name in ("linked", "author"):  # Both usernames exist, so both stay unlinked. An admin links the first.
            sign_in_with_sso(self.node, provider, name)
        [(identity_id, person_id)] = self.node.query(
            "SELECT i.id, p.id FROM portal_identity i, portal_person p WHERE name = username AND name = 'linked'"
        )
        admin = self.node.make_admin_client("admin", self.passwords["admin"])
        path = f"/admin/portal/identity/{identity_id}/change/"
        form = HTMLDocument(path, admin.get(path).text).forms[-1]
        assert admin.post(path, data=form.values | {"person": person_id}).is_redirect
        del self.passwords["linked"], self.keys["linked"]  # Linking disables the password; the key expires in 7 days.
        return {"admin": admin.cookies["sessionid"], "newcomer": sso_client.cookies["sessionid"]}

    def get_replays(self):
        responses = [(request, self.send(request)) for request in self.requests]
        return [request | {"status": response.status_code, "answer": response.text} for request, response in responses]

    def get_reads(self):
        paths = ["submissions?limit=1000", "submissions?exposed=true", "submissions?resolution=mended"]
        paths += ["submissions?reference=corrected", "summary", "changes", "upcoming"]
        paths += [f"registry?revision={number}" for number in (1, 2, 3)]
        return {path: self.get("auditor", path).text for path in paths}

    def get_proofs(self):
        (OUTPUT_DIRECTORY / "evidence.zip").write_bytes(self.get("auditor", "evidence").content)
        ids = [self.ids[reference] for reference in ("fixed", "retracted", "erasure requested")]
        return {
            "log_key": self.get("auditor", "log/key").text,
            "checkpoint": self.get("auditor", "log/checkpoint").text,
            "receipts": {id: self.get("auditor", f"submissions/{id}/receipt").text for id in ids},
        }


def record_release(node, provider, receiver):
    recorder = Recorder(node)
    expected = {"webhook_secret": node.run_checked("subscribe", receiver.url)}
    for step in (recorder.send_figures, recorder.retract_and_erase, recorder.change_registries):
        step()
        recorder.digests.append(node.run_checked("seal"))
    expected["sessions"] = recorder.link_identities(provider)
    expected |= recorder.get_proofs()
    wait_until(lambda: not node.query("SELECT FROM portal_delivery WHERE state = 'pending'"))
    node.run_checked("seal")
    expected["feed"] = recorder.get("auditor", "feed").text
    expected["retries"] = recorder.get_replays()
    with node.connect_database() as database, database.transaction():
        # Holding the sealing lock leaves the last figure in the queue, as in a backup that is taken under load.
        database.execute("SELECT pg_advisory_xact_lock(hashtext('figure-portal'), 3)")
        recorder.ids["unsealed"] = recorder.post("router", "figures", make_figure(reference="unsealed"))["id"]
        node.run_checked("backup", OUTPUT_DIRECTORY / "portal.dump")
    digests = node.query(
        "SELECT id::text, encode(sha256(payload), 'hex') FROM figures_submission "
        f"WHERE id <> '{recorder.ids['erased']}'"
    )
    expected |= {name: getattr(recorder, name) for name in ("passwords", "keys", "digests", "ids")}
    expected |= {"reads": recorder.get_reads(), "payload_digests": dict(digests)}
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def main(python, checkout):
    OUTPUT_DIRECTORY.mkdir()
    program = [python, str(Path(checkout, "manage.py").resolve())]
    with (
        tempfile.TemporaryDirectory() as directory,
        OIDCProvider(PROVIDER_PORT) as provider,
        WebhookReceiver(port=RECEIVER_PORT) as receiver,
        Node(Path(directory), program, **ENVIRONMENT) as node,
    ):
        record_release(node, provider, receiver)


if __name__ == "__main__":
    main(*sys.argv[1:])
