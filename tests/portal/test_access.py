"""Authentication, account management in the admin, and sign-in lockouts."""

import logging
import time
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

import pytest
from axes.models import AccessAttempt
from django.core.exceptions import ValidationError
from django.db import IntegrityError, connection, transaction
from django.db.models import F

from portal import logs
from portal.accounts.services import reset_password, update_person
from portal.management.commands import create_service
from portal.models import AuditEvent, Key, Person, Service
from tests.support.actors import make_person
from tests.support.forms import extract_secret
from tests.support.gateway import GatewayClient, run_concurrently

ACCOUNT_MODEL_NAMES = ["person", "service", "key"]


def sign_in(username, password, client=None):
    """Post the login form. The status is 302 on success, 200 on failure and 429 during a lockout."""
    return (client or GatewayClient()).post("/admin/login/", {"username": username, "password": password})


def create_secret(admin, url, form_data):
    """Post an admin form that generates a password or API key, and return the plaintext."""
    return extract_secret(admin.admin_client.post(url, form_data, follow=True))


def get_audit_actions(**filters):
    return list(AuditEvent.objects.filter(**filters).order_by("id").values_list("action", flat=True))


def test_session_does_not_authenticate_api_requests(actors):
    assert actors.admin.admin_client.get("/api/v1/registry").status_code == 401


def test_api_key_does_not_authenticate_admin_pages(actors):
    assert actors.admin.get("/admin/").status_code == 302


@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [
        ("GET", "unknown", 404),
        ("GET", "submissions/7", 404),
        ("GET", f"changes/{10**30}", 404),
        ("DELETE", "registry", 405),
    ],
)
def test_api_error_is_problem_json_even_if_client_accepts_html(actors, method, path, expected_status):
    response = actors.admin.request(method, path, accept="text/html")
    assert response.status_code == expected_status
    assert response["Content-Type"] == "application/problem+json"


def test_api_key_secret_is_not_stored_or_displayed_again(actors):
    secret = create_secret(actors.admin, "/admin/portal/service/add/", {"name": "new", "is_active": "on"})
    key = Key.objects.get(service__name="new")
    assert secret not in actors.admin.admin_client.get(f"/admin/portal/key/{key.pk}/change/").text
    assert secret not in str(list(Key.objects.values()))
    assert secret not in str(list(AuditEvent.objects.values()))


def test_admin_rotates_service_key(actors):
    old_secret = create_secret(actors.admin, "/admin/portal/service/add/", {"name": "new", "is_active": "on"})
    old_key = Key.objects.get(service__name="new")
    new_secret = create_secret(actors.admin, "/admin/portal/key/add/", {"service": old_key.service_id, "days": 30})

    actors.admin.admin_client.post(f"/admin/portal/key/{old_key.pk}/change/", {"revoke": "on"})

    assert actors.router.get("registry", authorization=f"Bearer {old_secret}").status_code == 401
    assert actors.router.get("registry", authorization=f"Bearer {new_secret}").status_code == 200
    actions = get_audit_actions(actor="admin", target="new")
    assert actions == ["service.created", "key.issued", "key.issued", "key.revoked"]


@pytest.mark.parametrize("owner_fields", [[], ["service", "person"]], ids=["no_owner", "two_owners"])
def test_key_requires_exactly_one_owner(actors, owner_fields):
    owner_ids = {"service": actors.router.account.pk, "person": actors.author.account.pk}
    response = actors.admin.admin_client.post(
        "/admin/portal/key/add/", {name: owner_ids[name] for name in owner_fields}
    )
    assert "Choose a service or a person" in response.text


def test_new_person_signs_in_with_generated_password(actors, client):
    password = create_secret(actors.admin, "/admin/portal/person/add/", {"username": "new", "roles": ["auditor"]})
    assert sign_in("new", password, client).status_code == 302
    assert client.get("/admin/").status_code == 200


def test_admin_resets_password_and_changes_roles_in_one_form(actors):
    old_session = actors.auditor.admin_client
    url = f"/admin/portal/person/{actors.auditor.account.pk}/change/"

    password = create_secret(actors.admin, url, {"roles": ["maintainer"], "is_active": "on", "new_password": "on"})

    assert old_session.get("/admin/").status_code == 302
    assert sign_in("auditor", password).status_code == 302
    event = AuditEvent.objects.get(action="person.updated")
    assert event.details == {"before": {"roles": ["auditor"]}, "after": {"roles": ["maintainer"]}}


def test_deactivation_immediately_invalidates_sessions_and_keys(actors):
    assert actors.auditor.admin_client.get("/admin/").status_code == 200
    actors.admin.admin_client.post(f"/admin/portal/person/{actors.auditor.account.pk}/change/", {"roles": ["auditor"]})
    assert actors.auditor.admin_client.get("/admin/").status_code == 302
    assert actors.auditor.get("registry").status_code == 401


def test_reactivation_does_not_restore_sessions(actors):
    old_session = actors.auditor.admin_client
    update_person(actors.auditor.account, roles=["auditor"], is_active=False, actor="test")
    update_person(actors.auditor.account, roles=["auditor"], is_active=True, actor="test")
    assert old_session.get("/admin/").status_code == 302


