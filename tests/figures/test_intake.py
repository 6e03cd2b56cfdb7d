"""The intake endpoints: decisions, batches, idempotency, rate limits, caches and durability."""

import codecs
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from hashlib import sha256
from importlib.resources import files

import httpx
import pytest
from django.db import IntegrityError, OperationalError, connection, transaction
from hypothesis import given
from hypothesis import strategies as st

from figures.intake.writer import SubmissionWriter
from figures.integrity.seals import seal_pending_rows
from figures.models import IdempotencyRecord, Submission, SubmissionGroup
from portal import clock
from portal.accounts.api_keys import revoke_api_key
from portal.accounts.services import update_service
from portal.audit.services import OPERATOR_ACTOR
from portal.models import AuditEvent, Key
from portal.utils import exactjson
from tests.factories import EXTENSION_PROPOSAL, FAILING_GUARD, FIGURE_CASES, get_error_pairs, make_figure
from tests.support import strategies
from tests.support.actors import make_service
from tests.support.databases import execute_sql, execute_without_triggers
from tests.support.processes import wait_until

JSON_LINES = "application/x-ndjson"
VALID_BODY = exactjson.encode(make_figure())
RETIRED_METHOD = {"id": "shadow-measured-delta-v1", "state": "retired"}  # The method that `make_figure` uses.
APPEND_ONLY_TABLES = [
    "figures_submission",
    "figures_profile",
    "figures_seal",
    "figures_segment",
    "figures_retraction",
    "figures_attempt",
    "registry_revision",
    "registry_review",
    "portal_auditevent",
]


def assert_matches_case(decision, case):
    assert decision["outcome"] == case["outcome"], case["name"]
    assert get_error_pairs(decision) == {tuple(error) for error in case.get("errors", [])}, case["name"]
    if "notes" in case:
        assert {note["code"] for note in decision["notes"]} == set(case["notes"]), case["name"]
    if "repairable" in case:
        assert (decision["repair"] is not None) == case["repairable"], case["name"]
    for name, value in case.get("figure", {}).items():
        assert decision["figure"].get(name) == value, case["name"]


def get_stored_payloads():
    return [bytes(submission.payload) for submission in Submission.objects.order_by("id")]


def build_submit_request(account_client, body, headers=None):
    headers = {"Authorization": f"Bearer {account_client.secret}"} | (headers or {})
    return httpx.Request("POST", "http://testserver/api/v1/figures", headers=headers, content=body)


# Decisions


@pytest.fixture(params=[False, True], ids=["initial registry", "extended registry"])
def cases(request, actors):
    """The cases in tests/data/cases.jsonl for one registry. Tests loop over them, to share the database set-up."""
    if request.param:
        actors.publish(**EXTENSION_PROPOSAL)
    return [case for case in FIGURE_CASES if case.get("extended", False) == request.param]


def test_single_figure_gets_expected_decision(actors, cases):
    for case in cases:
        response = actors.router.post("figures", case["send"])
        assert response.status_code == (422 if "errors" in case else 201), case["name"]
        assert_matches_case(response.body, case)
    assert Submission.objects.count() == len(cases)


def test_dry_run_gets_expected_decision_and_stores_nothing(actors, cases):
    for case in cases:
        response = actors.auditor.post("figures/check", case["send"])
        assert response.status_code == (422 if "errors" in case else 200), case["name"]
        assert_matches_case(response.body, case)
        assert response.body["id"] is None
    assert not Submission.objects.exists()


@pytest.mark.parametrize(("path", "is_stored"), [("figures/batch", True), ("figures/batch/check", False)])
def test_batch_gets_expected_decisions(actors, cases, path, is_stored):
    body = actors.router.post(path, [case["send"] for case in cases]).body
    for decision, case in zip(body["results"], cases, strict=True):
        assert_matches_case(decision, case)
    assert body["rejected"] == sum(case["outcome"] == "rejected" for case in cases)
    assert Submission.objects.count() == (len(cases) if is_stored else 0)


def test_rejection_response_merges_decision_and_problem(actors):
    response = actors.router.post("figures/", make_figure(approximations=["fixed_usage"], reference="rec-17"))
    decision = dict(response.body)
    problem = {name: decision.pop(name) for name in ("type", "title", "status", "code", "detail", "request_id")}
    assert response["Content-Type"] == "application/problem+json"
    assert problem["status"] == 422
    assert problem["request_id"] == response["X-Request-ID"]
    assert decision["repair"] == [{"op": "add", "path": "/approximations/-", "value": "volume_extrapolation"}]
    assert decision["errors"][0]["rule"] == 4
    assert actors.router.get(f"submissions/{decision['id']}").body == decision | {"standing": "current"}


