"""Single sign-on against a mock OpenID Connect provider on loopback, and the operator's sign-in links."""

import base64
import gzip
import hashlib
import io
import json
import re
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import islice
from urllib.parse import parse_qsl, urlsplit

import pytest
from django.contrib.sessions.models import Session
from django.core.exceptions import ValidationError
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey, OKPKey, RSAKey

from portal import clock, timeouts
from portal.accounts.services import create_person, reset_password, update_person
from portal.accounts.sso import services as sso_services
from portal.accounts.sso.client import MAX_OIDC_THREAD_COUNT
from portal.accounts.sso.config import OIDCConfig
from portal.accounts.sso.services import issue_sign_in_link
from portal.management.commands import serve, sign_in_link
from portal.models import AuditEvent, Identity, Person
from registry.services import is_sole_reviewer
from tests.factories import make_figure
from tests.support.actors import AccountClient
from tests.support.forms import parse_last_form
from tests.support.gateway import GatewayClient, run_concurrently
from tests.support.oidc_provider import CLIENT_ID, CLIENT_SECRET, PROVIDER_SIGNING_KEY, OIDCProvider
from tests.support.processes import Node

START_PATH = "/admin/sso/"
CALLBACK_PATH = "/admin/sso/callback/"
DISCOVERY_PATH = "/.well-known/openid-configuration"
PROVIDER_PATHS = [DISCOVERY_PATH, "/jwks_uri", "/token_endpoint", "/userinfo_endpoint"]
ROLE_MAPPING = "audit=auditor, platform=maintainer,platform=admin,curators=maintainer,etl=reader"
MALFORMED_BODIES = [b"", b"null", b"[1]", b"{}", b"\xff", b"[" * 100_000, b'{"id_token": 1, "keys": 1, "issuer": 1}']


@pytest.fixture
def provider(server, settings):
    with OIDCProvider() as provider:
        settings.OIDC = build_config(provider)
        yield provider


def build_config(provider):
    return OIDCConfig(provider.url, CLIENT_ID, CLIENT_SECRET, ROLE_MAPPING, groups_claim="groups", key_lifetime_days=7)


def start_flow(provider, client, name="dana", groups=("curators",), next_url="", **claims):
    """Start a sign-in and authorize it at the provider. Return the query parameters for the callback.

    `claims` override those of the ID token. A claim that is None is omitted.
    """
    claims = {"sub": f"id of {name}", "preferred_username": name, "groups": groups} | claims
    return provider.authorize(client.get(START_PATH, {"next": next_url}).url, **claims)


def send_callback(client, query):
    """Request the callback URL. Return `client`, with the response in `callback_response`."""
    client.callback_response = client.get(CALLBACK_PATH, query)
    return client


def sign_in(provider, *args, **kwargs):
    """Run `start_flow` and `send_callback` with a new client, and return that client."""
    client = GatewayClient()
    return send_callback(client, start_flow(provider, client, *args, **kwargs))


def is_signed_in(client):
    return client.get("/admin/audit/").status_code == 200


def assert_sign_in_failed(client, expected_reason):
    """Assert that `client` has no session, and that its error page gives `expected_reason` and a contact."""
    assert not is_signed_in(client)
    assert expected_reason in client.callback_response.context["error"].reason
    assert re.search(r"[Cc]ontact (the portal|a portal admin|the administrator)", client.callback_response.text)


def get_audit_events(target):
    return list(AuditEvent.objects.filter(target=target).order_by("id").values_list("actor", "action"))


def fetch_link_form(admin, identity_name):
    identity = Identity.objects.get(name=identity_name)
    return parse_last_form(admin.admin_client.get(f"/admin/portal/identity/{identity.pk}/change/"))


def build_json_response(document, status=200):
    """Return a value for `provider.response_overrides`."""
    return status, json.dumps(document).encode()


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def encode_unsigned_token(claims):
    return "".join(f"{encode_base64url(json.dumps(part).encode())}." for part in ({"alg": "none"}, claims))


def create_sign_in_link(name):
    output = io.StringIO()
    sign_in_link.Command(stdout=output).handle(name=name, url="")
    return output.getvalue().split()[-1]


# The authorization code flow


