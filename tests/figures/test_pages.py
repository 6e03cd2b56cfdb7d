"""The admin pages: crawls for leaks, query counts, odd parameters, and the content of each page."""

import csv
import io
import json
import re
from decimal import Decimal
from html.parser import HTMLParser
from itertools import product
from urllib.parse import parse_qs, urljoin, urlsplit

import pytest
from django.utils.html import escape

from figures.integrity.seals import get_latest_seal, seal_pending_rows
from figures.templatetags.figures import TERM_DEFINITIONS, render_backticks
from figures.validation.codes import Code
from portal.models import AuditEvent
from portal.utils import exactjson
from tests.factories import FAILING_GUARD, PASSING_GUARD, make_figure, make_proven_figure, make_unprovable_figure
from tests.odd_values import ODD_VALUES
from tests.support.actors import make_service
from tests.support.proofs import extract_zip_files
from tests.support.queries import capture_queries

WITHHELD_AMOUNT = Decimal("7654.321")
MARKUP = "<marquee onstart='x'>\"{{7}}"
WITHHELD_INTERVAL = {"lo_usd": WITHHELD_AMOUNT, "hi_usd": WITHHELD_AMOUNT, "level": "0.9"}


class ParsedPage(HTMLParser):
    """Collects the links, the asset URLs, and the tag and attribute names of an HTML page."""

    def __init__(self, html):
        super().__init__()
        self.links, self.tags, self.assets = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags |= {tag, *attributes}
        if link := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.assets).append(link)


@pytest.fixture
def edge_case_ids(actors):
    """Store submissions with `WITHHELD_AMOUNT` in every withheld amount and `MARKUP` as free text. Return the ids."""
    guard = FAILING_GUARD | {"reason": MARKUP, "params": {MARKUP: MARKUP, "items": "x"}}
    figures = [
        make_proven_figure(
            reference=MARKUP, basis__reason=MARKUP, basis__evidence_ref='https://example.com/"><marquee>'
        ),
        make_proven_figure(basis__evidence_ref="vscode://file/x", guards=[PASSING_GUARD]),
        make_unprovable_figure(usd=WITHHELD_AMOUNT, ci=WITHHELD_INTERVAL, basis__reason=MARKUP, reference=MARKUP),
        make_figure(usd=WITHHELD_AMOUNT, ci=WITHHELD_INTERVAL, guards=[guard]),
        make_figure(usd=str(WITHHELD_AMOUNT), ci=WITHHELD_INTERVAL, descriptor="soon", reference=MARKUP),
        make_figure(usd=None, uds=WITHHELD_AMOUNT, basis__saved={"usd": WITHHELD_AMOUNT}, **{MARKUP: WITHHELD_AMOUNT}),
        make_figure(
            usd=[WITHHELD_AMOUNT],
            ci=WITHHELD_AMOUNT,
            basis__rows=WITHHELD_AMOUNT,
            baseline=WITHHELD_AMOUNT,
            approximations=[WITHHELD_AMOUNT],
        ),
        make_figure(
            usd=f"${WITHHELD_AMOUNT}",
            guards=[
                PASSING_GUARD | {"params": {"a": {"usd": WITHHELD_AMOUNT}}, "usd": WITHHELD_AMOUNT},
                WITHHELD_AMOUNT,
            ],
        ),
        make_figure(
            verdict=MARKUP, basis__method=MARKUP, baseline__kind=MARKUP, baseline__desc=MARKUP, usd=WITHHELD_AMOUNT
        ),
        WITHHELD_AMOUNT,
    ]
    ids = [decision["id"] for decision in actors.router.post("figures/batch", figures).body["results"]]
    ids.append(actors.router.send(b'{"usd": 7654.321,')["id"])
    ids.append(actors.router.post("figures/batch", make_figure(usd=WITHHELD_AMOUNT)).body["id"])
    actors.publish(
        reason=MARKUP,
        methods=[{"id": "realized-counterfactual-v1", "proven_capable": False, "description": MARKUP}],
        descriptors=[{"id": "soon", "method": "linear-burn-v1", "description": MARKUP}],
    )
    actors.author.propose(reason=MARKUP, baselines=[{"id": "measured-current", "sentence": MARKUP}])
    seal_pending_rows()
    return ids


