"""The standard test accounts, each with an API client."""

from functools import cached_property

from portal.accounts import api_keys
from portal.accounts.services import create_person, create_service
from portal.audit.services import OPERATOR_ACTOR
from portal.models import Person
from portal.utils import exactjson
from tests.support.gateway import GatewayClient


class AccountClient:
    """Calls the API with a new key of `account`, which is a person or a service."""

    def __init__(self, account, password=None):
        self.account, self.password = account, password
        self.key, self.secret = api_keys.issue_api_key(account, actor=OPERATOR_ACTOR)

    def request(self, method, path, body=b"", content_type="application/json", **headers):
        """Send `body` as JSON unless it is bytes. A relative `path` is under /api/v1/.

        A JSON response is decoded into its `body` attribute.
        """
        content = body if isinstance(body, bytes) else exactjson.encode(body)
        headers = {"authorization": f"Bearer {self.secret}"} | headers
        path = path if path.startswith(("/", "http")) else f"/api/v1/{path}"
        response = GatewayClient().generic(method, path, content, content_type, headers=headers)
        if "json" in response.get("Content-Type", ""):
            response.body = exactjson.decode(response.content)
        return response

    def get(self, path, **headers):
        return self.request("GET", path, **headers)

    def post(self, path, body, **options):
        return self.request("POST", path, body, **options)

    def send(self, figure):
        """Submit `figure`, and return the decision."""
        return self.post("figures", figure).body

    def propose(self, **entries):
        """Propose `entries`, keyed by registry, against the current revision, and return the response."""
        revision = self.get("registry").body["revision"]
        return self.post("changes", {"revision": revision, "reason": "A test."} | entries)

    def approve(self, change, **body):
        """Approve `change`, and return the response. `rejects` defaults to its current `newly_rejected` count."""
        path = f"changes/{change['id']}"
        if "rejects" not in body:
            body["rejects"] = self.get(f"{path}/impact").body["newly_rejected"]
        return self.post(f"{path}/approve", {"version": change["version"]} | body)

    @cached_property
    def admin_client(self):
        """A client that is signed in to the admin site as this person."""
        assert isinstance(self.account, Person)
        client = GatewayClient()
        assert client.post("/admin/login/", {"username": self.account.username, "password": self.password}).url
        return client


def make_person(name, *roles):
    return AccountClient(*create_person(name, roles, actor=OPERATOR_ACTOR))


def make_service(name, **values):
    return AccountClient(create_service(name, actor=OPERATOR_ACTOR, **values))


class Actors:
    """Two services, two maintainers, an auditor, an admin and, on first use, a reader."""

    def __init__(self):
        self.router, self.cache = make_service("router"), make_service("cache")
        self.author, self.reviewer = make_person("author", "maintainer"), make_person("reviewer", "maintainer")
        self.auditor, self.admin = make_person("auditor", "auditor"), make_person("admin", "admin")

    @cached_property
    def reader(self):
        return make_person("warehouse", "reader")

    def publish(self, **entries):
        """Propose `entries` as the author and approve them as the reviewer. Return the published change."""
        response = self.author.propose(**entries)
        assert response.status_code == 201, response.body
        change = self.reviewer.approve(response.body).body
        assert change["state"] == "published", change
        return change