def test_first_sign_in_creates_person_with_mapped_roles(provider):
    assert is_signed_in(sign_in(provider, "dana", ["platform", "other", {"not": "a name"}]))
    person = Person.objects.get()
    assert person.roles == ["admin", "maintainer"]
    assert person.has_been_reviewer
    assert not person.has_usable_password()
    assert get_audit_events("dana") == [
        ("identity provider", "person.created"),
        ("identity provider", "person.linked"),
        ("dana", "session.signed_in"),
    ]


@pytest.mark.parametrize(
    ("next_url", "expected_url"),
    [("/admin/audit/?actor=x", "/admin/audit/?actor=x"), ("https://example.com/", "/admin/")],
)
def test_callback_redirects_to_next_url_only_on_same_host(provider, next_url, expected_url):
    assert sign_in(provider, next_url=next_url).callback_response.url == expected_url


def test_session_expires_8_hours_after_sign_in_despite_later_saves(provider):
    client = sign_in(provider)
    expires_at = Session.objects.get().expire_date
    assert timedelta(hours=7) < expires_at - clock.now() <= timedelta(hours=8)
    client.get(START_PATH)  # Saves the session.
    assert Session.objects.get().expire_date == expires_at


def test_username_falls_back_to_email_and_ignores_later_renames(provider):
    first_client = sign_in(provider, preferred_username=None, email="dana@example.com")
    assert is_signed_in(sign_in(provider, preferred_username="renamed", groups="audit"))
    assert is_signed_in(first_client)
    assert list(Person.objects.values_list("username", "roles")) == [("dana@example.com", ["auditor"])]


def test_userinfo_supplies_missing_claims_only_for_same_subject(provider):
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    provider.userinfo = {"groups": ["audit"]}  # The mock adds the subject of the first sign-in, and keeps it.
    assert is_signed_in(sign_in(provider, groups=None))
    assert_sign_in_failed(sign_in(provider, "erin", groups=None), "different subjects")


def test_state_is_single_use_and_bound_to_session(provider):
    client, cloned_client = GatewayClient(), GatewayClient()
    query = start_flow(provider, client)
    cloned_client.cookies.load({"sessionid": client.cookies["sessionid"].value})

    assert GatewayClient().get(CALLBACK_PATH, query).status_code == 400
    assert client.get(CALLBACK_PATH, query).status_code == 302
    assert client.get(CALLBACK_PATH, query).status_code == 400
    assert cloned_client.get(CALLBACK_PATH, query).status_code == 400
    assert not is_signed_in(cloned_client)


def test_authorization_code_from_another_flow_is_rejected(provider, client):
    other_code = start_flow(provider, GatewayClient())["code"]
    send_callback(client, start_flow(provider, client) | {"code": other_code})
    assert_sign_in_failed(client, "rejected the authorization code")


def test_parallel_flows_in_one_session_complete_until_they_expire(provider, client):
    first_query, second_query, late_query = (start_flow(provider, client) for _ in range(3))
    assert client.get(CALLBACK_PATH, first_query).status_code == 302
    assert client.get(CALLBACK_PATH, second_query).status_code == 302
    with clock.freeze_time(clock.now() + timedelta(minutes=16)):
        assert client.get(CALLBACK_PATH, late_query).status_code == 400


def test_session_keeps_last_ten_flows(provider, client):
    queries = [start_flow(provider, client) for _ in range(11)]
    assert client.get(CALLBACK_PATH, queries[0]).status_code == 400
    assert client.get(CALLBACK_PATH, queries[1]).status_code == 302


@pytest.mark.django_db(transaction=True)
def test_concurrent_first_sign_ins_create_one_person(provider):
    clients = [GatewayClient(), GatewayClient()]
    run_concurrently(*(partial(client.get, CALLBACK_PATH, start_flow(provider, client)) for client in clients))
    assert [is_signed_in(client) for client in clients] == [True, True]
    assert Person.objects.count() == 1


def test_callback_can_be_reloaded_after_server_error(provider, client):
    query = start_flow(provider, client)
    provider.response_overrides = {"/jwks_uri": (500, b"")}
    assert client.get(CALLBACK_PATH, query).status_code == 502
    assert "/token_endpoint" not in dict(provider.requests)
    provider.response_overrides = {}
    assert client.get(CALLBACK_PATH, query).status_code == 302


