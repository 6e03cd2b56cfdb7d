"""Crawls the admin site, and submits every form twice, from a stale page, and after its session has expired."""

import re
from collections import Counter
from functools import partial
from urllib.parse import parse_qs, urlsplit

import pytest
from django.contrib.sessions.models import Session
from django.db import connection

from portal.models import AuditEvent
from tests.factories import make_figure
from tests.support.actors import make_person
from tests.support.databases import execute_sql, rollback_changes
from tests.support.forms import HTMLDocument
from tests.support.gateway import GatewayClient, run_concurrently
from tests.support.receivers import WebhookReceiver

READ_ONLY_ACTION_PATTERN = re.compile(r"/try/|/payload/")
NEW_PASSWORD = "a long and unusual phrase"
FREE_TEXT = "typed in the first tab"
# Values for the fields that accept no free text. A field that is in none of these three keeps its initial value.
FIELD_VALUES = {
    "id": "crawled",
    "name": "crawled",
    "username": "crawled",
    "new_password1": NEW_PASSWORD,
    "new_password2": NEW_PASSWORD,
    "revoke": "on",
    "roles": ["auditor", "maintainer"],
}
FREE_TEXT_FIELDS = {"comment", "description", "note", "reason", "sentence"}
FIRST_CHOICE_FIELDS = {"answers", "method", "service"}


@pytest.fixture(autouse=True)
def receiver(monkeypatch):
    """Provide the URL for the subscription form."""
    with WebhookReceiver() as receiver:
        monkeypatch.setitem(FIELD_VALUES, "url", receiver.url)
        yield


@pytest.fixture
def user(actors):
    """Return a person with every staff role, who has a pending erasure to confirm and changes in each state."""
    user = make_person("crawler", "admin", "auditor", "maintainer")
    actors.router.send(make_figure())
    submission_id = actors.router.send(make_figure())["id"]
    actors.admin.post(f"submissions/{submission_id}/erase", {"reason": "Awaits confirmation."})
    user.propose(labels=[{"id": "published", "description": "In conflict."}])
    actors.publish(labels=[{"id": "published", "description": "First."}])
    user.propose(labels=[{"id": "own"}])
    # This change would reject existing traffic, so approving it needs a confirmation form.
    actors.author.propose(methods=[{"id": make_figure()["basis"]["method"], "labels": ["published"]}])
    declined = user.propose(labels=[{"id": "declined"}]).body
    actors.reviewer.post(f"changes/{declined['id']}/decline", {"version": declined["version"], "comment": "No."})
    return user


def get_page_key(url):
    """Return a key that is shared by the change pages of one model, but distinct for each change and revision."""
    parts = urlsplit(url)
    return re.sub(r"/[^/]+/change/$", "/*/change/", parts.path), "change" in parse_qs(parts.query)


def fetch_document(client, url):
    response = client.get(url)
    return HTMLDocument(url, response.text if "html" in response["Content-Type"] else "")


def iter_new_buttons(document, visited_keys):
    """Yield `(url, form_index, button)` for each button whose key is not in `visited_keys`, and add that key."""
    for form_index, form in enumerate(document.forms):
        for button in form.buttons:
            action = re.sub(r"[0-9a-f-]{36}|\d+", "N", str(get_page_key(button.get("formaction", form.action))))
            key = action, button.get("name"), button.get("value"), *form.values
            if key not in visited_keys:
                visited_keys.add(key)
                yield document.url, form_index, button


def iter_admin_pages(client):
    """Crawl the admin site breadth first, and yield one document for each page key."""
    queue = ["/admin/"]
    visited_keys = set()
    for url in queue:
        if url.startswith("/admin/") and get_page_key(url) not in visited_keys:
            visited_keys.add(get_page_key(url))
            document = fetch_document(client, url.partition("#")[0])
            queue += document.links
            yield document


def build_form_values(form, user):
    values = {}
    for control in form.controls:
        name = control["name"]
        if name in FREE_TEXT_FIELDS:
            values[name] = FREE_TEXT
        elif (name in FIRST_CHOICE_FIELDS or control.get("type") == "radio") and not any(form.values[name]):
            values[name] = next(filter(None, control.get("options", [control.get("value")])))
        elif name in FIELD_VALUES:
            values[name] = FIELD_VALUES[name]
        elif name == "old_password":
            values[name] = user.password
    return values