def iter_reachable_pages(client):
    """Yield (URL, text, parsed page) for every reachable page and export, once for each set of parameter names."""
    queue, visited_keys = ["/admin/"], set()
    while queue:
        url = urlsplit(queue.pop())
        query = parse_qs(url.query)
        key = url.path, *sorted(query), *query.get("export", [])
        if url.netloc or key in visited_keys or len(query) > 5:
            continue
        visited_keys.add(key)
        response = client.get(f"{url.path}?{url.query}", follow=True)
        assert response.status_code == 200, url.geturl()
        is_pack = response["Content-Type"] == "application/zip"
        text = extract_zip_files(response.content)["report.html"].decode() if is_pack else response.text
        page = ParsedPage(text if "html" in response["Content-Type"] else "")
        yield url.geturl(), text, page
        queue += [urljoin(url.geturl(), link) for link in page.links]


@pytest.mark.parametrize("role", ["auditor", "author", "admin"])
def test_pages_and_exports_contain_no_withheld_amount_or_unescaped_markup(actors, edge_case_ids, role):
    visited_urls = []
    for url, text, page in iter_reachable_pages(getattr(actors, role).admin_client):
        visited_urls.append(url)
        assert "654.321" not in text, url
        assert not page.tags & {"marquee", "onstart"}, url
        assert all(asset.startswith("/") for asset in page.assets), url
        assert not any(link.startswith("vscode") for link in page.links), url
    assert {f"/admin/submissions/{submission_id}/" for submission_id in edge_case_ids} <= set(visited_urls)
    assert any("export=csv" in url for url in visited_urls)


EXPECTED_QUERY_COUNTS = {
    "": 17,
    "unresolved/": 12,
    "rejections/": 12,
    "submissions/": 13,
    "submissions/?outcome=blocked&rule=1": 13,
    "submissions/?exposed=true": 17,
    "audit/": 6,
    "seals/": 11,
    "changes/": 8,
    "revisions/": 6,
    "report/": 15,
    "registry/method/": 7,
    "registry/descriptor/": 7,
    "portal/person/": 7,
    "portal/service/": 7,
    "portal/key/": 9,
}


def count_page_queries(client, path):
    """Return the query count of a second request for `path`, after the first has filled the caches."""
    client.get(f"/admin/{path}")
    with capture_queries() as queries:
        assert client.get(f"/admin/{path}").status_code == 200
    return len(queries)


def test_query_counts_do_not_depend_on_row_counts(actors, edge_case_ids):
    # Sign in before sealing: an unsealed audit event adds a clock query to the pages that show the sealing lag.
    client = actors.admin.admin_client
    for size in (60, 300):
        for name in (f"more-{size}-{number}" for number in range(3)):
            make_service(name).post("figures/batch", [make_figure(), make_figure(basis__rows=None)] * size)
            actors.publish(descriptors=[{"id": name, "method": "linear-burn-v1"}])
            actors.author.propose(labels=[{"id": name}])
            seal_pending_rows()
        assert {path: count_page_queries(client, path) for path in EXPECTED_QUERY_COUNTS} == EXPECTED_QUERY_COUNTS


# For each page, the sets of parameters that get every odd value. A parameter that a base class handles is listed for
# only one page. test_filters.py covers the submission filters, and the null character, which the gateway rejects.
PERIOD_PARAMETERS = ["first", "last", "first last"]
MODEL_ADMIN_PARAMETERS = ["q", "o", "state__exact"]
PAGE_PARAMETERS = {
    "": [],
    "report/": [],
    "unresolved/": [],
    "rejections/": [],
    "submissions/": [*PERIOD_PARAMETERS, "before", "export", "q", "seed"],
    "audit/": ["since", "until", "actor", "action", "target", "seed"],
    "seals/": ["before"],
    "changes/": ["page"],
    "revisions/": ["page"],
    "revisions/compare/": ["before after"],
    "try/": ["example"],
    "search/": ["q", "s"],
    "registry/label/add/": ["change", "_popup", "_to_field"],
    "registry/method/": [*MODEL_ADMIN_PARAMETERS, "change", "export", "p", "_popup", "_to_field"],
    "registry/descriptor/": ["q"],
    "portal/person/": [*MODEL_ADMIN_PARAMETERS, "export"],
    "portal/service/": ["q"],
    "portal/key/": ["q", "state__exact"],
}
ALL_PARAMETERS = {name for parameter_sets in PAGE_PARAMETERS.values() for name in " ".join(parameter_sets).split()}
PERIOD_PAGES = ["", "report/", "unresolved/", "rejections/", "audit/"]


