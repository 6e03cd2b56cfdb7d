"""Admin forms that are submitted twice, from a stale page, or after their session has expired."""

import base64
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest.mock import Mock

import httpx
import pytest
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from django.db import connection, transaction
from django.db.models import F
from hypothesis import given
from hypothesis import strategies as st

from portal.accounts import admin as accounts_admin
from portal.accounts.services import update_person, update_service
from portal.audit.services import OPERATOR_ACTOR
from portal.models import AuditEvent, Key, PendingSecret, Person, Service, SubmittedForm
from portal.utils.merging import EditConflictError, merge_edit
from tests.factories import make_figure
from tests.support.actors import make_person
from tests.support.forms import extract_secret, parse_forms, parse_last_form
from tests.support.gateway import GatewayClient, GatewayServer, run_concurrently
from tests.support.processes import wait_until


def get_change_url(instance):
    return f"/admin/portal/{instance._meta.model_name}/{instance.pk}/change/"


# Stale forms


def test_stale_form_does_not_reactivate_service(actors):
    router = actors.router.account
    client = actors.admin.admin_client
    stale_form = parse_last_form(client.get(get_change_url(router)))
    update_service(router, is_active=False, figures_per_minute=5, actor=OPERATOR_ACTOR)
    assert "Saved your changes" in stale_form.send(client, description="Routes.", follow=True).text
    router.refresh_from_db()
    assert not router.is_active
    assert router.figures_per_minute == 5
    assert router.description == "Routes."


def test_stale_form_does_not_restore_person_or_role(actors):
    author = actors.author.account
    client = actors.admin.admin_client
    stale_form = parse_last_form(client.get(get_change_url(author)))
    update_person(author, roles=["auditor"], is_active=False, actor=OPERATOR_ACTOR)
    assert "Nothing was changed" in stale_form.send(client, follow=True).text
    stale_form.send(client, roles=["maintainer", "admin"])
    author.refresh_from_db()
    assert not author.is_active
    assert author.roles == ["admin", "auditor"]


def test_conflict_preserves_input_and_second_save_resolves_it(actors):
    router = actors.router.account
    client = actors.admin.admin_client
    stale_form = parse_last_form(client.get(get_change_url(router)))
    update_service(router, description="Theirs", is_active=False, actor=OPERATOR_ACTOR)
    conflict_response = stale_form.send(client, description="Mine", figures_per_minute=7)
    assert "It is now: Theirs." in conflict_response.text
    assert Service.objects.get(pk=router.pk).figures_per_minute is None
    assert parse_last_form(conflict_response).visible_values == {
        "owner": [""],
        "description": ["Mine"],
        "figures_per_minute": ["7"],
        "is_active": [],
    }
    parse_last_form(conflict_response).send(client)
    router.refresh_from_db()
    assert router.description == "Mine"
    assert router.figures_per_minute == 7
    assert not router.is_active


def test_invalid_signature_saves_nothing(actors):
    router = actors.router.account
    client = actors.admin.admin_client
    response = parse_last_form(client.get(get_change_url(router))).send(
        client, initial_state="invalid", description="Mine"
    )
    assert "out of date" in response.text
    assert Service.objects.get(pk=router.pk).description == router.description


ROLE_SET_STRATEGY = st.sets(st.sampled_from("abc"), min_size=1)


@given(ROLE_SET_STRATEGY, ROLE_SET_STRATEGY, ROLE_SET_STRATEGY)
def test_role_merge_keeps_additions_and_removals_of_both_edits(initial, submitted, current):
    merge = partial(
        merge_edit, initial={"r": list(initial)}, submitted={"r": list(submitted)}, current={"r": list(current)}
    )
    if expected := (initial & submitted & current) | ((submitted | current) - initial):
        assert merge() == {"r": sorted(expected)}
    else:
        with pytest.raises(EditConflictError):
            merge()


def test_key_form_reports_each_revocation_outcome(actors):
    client = actors.admin.admin_client
    form, stale_form = (parse_last_form(client.get(get_change_url(actors.router.key))) for _ in range(2))
    assert "Nothing was changed" in form.send(client, follow=True).text
    assert "of router is revoked" in form.send(client, revoke="on", follow=True).text
    assert "was revoked already" in stale_form.send(client, revoke="on", follow=True).text
    assert parse_last_form(client.get(get_change_url(actors.router.key))).buttons == []


# Duplicate submissions


