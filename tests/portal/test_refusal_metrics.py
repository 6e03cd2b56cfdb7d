"""Every response that refuses a request is logged and counted. A stored rejection is a decision, not a refusal."""

import pytest
from prometheus_client import REGISTRY

from tests.factories import make_figure
from tests.support.gateway import GatewayServer


def get_refusal_count(status):
    return REGISTRY.get_sample_value("figure_portal_refusals_total", {"status": str(status)}) or 0


def get_logged_requests(caplog):
    return [(record.status, record.code) for record in caplog.records if record.name == "portal.requests"]


@pytest.mark.parametrize(
    ("path", "headers", "status", "code"),
    [
        ("figures", {"content_encoding": "gzip"}, 400, "malformed_gzip"),
        ("figures/batch", {"content_encoding": "gzip"}, 400, "malformed_gzip"),
        ("figures", {"host": "other.example.com"}, 400, "bad_request"),
        ("retractions", {}, 422, None),
    ],
)
def test_refusal_is_logged_and_counted(actors, caplog, settings, path, headers, status, code):
    settings.ALLOWED_HOSTS = ["testserver"]
    count_before = get_refusal_count(status)
    assert actors.router.post(path, make_figure(), **headers).status_code == status
    assert get_logged_requests(caplog) == [(status, code)]
    assert get_refusal_count(status) == count_before + 1


def test_redirect_to_https_is_logged_and_counted(actors, caplog, settings):
    settings.SECURE_SSL_REDIRECT = True
    count_before = get_refusal_count(301)
    with GatewayServer():
        actors.router.post("figures", make_figure())
    assert get_logged_requests(caplog) == [(301, "https_required")]
    assert get_refusal_count(301) == count_before + 1


@pytest.mark.parametrize(("body", "status"), [(b"{", 400), (b"{}", 422)])
def test_stored_rejection_is_not_a_refusal(actors, caplog, body, status):
    count_before = get_refusal_count(status)
    assert actors.router.post("figures", body).status_code == status
    assert get_logged_requests(caplog) == []
    assert get_refusal_count(status) == count_before