def assert_no_server_error(client, path, names, value):
    """Request `path` with each parameter in `names` set to `value`."""
    response = client.get(f"/admin/{path}", dict.fromkeys(names, value))
    assert response.status_code in (200, 302, 400), (path, names, value)


def test_odd_parameter_values_cause_no_server_error(actors, edge_case_ids):
    values = [value for value in ODD_VALUES if value != "\0"]
    for path, parameter_sets in PAGE_PARAMETERS.items():
        for names, value in product(parameter_sets, values):
            assert_no_server_error(actors.admin.admin_client, path, names.split(), value)


def test_extreme_periods_cause_no_server_error(actors, edge_case_ids):
    """These values pass the shared form's validation, so they reach each page's own queries and chart."""
    for path, names, value in product(PERIOD_PAGES, PERIOD_PARAMETERS, ["", "1970-01-01", "2999-12-31"]):
        assert_no_server_error(actors.admin.admin_client, path, names.split(), value)


def test_parameters_of_other_pages_cause_no_server_error(actors, edge_case_ids):
    for path, value in product([*PAGE_PARAMETERS, f"submissions/{edge_case_ids[0]}/"], ["", "-1", MARKUP]):
        assert_no_server_error(actors.admin.admin_client, path, sorted(ALL_PARAMETERS), value)


def test_empty_dashboard_shows_curl_example(actors):
    assert "curl -sS http://testserver/api/v1/figures" in actors.auditor.admin_client.get("/admin/").text


def test_dashboard_counts_outcomes_and_current_exposure(actors, edge_case_ids):
    context = actors.auditor.admin_client.get("/admin/").context
    outcome_counts = [(outcome, count) for outcome, count, _ in context["outcomes"]]
    assert outcome_counts == [("accepted", 3), ("blocked", 1), ("rejected", 8)]
    assert context["exposed_count"] == 1  # The other exposed figure is superseded.


def test_dashboard_cause_counts_match_submission_list(actors, edge_case_ids):
    client = actors.auditor.admin_client
    causes = client.get("/admin/").context["causes"]
    assert causes
    for cause, count, _ in causes:
        context = client.get("/admin/submissions/", {"code": cause.code, "field": cause.field}).context
        assert context["total"] == len(context["rows"]) == count


@pytest.mark.parametrize("path", ["", "rejections/"])
def test_cause_is_shown_with_its_description(actors, path):
    actors.router.send(make_figure(approximations=[]))
    assert render_backticks(Code.LABEL_DROPPED.description) in actors.auditor.admin_client.get(f"/admin/{path}").text


@pytest.mark.parametrize("period", [{}, {"first": "2020-01-01"}])
@pytest.mark.parametrize(
    "query", [{"baseline": "measured-current"}, {"entry": "labels/fixed_usage"}, {"exposed": "false"}]
)
def test_total_from_group_rollups_equals_row_count(actors, edge_case_ids, period, query):
    actors.cache.send(make_figure())
    context = actors.auditor.admin_client.get("/admin/submissions/", period | query).context
    assert context["total"] == len(context["rows"]) > 3


def test_rule_filter_shows_only_causes_of_that_rule(actors):
    actors.router.send(make_figure(approximations=[], unpriced_excluded=None))
    [(group, _)] = actors.auditor.admin_client.get("/admin/rejections/?rule=4").context["groups"]
    assert str(group.cause) == "label_dropped /approximations"
    assert group.service == "router"
    assert group.total == 1


@pytest.mark.parametrize(
    ("path", "expected_names"),
    [("rejections/", {"outcome", "exposed"}), ("unresolved/", {"outcome", "exposed", "standing"})],
)
def test_rejection_pages_hide_inapplicable_filters(actors, path, expected_names):
    form = actors.auditor.admin_client.get(f"/admin/{path}").context["form"]
    assert expected_names <= {field.name for field in form.hidden_fields()}


@pytest.fixture
def numbered_ids(actors):
    """Store 60 submissions whose references are their indexes. Return their ids."""
    response = actors.router.post("figures/batch", [make_figure(reference=str(index)) for index in range(60)])
    return [decision["id"] for decision in response.body["results"]]


def test_submission_list_is_paginated_by_keyset(actors, numbered_ids):
    client = actors.auditor.admin_client
    first_page = client.get("/admin/submissions/").context
    second_page = client.get("/admin/submissions/", {"before": first_page["next_cursor"]}).context
    assert [str(row.id) for row in [*first_page["rows"], *second_page["rows"]]] == numbered_ids[::-1]