@pytest.mark.django_db(transaction=True)
def test_concurrent_duplicates_on_two_nodes_create_one_person(actors, server):
    client = actors.admin.admin_client
    form = parse_last_form(client.get("/admin/portal/person/add/"))
    cookies = {name: cookie.value for name, cookie in client.cookies.items()}
    values = form.values | {"username": "new", "roles": "auditor"}
    request = httpx.Request("POST", f"http://testserver{form.action}", data=values, cookies=cookies)

    with GatewayServer() as other_server, ThreadPoolExecutor() as pool:
        with transaction.atomic():
            connection.cursor().execute("LOCK portal_auditevent")
            futures = [pool.submit(node.send, request) for node in (server, other_server)]
            blocked_count_sql = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            wait_until(lambda: connection.cursor().execute(blocked_count_sql).fetchone()[0] >= 2)
        [location] = {future.result().headers["Location"] for future in futures}
        assert Person.objects.get(username="new").check_password(extract_secret(client.get(location)))


@pytest.mark.django_db(transaction=True)
def test_concurrent_creation_of_same_username_succeeds_once(actors):
    clients = actors.admin.admin_client, make_person("second", "admin").admin_client
    add_url = "/admin/portal/person/add/"
    requests = [
        partial(client.post, add_url, {"username": name, "roles": "auditor"})
        for client, name in zip(clients, ["new", "New"], strict=True)
    ]
    assert sorted(response.status_code for response in run_concurrently(*requests)) == [200, 302]


def test_duplicate_replays_messages_of_discarded_response(actors):
    client = actors.admin.admin_client
    form = parse_last_form(client.get(get_change_url(actors.router.key)))
    form.send(client, revoke="on")
    del client.cookies["messages"]
    for _ in range(2):
        text = form.send(client, revoke="on", follow=True).text
        assert text.count("of router is revoked") == 1
        assert text.count("was already submitted") == 1


def test_form_can_be_resubmitted_after_500(actors, monkeypatch):
    client = actors.admin.admin_client
    client.raise_request_exception = False
    form = parse_last_form(client.get("/admin/portal/service/add/"))
    with monkeypatch.context() as patch:
        patch.delattr(accounts_admin, "issue_api_key")
        assert form.send(client, name="new").status_code == 500
    assert extract_secret(form.send(client, name="new", follow=True))


def test_service_error_is_shown_on_form_and_rolls_back_earlier_writes(actors, monkeypatch):
    client = actors.admin.admin_client
    form = parse_last_form(client.get("/admin/portal/service/add/"))
    event_count = AuditEvent.objects.count()
    issue_key = Mock(side_effect=ValidationError({"prefix": "Invalid prefix."}))
    monkeypatch.setattr(accounts_admin, "issue_api_key", issue_key)
    response = form.send(client, name="new")
    assert response.context["adminform"].form.non_field_errors() == ["Invalid prefix."]
    assert issue_key.call_count == 1
    assert parse_last_form(response).values["name"] == ["new"]
    assert not Service.objects.filter(name="new").exists()
    assert AuditEvent.objects.count() == event_count


def test_repeated_download_is_served_and_audited_each_time(actors):
    client = actors.auditor.admin_client
    page = client.get(f"/admin/submissions/{actors.router.send(make_figure())['id']}/")
    [form] = [form for form in parse_forms(page) if "payload" in form.action]
    assert [form.send(client).status_code for _ in range(2)] == [200, 200]
    assert AuditEvent.objects.filter(action__contains="downloaded").count() == 2


def test_submitted_forms_are_deleted_after_session_lifetime(actors):
    for _ in range(2):
        SubmittedForm.objects.update(sent_at=F("sent_at") - timedelta(days=15))
        parse_last_form(actors.admin.admin_client.get(get_change_url(actors.router.key))).send(
            actors.admin.admin_client
        )
    assert SubmittedForm.objects.count() == 1


# Secrets


@pytest.fixture
def secret_response(actors):
    """Issue a key, and return the response that displays its secret."""
    form = parse_last_form(actors.admin.admin_client.get("/admin/portal/key/add/"))
    return actors.admin.admin_client.get(form.send(actors.admin.admin_client, service=actors.router.account.pk).url)


def test_pending_secret_is_not_stored_in_plaintext(actors, secret_response):
    secret = extract_secret(secret_response)
    stored_values = [
        *(list(model.objects.values()) for model in (SubmittedForm, PendingSecret, AuditEvent)),
        [session.get_decoded() for session in Session.objects.all()],
        base64.urlsafe_b64decode(PendingSecret.objects.get().encrypted),
        actors.admin.admin_client.cookies,
    ]
    assert secret not in str(stored_values)


def test_pending_secret_is_hidden_from_other_sessions(actors, secret_response):
    url = secret_response.wsgi_request.path
    second_session = GatewayClient()
    second_session.post("/admin/login/", {"username": "admin", "password": actors.admin.password})
    assert "be displayed again" in second_session.get(url).text
    assert "be displayed again" in make_person("second", "admin").admin_client.get(url).text


