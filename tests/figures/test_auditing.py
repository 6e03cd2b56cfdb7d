"""Standing on the admin pages: lists, claims, unresolved rejections, the report, exports and retractions."""

import csv
import html
import io
import re
from datetime import timedelta
from urllib.parse import urljoin

import pytest

from portal import clock
from portal.models import AuditEvent
from tests.factories import OMIT, make_figure, make_proven_figure
from tests.support.forms import parse_forms

WINDOW = {"since": "2026-12-01", "until": "2026-12-07", "tz": "UTC"}
EXPORT_QUERY = "service=router&first=2020-01-01&last=2999-01-01"


@pytest.fixture
def ids(actors):
    """Store a corrected amount, and a rejection with each resolution. Return the submission ids by name."""
    no_labels = {"approximations": []}
    figures = {
        "superseded": make_figure(reference="price", usd=41070),
        "correction": make_figure(reference="price", basis__window=WINDOW),
        "rejected_again": make_figure(reference="fixed", **no_labels),
        "fixed_rejection": make_figure(reference="fixed", unpriced_excluded=OMIT, **no_labels),
        "fix": make_figure(reference="fixed"),
        "closed_by_sender": make_figure(usd="x"),
        "closed_by_person": make_figure(**no_labels),
        "unresolved": make_figure(reference="stuck", **no_labels),
    }
    with clock.freeze_time(clock.now() - timedelta(3)):
        results = actors.router.post("figures/batch", list(figures.values())).body["results"]
    ids = {name: decision["id"] for name, decision in zip(figures, results, strict=True)}
    actors.router.post("retractions", {"ids": [ids["closed_by_sender"]], "reason": "Never meant."})
    actors.author.post("retractions", {"ids": [ids["closed_by_person"]], "reason": "=The service is gone."})
    actors.cache.send(make_figure(usd="x"))
    return ids


def fetch_listed_ids(actor, url):
    response = actor.admin_client.get(url)
    assert response.status_code == 200, url
    return [str(row.id) for row in response.context["rows"]]


def parse_csv_rows(response):
    return list(csv.DictReader(io.StringIO(response.text.removeprefix("\ufeff"), newline="")))


def extract_count_links(page):
    """Return the (URL, count) of each link whose text is a number."""
    return [(html.unescape(url), int(count)) for url, count in re.findall(r'<a href="([^"]+)">(\d+)</a>', page.text)]


@pytest.mark.parametrize("path", ["submissions/", "submissions/{superseded}/", "claim/?service=router&reference=price"])
def test_superseded_amount_is_struck_through_and_links_to_correction(actors, ids, path):
    text = actors.auditor.admin_client.get(f"/admin/{path.format(**ids)}").text
    assert re.findall(r"<s><data[^>]*>([^<]*)", text) == ["$41,070.00"]
    assert f"/admin/submissions/{ids['correction']}/" in text


def test_retracted_submission_shows_reason(actors, ids):
    response = actors.auditor.admin_client.get(f"/admin/submissions/{ids['closed_by_person']}/")
    assert "The service is gone." in response.text


def test_sidebar_accepted_link_lists_only_current_submissions(actors, ids):
    text = actors.auditor.admin_client.get("/admin/seals/").text
    [url] = re.findall(r'href="(/admin/submissions/\?outcome=accepted[^"]*)"', text)
    assert fetch_listed_ids(actors.auditor, html.unescape(url)) == [ids["fix"], ids["correction"]]


def test_claim_page_paginates_attempts_and_identifies_current_ones(actors):
    figures = [make_figure(reference="a/b &")] * 59 + [make_figure(reference="a/b &", usd="x")]
    ids = [decision["id"] for decision in actors.router.post("figures/batch", figures).body["results"]][::-1]
    client, query = actors.auditor.admin_client, {"service": "router", "reference": "a/b &"}
    first_page = client.get("/admin/claim/", query).context
    second_page = client.get("/admin/claim/", query | {"before": first_page["next_cursor"]}).context
    assert [str(row.id) for row in [*first_page["rows"], *second_page["rows"]]] == ids
    assert str(first_page["unresolved_attempt"].id) == ids[0]
    assert str(first_page["current_attempt"].id) == ids[1]


def test_claim_page_returns_404_for_reference_of_another_service(actors):
    actors.router.send(make_figure(reference="price"))
    assert actors.auditor.admin_client.get("/admin/claim/?service=cache&reference=price").status_code == 404


def test_unresolved_page_groups_current_rejections_by_service_and_cause(actors, ids):
    page = actors.auditor.admin_client.get("/admin/unresolved/")
    assert [(group.service, group.cause.code, group.total) for group, _ in page.context["groups"]] == [
        ("router", "label_dropped", 1),
        ("cache", "wrong_type", 1),
    ]
    assert "3 days" in page.text
    first_url, _ = extract_count_links(page)[0]
    assert fetch_listed_ids(actors.auditor, first_url) == [ids["unresolved"]]


