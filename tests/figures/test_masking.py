"""A withheld amount is masked in every field of a figure, and no other text is changed."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from figures.validation.masking import AmountMasker
from portal.utils import exactjson
from tests.factories import (
    FAILING_GUARD,
    INITIAL_SNAPSHOT,
    OMIT,
    PASSING_GUARD,
    get_error_pairs,
    make_figure,
    make_unprovable_figure,
)
from tests.support.databases import execute_sql

USD = Decimal("7654.321")
AMOUNT_DIGITS = "654.32"  # A substring of `USD` in every format that the figures below use.
AMOUNT_TEXT = "Saves $7,654.32, or 7654.321 USD."
FIGURES_WITH_AMOUNT_IN_TEXT = [
    {exactjson.encode(make_figure(usd=USD)).decode(): ""},
    make_figure(usd=OMIT, ci={str(USD): 1}),
    make_figure(usd=OMIT, verdict=str(USD)),
    make_figure(
        usd=USD,
        basis__method=f"saves-{USD}",
        baseline__kind=f"x{USD}",
        descriptor=AMOUNT_TEXT,
        approximations=[AMOUNT_TEXT],
    ),
    make_figure(
        usd=USD,
        baseline__desc=AMOUNT_TEXT,
        disclosure=AMOUNT_TEXT,
        basis__reason=AMOUNT_TEXT,
        basis__evidence_ref=AMOUNT_TEXT,
    ),
    make_figure(usd=f"${USD}", basis__window={"since": str(USD), "until": AMOUNT_TEXT}),
    make_figure(usd=OMIT, uds=USD, disclosure=AMOUNT_TEXT),
    make_figure(
        usd=USD,
        guards=[
            FAILING_GUARD
            | {"name": AMOUNT_TEXT, "label": AMOUNT_TEXT, "params": {AMOUNT_TEXT: [], "usd": USD}, AMOUNT_TEXT: 1}
        ],
    ),
    make_figure(
        usd=USD,
        verdict="x",
        guards=[FAILING_GUARD | {"reason": AMOUNT_TEXT, "params": {AMOUNT_TEXT: AMOUNT_TEXT, "usd": USD}}],
    ),
    make_figure(
        usd=USD,
        guards=[
            FAILING_GUARD | {"reason": AMOUNT_TEXT},
            PASSING_GUARD | {"params": {AMOUNT_TEXT: AMOUNT_TEXT, "usd": -USD}},
        ],
    ),
    make_unprovable_figure(usd=USD, basis__reason=AMOUNT_TEXT),
    make_unprovable_figure(ci={"lo_usd": 1, "hi_usd": USD, "level": "0.9"}, basis__reason=AMOUNT_TEXT),
    make_figure(usd=None, unpriced=True, ci={"lo_usd": USD, "hi_usd": USD, "level": "0.9"}, basis__reason=AMOUNT_TEXT),
    make_figure(usd=OMIT, verdict="x", disclosure=AMOUNT_TEXT) | {"usd": [{"amount": USD}]},
]


def test_amount_is_absent_from_responses_pages_exports_and_groups(actors):
    response = actors.router.post("figures/batch", FIGURES_WITH_AMOUNT_IN_TEXT)
    admin_client = actors.auditor.admin_client
    admin_paths = ["", "rejections/", "submissions/", "rejections/?export=csv", "submissions/?export=csv"]
    admin_paths += [f"submissions/{decision['id']}/" for decision in response.body["results"]]
    outputs = {path: admin_client.get(f"/admin/{path}").text for path in admin_paths}
    outputs |= {path: actors.auditor.get(path).text for path in ("summary", "submissions")}
    outputs |= {"batch response": response.text, "groups": str(execute_sql("TABLE figures_profile"))}
    assert [source for source, text in outputs.items() if AMOUNT_DIGITS in text] == []


def test_dry_run_page_masks_amount(actors):
    admin_client = actors.auditor.admin_client
    pages = [
        admin_client.post("/admin/try/", {"figure": exactjson.encode(figure).decode()}).text
        for figure in FIGURES_WITH_AMOUNT_IN_TEXT
    ]
    assert [index for index, page in enumerate(pages) if AMOUNT_DIGITS in page] == []
    assert [index for index, page in enumerate(pages) if "[withheld]" not in page] == []


def test_blocked_figure_masks_only_matching_numbers_in_guards(actors):
    guard = FAILING_GUARD | {
        "reason": "12 of 120 rows, 1.2%, on 2026-12-12; p12 is 112.",
        "params": {"cap": 12, "n": "12.5"},
    }
    decision = actors.router.send(make_figure(usd=12, reference="rec-12 12", guards=[guard]))
    assert decision["reference"] == "rec-12 12"
    assert decision["guards"][0]["reason"] == "[withheld] of 120 rows, 1.2%, on 2026-12-12; p12 is 112."
    assert decision["guards"][0]["params"] == {"cap": "[withheld]", "n": "12.5"}


def test_window_and_evidence_link_are_not_masked(actors):
    window = {"since": "2026-12-01T12:12:12+12:00", "until": "2026-12-12"}
    decision = actors.router.send(make_unprovable_figure(usd=12, basis__window=window, basis__evidence_ref="/runs/12"))
    assert decision["figure"]["basis"]["window"] == window
    assert decision["figure"]["basis"]["evidence_ref"] == "/runs/12"


def test_limit_in_error_message_is_not_masked(actors):
    decision = actors.router.send(make_figure(usd=64, approximations=["a"] * 65))
    assert decision["errors"][0]["issue"] == "`approximations` must have at most 64 items."


def test_zero_amount_is_not_masked(actors):
    decision = actors.router.send(make_unprovable_figure(usd=0, basis__reason="0 rows."))
    assert decision["figure"]["basis"]["reason"] == "0 rows."


def test_amount_of_accepted_priced_figure_is_not_masked(actors):
    decision = actors.router.send(make_figure(basis__reason="41.07"))
    assert decision["figure"]["basis"]["reason"] == "41.07"


def test_registered_id_and_sentence_are_not_masked(actors):
    actors.publish(baselines=[{"id": "30", "sentence": "vs the last 30 days"}])
    figure = make_figure(usd=30, baseline={"kind": "30", "desc": "vs the last 30 days"}, verdict="x")
    decision = actors.router.send(figure)
    assert decision["claimed"]["baseline"] == "30"
    assert "[withheld]" not in actors.auditor.admin_client.get(f"/admin/submissions/{decision['id']}/").text


def test_repair_renames_field_whose_name_is_not_masked(actors):
    decision = actors.router.send(make_figure(usd=OMIT, usd1=5))
    assert decision["repair"] == [{"op": "move", "from": "/usd1", "path": "/usd"}]


def test_repair_is_omitted_if_it_would_reveal_masked_name(actors):
    decision = actors.router.send(make_figure(usd=OMIT, **{"usd 1": 5}))
    assert ("unknown_field", "/usd [withheld]") in get_error_pairs(decision)
    assert decision["repair"] is None


def test_repair_replaces_masked_baseline_sentence(actors):
    decision = actors.router.send(make_figure(baseline__desc="41.07"))
    assert decision["repair"][0]["value"] == INITIAL_SNAPSHOT.baselines["measured-current"].sentence


@pytest.mark.parametrize(
    ("usd", "text", "expected"),
    [
        ("41.07", "41.070, -41.07, 4.107e1, USD41.07, 41,07 and 41.07.", "#, -#, #, USD#, # and #."),
        ("41.0712", "$41.07, $41, 41.071 or 41.07-52.00", "$#, $#, # or #-52.00"),
        ("41.07", "41 of 141.07, 41.1 and 41.075", "41 of 141.07, 41.1 and 41.075"),
        ("-1200.5", "1,200.50 or 1.200,50", "# or #"),
        ("0.5", ".5 of 1.5", "# of 1.5"),
    ],
)
def test_mask_text_matches_amount_in_any_number_format(usd, text, expected):
    assert AmountMasker(exactjson.encode({"usd": usd})).mask_text(text) == expected.replace("#", "[withheld]")


@pytest.mark.parametrize("name", ["shadow-delta-v2", "p95", "retry_2", "gpt-4", "api-v1.5", "3d", "2026-12-01"])
def test_mask_name_keeps_number_inside_identifier(name):
    assert AmountMasker(b"{}").mask_name(name) == name


@given(st.text("0123456789.,e-+$ v", max_size=30), st.text("0123456789.,e-+$ v", max_size=30))
def test_masked_output_length_is_bounded_for_arbitrary_numeric_text(usd, text):
    masker = AmountMasker(exactjson.encode({"usd": usd}))
    assert len(masker.mask_text(text * 100)) <= 3000
    assert len(masker.mask_name(text * 20)) <= 200
