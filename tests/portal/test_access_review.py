"""Access review pages and exports, API key usage tracking, and the `deactivate_user` command."""

import csv
import io
import json
from contextlib import closing
from operator import attrgetter

import pytest
from django.core.exceptions import ValidationError
from django.db import connection, connections

from portal.accounts import api_keys
from portal.accounts.api_keys import KEY_USAGE_UPDATE_INTERVAL_SECONDS
from portal.management.commands import deactivate_user
from portal.models import AuditEvent, Key
from tests.support.databases import execute_sql
from tests.support.gateway import GatewayClient


@pytest.fixture(autouse=True)
def reset_key_usage_throttle(monkeypatch):
    monkeypatch.setattr(api_keys, "_next_usage_update_at", {})


def get_last_used_at(account_client):
    return Key.objects.get(pk=account_client.key.pk).last_used_at


def export_rows(account_client, model_name, **filters):
    response = account_client.admin_client.get(f"/admin/portal/{model_name}/", {"export": "jsonl", **filters})
    return [json.loads(line) for line in response.text.splitlines()]


def test_auditor_navigation_links_to_access_review(actors):
    assert "Access review" in actors.auditor.admin_client.get("/admin/").text


@pytest.mark.parametrize(
    ("model_name", "attribute_path"),
    [("person", "author.account"), ("service", "router.account"), ("key", "router.key")],
)
def test_auditor_has_read_only_access(actors, model_name, attribute_path):
    client, instance = actors.auditor.admin_client, attrgetter(attribute_path)(actors)
    assert str(instance) in client.get(f"/admin/portal/{model_name}/").text

    change_url = f"/admin/portal/{model_name}/{instance.pk}/change/"
    response = client.get(change_url)
    assert response.status_code == 200
    assert 'name="_save"' not in response.text
    assert "md5$" not in response.text  # The prefix of a password hash under the test settings.
    assert client.post(change_url, {"revoke": "on"}).status_code == 403


@pytest.mark.parametrize("model_name", ["person", "service", "key"])
def test_export_requires_access_review_role(actors, model_name):
    url = f"/admin/portal/{model_name}/?export=csv"
    assert actors.author.admin_client.get(url).status_code == 403
    assert GatewayClient().get(url).status_code == 302


def test_person_export_has_roles_key_count_and_last_sign_in(actors):
    rows_by_name = {row["name"]: row for row in export_rows(actors.auditor, "person")}
    assert rows_by_name["admin"]["roles"] == "admin"
    assert rows_by_name["admin"]["live_keys"] == 1
    assert [name for name, row in rows_by_name.items() if row["last_signed_in_at"]] == ["auditor"]


def test_service_export_has_last_key_use(actors):
    actors.router.get("registry")
    assert [row["name"] for row in export_rows(actors.auditor, "service") if row["key_last_used_at"]] == ["router"]


def test_key_export_filtered_by_secret_returns_one_key_and_audits_only_its_prefix(actors):
    actors.router.get("registry")
    [row] = export_rows(actors.auditor, "key", q=actors.router.secret)
    assert row["owner"] == "router"
    assert row["roles"] == "service"
    assert row["state"] == "live"
    assert row["expires_at"] is None
    assert row["last_used_at"]
    assert AuditEvent.objects.get(action="list.exported", target="keys").details["filters"] == {"q": row["key"]}


def test_csv_export_has_one_row_per_key(actors):
    content = actors.auditor.admin_client.get("/admin/portal/key/?export=csv").content.decode("utf-8-sig")
    assert len(list(csv.DictReader(io.StringIO(content)))) == Key.objects.count()


@pytest.mark.parametrize("query", ["export=pdf", "export=csv&service__id__exact=x", "export=csv&digest=1"])
def test_invalid_export_query_returns_400(actors, query):
    assert actors.auditor.admin_client.get(f"/admin/portal/key/?{query}").status_code == 400


def test_last_used_at_is_updated_once_per_interval(actors):
    assert get_last_used_at(actors.author) is None
    actors.author.get("registry")
    first_used_at = get_last_used_at(actors.author)

    actors.author.get("registry")
    assert get_last_used_at(actors.author) == first_used_at

    api_keys._next_usage_update_at[actors.author.key.pk] -= KEY_USAGE_UPDATE_INTERVAL_SECONDS
    actors.author.get("registry")
    assert get_last_used_at(actors.author) > first_used_at


def test_intake_updates_last_used_at(actors):
    assert actors.router.post("figures", {}).status_code == 422
    assert get_last_used_at(actors.router)


@pytest.mark.django_db(transaction=True)
def test_request_succeeds_if_usage_update_is_blocked_or_fails(actors):
    with closing(connections.create_connection(connection.alias)) as locking_connection:
        locking_connection.cursor().execute("BEGIN; SELECT FROM portal_key FOR UPDATE")
        assert actors.author.get("registry").status_code == 200
    assert get_last_used_at(actors.author) is None

    execute_sql("ALTER TABLE portal_key ADD CHECK (last_used_at IS NULL)")
    assert actors.router.get("registry").status_code == 200
    assert get_last_used_at(actors.router) is None


@pytest.mark.django_db(transaction=True)
def test_first_key_use_succeeds_on_read_only_database(actors):
    execute_sql(f"ALTER DATABASE {connection.settings_dict['NAME']} SET default_transaction_read_only = on")
    assert actors.router.get("submissions").status_code == 200
    assert get_last_used_at(actors.router) is None


def test_deactivate_user_invalidates_sessions_and_keys(actors):
    old_session = actors.author.admin_client
    deactivate_user.Command().handle(name="AUTHOR")
    assert old_session.get("/admin/").status_code == 302
    assert actors.author.get("registry").status_code == 401


def test_deactivate_user_is_idempotent(actors):
    deactivate_user.Command().handle(name="author")
    deactivate_user.Command().handle(name="author")
    [event] = AuditEvent.objects.filter(action="person.updated")
    assert event.details["after"] == {"is_active": False}


@pytest.mark.parametrize(
    ("name", "expected_message"), [("unknown", "No person is named unknown"), ("admin", "only active admin")]
)
def test_deactivate_user_rejects_unknown_name_and_last_admin(actors, name, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        deactivate_user.Command().handle(name=name)
