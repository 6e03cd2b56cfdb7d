"""Input that real clients send, and the limits that isolate one client's bugs from other clients."""

import gzip
import json
from datetime import timedelta

import pytest

from figures.intake import throttling
from figures.intake.groups import MAX_SIGNATURES_PER_30_DAYS
from figures.intake.throttling import RateLimiter
from figures.models import RateLimitWindow, Submission, SubmissionGroup
from figures.validation.validator import FigureValidator
from portal import clock
from portal.ids import generate_ids
from portal.utils import exactjson, pagination
from tests.factories import get_error_pairs, make_figure
from tests.support.actors import make_service
from tests.support.databases import execute_sql
from tests.support.queries import capture_queries

VALID_BODY = exactjson.encode(make_figure())
VALID_BODIES_BY_PATH = {
    "figures": VALID_BODY,
    "figures/check": VALID_BODY,
    "figures/batch": b"[%b]" % VALID_BODY,
    "figures/batch/check": b"[%b]" % VALID_BODY,
}


@pytest.fixture
def service(server):
    """One service's client, which is cheaper to create than `actors`."""
    return make_service("router")


def make_figure_with_unknown_terms(index):
    """Return an invalid figure whose rejection signature is unique to `index`."""
    return make_figure(**{f"field_{index}": 1}, basis__method=f"method_{index}", baseline__desc=f"vs run_{index}")


def submit_and_get_group(service, index):
    submission_id = service.send(make_figure_with_unknown_terms(index))["id"]
    return Submission.objects.get(id=submission_id).group


# Encodings and syntax


@pytest.mark.parametrize(
    "content_type", ["application/x-ndjson", "application/jsonl", "Application/JSONL; charset=utf-8"]
)
def test_gzipped_json_lines_are_stored_decompressed(service, content_type):
    line = VALID_BODY + b"\n"
    content = gzip.compress(line * 150) + gzip.compress(b"\xef\xbb\xbf\n" + line * 50)
    body = service.post("figures/batch", content, content_type=content_type, content_encoding="gzip").body
    assert body["accepted"] == 200
    assert body["rejected"] == 0
    assert {bytes(payload) for payload in Submission.objects.values_list("payload", flat=True)} == {VALID_BODY}


def test_recompressed_retry_is_replayed(service):
    original, replay = (
        service.post("figures", gzip.compress(VALID_BODY, mtime=mtime), content_encoding="gzip", idempotency_key="k")
        for mtime in (1, 2)
    )
    assert replay.status_code == 201
    assert replay.content == original.content


@pytest.mark.parametrize("path", VALID_BODIES_BY_PATH)
@pytest.mark.parametrize(
    ("encode_body", "encoding", "status", "code"),
    [
        pytest.param(bytes, "br", 415, "unsupported_encoding", id="unsupported"),
        pytest.param(gzip.compress, "", 415, "unsupported_encoding", id="undeclared"),
        pytest.param(lambda body: gzip.compress(body)[:-5], "gzip", 400, "malformed_gzip", id="truncated"),
        pytest.param(bytes, "gzip", 400, "malformed_gzip", id="uncompressed"),
        pytest.param(lambda body: gzip.compress(body) + b"x", "gzip", 400, "malformed_gzip", id="trailing byte"),
        pytest.param(lambda body: b"", "gzip", 400, "malformed_gzip", id="empty"),
        pytest.param(lambda body: gzip.compress(body.ljust(8 * 2**20 + 1)), "gzip", 413, "too_large", id="too large"),
    ],
)
def test_undecodable_body_stores_no_figure_or_idempotency_key(service, path, encode_body, encoding, status, code):
    body = VALID_BODIES_BY_PATH[path]
    response = service.post(path, encode_body(body), content_encoding=encoding, idempotency_key="k")
    assert response.status_code == status
    assert response.body["code"] == code
    assert not Submission.objects.exists()

    retry = service.post(path, gzip.compress(body), content_encoding="gzip", idempotency_key="k")
    assert retry.status_code in (200, 201)


def test_non_finite_number_rejects_only_one_figure(service):
    figures = [make_figure(usd=usd, reference="NaN") for usd in (1.5, float("nan"), float("-inf"), 2.5)]
    decisions = service.post("figures/batch", json.dumps(figures).encode()).body["results"]
    assert [decision["outcome"] for decision in decisions] == ["accepted", "rejected", "rejected", "accepted"]
    assert decisions[0]["reference"] == "NaN"
    assert "NaN is not a JSON number" in decisions[1]["errors"][0]["issue"]