def test_dashboard_counts_unresolved_rejections(actors, ids):
    assert actors.auditor.admin_client.get("/admin/").context["unresolved_count"] == 2


def test_report_counts_outcomes_and_resolutions(actors, ids):
    totals = dict(actors.auditor.admin_client.get("/admin/report/").context["services"])["router"]
    assert totals.outcome_counts == [("accepted", 3), ("blocked", 0), ("rejected", 5)]
    assert totals.current_accepted_count == 2
    assert [(rule, [count for _, count in resolutions]) for rule, _, resolutions in totals.rejection_rows] == [
        (None, [1, 1, 1, 1, 1]),
        (4, [1, 1, 1, 0, 1]),
        (5, [1, 0, 0, 0, 0]),
        (0, [0, 0, 0, 1, 0]),
    ]


def test_each_report_count_links_to_that_many_rows(actors, ids):
    page = actors.auditor.admin_client.get("/admin/report/")
    links = extract_count_links(page)
    assert len(links) == page.text.count('<td class="num">') > 0
    assert [(url, len(fetch_listed_ids(actors.auditor, url))) for url, _ in links] == links


def test_csv_export_has_standing_and_window_columns(actors, ids):
    response = actors.auditor.admin_client.get(f"/admin/submissions/?{EXPORT_QUERY}&export=csv")
    rows = {row["id"]: row for row in parse_csv_rows(response)}
    assert rows[ids["superseded"]]["standing"] == "superseded"
    assert rows[ids["superseded"]]["superseded_by"] == ids["correction"]
    assert [rows[ids["correction"]][f"window_{name}"] for name in WINDOW] == list(WINDOW.values())
    assert rows[ids["closed_by_person"]]["retraction_reason"] == "'=The service is gone."


def test_export_file_names_describe_content_and_filters(actors, ids):
    client, row_counts = actors.auditor.admin_client, {}
    for url in re.findall(r'href="([^"]*export=csv[^"]*)"', client.get(f"/admin/rejections/?{EXPORT_QUERY}").text):
        response = client.get(urljoin("/admin/rejections/", html.unescape(url)))
        row_counts[response["Content-Disposition"].split('"')[1]] = len(parse_csv_rows(response))
    assert row_counts == {
        "rejected-submissions-router-2020-01-01-to-2999-01-01.csv": 5,
        "rejections-by-cause-router-2020-01-01-to-2999-01-01.csv": 3,
    }


@pytest.mark.parametrize("reference", ["ref;=1+1;x", 'ref; "@a', "ref\n=1+1", "ref\t-1", ";+1"])
def test_csv_has_no_formula_cell_under_any_separator(actors, reference):
    actors.router.send(make_figure(reference=reference))
    text = actors.auditor.admin_client.get("/admin/submissions/?export=csv").text
    assert not [cell for cell in re.split(r"[;\t\n]", text) if cell.lstrip(' "').startswith(tuple("=+-@"))]


def test_export_audit_event_omits_searched_reference(actors, ids):
    actors.auditor.admin_client.get("/admin/submissions/?q=price&export=csv")
    assert "price" not in str(AuditEvent.objects.get(action="list.exported").details)


@pytest.fixture
def received_at(actors, ids):
    """The time at which the batch of `ids` was received."""
    return actors.router.get(f"submissions/{ids['correction']}").body["received_at"]


@pytest.mark.parametrize("query", ["reference=fixed", "since={}&service=router", "until={}", "standing=retracted"])
def test_page_filters_match_api_filters(actors, received_at, query):
    query = query.format(received_at)
    decisions = actors.auditor.get(f"submissions?{query}").body["results"]
    assert fetch_listed_ids(actors.auditor, f"/admin/submissions/?{query}") == [
        decision["id"] for decision in decisions
    ]
    rejection_count = actors.auditor.admin_client.get(f"/admin/rejections/?{query}").context["total"]
    assert rejection_count == sum(decision["outcome"] == "rejected" for decision in decisions)


def test_dashboard_accepts_api_period_filter(actors, received_at):
    outcomes = actors.auditor.admin_client.get(f"/admin/?since={received_at}&service=router").context["outcomes"]
    assert {outcome: count for outcome, count, _ in outcomes}["accepted"] == 3


def test_search_strips_surrounding_whitespace(actors, ids):
    assert fetch_listed_ids(actors.auditor, "/admin/submissions/?q=+price%09") == [ids["correction"], ids["superseded"]]


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("submissions/?service=router&service=cache", "more than once"),
        ("submissions/?servce=router", "Did you mean “service”"),
        ("submissions/?until=1801011200000", "count of seconds"),
        ("rejections/?outcome=accepted", "can only be rejected"),
        ("report/?reference=price", "no filter named “reference”"),
        ("audit/?service=router", "no filter named “service”"),
    ],
)
def test_inapplicable_filter_returns_400(actors, path, expected_message):
    response = actors.auditor.admin_client.get(f"/admin/{path}")
    assert response.status_code == 400
    assert expected_message in response.text


