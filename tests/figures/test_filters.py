"""Each submission filter is sent alone, because one invalid parameter rejects a request before it runs any query."""

from urllib.parse import urlencode

import pytest

from figures.selectors.filters import FILTERS, NO_RULE, FilterType, Interface, get_filters
from portal.api.fields import MAX_TEXT_LENGTH
from tests.factories import FAILING_GUARD, make_figure, make_proven_figure
from tests.odd_values import ODD_VALUES
from tests.support.replay import fetch_all_submissions

# Includes the LIKE wildcards and the syntax of a PostgreSQL array literal.
ODD_TEXTS = [value for value in ODD_VALUES if value not in ("", "\0")] + ["%", "_", "NULL", "a,b\\"]
STORABLE_TEXTS = [text for text in ODD_TEXTS if len(text) <= MAX_TEXT_LENGTH]
ODD_DATES = ["0001-01-01", "1970-01-01", "9999-12-31"]

# Without a period, some pages default to the last 30 days, which include all of the fixture's submissions.
PAGE_INTERFACES = {
    "": Interface.SUMMARY_PAGES,
    "report/": Interface.SUMMARY_PAGES,
    "submissions/": Interface.LIST_PAGES,
    "submissions/retract/": Interface.LIST_PAGES,
    "rejections/": Interface.LIST_PAGES,
    "unresolved/": Interface.LIST_PAGES,
}
PAGE_FIXED_FILTERS = {
    "rejections/": {"outcome": "rejected"},
    "unresolved/": {"outcome": "rejected", "standing": "current"},
}
ENDPOINT_INTERFACES = {"submissions": Interface.LIST_API, "summary": Interface.SUMMARY_API}


@pytest.fixture
def decisions(actors):
    """Return the stored decisions, newest first. Each of `STORABLE_TEXTS` is in every text field of a rejection."""
    figures = [
        make_figure(reference=text, verdict=text, basis__method=text, baseline__kind=text, **{text: 1})
        for text in STORABLE_TEXTS
    ]
    actors.router.post("figures/batch", [*figures, make_proven_figure(), make_figure(guards=[FAILING_GUARD])])
    actors.publish(methods=[{"id": "realized-counterfactual-v1", "proven_capable": False}])
    actors.cache.post(
        "figures/batch", [make_figure(reference="fixed", basis__rows=None), make_figure(reference="fixed")]
    )
    return fetch_all_submissions(actors.auditor)


def is_match(decision, name, value):
    """Apply one filter to a decision in Python."""
    match name:
        case "service" | "outcome" | "standing" | "reference" | "revision":
            return decision[name] == value
        case "verdict" | "method" | "baseline":
            return decision["claimed"][name] == value
        case "code":
            return any(error["code"] == value for error in decision["errors"])
        case "field":
            return any(error["pointer"] == value for error in decision["errors"])
        case "rule":
            return any((error["rule"] or NO_RULE) == value for error in decision["errors"])
        case "entry":
            return f"methods/{decision['claimed']['method']}" == value
        case "exposed":
            return bool(decision.get("exposed")) == (value == "true")
        case "resolution":
            resolution = "mended" if decision["reference"] == "fixed" else "unresolved"
            return decision["outcome"] == "rejected" and resolution == value
        case "since":
            return decision["received_at"] >= value
        case "until":
            return decision["received_at"] < value
    raise AssertionError(f"is_match has no case for the filter `{name}`.")


def get_matching_ids(decisions, query):
    return [decision["id"] for decision in decisions if all(is_match(decision, *item) for item in query.items())]


def build_valid_queries(name):
    """Return the queries with the odd and boundary values that pass the validation of the filter `name`."""
    if name == "field":  # It narrows `code`.
        return [{"code": "unknown_field", "field": prefix + text} for prefix in ("", "/") for text in ODD_TEXTS]
    if name == "entry":
        return [{"entry": prefix + text} for prefix in ("", "methods/") for text in ODD_TEXTS]
    values_by_type = {
        FilterType.TEXT: [*ODD_TEXTS, "cache"],
        FilterType.CHOICE: FILTERS[name].choices,
        FilterType.NUMBER: [1, 2, 2**31 - 1],
        FilterType.BOOLEAN: ["true", "false"],
        FilterType.INSTANT: ODD_DATES,
    }
    return [{name: value} for value in values_by_type[FILTERS[name].type]]


def get_invalid_values(name):
    """Return the odd values that fail the validation of the filter `name`, except the empty string and U+0000."""
    valid_values = {FilterType.TEXT: ODD_TEXTS, FilterType.INSTANT: ODD_DATES}.get(FILTERS[name].type, [])
    return [value for value in ODD_VALUES if value not in ("", "\0", *valid_values)]