@pytest.mark.parametrize(
    ("body", "status"),
    [
        pytest.param(codecs.BOM_UTF8 + VALID_BODY + b"\r\n", 201, id="BOM and CRLF"),
        pytest.param(b"\0\xff\xfe", 400, id="binary"),
        pytest.param(b"", 400, id="empty"),
        pytest.param(b"[" * 30_000 + b"]" * 30_000, 400, id="deep nesting"),
        pytest.param(b'{"\\u0000": 1, "verdict": "\\u0000", "reference": "\\u0000"}', 422, id="NUL escapes"),
        pytest.param(
            exactjson.encode(make_figure(basis__method="m" * 2000, reference="\U0001f600" * 200)), 422, id="long text"
        ),
        pytest.param(exactjson.encode(make_figure(reference='"{a,b}\\ NULL')), 201, id="SQL array syntax"),
    ],
)
def test_payload_is_stored_byte_for_byte(actors, body, status):
    response = actors.router.post("figures", body, content_type="text/plain; charset=latin-1")
    assert response.status_code == status
    assert actors.auditor.get(f"submissions/{response.body['id']}/payload").content == body
    assert Submission.objects.get().reference == response.body["reference"]
    assert AuditEvent.objects.get(action="submission.payload_downloaded").target == response.body["id"]


@pytest.mark.parametrize(("depth", "status"), [(499, 422), (500, 400), (960, 400)])
def test_nesting_limit_is_the_same_on_every_route(actors, depth, status):
    body = b'{"x": %b}' % (b"[" * depth + b"]" * depth)
    response = actors.router.post("figures", body)
    assert response.status_code == status
    assert actors.router.post("figures/check", body).status_code == status
    assert actors.auditor.admin_client.get(f"/admin/submissions/{response.body['id']}/").status_code == 200


@given(
    body=st.binary(max_size=40)
    | (
        strategies.json_strategy
        | strategies.make_figure_strategy()
        | st.lists(strategies.make_figure_strategy(), max_size=3)
    ).map(exactjson.encode),
    path=st.sampled_from(["figures", "figures/batch"]),
    content_type=st.sampled_from(["application/json", JSON_LINES]),
)
def test_arbitrary_body_causes_no_500_in_api_or_admin(actors, body, path, content_type):
    response = actors.router.post(path, body, content_type=content_type)
    assert response.status_code in (200, 201, 400, 422)
    if decisions := response.body.get("results", [response.body]):
        assert actors.auditor.admin_client.get(f"/admin/submissions/{decisions[0]['id']}/").status_code == 200


def test_dry_run_validates_against_requested_change_or_revision(actors):
    change = actors.author.propose(methods=[RETIRED_METHOD]).body
    assert actors.router.post(f"figures/check?change={change['id']}", VALID_BODY).status_code == 422
    assert actors.router.post("figures/check", VALID_BODY).status_code == 200

    actors.reviewer.approve(change)
    assert actors.router.post("figures/check", VALID_BODY).status_code == 422
    assert actors.router.post("figures/check?revision=1", VALID_BODY).body["revision"] == 1
    assert not Submission.objects.exists()


def test_dry_run_with_unknown_revision_returns_404(actors):
    assert actors.router.post("figures/check?revision=9", VALID_BODY).status_code == 404


# Batches


def test_malformed_line_does_not_affect_other_lines(actors):
    blocked_body = exactjson.encode(make_figure(guards=[FAILING_GUARD]))
    content = b"\r\n".join([VALID_BODY, b"", b"{broken", b" \t", b"\xff", blocked_body])
    body = actors.router.post("figures/batch", content, content_type=f"{JSON_LINES}; charset=utf-8").body
    assert [decision["outcome"] for decision in body["results"]] == ["accepted", "rejected", "rejected", "blocked"]
    assert body["accepted"] == 1
    assert body["blocked"] == 1
    assert body["rejected"] == 2
    assert get_stored_payloads() == [VALID_BODY, b"{broken", b"\xff", blocked_body]