def dump_database():
    """Return the rows of every table except those of sessions and submitted forms."""
    tables = set(connection.introspection.table_names()) - {"django_session", "portal_sentform"}
    queries = [f"SELECT array_agg(t::text ORDER BY t::text) FROM {table} t" for table in tables]
    return execute_sql(" UNION ALL ".join(queries))


def clone_client(client):
    """Return a client with a copy of the cookies of `client`, like a second browser tab."""
    clone = GatewayClient()
    clone.cookies.load({name: cookie.value for name, cookie in client.cookies.items()})
    return clone


def assert_idempotent(client, form, button, values):
    """Submit `form` twice concurrently and once more, assert that it is processed once, and return its redirect."""
    existing_event_ids = set(AuditEvent.objects.values_list("id", flat=True))
    clients = [clone_client(client) for _ in range(2)]
    responses = run_concurrently(*(partial(form.send, clone, button, **values) for clone in clients))
    assert [response.status_code for response in responses] == [302, 302], "FIELD_VALUES may lack a required field."
    action_counts = Counter(AuditEvent.objects.exclude(id__in=existing_event_ids).values_list("action", flat=True))
    assert set(action_counts.values()) <= {1}
    expected_rows = dump_database()
    replayed_response = form.send(clone_client(client), button, **values)
    assert dump_database() == expected_rows
    if "logout" not in form.action:
        assert responses[0].url == responses[1].url == replayed_response.url
    assert client.get(replayed_response.url, follow=True).status_code == 200
    return replayed_response.url


def assert_stale_form_preserves_values(client, form, button):
    """Submit the stale `form` with only its reason filled in, and assert that the page's values are unchanged."""

    def fetch_saved_values():
        # The comment field holds only unsent text.
        return [current.visible_values | {"comment": None} for current in fetch_document(client, form.page_url).forms]

    expected_values = fetch_saved_values()
    values = {"reason": FREE_TEXT} if "reason" in form.values else {}
    assert form.send(client, button, follow=True, **values).status_code == 200
    assert fetch_saved_values() == expected_values


def assert_rejected_after_session_expiry(client, form, button, values):
    Session.objects.all().delete()
    expected_rows = dump_database()
    response = form.send(client, button, follow=True, **values)
    assert dump_database() == expected_rows
    if "logout" not in form.action:
        assert "the form was not processed" in response.text
        assert response.context["next"] == form.page_url


def check_resubmission(user, visited_keys, url, form_index, button):
    """Check duplicate and stale submissions of one form, and recurse into a new form on the page it redirects to."""
    print(url, button.get("formaction"), button.get("value"))  # Identifies the form in a failure's captured output.
    client = clone_client(user.admin_client)
    form, stale_form = (fetch_document(client, url).forms[form_index] for _ in range(2))
    if READ_ONLY_ACTION_PATTERN.search(form.action):
        return
    redirect_url = assert_idempotent(client, form, button, build_form_values(form, user))
    if "/login/" not in redirect_url:
        next_button = next(iter_new_buttons(fetch_document(client, redirect_url), visited_keys), None)
        if next_button:
            check_resubmission(user, visited_keys, *next_button)
    assert_stale_form_preserves_values(client, stale_form, button)


@pytest.mark.django_db(transaction=True)
def test_every_form_handles_duplicate_stale_and_expired_submissions(user):
    visited_keys = set()
    documents = iter_admin_pages(user.admin_client)
    buttons = [button for document in documents for button in iter_new_buttons(document, visited_keys)]
    for url, form_index, button in buttons:
        with rollback_changes():
            check_resubmission(user, visited_keys, url, form_index, button)
        with rollback_changes():
            form = fetch_document(user.admin_client, url).forms[form_index]
            values = build_form_values(form, user)
            assert_rejected_after_session_expiry(clone_client(user.admin_client), form, button, values)
    assert len(visited_keys) > len(buttons) >= 20