def test_search_by_id_redirects_to_submission(actors, numbered_ids):
    response = actors.auditor.admin_client.get("/admin/submissions/", {"q": numbered_ids[3]})
    assert response.url == f"/admin/submissions/{numbered_ids[3]}/"


def test_search_by_reference_matches_exactly(actors, numbered_ids):
    rows = actors.auditor.admin_client.get("/admin/submissions/?q=3").context["rows"]
    assert [str(row.id) for row in rows] == [numbered_ids[3]]


def test_rejection_page_shows_each_error_at_its_field(actors):
    rejection = actors.router.send(make_figure(basis__rows=None, basis__methd="x", approximations=[]))
    lines = actors.auditor.admin_client.get(f"/admin/submissions/{rejection['id']}/").context["lines"]
    assert {line.pointer: line.errors[0]["code"] for line in lines if line.errors} == {
        "/basis/rows": "field_required",
        "/basis/methd": "unknown_field",
        "/approximations": "label_dropped",
    }


def test_rejection_page_links_to_superseding_attempt_of_same_service(actors):
    client = actors.auditor.admin_client
    url = f"/admin/submissions/{actors.router.send(make_figure(reference='r', approximations=[]))['id']}/"
    actors.cache.send(make_figure(reference="r"))
    assert "no longer stands" not in client.get(url).text
    correction = actors.router.send(make_figure(reference="r"))
    assert f'superseded by <a href="/admin/submissions/{correction["id"]}/">' in client.get(url).text


def test_payload_download_requires_auditor_role(actors, edge_case_ids):
    url = f"/admin/submissions/{edge_case_ids[-2]}/payload/"
    assert actors.admin.admin_client.post(url).status_code == 403
    assert actors.auditor.admin_client.post(url).content == b'{"usd": 7654.321,'


def test_csv_export_keeps_exact_amounts_and_escapes_formulas(actors):
    references = ["=1+1", "+1", "-1", "@a", "\tx", " =1", 'é,"\n;']
    usd = Decimal("-123456789012345.123456789")
    actors.router.post("figures/batch", [make_proven_figure(reference=reference, usd=usd) for reference in references])
    actors.publish(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}])
    text = actors.auditor.admin_client.get("/admin/submissions/?export=csv&service=router").text
    assert text.startswith("\ufeff")
    rows = list(csv.DictReader(io.StringIO(text[1:], newline="")))[::-1]
    assert [row["reference"] for row in rows] == [*(f"'{reference}" for reference in references[:-1]), references[-1]]
    assert {row["usd"] for row in rows} == {str(usd)}
    assert {row["labels"] for row in rows} == {"fixed_usage"}
    assert {row["exposed"] for row in rows} == {"method_not_proven_capable since revision 2"}


def test_export_is_audited_with_its_filters(actors):
    actors.auditor.admin_client.get("/admin/submissions/?export=csv&service=router")
    assert AuditEvent.objects.get(action="list.exported").details == {"format": "csv", "filters": {"service": "router"}}


def test_jsonl_export_has_every_decision_in_api_format(actors, edge_case_ids):
    for _ in range(2):
        actors.cache.post("figures/batch", [make_figure()] * 600)
    lines = actors.auditor.admin_client.get("/admin/submissions/?export=jsonl").text.splitlines()
    assert len({json.loads(line)["id"] for line in lines}) == len(lines) == 1200 + len(edge_case_ids)
    assert exactjson.decode(lines[-1].encode()) == actors.auditor.get(f"submissions/{edge_case_ids[0]}").body


def test_audit_trail_and_its_export_apply_filters(actors):
    client, query = actors.auditor.admin_client, {"action": "key.issued", "target": "router"}
    [event] = client.get("/admin/audit/", query).context["rows"]
    assert json.loads(client.get("/admin/audit/", query | {"export": "jsonl"}).text)["id"] == str(event.id)
    assert not client.get("/admin/audit/?last=2020-01-01").context["rows"]


def test_dry_run_stores_nothing_and_echoes_no_withheld_amount(actors):
    payload = exactjson.encode(make_unprovable_figure(usd=WITHHELD_AMOUNT)).decode()
    text = actors.auditor.admin_client.post("/admin/try/", {"figure": payload}).text
    assert "usd_withheld" in text
    assert "654.321" not in text
    assert actors.auditor.get("submissions").body["results"] == []