def get_accepting_paths(interfaces, name):
    return [path for path, interface in interfaces.items() if name in get_filters(interface)]


def get_page_count(path, context):
    """Return the number of submissions that the page at `path` reports."""
    match path:
        case "":
            return sum(count for _, count, _ in context["outcomes"])
        case "report/":
            return dict(context["services"])[None].attempt_count
        case "submissions/":
            return len(context["rows"]) if context["total"] is None else context["total"]
        case "submissions/retract/":
            return context["count"]
    return context["total"]


@pytest.mark.parametrize("name", get_filters(Interface.LIST_API))
def test_api_applies_valid_odd_values(actors, decisions, name):
    match_counts = set()
    for query in build_valid_queries(name):
        expected_ids = get_matching_ids(decisions, query)
        match_counts.add(len(expected_ids))
        response = actors.auditor.get(f"submissions?{urlencode(query)}")
        assert response.status_code == 200, query
        assert [decision["id"] for decision in response.body["results"]] == expected_ids, query
        if name in get_filters(Interface.SUMMARY_API):
            totals = actors.auditor.get(f"summary?{urlencode(query)}").body["totals"]
            assert sum(totals.values()) == len(expected_ids), query
    assert len(match_counts) > 1, f"No value of `{name}` changes the expected row count."


@pytest.mark.parametrize("name", get_filters(Interface.LIST_PAGES))
def test_pages_apply_valid_odd_values(actors, decisions, name):
    match_counts = set()
    for path in get_accepting_paths(PAGE_INTERFACES, name):
        fixed_filters = PAGE_FIXED_FILTERS.get(path, {})
        for query in build_valid_queries(name):
            response = actors.reviewer.admin_client.get(f"/admin/{path}", query)
            if name in fixed_filters and query[name] != fixed_filters[name]:
                assert response.status_code == 400, (path, query)
                continue
            expected_ids = get_matching_ids(decisions, query | fixed_filters)
            match_counts.add(len(expected_ids))
            assert response.status_code == 200, (path, query)
            assert get_page_count(path, response.context) == len(expected_ids), (path, query)
            if path == "submissions/":
                assert [str(row.decision.id) for row in response.context["rows"]] == expected_ids, query
    assert len(match_counts) > 1, f"No value of `{name}` changes the expected row count."


@pytest.mark.parametrize("path", ENDPOINT_INTERFACES)
def test_api_rejects_invalid_and_empty_values(actors, path):
    for name in get_filters(ENDPOINT_INTERFACES[path]):
        for value in ["", *get_invalid_values(name)]:
            response = actors.auditor.get(f"{path}?{urlencode({name: value})}")
            assert response.status_code == 400, (name, value)
            assert {error["pointer"] for error in response.body["errors"]} == {f"/{name}"}, value


@pytest.mark.parametrize("path", PAGE_INTERFACES)
def test_pages_reject_invalid_values_and_ignore_empty_values(actors, decisions, path):
    unfiltered_count = len(get_matching_ids(decisions, PAGE_FIXED_FILTERS.get(path, {})))
    for name in get_filters(PAGE_INTERFACES[path]):
        response = actors.reviewer.admin_client.get(f"/admin/{path}", {name: ""})
        assert get_page_count(path, response.context) == unfiltered_count, name
        for value in get_invalid_values(name):
            response = actors.reviewer.admin_client.get(f"/admin/{path}", {name: value})
            assert response.status_code == 400, (name, value)
            assert list(response.context["form"].errors) == [name], value


def test_gateway_rejects_a_null_character_in_any_filter(actors):
    for name in FILTERS:
        assert actors.auditor.get(f"submissions?{name}=%00").body["code"] == "invalid_text", name
        assert actors.auditor.admin_client.get(f"/admin/submissions/?{name}=%00").status_code == 400, name


def test_filters_are_declared_for_the_expected_interfaces():
    assert list(get_filters(Interface.SUMMARY_API)) == ["since", "until", "service"]
    assert list(get_filters(Interface.SUMMARY_PAGES)) == ["since", "until", "service"]
    assert get_filters(Interface.LIST_PAGES) == FILTERS
    assert FILTERS.keys() - get_filters(Interface.LIST_API).keys() == {"field", "entry"}


@pytest.mark.parametrize("name", [name for name, declaration in FILTERS.items() if declaration.page_choices])
def test_page_choices_have_the_same_values_as_choices(name):
    assert dict(FILTERS[name].page_choices).keys() == set(FILTERS[name].choices)