def test_invalid_array_item_does_not_affect_other_items(actors):
    nested_arrays = [b"[" * depth + b"]" * depth for depth in (20, 3000)]
    items = [*nested_arrays, b'{"a": "\\ud83d"}', b"null", b'"\\u00e9\\\\u"', VALID_BODY, b'"\xff"', b"1", b"11"]
    body = actors.router.post("figures/batch", b"[ %b ]" % b" ,\n".join(items)).body
    assert body["accepted"] == 1
    assert body["rejected"] == 8
    assert get_stored_payloads() == items


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        pytest.param(b"[" + VALID_BODY, 400, "malformed_json", id="unclosed"),
        pytest.param(b"[1,]", 400, "malformed_json", id="trailing comma"),
        pytest.param(b"[1 2]", 400, "malformed_json", id="missing comma"),
        pytest.param(b"[1]]", 400, "malformed_json", id="extra bracket"),
        pytest.param(b"[1]2", 400, "malformed_json", id="trailing value"),
        pytest.param(b"[1}", 400, "malformed_json", id="mismatched bracket"),
        pytest.param(b"[" * 9000, 400, "malformed_json", id="deep and unclosed"),
        pytest.param(VALID_BODY, 422, "wrong_type", id="object"),
    ],
)
def test_batch_that_is_not_an_array_is_stored_as_one_rejection(actors, body, status, code):
    response = actors.router.post("figures/batch", body)
    assert response.status_code == status
    assert get_error_pairs(response.body) == {(code, "")}
    assert get_stored_payloads() == [body]


@pytest.mark.parametrize(("figure_count", "status", "stored_count"), [(0, 200, 0), (1000, 200, 1000), (1001, 413, 0)])
def test_batch_size_limit_applies_to_arrays_and_json_lines(actors, figure_count, status, stored_count):
    json_lines = b"\n" + b"1\n" * figure_count
    assert actors.router.post("figures/batch", [make_figure()] * figure_count).status_code == status
    assert actors.router.post("figures/batch", json_lines, content_type=JSON_LINES).status_code == status
    assert Submission.objects.count() == 2 * stored_count


# Idempotency


@pytest.mark.parametrize(
    ("path", "body"),
    [
        pytest.param("figures", VALID_BODY, id="accepted"),
        pytest.param("figures", b"{}", id="rejected"),
        pytest.param("figures", b"{", id="malformed"),
        pytest.param("figures/batch", b"[%b, 1]" % VALID_BODY, id="batch"),
        pytest.param("figures/batch", b"[]", id="empty batch"),
    ],
)
def test_retry_replays_original_response_and_stores_nothing(actors, path, body):
    original = actors.router.post(path, body, idempotency_key="k")
    stored_count = Submission.objects.count()
    actors.publish(methods=[RETIRED_METHOD])

    replay = actors.router.post(f"{path}/", body, idempotency_key="k")
    assert replay.status_code == original.status_code
    assert replay.content == original.content
    assert "Idempotent-Replayed" not in original
    assert replay["Idempotent-Replayed"] == "true"
    assert Submission.objects.count() == stored_count


@pytest.mark.parametrize(
    ("path", "body"), [("figures", VALID_BODY + b" "), ("figures/batch", VALID_BODY)], ids=["other body", "other path"]
)
def test_reused_idempotency_key_returns_409(actors, path, body):
    actors.router.post("figures", VALID_BODY, idempotency_key="k")
    assert actors.router.post(path, body, idempotency_key="k").status_code == 409
    assert Submission.objects.count() == 1


def test_idempotency_key_is_scoped_to_service(actors):
    actors.router.post("figures", VALID_BODY, idempotency_key="k")
    assert "Idempotent-Replayed" not in actors.cache.post("figures", VALID_BODY, idempotency_key="k")
    assert Submission.objects.count() == 2


def test_overlong_idempotency_key_returns_400(actors):
    assert actors.router.post("figures", VALID_BODY, idempotency_key="k" * 256).status_code == 400
    assert not Submission.objects.exists()


def test_failed_write_does_not_consume_idempotency_key(actors):
    execute_sql("ALTER TABLE figures_submission ADD CONSTRAINT fail_inserts CHECK (false)")
    assert actors.router.post("figures", VALID_BODY, idempotency_key="k").status_code == 500
    assert not IdempotencyRecord.objects.exists()

    execute_sql("ALTER TABLE figures_submission DROP CONSTRAINT fail_inserts")
    assert actors.router.post("figures", VALID_BODY, idempotency_key="k").status_code == 201


# Concurrency


@pytest.mark.django_db(transaction=True)
def test_requests_in_one_commit_get_individual_responses(actors, server):
    actors.cache.send(make_figure())
    revoke_api_key(actors.cache.key, actor=OPERATOR_ACTOR)
    idempotent_request = build_submit_request(actors.router, VALID_BODY, {"Idempotency-Key": "k"})

    responses = server.send_concurrently(
        [
            idempotent_request,
            build_submit_request(actors.cache, VALID_BODY),
            build_submit_request(actors.auditor, VALID_BODY),
            build_submit_request(actors.router, b"{"),
            idempotent_request,
        ]
    )
    assert [response.status_code for response in responses] == [201, 401, 403, 400, 201]
    assert responses[0].content == responses[4].content
    assert Submission.objects.count() == 3
    [(transaction_count,)] = execute_sql("SELECT count(DISTINCT xmin::text) FROM figures_submission")
    assert transaction_count == 2