def test_report_shows_latest_seal_digest(actors, edge_case_ids):
    assert get_latest_seal().digest in actors.auditor.admin_client.get("/admin/report/").text


@pytest.mark.parametrize(
    ("path", "expected_texts"),
    [
        ("", [">Received</th>", ">Last received</th>", "Figures received per day"]),
        ("submissions/", [">Received</th>"]),
        ("submissions/retract/", [">Received</th>"]),
        ("rejections/", [">First and last received</th>"]),
        ("unresolved/", [">Time since received</th>"]),
        ("report/", ["Figure portal: received ", "Submissions received in", "rejections received in"]),
    ],
)
def test_date_headings_and_filter_labels_say_received(actors, path, expected_texts):
    actors.router.send(make_figure(approximations=[]))
    period = {"since": "2020-01-01", "until": "2999-01-01"}
    text = actors.reviewer.admin_client.get(f"/admin/{path}", period if path else {}).text
    labels = ["Received from (UTC)", "Received to (UTC)", *(["Received since", "Received before"] if path else [])]
    assert [expected for expected in [*labels, *expected_texts] if expected not in text] == []


def test_audit_trail_date_filters_do_not_say_received(actors):
    assert "Received from" not in actors.auditor.admin_client.get("/admin/audit/").text


@pytest.mark.parametrize(
    ("message", "expected_html"),
    [
        ("Send `usd` or `unpriced: true`.", "Send <code>usd</code> or <code>unpriced: true</code>."),
        ("<b> `<i>&`", "&lt;b&gt; <code>&lt;i&gt;&amp;</code>"),
        ("Unpaired `usd", "Unpaired `usd"),
        ("“`<b>`” is not a `label`.", "“`&lt;b&gt;`” is not a <code>label</code>."),
        ("“a`b” is not a `label`.", "“a`b” is not a <code>label</code>."),
        ("Truncated: “`a` b…", "Truncated: “`a` b…"),
    ],
)
def test_render_backticks_escapes_html_and_skips_quoted_text(message, expected_html):
    assert render_backticks(message) == expected_html


@pytest.mark.parametrize("path", ["submissions/", "submissions/{id}/"])
def test_error_messages_render_backticks_except_in_sender_text(actors, path):
    rejection = actors.router.send(make_figure(usd=None, basis__method="`<b>`"))
    text = actors.auditor.admin_client.get(f"/admin/{path.format(id=rejection['id'])}").text
    [issue] = [error["issue"] for error in rejection["errors"] if error["code"] == "usd_required"]
    assert f"<code>{issue.split('`')[1]}</code>" in text
    assert "“`&lt;b&gt;`”" in text
    assert "<code>&lt;b&gt;</code>" not in text


def test_filter_errors_render_backticks(actors):
    text = actors.auditor.admin_client.get("/admin/rejections/?outcome=accepted").text
    assert "<code>outcome</code> can only be rejected" in text


def test_pages_define_each_term_that_they_display_once(actors):
    accepted = actors.router.send(make_proven_figure(reference="r"))
    rejected = actors.router.send(make_figure(reference="r", descriptor="unknown"))
    actors.publish(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}])
    expected_terms_by_path = {
        "": {"exposed", "descriptor"},
        "submissions/": {"standing", "exposed", "descriptor"},
        "submissions/retract/": {"standing", "exposed", "descriptor"},
        "rejections/": {"standing", "descriptor"},
        "unresolved/": {"descriptor"},
        f"submissions/{accepted['id']}/": {"standing", "exposed"},
        f"submissions/{rejected['id']}/": {"standing", "descriptor"},
        "claim/?service=router&reference=r": {"exposed", "descriptor"},
        "report/": {"standing", "descriptor"},
        "reference/": {"descriptor"},
        "seals/": set(),
    }
    for path, expected_terms in expected_terms_by_path.items():
        html = actors.reviewer.admin_client.get(f"/admin/{path}").text
        visible_text = re.sub(r"<[^>]*>", " ", html.partition("<main")[2].partition("</main>")[0])
        for term, definition in TERM_DEFINITIONS.items():
            expected_count = int(term in expected_terms)
            assert visible_text.count(escape(definition)) == expected_count, (path, term)
            assert (term in visible_text.lower()) == (term in expected_terms), (path, term)