def test_syntax_error_after_nan_has_correct_position(service):
    decision = service.post("figures/batch", b'[{"usd": NaN},\n {"usd" 1}]').body
    assert decision["errors"][0]["issue"].endswith("at line 2, column 9.")


def test_quoted_idempotency_key_equals_unquoted_key(service):
    original = service.post("figures", VALID_BODY, idempotency_key='a"b')
    assert service.post("figures", VALID_BODY, idempotency_key='"a\\"b"').content == original.content


def test_idempotency_key_length_excludes_quotes(service):
    assert service.post("figures", VALID_BODY, idempotency_key=f'"{"k" * 255}"').status_code == 201


def test_duplicate_json_key_in_proposal_returns_400(actors):
    response = actors.author.post("changes", b'{"revision": 1, "reason": "a", "labels": [{"id": "a"}], "labels": []}')
    assert response.status_code == 400
    assert "“labels” twice" in response.body["detail"]


def test_time_filter_accepts_sql_timestamp(service):
    service.send(make_figure())
    assert len(service.get("submissions?since=2026-01-01 00:00:00 UTC").body["results"]) == 1


@pytest.mark.parametrize("timestamp", ["1801011200000", "1801011200", "1801011200.5"])
def test_time_filter_rejects_unix_timestamp(service, timestamp):
    assert "count of seconds" in service.get(f"submissions?until={timestamp}").body["errors"][0]["issue"]


# Size limits


def test_oversized_figure_does_not_affect_others_in_batch(service):
    figures = [make_figure(**{"x" * 70_000: 1}), make_figure()]
    oversized_decision, valid_decision = service.post("figures/batch", figures).body["results"]
    assert get_error_pairs(oversized_decision) == {("out_of_range", "")}
    assert valid_decision["outcome"] == "accepted"


def test_long_names_are_truncated_in_decision(service):
    figure = make_figure(**{"x" * 60_000: 1}, basis__method="m" * 2000)
    [decision] = service.post("figures/batch", [figure]).body["results"]
    assert len(exactjson.encode(decision)) < 1500


def test_large_stored_decisions_are_paginated_by_size(actors, monkeypatch):
    monkeypatch.setattr(pagination, "MAX_PAGE_BYTES", 250_000)
    decision = actors.router.send(make_figure(unknown=1))
    for submission_id in generate_ids(clock.now(), 5):
        decision_json = exactjson.encode(decision | {"id": submission_id}).decode()
        execute_sql(
            "INSERT INTO figures_submission (id, received_at, service_id, revision_id, profile_id, payload, decision) "
            "SELECT %s, received_at, service_id, revision_id, profile_id, payload, %s "
            "FROM figures_submission ORDER BY id LIMIT 1",
            [submission_id, decision_json.replace("/unknown", "x" * 100_000)],
        )

    url, page_sizes = "submissions", []
    while url:
        page = actors.auditor.get(url).body
        page_sizes.append(len(page["results"]))
        url = page["next"]
    assert page_sizes == [2, 2, 2]
    admin_client = actors.auditor.admin_client
    assert len(admin_client.get("/admin/submissions/").context["rows"]) == 2
    assert admin_client.get("/admin/submissions/?export=jsonl").text.count("\n") == 6
    assert len(admin_client.get("/admin/submissions/?export=csv").text) < 10_000


# Group cardinality


def test_signatures_over_limit_are_folded_and_counts_stay_exact(actors):
    figures = [make_figure_with_unknown_terms(index) for index in range(600)]
    actors.router.post("figures/batch", figures[:300])
    decisions = actors.router.post("figures/batch", figures[300:]).body["results"]
    assert ("unknown_field", "/field_599") in get_error_pairs(decisions[-1])
    assert SubmissionGroup.objects.count() == MAX_SIGNATURES_PER_30_DAYS + 1

    causes = actors.auditor.get("summary").body["causes"]
    assert sum(cause["count"] for cause in causes if cause["code"] == "unknown_field") == 600
    assert {(cause["field"], cause["count"]) for cause in causes if cause["count"] > 1} == {
        ("/(other)", 400),
        ("/basis/method", 600),
        ("/baseline/desc", 600),
    }

    admin_client = actors.auditor.admin_client
    assert "Too many different names" in admin_client.get("/admin/").text
    assert "Too many different names" in admin_client.get("/admin/rejections/").text
    assert "400 more rejections" in admin_client.get("/admin/submissions/?method=method_599").text
    assert "lower bound" not in admin_client.get("/admin/submissions/?method=linear-burn-v1").text


