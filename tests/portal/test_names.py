"""Case-insensitive name uniqueness, key and audit trail search, and audit detail formatting."""

import pytest
from django.core.exceptions import ValidationError

from portal.accounts.services import create_person
from portal.audit.formatting import DetailLine, build_detail_lines
from portal.audit.services import OPERATOR_ACTOR
from portal.models import AuditEvent
from tests.support.actors import make_person


def search_audit_trail(account_client, **query):
    """Return the `(action, target)` of each matching event, newest first."""
    response = account_client.admin_client.get("/admin/audit/", query)
    return [(event.action, event.target) for event in response.context["rows"]]


@pytest.mark.parametrize("duplicate_name", ["RENÉ.B", "rené.b", "\uff52ené.b"])
def test_username_is_unique_ignoring_case(db, duplicate_name):
    for name in ("René.b", "René-b", "René"):  # Distinct, provided that the pattern is escaped and anchored.
        create_person(name, ["auditor"], actor=OPERATOR_ACTOR)
    with pytest.raises(ValidationError, match=r"René\.b exists already"):
        create_person(duplicate_name, ["auditor"], actor=OPERATOR_ACTOR)


def test_service_name_is_unique_ignoring_case(actors):
    response = actors.admin.admin_client.post("/admin/portal/service/add/", {"name": "Router"})
    assert response.context["adminform"].form.errors == {
        "name": ["router exists already. Names must differ by more than case."]
    }


@pytest.mark.parametrize("term_template", ["{secret}", "Bearer {secret} ", "{secret:.20}", "{key}", "ENÉ"])
def test_key_search_matches_secret_prefix_or_partial_owner_name(actors, term_template):
    owner = make_person("René", "auditor")
    search_term = term_template.format(secret=owner.secret, key=owner.key)
    response = actors.admin.admin_client.get("/admin/portal/key/", {"q": search_term})
    assert list(response.context["cl"].result_list) == [owner.key]
    assert owner.secret not in response.text


@pytest.mark.parametrize("search_term", ["(", "\\", "[a", ".*", "***=", pytest.param("ß" * 5000, id="long"), "\\é"])
@pytest.mark.parametrize("url", ["/admin/portal/key/?q=", "/admin/audit/?actor="])
def test_search_term_is_not_interpreted_as_regex(actors, url, search_term):
    response = actors.admin.admin_client.get(url + search_term)
    assert response.status_code in (200, 400)
    assert actors.router.key.prefix not in response.text


def test_audit_search_matches_substring_ignoring_case(actors):
    events = search_audit_trail(actors.auditor, target="OUT", actor="Command")
    assert events == [("key.issued", "router"), ("service.created", "router")]


@pytest.mark.parametrize(
    ("search_term", "expected_targets"), [("auditor", {"auditor", "auditor2"}), ('"auditor"', {"auditor"})]
)
def test_audit_search_is_exact_only_if_quoted(actors, search_term, expected_targets):
    make_person("auditor2", "auditor")
    assert {target for _, target in search_audit_trail(actors.auditor, target=search_term)} == expected_targets


def test_audit_search_matches_api_key(actors):
    assert search_audit_trail(actors.auditor, target=actors.cache.secret) == [("key.issued", "cache")]


def test_audit_export_records_only_prefix_of_searched_key(actors):
    actors.auditor.admin_client.get("/admin/audit/", {"target": actors.cache.secret, "export": "csv"})
    assert AuditEvent.objects.get(action="list.exported").details["filters"] == {"target": str(actors.cache.key)}


def test_audit_details_are_flattened_into_lines():
    details = {
        "before": {"is_active": True, "roles": ["admin", "auditor"]},
        "after": {"is_active": False, "roles": ["admin"]},
        "comment": "",
        "proposal": {"labels": [{"id": "a_b", "replaced_by": None}], "guards": [{"id": "c"}]},
    }
    assert build_detail_lines(details) == [
        DetailLine("is active", "no", before="yes"),
        DetailLine("roles", "admin", before="admin, auditor"),
        DetailLine("proposal / labels / a_b / replaced_by", "none"),
        DetailLine("proposal / guards / 1 / id", "c"),
    ]