@pytest.mark.parametrize("overrides", [{"error": "access_denied"}, {"code": ""}], ids=["denied", "missing_code"])
def test_authorization_error_consumes_state(provider, client, overrides):
    query = start_flow(provider, client)
    assert client.get(CALLBACK_PATH, query | overrides).status_code == 403
    assert client.get(CALLBACK_PATH, query).status_code == 400


def test_access_denied_is_reported_as_cancellation(provider, client):
    send_callback(client, {"state": start_flow(provider, client)["state"], "error": "access_denied"})
    assert_sign_in_failed(client, "You cancelled")


# Token verification


@pytest.mark.parametrize(
    ("claims", "expected_reason"),
    [
        ({"iss": "https://example.com"}, "unexpected issuer"),
        ({"aud": "other"}, "unexpected audience"),
        ({"aud": [CLIENT_ID, "other"]}, "unexpected authorized party"),
        ({"azp": "other"}, "unexpected authorized party"),
        ({"azp": ""}, "unexpected authorized party"),
        ({"nonce": "other"}, "nonce that does not match"),
        ({"nonce": None}, "nonce that does not match"),
        ({"exp": 1_700_000_000}, "has expired"),
        ({"exp": None}, "missing or invalid claim"),
        ({"sub": None}, "missing or invalid claim"),
        ({"sub": ""}, "missing or invalid claim"),
        ({"sub": "a\0b"}, "not printable text"),
        ({"at_hash": "other"}, "missing or invalid claim"),
        ({"groups": None}, "sent no groups claim"),
        ({"groups": ["other"]}, "None of your groups"),
        ({"groups": ["etl"]}, "None of your groups"),
    ],
)
def test_invalid_claim_is_rejected(provider, claims, expected_reason):
    assert_sign_in_failed(sign_in(provider, **claims), expected_reason)
    assert not Person.objects.exists()
    assert not Identity.objects.exists()


@pytest.mark.parametrize(
    "encode_token",
    [
        pytest.param(
            lambda claims: jwt.encode({"alg": "RS256", "kid": "one"}, claims, RSAKey.generate_key()), id="other_key"
        ),
        pytest.param(
            lambda claims: jwt.encode({"alg": "RS256", "kid": "two"}, claims, PROVIDER_SIGNING_KEY), id="unknown_key_id"
        ),
        pytest.param(
            lambda claims: jwt.encode(
                {"alg": "HS256", "kid": "one"}, claims, OctKey.import_key(PROVIDER_SIGNING_KEY.as_dict()["n"])
            ),
            id="hmac_with_public_key",
        ),
        pytest.param(encode_unsigned_token, id="unsigned"),
        pytest.param(lambda claims: "malformed", id="malformed"),
    ],
)
def test_invalid_signature_is_rejected(provider, encode_token):
    provider.sign = encode_token
    assert_sign_in_failed(sign_in(provider), "invalid signature")


def test_hmac_is_rejected_even_if_provider_lists_it(provider):
    key = OctKey.generate_key(parameters={"kid": "one"})
    provider.metadata["id_token_signing_alg_values_supported"] = ["HS256"]
    provider.response_overrides = {"/jwks_uri": build_json_response({"keys": [key.as_dict(private=True)]})}
    provider.sign = partial(jwt.encode, {"alg": "HS256", "kid": "one"}, key=key)
    assert_sign_in_failed(sign_in(provider), "invalid signature")