def test_clear_link_keeps_sidebar_filters(actors):
    page = actors.auditor.admin_client.get("/admin/submissions/?outcome=accepted&standing=current&service=router").text
    assert 'href="/admin/submissions/?outcome=accepted&amp;standing=current">Clear' in page


@pytest.fixture
def exposed_ids(actors):
    """Return ids by verdict. Revision 2 exposes the PROVEN figure, and revision 3 exposes both."""
    method_id = "realized-counterfactual-v1"
    ids = {
        verdict: actors.router.send(make_proven_figure(verdict=verdict))["id"] for verdict in ("PROVEN", "ESTIMATED")
    }
    actors.publish(methods=[{"id": method_id, "proven_capable": False}])
    actors.publish(methods=[{"id": method_id, "labels": ["fixed_usage", "same_segment"]}])
    return ids


def test_each_exposure_cause_is_shown_with_its_revision(actors, exposed_ids):
    client = actors.auditor.admin_client
    _, proven_row = parse_csv_rows(client.get("/admin/submissions/?exposed=true&export=csv"))
    assert proven_row["exposed"] == "method_not_proven_capable since revision 2; label_dropped since revision 3"
    assert client.get("/admin/submissions/?exposed=true").text.count("since revision 3") == 2


@pytest.mark.parametrize(
    ("query", "expected_verdicts"),
    [
        ("code=method_not_proven_capable", ["PROVEN"]),
        ("rule=2", ["PROVEN"]),
        ("revision=2", ["PROVEN"]),
        ("code=label_dropped", ["ESTIMATED", "PROVEN"]),
        ("rule=4", ["ESTIMATED", "PROVEN"]),
        ("revision=3", ["ESTIMATED", "PROVEN"]),
        ("revision=1", ["ESTIMATED", "PROVEN"]),
    ],
)
def test_exposed_list_filters_by_exposure_cause(actors, exposed_ids, query, expected_verdicts):
    expected_ids = [exposed_ids[verdict] for verdict in expected_verdicts]
    assert fetch_listed_ids(actors.auditor, f"/admin/submissions/?exposed=true&{query}") == expected_ids


@pytest.mark.parametrize("path", ["submissions/", "audit/"])
def test_sample_url_returns_same_rows_after_new_rows_are_added(actors, path):
    def add_rows():
        for _ in range(4):
            actors.router.post("figures/batch", [make_figure()] * 10)
            actors.auditor.admin_client.get("/admin/audit/?export=csv")

    add_rows()
    sample_url = actors.auditor.admin_client.get(f"/admin/{path}?seed=Q4&size=5").url
    sample_ids = fetch_listed_ids(actors.auditor, sample_url)
    add_rows()
    assert fetch_listed_ids(actors.auditor, sample_url) == sample_ids
    assert [
        row["id"] for row in parse_csv_rows(actors.auditor.admin_client.get(f"{sample_url}&export=csv"))
    ] == sample_ids
    assert len(sample_ids) == 5
    assert fetch_listed_ids(actors.auditor, sample_url.replace("Q4", "Q3")) != sample_ids


def find_retraction_form(response):
    [form] = [form for form in parse_forms(response) if "reason" in form.values]
    return form


def test_auditor_cannot_retract(actors, ids):
    client = actors.auditor.admin_client
    assert client.post(f"/admin/submissions/{ids['correction']}/retract/", {"reason": "No."}).status_code == 403
    assert client.get("/admin/submissions/retract/").status_code == 403


def test_maintainer_retracts_submission_only_with_reason(actors, ids):
    client = actors.author.admin_client
    form = find_retraction_form(client.get(f"/admin/submissions/{ids['correction']}/"))
    assert "Enter a reason" in form.send(client, reason=" ", follow=True).text
    assert "author retracted it" in form.send(client, reason="Double counted.", follow=True).text


def test_bulk_retraction_affects_only_counted_rows(actors, ids):
    client = actors.author.admin_client
    stale_form = find_retraction_form(client.get("/admin/submissions/retract/?service=router&outcome=accepted"))
    actors.router.post("retractions", {"ids": [ids["superseded"]], "reason": "Mine."})
    response = stale_form.send(client, reason="Bad prices.")
    assert "The number of matching submissions has changed" in response.text
    assert "Retract 2 submissions?" in response.text
    later_id = actors.router.send(make_figure())["id"]
    assert "Retracted 2 submissions" in find_retraction_form(response).send(client, follow=True).text
    assert fetch_listed_ids(actors.author, "/admin/submissions/?outcome=accepted&standing=current") == [later_id]