@pytest.mark.django_db(transaction=True)
def test_batch_is_stored_while_another_waits_for_lock(actors):
    actors.router.post("figures/batch", [], idempotency_key="first")
    uncommitted_record = IdempotencyRecord.objects.get()
    uncommitted_record.key = "k"
    with ThreadPoolExecutor() as executor, transaction.atomic():
        uncommitted_record.save(force_insert=True)  # A request with this key blocks until this transaction ends.
        blocked_future = executor.submit(actors.router.post, "figures/batch", [make_figure()], idempotency_key="k")
        wait_until(lambda: execute_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert actors.cache.post("figures/batch", [make_figure()]).status_code == 200
        assert not blocked_future.done()
        transaction.set_rollback(True)
    assert blocked_future.result().status_code == 200
    assert Submission.objects.count() == 2


# Rate limits


def test_rate_limit_applies_per_service_until_next_minute(actors):
    service = make_service("limited", figures_per_minute=3)
    start_time = clock.now().replace(second=20)
    with clock.freeze_time(start_time):
        assert service.post("figures", VALID_BODY).status_code == 201
        assert service.post("figures/batch", [1, 2, 3]).status_code == 429
        assert service.post("figures/batch", [1, 2]).status_code == 200
        response = service.post("figures", VALID_BODY)
        assert response.status_code == 429
        assert response["Retry-After"] == "40"
        assert actors.router.post("figures", VALID_BODY).status_code == 201
    with clock.freeze_time(start_time + timedelta(minutes=1)):
        # The first batch of a minute is allowed even if it exceeds the limit.
        assert service.post("figures/batch", [1] * 10).status_code == 200
    assert AuditEvent.objects.filter(action="service.throttled", target="limited").count() == 1


def test_retry_is_replayed_while_rate_limited(server):
    service = make_service("limited", figures_per_minute=1)
    with clock.freeze_time(clock.now()):
        assert service.post("figures", VALID_BODY, idempotency_key="k").status_code == 201
        assert service.post("figures", VALID_BODY).status_code == 429
        assert service.post("figures", VALID_BODY, idempotency_key="k").status_code == 201


def test_revoked_key_over_rate_limit_returns_401(server):
    service = make_service("limited", figures_per_minute=1)
    with clock.freeze_time(clock.now()):
        service.send(make_figure())
        revoke_api_key(service.key, actor=OPERATOR_ACTOR)
        assert service.post("figures", VALID_BODY).status_code == 401
        assert service.post("figures", VALID_BODY).status_code == 401  # Not a cached 429.


def test_lowered_rate_limit_applies_immediately(actors):
    with clock.freeze_time(clock.now()):
        actors.router.send(make_figure())
        update_service(actors.router.account, figures_per_minute=1, actor=OPERATOR_ACTOR)
        assert actors.router.post("figures", VALID_BODY).status_code == 429


# Cache invalidation


@pytest.mark.parametrize(
    "invalidate_key",
    [
        lambda service: revoke_api_key(service.key, actor=OPERATOR_ACTOR),
        lambda service: update_service(service.account, is_active=False, actor=OPERATOR_ACTOR),
        lambda service: Key.objects.filter(pk=service.key.pk).update(expires_at=clock.now() - timedelta(seconds=1)),
    ],
    ids=["revoked", "deactivated", "expired"],
)
@pytest.mark.parametrize(
    ("path", "body", "idempotency_key"),
    [
        pytest.param("figures", VALID_BODY, "k", id="retry"),
        pytest.param("figures", VALID_BODY, "", id="new"),
        pytest.param("figures/check", VALID_BODY, "", id="dry run"),
        pytest.param("figures/batch", [1] * 1001, "", id="too large"),
        pytest.param("figures/batch", [], "empty", id="batch retry"),
    ],
)
def test_invalidated_api_key_returns_401_despite_cache(actors, invalidate_key, path, body, idempotency_key):
    actors.router.post("figures", VALID_BODY, idempotency_key="k")
    actors.router.post("figures/batch", [], idempotency_key="empty")
    invalidate_key(actors.router)
    assert actors.router.post(path, body, idempotency_key=idempotency_key).status_code == 401
    assert Submission.objects.count() == 1


def test_new_revision_invalidates_cached_validator(actors):
    actors.router.send(make_figure())
    actors.publish(methods=[RETIRED_METHOD])
    assert get_error_pairs(actors.router.send(make_figure())) == {("method_retired", "/basis/method")}


def test_cached_group_is_stored_again_after_restore(actors):
    actors.router.send(make_figure())
    execute_without_triggers("DELETE FROM figures_submission; DELETE FROM figures_profile")
    actors.router.send(make_figure())
    assert Submission.objects.filter(group__outcome="accepted").count() == 1


def test_restore_that_removes_only_newer_groups_invalidates_cache(actors):
    first_id = actors.router.send(make_figure())["id"]
    actors.router.send(make_figure(guards=[FAILING_GUARD]))
    actors.router.post("figures/batch", [])
    execute_without_triggers(
        f"DELETE FROM figures_submission WHERE id > '{first_id}'; "
        "DELETE FROM figures_profile WHERE outcome <> 'accepted'"
    )
    actors.router.send(make_figure())
    actors.router.send(make_figure(guards=[FAILING_GUARD]))
    assert Submission.objects.count() == 3
    assert not Submission.objects.exclude(group__in=SubmissionGroup.objects.all()).exists()


def test_group_is_not_cached_after_failed_commit(actors):
    actors.router.send(make_figure())
    execute_sql("ALTER TABLE figures_submission ADD CONSTRAINT fail_inserts CHECK (false) NOT VALID")
    assert actors.router.post("figures", make_figure(usd=None)).status_code == 500

    execute_sql("ALTER TABLE figures_submission DROP CONSTRAINT fail_inserts")
    actors.router.send(make_figure(usd=None))
    assert Submission.objects.filter(group__outcome="rejected").count() == 1


def test_group_is_not_cached_after_replay(actors):
    actors.router.post("figures", VALID_BODY, idempotency_key="k")
    actors.publish(labels=[{"id": "new"}])
    actors.router.post("figures", VALID_BODY, idempotency_key="k")
    actors.router.send(make_figure())
    assert Submission.objects.filter(group__revision=2).count() == 1


# Storage


def test_unavailable_database_returns_503(actors, monkeypatch):
    def raise_operational_error(*args):
        raise OperationalError

    monkeypatch.setattr(SubmissionWriter, "write_requests", raise_operational_error)
    response = actors.router.post("figures", VALID_BODY)
    assert response.status_code == 503
    assert response["Retry-After"] == "1"


@pytest.mark.django_db(transaction=True)
def test_request_succeeds_after_idle_connection_is_terminated(actors):
    actors.router.send(make_figure())
    terminated = execute_sql(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    assert terminated
    assert actors.router.post("figures", VALID_BODY).status_code == 201


@pytest.mark.django_db(transaction=True)
def test_commit_is_synchronous_even_if_database_default_is_off(actors):
    execute_sql(f"ALTER DATABASE {connection.settings_dict['NAME']} SET synchronous_commit = off")
    execute_sql("ALTER TABLE figures_submission ADD durability text DEFAULT current_setting('synchronous_commit')")
    actors.router.send(make_figure())
    assert execute_sql("SELECT durability FROM figures_submission") == [("on",)]


@pytest.mark.parametrize("table", ["figures_submission", "figures_profile", "figures_attempt"])
def test_added_column_does_not_break_intake(actors, table):
    execute_sql(f"ALTER TABLE {table} ADD origin text NOT NULL DEFAULT 'api'")
    assert actors.router.post("figures", VALID_BODY, idempotency_key="k").status_code == 201


@pytest.mark.parametrize("table", APPEND_ONLY_TABLES)
def test_append_only_table_rejects_update_delete_and_truncate(actors, table):
    actors.publish(labels=[{"id": "new"}])
    submission_id = actors.router.post("figures", VALID_BODY, idempotency_key="k").body["id"]
    actors.router.post("retractions", {"ids": [submission_id], "reason": "A test."})
    seal_pending_rows()
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {table}")
        column = cursor.description[0].name
        for statement in (
            f"UPDATE {table} SET {column} = {column}",
            f"DELETE FROM {table}",
            f"TRUNCATE {table} CASCADE",
        ):
            with pytest.raises(IntegrityError, match="is refused"), transaction.atomic():
                cursor.execute(statement)


def test_compression_dictionary_is_unchanged():
    """Stored decisions can be decompressed only with this exact dictionary."""
    dictionary = files("figures").joinpath("decisions.v1.zdict").read_bytes()
    assert sha256(dictionary).hexdigest() == "3285b4df371191b30e30012d31b7de0fb15afc420ae755f0676080006d58b642"
