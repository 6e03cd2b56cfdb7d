"""Access control of every API endpoint, and its description in the OpenAPI schema."""

import inspect

import pytest
from rest_framework.viewsets import ViewSetMixin

from portal.api.views import BatchedAPIView, PortalAPIView, PortalViewSet
from portal.server.gateway import Router
from tests.factories import make_figure

ALL_ACTORS = {"router", "author", "auditor", "admin", "reader"}
ADMIN_SITE_USERS = ALL_ACTORS - {"router", "reader"}
REVIEWERS = {"author", "admin"}
CHANGE_ACTIONS = ["approve", "decline", "withdraw", "rebase", "comment"]
ALLOWED_ACTORS = {
    ("POST", "figures"): {"router"},
    ("POST", "figures/batch"): {"router"},
    ("POST", "figures/check"): ADMIN_SITE_USERS | {"router"},
    ("POST", "figures/batch/check"): ADMIN_SITE_USERS | {"router"},
    ("GET", "submissions"): ALL_ACTORS,
    ("GET", "submissions/{id}"): ALL_ACTORS,
    ("GET", "submissions/{id}/payload"): {"auditor"},
    ("GET", "submissions/{id}/receipt"): ALL_ACTORS,
    ("POST", "submissions/{id}/erase"): {"auditor", "admin"},
    ("GET", "log/key"): ALL_ACTORS,
    ("GET", "log/checkpoint"): ALL_ACTORS,
    ("GET", "log/consistency"): ALL_ACTORS,
    ("GET", "evidence"): {"auditor"},
    ("GET", "summary"): ADMIN_SITE_USERS | {"router"},
    ("GET", "feed"): ALL_ACTORS,
    ("POST", "retractions"): REVIEWERS | {"router"},
    ("GET", "registry"): ALL_ACTORS,
    ("GET", "changes"): ADMIN_SITE_USERS,
    ("POST", "changes"): REVIEWERS,
    ("GET", "changes/{id}"): ADMIN_SITE_USERS,
    ("PUT", "changes/{id}"): REVIEWERS,
    ("GET", "changes/{id}/impact"): ADMIN_SITE_USERS,
    ("POST", "changes/{id}/approve"): REVIEWERS,
    ("POST", "changes/{id}/decline"): REVIEWERS,
    ("POST", "changes/{id}/withdraw"): REVIEWERS,
    ("POST", "changes/{id}/rebase"): REVIEWERS,
    ("POST", "changes/{id}/comment"): ADMIN_SITE_USERS,
    ("GET", "upcoming"): ALL_ACTORS,
    ("GET", "/metrics"): ADMIN_SITE_USERS | {"reader"},
}


def build_urls(actors, path):
    """Create the resource that `path` refers to, and return its URL without and with a trailing slash."""
    if path.startswith("submissions/{id}"):
        path = path.format(id=actors.router.send(make_figure())["id"])
    elif path.startswith("changes/{id}"):
        path = path.format(id=actors.author.propose(labels=[{"id": "a"}]).body["id"])
    return [path, f"{path}/"]


@pytest.mark.parametrize(("method", "path"), ALLOWED_ACTORS)
def test_endpoint_requires_valid_key_with_allowed_role(actors, method, path):
    for url in build_urls(actors, path):
        statuses = {name: getattr(actors, name).request(method, url, b"[]").status_code for name in ALL_ACTORS}
        assert {name for name, status in statuses.items() if status != 403} == ALLOWED_ACTORS[method, path]
        assert set(statuses.values()) <= {200, 400, 403, 422}
        for authorization in ("", "Bearer", "Bearer fp_wrong", f"Token {actors.admin.secret}"):
            response = actors.admin.request(method, url, authorization=authorization)
            assert response.status_code == 401
            assert response["WWW-Authenticate"] == "Bearer"
            assert set(response.body) == {"type", "title", "status", "code", "detail", "request_id"}


def get_schema_operations(client):
    """Fetch the OpenAPI schema without credentials, and return its operations by `(method, path)`."""
    paths = client.get("/api/v1/schema").json()["paths"]
    return {
        (method.upper(), path.removeprefix("/api/v1/")): operation
        for path, operations in paths.items()
        for method, operation in operations.items()
    }


def test_schema_lists_exactly_the_api_endpoints(client):
    assert get_schema_operations(client).keys() == ALLOWED_ACTORS.keys() - {("GET", "/metrics")}


def test_schema_omits_base_view_docstrings(client):
    operations = get_schema_operations(client)
    descriptions = {operation.get("description") for operation in operations.values()}
    base_views = (PortalAPIView, PortalViewSet, BatchedAPIView, BatchedAPIView.post, ViewSetMixin)
    assert descriptions.isdisjoint(map(inspect.getdoc, base_views))
    assert operations["POST", "figures"]["description"]


@pytest.mark.parametrize("url", ["/api/v1/docs", "/healthz/"])
def test_public_url_needs_no_credentials(client, url):
    assert client.get(url).status_code == 200


def test_reader_cannot_sign_in(actors, client):
    response = client.post("/admin/login/", {"username": "warehouse", "password": actors.reader.password})
    assert response.status_code == 200
    assert client.get("/admin/").status_code == 302


@pytest.mark.parametrize(
    ("path", "view_name", "allowed_methods"),
    [
        ("changes", "Changes", "GET, POST, HEAD"),
        ("changes/1", "Change", "GET, PUT, HEAD"),
        ("changes/1/impact", "Impact", "GET, HEAD"),
        *((f"changes/1/{action}", action.title(), "POST") for action in CHANGE_ACTIONS),
    ],
)
def test_change_endpoint_reports_name_methods_and_route(actors, path, view_name, allowed_methods):
    options_response = actors.auditor.request("OPTIONS", path)
    assert options_response.status_code == 200
    assert options_response.body["name"] == view_name
    assert options_response.body["description"] == ""

    delete_response = actors.auditor.request("DELETE", path)
    assert delete_response.status_code == 405
    assert delete_response["Allow"] == f"{allowed_methods}, OPTIONS"

    assert Router().resolve_route(f"/api/v1/{path}").pattern == f"/api/v1/{path.replace('1', '<int:id>')}"