def test_signature_limit_applies_to_new_signatures_per_service_and_day(actors):
    actors.router.post("figures/batch", [make_figure_with_unknown_terms(index) for index in range(300)])
    assert submit_and_get_group(actors.router, 0).method == "method_0"
    assert submit_and_get_group(actors.router, 299).method == "(other)"
    assert submit_and_get_group(actors.cache, 299).method == "method_299"
    with clock.freeze_time(clock.now() + timedelta(days=1)):
        assert submit_and_get_group(actors.router, 299).method == "method_299"


def test_label_order_and_duplicates_do_not_affect_group(service):
    labels = ["fixed_usage", "volume_extrapolation"]
    figures = [make_figure(approximations=variant) for variant in (labels, labels[::-1], labels * 2)]
    service.post("figures/batch", figures)
    assert SubmissionGroup.objects.count() == 1


# Rate limits


def test_batch_retry_skips_validation_and_consumes_no_quota(server, monkeypatch):
    service = make_service("limited", figures_per_minute=2)
    with clock.freeze_time(clock.now()):
        original = service.post("figures/batch", [make_figure()], idempotency_key="k")
        with monkeypatch.context() as patch:
            patch.delattr(FigureValidator, "validate_payloads")
            assert service.post("figures/batch", [make_figure()], idempotency_key="k").content == original.content
        assert service.post("figures/batch", [make_figure()]).status_code == 200


def test_repeated_throttled_request_queries_only_the_clock(server, monkeypatch):
    start_time, consume_quota = clock.now(), RateLimiter.consume_quota

    def consume_quota_at_start_time(self, caller, figure_count, now):
        consume_quota(self, caller, figure_count, start_time)

    # Pin the rate limit window. `clock.freeze_time` would also suppress the clock's query.
    monkeypatch.setattr(RateLimiter, "consume_quota", consume_quota_at_start_time)
    monkeypatch.setattr(throttling, "DENIAL_CACHE_SECONDS", 60)
    service = make_service("limited", figures_per_minute=1)
    assert service.post("figures", VALID_BODY).status_code == 201
    assert service.post("figures", VALID_BODY).status_code == 429

    with capture_queries() as queries:
        assert {service.post("figures", VALID_BODY).status_code for _ in range(20)} == {429}
    assert queries == ["SELECT pg_catalog.clock_timestamp()"] * 20


def test_rate_limit_window_in_the_future_is_reset(service):
    future_minute = int(clock.now().timestamp()) // 60 + 24 * 60
    RateLimitWindow.objects.create(service=service.account, minute=future_minute, granted=10**9)
    assert service.post("figures", VALID_BODY).status_code == 201


# Scheduled changes and the OpenAPI schema


@pytest.mark.parametrize("path", ["figures", "figures/check"])
def test_schedule_change_updates_notes_immediately(actors, path):
    def get_note_codes():
        return [note["code"] for note in actors.router.post(path, VALID_BODY).body["notes"]]

    change = actors.author.propose(methods=[{"id": "shadow-measured-delta-v1", "state": "retired"}]).body
    assert get_note_codes() == []
    execute_sql(
        "UPDATE registry_change SET state = 'scheduled', effective_at = now() + '1 day' WHERE id = %s", [change["id"]]
    )
    assert get_note_codes() == ["will_be_rejected"]
    execute_sql("UPDATE registry_change SET state = 'open'")
    assert get_note_codes() == []


def test_schema_examples_are_accepted(service, client):
    paths = client.get("/api/v1/schema").json()["paths"]
    examples = [
        (path, content_type, example["value"])
        for path in VALID_BODIES_BY_PATH
        for content_type, content in paths[f"/api/v1/{path}"]["post"]["requestBody"]["content"].items()
        for example in content["examples"].values()
    ]
    assert len(examples) == 6
    for path, content_type, value in examples:
        body = service.post(path, value.encode() if isinstance(value, str) else value, content_type=content_type).body
        assert {decision["outcome"] for decision in body.get("results", [body])} == {"accepted"}, (path, content_type)


def test_schema_declares_decimal_format_and_required_fields(client):
    schemas = client.get("/api/v1/schema").json()["components"]["schemas"]
    assert schemas["CanonicalInterval"]["properties"]["lo_usd"]["format"] == "decimal"
    assert schemas["Approval"]["required"] == ["version"]