def test_reloading_secret_page_issues_no_key(actors, secret_response):
    response = actors.admin.admin_client.get(secret_response.wsgi_request.path)
    assert extract_secret(response) == extract_secret(secret_response)
    assert Key.objects.filter(service=actors.router.account).count() == 2


def test_confirming_secret_page_deletes_pending_secret(actors, secret_response):
    client = actors.admin.admin_client
    url = secret_response.wsgi_request.path
    assert parse_last_form(secret_response).send(client).url == "/admin/portal/key/"
    assert extract_secret(secret_response) not in client.get(url).text
    assert Key.objects.filter(service=actors.router.account).count() == 2
    assert not PendingSecret.objects.exists()


def test_pending_secret_expires_after_ten_minutes(actors, secret_response):
    PendingSecret.objects.update(expires_at=F("expires_at") - timedelta(minutes=10))
    assert extract_secret(secret_response) not in actors.admin.admin_client.get(secret_response.wsgi_request.path).text


def test_admin_cannot_generate_own_password(actors):
    client = actors.admin.admin_client
    form = parse_last_form(client.get(get_change_url(actors.admin.account)))
    assert "use Change password" in form.send(client, new_password="on").text
    assert client.get("/admin/").status_code == 200


# Expired sessions and CSRF tokens


def make_csrf_client():
    return GatewayClient(enforce_csrf_checks=True)


def sign_in(client, actor, url="/admin/login/"):
    form = parse_last_form(client.get(url))
    return form.send(client, username=str(actor.account), password=actor.password, follow=True)


@pytest.mark.parametrize("clear_cookies", [False, True])
def test_post_with_expired_session_returns_to_form_page_after_login(actors, clear_cookies):
    client = make_csrf_client()
    url = f"/admin/submissions/{actors.router.send(make_figure())['id']}/?a=b"
    form = parse_last_form(sign_in(client, actors.auditor, f"/admin/login/?next={url}"))
    Session.objects.all().delete()
    if clear_cookies:
        client.cookies.clear()
    response = sign_in(client, actors.auditor, form.send(client).url)
    assert response.status_code == 200
    assert response.redirect_chain[-1][0] == url
    assert "the form was not processed" in response.text


@pytest.mark.parametrize("referer", ["", "https://elsewhere.example/admin/try/", "http://testserver/admin/logout/"])
def test_unusable_referer_falls_back_to_nearest_page(actors, client, referer):
    page = f"/admin/submissions/{actors.router.send(make_figure())['id']}/"
    url = client.post(f"{page}payload/", headers={"referer": referer}).url
    assert sign_in(client, actors.auditor, url).redirect_chain[-1][0] == page


def test_processed_form_is_replayed_after_session_expiry(actors):
    client = actors.admin.admin_client
    form = parse_last_form(client.get(get_change_url(actors.router.key)))
    form.send(client, revoke="on")
    Session.objects.all().delete()
    text = form.send(client, revoke="on", follow=True).text
    assert "is revoked" in text
    assert "the form was not processed" not in text


def test_login_from_second_tab_redirects_to_next_url(actors):
    client = make_csrf_client()
    second_tab_form = parse_last_form(client.get("/admin/login/?next=/admin/audit/"))
    sign_in(client, actors.auditor)
    response = second_tab_form.send(client, username="admin", password=actors.admin.password, follow=True)
    assert response.redirect_chain == [("/admin/audit/", 302)]
    assert "already signed in as auditor" in response.text


def test_login_page_ignores_external_next_url_when_signed_in(actors):
    client = actors.auditor.admin_client
    assert client.get("/admin/login/?next=https://elsewhere.example/").url == "/admin/"


def test_form_loaded_before_login_returns_403(actors):
    client = make_csrf_client()
    form = parse_last_form(sign_in(client, actors.admin, "/admin/login/?next=/admin/portal/service/add/"))
    Session.objects.all().delete()
    sign_in(client, actors.admin)
    response = form.send(client, name="new")
    assert response.status_code == 403
    assert not Service.objects.filter(name="new").exists()
    assert "The form was not processed" in response.text
    assert 'href="/admin/portal/service/add/"' in response.text


def test_origin_mismatch_names_public_url_setting(client):
    response = client.post("/admin/login/", headers={"origin": "https://testserver"})
    assert response.status_code == 403
    assert "FIGURE_PORTAL_PUBLIC_URL" in response.text


def test_login_without_cookies_reports_blocked_cookie(server):
    assert "cookie was blocked" in make_csrf_client().post("/admin/login/").text