def test_last_active_admin_cannot_be_deactivated(actors):
    url = f"/admin/portal/person/{actors.admin.account.pk}/change/"
    assert "only active admin" in actors.admin.admin_client.post(url, {"roles": ["admin"]}).text


@pytest.mark.django_db(transaction=True)
def test_concurrent_demotions_leave_one_admin(actors):
    admins = [actors.admin.account, make_person("second", "admin").account]

    def demote_admin(admin):
        with suppress(ValidationError), closing(connection), transaction.atomic():
            update_person(admin, roles=["auditor"], is_active=True, actor="test")
            time.sleep(0.2)  # Let the other transaction start before this one commits.

    run_concurrently(*(partial(demote_admin, admin) for admin in admins))
    assert Person.objects.filter(roles__contains=["admin"]).count() == 1


@pytest.mark.parametrize("model_name", ACCOUNT_MODEL_NAMES)
def test_account_management_requires_admin_role(actors, model_name):
    list_url = f"/admin/portal/{model_name}/"
    assert actors.author.admin_client.get(list_url).status_code == 403
    assert list_url not in actors.author.admin_client.get("/admin/").text
    assert actors.author.admin_client.post(f"{list_url}add/").status_code == 403
    assert actors.auditor.admin_client.post(f"{list_url}add/").status_code == 403


@pytest.mark.parametrize("model_name", ACCOUNT_MODEL_NAMES)
def test_database_rejects_deleting_account_rows(actors, model_name):
    with pytest.raises(IntegrityError, match="is refused"):
        connection.cursor().execute(f"DELETE FROM portal_{model_name}")


def test_person_list_rejects_filter_on_password_hash(actors):
    assert actors.admin.admin_client.get("/admin/portal/person/?password__startswith=m").status_code == 400


@pytest.mark.parametrize("submitted_username", ["auditor", "auditor ", "\uff41uditor"])
def test_lockout_applies_to_one_username_and_ip_address_for_15_minutes(actors, submitted_username):
    assert [sign_in(submitted_username, "incorrect").status_code for _ in range(5)] == [200] * 4 + [429]
    assert sign_in("auditor", actors.auditor.password).status_code == 429
    assert get_audit_actions(actor="auditor") == ["session.sign_in_failed"] * 4 + ["session.locked_out"]

    assert sign_in("author", actors.author.password).status_code == 302
    assert sign_in("auditor", actors.auditor.password, GatewayClient(REMOTE_ADDR="127.0.0.2")).status_code == 302

    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=16))
    assert sign_in("auditor", actors.auditor.password).status_code == 302


def test_password_reset_clears_lockout(actors):
    assert [sign_in("auditor", "incorrect").status_code for _ in range(5)][-1] == 429
    password = reset_password(actors.auditor.account, actor="test")
    assert sign_in("auditor", password).status_code == 302


@pytest.mark.parametrize("username", ["a\0b", "n" * 5000, "hunter2", ""], ids=["nul", "long", "password", "empty"])
def test_unknown_username_is_rejected_without_audit_event(actors, username):
    assert sign_in(username, "incorrect").status_code == 200
    assert get_audit_actions(action__startswith="session") == []


def test_sign_in_password_change_and_sign_out_are_audited(actors, client):
    def change_password(password):
        form_data = {"old_password": actors.auditor.password, "new_password1": password, "new_password2": password}
        return client.post("/admin/password_change/", form_data)

    sign_in("auditor", "incorrect")
    sign_in("auditor", actors.auditor.password, client)
    assert change_password("password1234").status_code == 200  # Rejected as too common, so it is not audited.
    assert change_password("a long and unusual phrase").status_code == 302
    client.post("/admin/logout/")

    assert get_audit_actions(actor="auditor") == [
        "session.sign_in_failed",
        "session.signed_in",
        "person.password_changed",
        "session.signed_out",
    ]


def test_logged_database_error_has_sqlstate_but_no_row_data(db):
    with pytest.raises(IntegrityError, match="7654") as exc_info:
        connection.cursor().execute("INSERT INTO figures_submission (decision) VALUES (%s)", ["7654"])
    record = logging.LogRecord("x", logging.ERROR, "", 0, "failed", (), (exc_info.type, exc_info.value, exc_info.tb))
    log_line = logs.JSONLogFormatter().format(record)
    assert "IntegrityError (SQLSTATE 23502)" in log_line
    assert "Failing row" not in log_line


def test_service_owner_is_editable_and_searchable(actors):
    create_service.Command().handle(name="billing", owner="Team Payments")
    url = f"/admin/portal/service/{Service.objects.get(owner='Team Payments').pk}/change/"
    actors.admin.admin_client.post(url, {"owner": "#finops", "is_active": "on"})
    response = actors.admin.admin_client.get("/admin/portal/service/?q=FINOPS")
    assert [service.name for service in response.context["cl"].result_list] == ["billing"]
    assert "billing" in response.text


def test_create_service_rejects_owner_over_200_characters(db):
    with pytest.raises(ValidationError, match="at most 200"):
        create_service.Command().handle(name="billing", owner="x" * 201)