@pytest.mark.parametrize(
    ("algorithm", "key_class", "curve", "hash_name"),
    [
        ("ES256", ECKey, "P-256", "sha256"),
        ("EdDSA", OKPKey, "Ed25519", "sha512"),
        ("Ed25519", OKPKey, "Ed25519", "sha512"),
    ],
)
def test_rotated_key_is_accepted_immediately(provider, algorithm, key_class, curve, hash_name):
    assert is_signed_in(sign_in(provider))
    key = key_class.generate_key(curve, {"kid": "one"})
    provider.response_overrides = {"/jwks_uri": build_json_response({"keys": [key.as_dict(private=False)]})}
    provider.sign = partial(jwt.encode, {"alg": algorithm, "kid": "one"}, key=key, algorithms=[algorithm])
    digest = hashlib.new(hash_name, b"token").digest()
    assert is_signed_in(sign_in(provider, at_hash=encode_base64url(digest[: len(digest) // 2])))


def test_clock_skew_under_30_seconds_is_accepted(provider):
    assert is_signed_in(sign_in(provider, exp=int(time.time()) - 15))


@pytest.mark.parametrize(
    ("claim", "offset_seconds", "expected_reason"), [("exp", -45, "has expired"), ("iat", 45, "invalid timestamp")]
)
def test_clock_skew_over_30_seconds_is_rejected(provider, claim, offset_seconds, expected_reason):
    assert_sign_in_failed(sign_in(provider, **{claim: int(time.time()) + offset_seconds}), expected_reason)


def test_issuer_may_have_trailing_slash(provider):
    provider.metadata["issuer"] += "/"
    assert is_signed_in(sign_in(provider, iss=provider.metadata["issuer"]))


def test_token_response_requires_id_token(provider):
    claims = {"sub": "1", "preferred_username": "dana", "groups": ["audit"]}
    provider.response_overrides = {
        "/token_endpoint": build_json_response({"access_token": "token", "userinfo": claims})
    }
    assert_sign_in_failed(sign_in(provider), "invalid response")


def test_short_lived_access_token_fetches_userinfo(provider):
    provider.token_members["expires_in"] = 30
    provider.userinfo = {"groups": ["audit"]}
    assert is_signed_in(sign_in(provider, groups=None))
    assert provider.requests[-1] == ("/userinfo_endpoint", "Bearer token")


@pytest.mark.parametrize(("is_provider_key", "expected_status"), [(True, 302), (False, 502)])
def test_signed_userinfo_is_verified(provider, is_provider_key, expected_status):
    key = PROVIDER_SIGNING_KEY if is_provider_key else RSAKey.generate_key()
    claims = {"iss": provider.url, "aud": CLIENT_ID, "sub": "id of dana", "groups": ["audit"]}
    provider.response_headers = {"Content-Type": "application/jwt"}
    provider.response_overrides = {
        "/userinfo_endpoint": (200, jwt.encode({"alg": "RS256", "kid": "one"}, claims, key).encode())
    }
    assert sign_in(provider, groups=None).callback_response.status_code == expected_status


# Discovery, transport and provider failures


@pytest.mark.parametrize(
    ("metadata", "expected_scope"),
    [({}, "openid profile email"), ({"scopes_supported": ["openid", "groups"]}, "openid profile email groups")],
)
def test_groups_scope_is_requested_only_if_supported(provider, client, metadata, expected_scope):
    provider.metadata |= metadata
    assert dict(parse_qsl(urlsplit(client.get(START_PATH).url).query))["scope"] == expected_scope
    assert is_signed_in(sign_in(provider))


def test_client_authentication_defaults_to_basic(provider):
    assert is_signed_in(sign_in(provider))
    assert dict(provider.requests)["/token_endpoint"].startswith("Basic ")


def test_client_secret_is_posted_if_basic_is_unsupported(provider):
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    assert is_signed_in(sign_in(provider))
    assert dict(provider.requests)["/token_endpoint"] is None


def test_incorrect_client_secret_is_reported_as_configuration_error(provider, settings):
    settings.OIDC = replace(settings.OIDC, client_secret="incorrect")
    assert_sign_in_failed(sign_in(provider), "settings don't match")


@pytest.mark.parametrize(
    "metadata", [{"issuer": "https://example.com"}, {"authorization_endpoint": "javascript:alert(1)"}]
)
def test_invalid_discovery_document_returns_502(provider, client, metadata):
    provider.metadata |= metadata
    assert client.get(START_PATH).status_code == 502


@pytest.mark.parametrize(
    ("path", "status", "body", "expected_reason"),
    [
        ("/token_endpoint", 500, b"<html>", "invalid response"),
        ("/token_endpoint", 200, b"{}", "invalid response"),
        ("/jwks_uri", 200, b'{"keys": [{"kty": "RSA"}, 1]}', "invalid signature"),
        ("/jwks_uri", 200, b'{"keys": ["x"]}', "invalid signature"),
    ],
)
def test_error_page_describes_provider_failure(provider, path, status, body, expected_reason):
    provider.response_overrides = {path: (status, body)}
    assert_sign_in_failed(sign_in(provider), expected_reason)


@pytest.mark.parametrize("path", PROVIDER_PATHS)
def test_malformed_response_is_rejected(provider, path):
    for body in MALFORMED_BODIES:  # A loop, so that the bodies share one gateway and one provider.
        client = GatewayClient()
        query = start_flow(provider, client, groups=None)
        provider.response_overrides = {path: (200, body)}
        assert client.get(CALLBACK_PATH, query).status_code in (403, 502), body[:50]
        provider.response_overrides = {}
    assert not Identity.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_unresponsive_provider_does_not_block_pages_or_intake(provider, actors, monkeypatch):
    request_count = 12
    monkeypatch.setattr(timeouts, "OIDC", 120)
    provider.responses_enabled.clear()
    with ThreadPoolExecutor(request_count) as pool:
        futures = [pool.submit(GatewayClient().get, START_PATH) for _ in range(request_count)]
        try:
            rejected_futures = islice(as_completed(futures, timeout=60), request_count - MAX_OIDC_THREAD_COUNT)
            responses = [future.result() for future in rejected_futures]
            assert {response.status_code for response in responses} == {503}
            assert {response["Refresh"] for response in responses} == {"2"}
            assert is_signed_in(actors.auditor.admin_client)
            assert actors.router.post("figures", make_figure()).status_code == 201
        finally:
            provider.responses_enabled.set()


def test_unresponsive_provider_times_out(provider, client, monkeypatch):
    provider.responses_enabled.clear()
    monkeypatch.setattr(timeouts, "OIDC", 0.1)
    assert "can't be reached" in client.get(START_PATH).context["error"].reason


@pytest.mark.parametrize("path", PROVIDER_PATHS)
@pytest.mark.parametrize("byte_delay", [0.02, 0.4], ids=["body", "headers"])
def test_deadline_cancels_response_sent_byte_by_byte(provider, client, monkeypatch, path, byte_delay):
    query = start_flow(provider, client, groups=None)
    provider.response_overrides, provider.byte_delays = {path: (200, b" " * 500)}, {path: byte_delay}
    monkeypatch.setattr(timeouts, "OIDC", 1)
    started_at = time.monotonic()
    assert "can't be reached" in client.get(CALLBACK_PATH, query).context["error"].reason
    assert time.monotonic() - started_at < 4


def test_deadline_covers_all_requests_together(provider, client, monkeypatch):
    query = start_flow(provider, client)
    monkeypatch.setattr(timeouts, "OIDC", 1)
    monkeypatch.setattr(provider.responses_enabled, "wait", partial(time.sleep, 0.4))
    assert client.get(CALLBACK_PATH, query).status_code == 503


def test_ssl_cert_file_adds_private_certificate_authority(client, settings, monkeypatch, find_program, tmp_path):
    arguments = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out ca.pem -subj /CN=id -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([find_program("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key")
    with OIDCProvider(ssl_context=ssl_context) as provider:
        settings.OIDC = build_config(provider)
        assert "CERTIFICATE_VERIFY_FAILED" in client.get(START_PATH).context["error"].cause
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
        assert client.get(START_PATH).status_code == 503
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert is_signed_in(sign_in(provider))


def test_provider_redirect_is_not_followed(provider, client):
    provider.response_overrides = {DISCOVERY_PATH: build_json_response(provider.metadata, status=302)}
    provider.response_headers = {"Location": f"{provider.url}/jwks_uri"}
    assert client.get(START_PATH).status_code == 502
    assert provider.requests == [(DISCOVERY_PATH, None)]


def test_compressed_response_is_decoded(provider, client):
    provider.response_headers = {"Content-Encoding": "gzip"}
    provider.response_overrides = {DISCOVERY_PATH: (200, gzip.compress(json.dumps(provider.metadata).encode()))}
    assert client.get(START_PATH).status_code == 302


# Roles and identity linking


def test_each_sign_in_replaces_roles_even_of_last_admin(provider):
    old_session = sign_in(provider, groups=["platform"])
    api_client = AccountClient(Person.objects.get())

    assert is_signed_in(sign_in(provider, groups=["audit"]))
    assert_sign_in_failed(sign_in(provider, groups=[]), "None of your groups")

    assert not is_signed_in(old_session)
    assert api_client.get("registry").status_code == 403
    update_events = AuditEvent.objects.filter(action="person.updated").order_by("id")
    assert [event.details["after"]["roles"] for event in update_events] == [["auditor"], []]
    assert get_audit_events("dana")[-1] == ("dana", "session.sign_in_failed")
    assert Person.objects.get().has_been_reviewer


def test_deactivated_person_is_rejected_until_reactivated(provider):
    client = sign_in(provider)
    update_person(Person.objects.get(), roles=["maintainer"], is_active=False, actor="test")
    assert_sign_in_failed(sign_in(provider), "deactivated")

    update_person(Person.objects.get(), roles=["maintainer"], is_active=True, actor="test")
    send_callback(client, start_flow(provider, client))  # This client still has the invalidated session's cookie.
    assert is_signed_in(client)


@pytest.mark.parametrize(
    "claims",
    [
        {"preferred_username": "author"},
        {"preferred_username": "AUTHOR"},
        {"preferred_username": "\uff41uthor"},
        {"preferred_username": "Author@example.com"},
        {"preferred_username": "erin"},
        {"email": "Erin@example.com"},
        {"preferred_username": "command line"},
        {"preferred_username": "a\0b" * 500},
        {"preferred_username": None},
    ],
)
def test_conflicting_or_invalid_name_leaves_identity_unlinked(provider, actors, claims):
    create_person("erin@example.com", ["maintainer"], actor="test")
    people_before = list(Person.objects.values())
    assert_sign_in_failed(sign_in(provider, **claims), "is already in use")
    assert_sign_in_failed(sign_in(provider, preferred_username="renamed"), "is already in use")
    assert list(Person.objects.values()) == people_before


def link_author(provider, actors):
    """Create an unlinked identity named "author", and link it to that person through the admin."""
    assert_sign_in_failed(sign_in(provider, "author"), "is already in use")
    fetch_link_form(actors.admin, "author").send(actors.admin.admin_client, person=actors.author.account.pk)


def test_linking_invalidates_password_and_sessions(provider, actors, client):
    old_session = actors.author.admin_client
    link_author(provider, actors)

    assert get_audit_events("author")[-1] == ("admin", "person.linked")
    assert not is_signed_in(old_session)
    assert client.post("/admin/login/", {"username": "author", "password": actors.author.password}).status_code == 200
    with pytest.raises(ValidationError, match="uses single sign-on"):
        reset_password(actors.author.account, actor="test")


def test_keys_of_linked_person_expire_7_days_after_last_sign_in(provider, actors):
    author = actors.author
    link_author(provider, actors)
    assert author.get("registry").status_code == 200
    assert "never" not in actors.admin.admin_client.get(f"/admin/portal/key/{author.key.pk}/change/").text

    with clock.freeze_time(clock.now() - timedelta(days=7, minutes=1)):
        assert is_signed_in(sign_in(provider, "author"))
    assert author.get("registry").status_code == 401
    assert "sign-in overdue" in actors.admin.admin_client.get("/admin/portal/key/").text

    sign_in(provider, "author")
    assert author.get("registry").status_code == 200


def test_linking_requires_admin_role(provider, actors):
    sign_in(provider, "author")
    form = fetch_link_form(actors.admin, "author")
    assert form.send(actors.auditor.admin_client, new_name="other").status_code == 403


@pytest.mark.parametrize(
    ("new_name", "expected_error"), [("", "Either select a person"), ("Reviewer", "exists already")]
)
def test_link_form_requires_person_or_unused_name(provider, actors, new_name, expected_error):
    sign_in(provider, "author")
    form = fetch_link_form(actors.admin, "author")
    assert expected_error in form.send(actors.admin.admin_client, new_name=new_name).text


def test_stale_link_form_is_rejected(provider, actors):
    sign_in(provider, "author")
    form, stale_form = (fetch_link_form(actors.admin, "author") for _ in range(2))
    form.send(actors.admin.admin_client, new_name="author2")
    response = stale_form.send(actors.admin.admin_client, person=actors.author.account.pk)
    assert "was linked to author2 after you opened the form" in response.text


def test_relinking_ends_sessions_of_previous_person(provider, actors):
    sign_in(provider, "author")
    fetch_link_form(actors.admin, "author").send(actors.admin.admin_client, new_name="author2")
    old_session = sign_in(provider, "author")
    assert is_signed_in(old_session)
    assert Person.objects.get(username="author2").roles == ["maintainer"]

    fetch_link_form(actors.admin, "author").send(actors.admin.admin_client, person=actors.author.account.pk)

    assert not is_signed_in(old_session)
    assert Identity.objects.get().person == actors.author.account


# Settings


def test_password_reset_clears_key_expiry_once_sso_is_disabled(provider, settings):
    sign_in(provider)
    settings.OIDC = None
    reset_password(Person.objects.get(), actor="test")
    assert Person.objects.get().keys_expire_at is None


def test_sso_is_not_offered_unless_configured(client, settings):
    settings.OIDC = None
    assert client.get(START_PATH).status_code == 404
    assert "single sign-on" not in client.get("/admin/login/").text


def test_first_sso_admin_is_sole_reviewer_if_passwords_are_disabled(provider, settings):
    settings.PASSWORD_LOGIN_ENABLED = False
    serve.Command(stdout=io.StringIO()).create_initial_accounts("http://testserver")  # Must not create an admin.
    sign_in(provider, "admin", ["platform"])
    sign_in(provider, "ADMIN", ["platform"])  # Stays unlinked, so it does not count as a reviewer.
    assert is_sole_reviewer(Person.objects.get())
    sign_in(provider)
    assert not is_sole_reviewer(Person.objects.get(username="admin"))


@pytest.mark.parametrize(
    ("name", "invalid_value"),
    [
        ("FIGURE_PORTAL_OIDC_ISSUER", "http://example.com"),
        ("FIGURE_PORTAL_OIDC_CLIENT_SECRET", ""),
        ("FIGURE_PORTAL_OIDC_ROLES", "platform=root"),
        ("FIGURE_PORTAL_PASSWORDS", "no"),
    ],
)
@pytest.mark.process
def test_startup_error_names_invalid_setting(tmp_path, name, invalid_value):
    valid_environment = {
        "FIGURE_PORTAL_OIDC_ISSUER": "http://127.0.0.1:1",
        "FIGURE_PORTAL_OIDC_CLIENT_ID": "a",
        "FIGURE_PORTAL_OIDC_CLIENT_SECRET": "b",
        "FIGURE_PORTAL_OIDC_ROLES": ROLE_MAPPING,
    }
    result = Node(tmp_path).run("check", **(valid_environment | {name: invalid_value}))
    assert result.returncode == 2
    assert name in result.stderr


# Sign-in links


@pytest.mark.django_db(transaction=True)
def test_sign_in_link_is_consumed_by_exactly_one_post(actors):
    link, clients = create_sign_in_link("ADMIN"), [GatewayClient(), GatewayClient()]
    assert "Sign in as admin" in GatewayClient().get(link).text
    run_concurrently(*(partial(client.post, link) for client in clients))
    assert sorted(map(is_signed_in, clients)) == [False, True]
    assert get_audit_events("admin")[-2:] == [("command line", "session.link_issued"), ("admin", "session.signed_in")]


def test_truncated_sign_in_link_returns_403(actors, client):
    assert client.post(create_sign_in_link("admin")[:-3]).status_code == 403


def test_expired_sign_in_link_returns_403(actors, client, monkeypatch):
    monkeypatch.setattr(sso_services, "SIGN_IN_LINK_TTL_MINUTES", 0)
    assert client.post(create_sign_in_link("admin")).status_code == 403


def test_sign_in_link_requires_staff_role(actors):
    with pytest.raises(ValidationError, match="no role that may sign in"):
        issue_sign_in_link(actors.reader.account, actor="test")
