"""The gateway applies the same checks to batched routes and to routes that Django serves."""

import math
import runpy
from contextlib import closing

import pytest
from django.db import connection, connections
from django.utils.functional import Promise

from figures.models import Submission
from portal import settings as portal_settings
from portal import timeouts
from portal.db import outages
from portal.db.outages import OUTAGE_REPLICATION_WAIT
from tests.factories import make_figure
from tests.support.gateway import GatewayServer
from tests.support.raw_http import VALID_FIGURE_BODY

PROXY_HEADERS = {"host": "figures.example.com", "x_forwarded_proto": "https"}
BODIES_BY_PATH = {
    "figures": VALID_FIGURE_BODY,
    "figures/check": VALID_FIGURE_BODY,
    "figures/batch": b"[]",
    "figures/batch/check": b"[]",
}
parametrize_paths = pytest.mark.parametrize("path", BODIES_BY_PATH)


def evaluate_settings():
    """Execute portal/settings.py in the current environment. Omit the lazy keys, since reading one creates its file."""
    namespace = runpy.run_path(portal_settings.__file__)
    return {name: value for name, value in namespace.items() if name.isupper() and not isinstance(value, Promise)}


@pytest.fixture
def behind_https(actors, settings, monkeypatch):
    """Run a gateway with every setting that portal/settings.py derives from an HTTPS FIGURE_PORTAL_PUBLIC_URL."""
    defaults = evaluate_settings()
    monkeypatch.setenv("FIGURE_PORTAL_PUBLIC_URL", "https://figures.example.com")
    for name, value in evaluate_settings().items():
        if name not in defaults or value != defaults[name]:
            setattr(settings, name, value)
    with GatewayServer():
        yield


@parametrize_paths
def test_disallowed_host_returns_400(actors, behind_https, path):
    response = actors.router.post(path, BODIES_BY_PATH[path], **PROXY_HEADERS | {"host": "other.example.com"})
    assert response.status_code == 400
    assert response.body["code"] == "bad_request"
    assert not Submission.objects.exists()


@parametrize_paths
def test_plain_http_is_redirected_to_public_url(actors, behind_https, path):
    response = actors.router.post(f"{path}?a=1", BODIES_BY_PATH[path], host=PROXY_HEADERS["host"])
    assert response.status_code == 301
    assert response.url == f"https://figures.example.com/api/v1/{path}?a=1"
    assert not Submission.objects.exists()


@parametrize_paths
def test_response_has_security_headers_and_request_id(actors, behind_https, path):
    response = actors.router.post(path, BODIES_BY_PATH[path], x_request_id="from-the-proxy", **PROXY_HEADERS)
    assert response.status_code in (200, 201)
    assert response["Strict-Transport-Security"] == "max-age=31536000"
    assert response["X-Content-Type-Options"] == "nosniff"
    assert response["X-Request-ID"] == "from-the-proxy"


def test_redirect_from_localhost_uses_public_host(actors, behind_https):
    response = actors.router.get("submissions", host="localhost:8000")
    assert response.url == "https://figures.example.com/api/v1/submissions"


def test_login_at_public_origin_sets_secure_cookies(actors, client, behind_https):
    credentials = {"username": actors.auditor.account.username, "password": actors.auditor.password}
    # The proxy rewrites Host, so only CSRF_TRUSTED_ORIGINS can match Origin.
    headers = PROXY_HEADERS | {"host": "localhost:8000", "origin": "https://figures.example.com"}
    response = client.post("/admin/login/", credentials, headers=headers)
    assert response.status_code == 302
    assert response.cookies["sessionid"]["secure"]
    assert response.cookies["csrftoken"]["secure"]


@pytest.mark.parametrize("probe", ["/healthz", "/readyz"])
def test_probes_skip_host_and_https_checks(actors, behind_https, probe):
    assert actors.router.get(probe, host="127.0.0.1:8000").status_code == 200


def test_metrics_skip_host_and_https_checks_but_require_role(actors, behind_https):
    assert actors.auditor.get("/metrics", host="192.0.2.7:8000").status_code == 200
    assert actors.router.get("/metrics", host="192.0.2.7:8000").status_code == 403


def test_next_link_uses_public_url(actors, behind_https):
    actors.router.post("figures/batch", b"[1, 2]", **PROXY_HEADERS)
    next_url = actors.router.get("submissions?limit=1", **PROXY_HEADERS | {"host": "localhost:8000"}).body["next"]
    assert next_url.startswith("https://figures.example.com/api/v1/submissions?cursor=")


@parametrize_paths
def test_body_size_is_limited_per_route(actors, path):
    limit = 8 * 1024 * 1024 if "batch" in path else 64 * 1024
    assert actors.router.post(path, BODIES_BY_PATH[path].ljust(limit)).status_code in (200, 201)
    assert actors.router.post(path, BODIES_BY_PATH[path].ljust(limit + 1)).body["code"] == "too_large"


@parametrize_paths
def test_nul_in_url_is_refused(actors, path):
    assert actors.router.post(f"{path}?a=%00", BODIES_BY_PATH[path]).body["code"] == "invalid_text"


def test_refused_page_request_returns_html(client, behind_https):
    response = client.get("/admin/login/")
    assert response.status_code == 400
    assert response["Content-Type"] == "text/html; charset=utf-8"


@pytest.mark.parametrize("path", ["figures", "figures/batch"])
def test_batched_view_allows_only_post(actors, path):
    response = actors.router.get(path)
    assert response.status_code == 405
    assert response["Allow"] == "POST, OPTIONS"


@pytest.mark.django_db(transaction=True)
def test_running_request_times_out_while_database_is_stalled(actors, monkeypatch):
    submission_id = actors.router.send(make_figure())["id"]
    monkeypatch.setattr(timeouts, "QUEUE", 1)
    monkeypatch.setattr(timeouts, "STALLED_REQUEST", 1)
    # Simulate a stall that another thread has just recorded.
    monkeypatch.setattr(outages, "_last_stall", (math.inf, OUTAGE_REPLICATION_WAIT))
    with closing(connections.create_connection(connection.alias)) as lock_connection:
        lock_connection.cursor().execute("BEGIN; LOCK figures_submission")
        response = actors.router.get(f"submissions/{submission_id}")
    assert response.status_code == 503
    assert response.body["detail"].startswith(OUTAGE_REPLICATION_WAIT)
