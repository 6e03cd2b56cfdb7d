"""Figure validation: field errors, rules, notes and repairs. These tests use no database."""

from datetime import UTC, datetime
from decimal import Decimal

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from figures.examples import EXAMPLE_FIGURES
from figures.validation.codes import Code, NoteCode
from figures.validation.decisions import CanonicalBaseline, CanonicalBasis, CanonicalFigure, CanonicalInterval
from figures.validation.engine import RuleEngine
from figures.validation.serializers import FigureSerializer
from figures.validation.validator import FigureValidator
from portal.utils import exactjson
from portal.utils.text import find_closest_name
from registry.proposals import ScheduledChange, apply_proposal
from tests.factories import (
    EXTENDED_SNAPSHOT,
    FAILING_GUARD,
    FIGURE_CASES,
    INITIAL_SNAPSHOT,
    OMIT,
    PASSING_GUARD,
    get_error_pairs,
    make_figure,
    make_proven_figure,
    make_unprovable_figure,
)
from tests.support import strategies

RETIREMENT_PROPOSAL = {
    "baselines": [{"id": "projected-spend", "state": "retired"}],
    "labels": [
        {"id": "operator_asserted_eligibility", "state": "retired"},
        {"id": "fingerprint_approximated", "state": "deprecated", "replaced_by": "fixed_usage"},
    ],
    "guards": [{"id": "old-guard", "state": "retired"}],
    "descriptors": [{"id": "old-kind", "state": "retired", "method": "linear-burn-v1"}],
}
VALIDATOR = FigureValidator(apply_proposal(RETIREMENT_PROPOSAL, EXTENDED_SNAPSHOT))
MANDATORY_LABELS = ["fixed_usage", "volume_extrapolation"]


def get_decision(figure, validator=VALIDATOR):
    """Validate `figure`, which is a JSON value or raw bytes, and return the decoded decision."""
    payload = figure if isinstance(figure, bytes) else exactjson.encode(figure)
    return exactjson.decode(validator.validate_payload(payload, "now")[0].to_json())


def encode_with_usd(json_text):
    """Return an encoded figure whose `usd` value is the raw `json_text`."""
    return exactjson.encode(make_figure(usd="USD")).replace(b'"USD"', json_text.encode())


def encode_with_member(figure, member, after=b'"unpriced_excluded":0'):
    """Encode `figure`, and insert the raw `member` after the member `after`."""
    return exactjson.encode(figure).replace(after, b"%b,%b" % (after, member))


def make_interval(low, high, level="0.9"):
    return {"lo_usd": low, "hi_usd": high, "level": level}


SINGLE_ERROR_CASES = [
    (b'{"usd": 1', "malformed_json", ""),
    (b"", "malformed_json", ""),
    (b'{"a": "\xff"}', "malformed_json", ""),
    (b'{"a": "\\ud800"}', "malformed_json", ""),
    (b"[" * 60_000, "malformed_json", ""),
    (encode_with_usd("NaN"), "malformed_json", ""),
    (b"null", "wrong_type", ""),
    ([make_figure()], "wrong_type", ""),
    *(
        (make_figure(usd=usd), "wrong_type", "/usd")
        for usd in (True, "1,5", " 1", "+1", "1_0", "Infinity", "\u0661", "1\n", [])
    ),
    *(
        (make_figure(basis__rows=rows), "wrong_type", "/basis/rows")
        for rows in (Decimal("1.5"), "-1", "1.0", "\u0661", True)
    ),
    (make_figure(estimated=1), "wrong_type", "/estimated"),
    (make_figure(unpriced="no", usd=None), "wrong_type", "/unpriced"),
    (make_figure(verdict=3, usd=None), "wrong_type", "/verdict"),
    (make_proven_figure(basis=7), "wrong_type", "/basis"),
    (make_figure(approximations="fixed_usage"), "wrong_type", "/approximations"),
    (make_figure(approximations=[1]), "wrong_type", "/approximations/0"),
    (make_figure(guards={}, usd=None, descriptor="tier-downshift"), "wrong_type", "/guards"),
    (make_figure(guards=[PASSING_GUARD | {"params": {"a/b": []}}]), "wrong_type", "/guards/0/params/a~1b"),
    (make_figure(ci=make_interval("x", 50)), "wrong_type", "/ci/lo_usd"),
    (make_figure(basis__window={"since": 1, "until": "2027-01-01"}), "wrong_type", "/basis/window/since"),
    (encode_with_member(make_figure(guards=[FAILING_GUARD]), b'"guards":null'), "duplicate_field", "/guards"),
    (encode_with_member(make_figure(), b'"\\u0075sd":"\\u003a"'), "duplicate_field", "/usd"),
    (
        encode_with_member(make_figure(guards=[PASSING_GUARD]), b'"rows":"12"', after=b'"rows":"11"'),
        "duplicate_field",
        "/guards/0/params/rows",
    ),
    (exactjson.encode(make_figure()).ljust(64 * 1024 + 1), "out_of_range", ""),
    (make_figure(basis__rows="9" * 5000), "out_of_range", "/basis/rows"),
    (make_figure(**{"a/b~": None}), "unknown_field", "/a~1b~0"),
    *(
        (encode_with_usd(usd), "out_of_range", "/usd")
        for usd in ("1e15", "-1000000000000000", "1e-61", "1e99999999999999999999")
    ),
    *((make_figure(basis__rows=rows), "out_of_range", "/basis/rows") for rows in (-1, 2**63, Decimal("1e999999"))),
    (make_figure(basis__reason="x" * 2001), "out_of_range", "/basis/reason"),
    (make_figure(approximations=MANDATORY_LABELS * 33), "out_of_range", "/approximations"),
    (make_figure(guards=[PASSING_GUARD] * 33), "out_of_range", "/guards"),
    (
        make_figure(guards=[PASSING_GUARD | {"params": dict.fromkeys(map(str, range(65)), 1)}]),
        "out_of_range",
        "/guards/0/params",
    ),
    (make_figure(basis__method="\0" * 3000), "invalid_text", "/basis/method"),
    (make_figure(guards=[PASSING_GUARD | {"params": {"\0": 1}}]), "invalid_text", "/guards/0/params/\0"),
    (make_figure(basis__window={"since": "2027-01-01"}), "invalid_window", "/basis/window"),
    (make_figure(ci={}), "invalid_ci", "/ci"),
    (make_figure(ci=make_interval(60, 50)), "invalid_ci", "/ci"),
    (make_figure(ci=make_interval(1, 2, 1)), "invalid_ci", "/ci"),
    (make_unprovable_figure(ci=make_interval(1, 2, 0)), "invalid_ci", "/ci"),
    (make_figure(usd=" "), "usd_required", "/usd"),
    (make_figure(usd=0, unpriced=True), "usd_on_unpriced", "/usd"),
    (make_figure(verdict=OMIT, usd=None), "field_required", "/verdict"),
    (make_figure(baseline=None), "field_required", "/baseline"),
    (make_figure(guards=[PASSING_GUARD | {"passed": None}], usd=None), "field_required", "/guards/0/passed"),
    (make_figure(verdict="PROVEN "), "verdict_unregistered", "/verdict"),
    (make_proven_figure(basis__method="magic"), "method_unregistered", "/basis/method"),
    (make_proven_figure(basis__method="evidence-global-v1", approximations=[]), "method_retired", "/basis/method"),
    (make_figure(baseline__kind="Measured-Current"), "baseline_unregistered", "/baseline/kind"),
    (make_figure(baseline__kind="projected-spend"), "baseline_retired", "/baseline/kind"),
    (make_figure(baseline__desc=make_figure()["baseline"]["desc"] + " "), "baseline_desc_mismatch", "/baseline/desc"),
    (make_proven_figure(basis__method="linear-burn-v1"), "method_not_proven_capable", "/basis/method"),
    (make_proven_figure(basis__evidence_ref=" "), "evidence_required", "/basis/evidence_ref"),
    (make_figure(basis__evidence_ref="the wiki"), "evidence_not_link", "/basis/evidence_ref"),
    (make_proven_figure(basis__rows=Decimal("0.0")), "proven_without_rows", "/basis/rows"),
    (make_unprovable_figure(basis__reason=OMIT), "reason_required", "/basis/reason"),
    (make_figure(guards=[PASSING_GUARD | {"label": "vibes"}]), "label_unregistered", "/guards/0/label"),
    (
        make_figure(approximations=[*MANDATORY_LABELS, "operator_asserted_eligibility"]),
        "label_retired",
        "/approximations/2",
    ),
    (make_unprovable_figure(approximations=[]), "label_dropped", "/approximations"),
    (make_figure(unpriced_excluded=None), "unpriced_excluded_required", "/unpriced_excluded"),
    (make_figure(descriptor="magic"), "descriptor_unregistered", "/descriptor"),
    (make_figure(descriptor="old-kind"), "descriptor_retired", "/descriptor"),
    (make_figure(guards=[None, PASSING_GUARD | {"name": "magic"}]), "guard_unregistered", "/guards/1/name"),
    (make_figure(guards=[PASSING_GUARD | {"name": "old-guard"}]), "guard_retired", "/guards/0/name"),
    (make_figure(guards=[PASSING_GUARD, PASSING_GUARD]), "guard_duplicate", "/guards/1/name"),
    (make_figure(descriptor="tier-downshift"), "guard_not_evaluated", "/guards"),
    (make_figure(guards=[PASSING_GUARD | {"params": {"a": None}}]), "guard_params_required", "/guards/0/params"),
    (make_figure(guards=[FAILING_GUARD | {"reason": ""}], usd=None), "guard_reason_required", "/guards/0/reason"),
    (make_figure(guards=[PASSING_GUARD | {"repriced": True}]), "guard_label_required", "/guards/0/label"),
]


@pytest.mark.parametrize(
    ("figure", "code", "pointer"), SINGLE_ERROR_CASES, ids=[code for _, code, _ in SINGLE_ERROR_CASES]
)
def test_single_invalid_value_produces_exactly_one_error(figure, code, pointer):
    decision = get_decision(figure)
    assert [(error["code"], error["pointer"]) for error in decision["errors"]] == [(code, pointer)]
    assert decision["figure"] is None
    assert decision["guards"] == []
    assert decision["notes"] == []


def test_single_error_cases_cover_every_error_code():
    assert {code for _, code, _ in SINGLE_ERROR_CASES} == set(Code) - {Code.INVALID}  # See test_serializers.py.


def test_figure_cases_cover_every_note_code():
    covered_codes = {note for case in FIGURE_CASES for note in case.get("notes", [])}
    assert covered_codes == set(NoteCode) - {NoteCode.WILL_BE_REJECTED}  # That note needs a scheduled change.


@pytest.mark.parametrize("method", INITIAL_SNAPSHOT.methods)
@pytest.mark.parametrize("verdict", ["PROVEN", "ESTIMATED", "UNPROVABLE"])
def test_method_accepts_every_verdict_except_proven_unless_proven_capable(verdict, method):
    figure = make_proven_figure(verdict=verdict, basis__method=method, basis__reason="Too few.", approximations=OMIT)
    decision = get_decision(figure, FigureValidator(INITIAL_SNAPSHOT))
    if verdict == "PROVEN" and method not in ("realized-counterfactual-v1", "cache-licensed-replay-v1"):
        assert get_error_pairs(decision) == {("method_not_proven_capable", "/basis/method")}
    else:
        assert decision["figure"]["usd"] == (None if verdict == "UNPROVABLE" else Decimal("41.07"))
        assert decision["figure"].get("approximations", []) == list(INITIAL_SNAPSHOT.methods[method].labels)


@pytest.mark.parametrize(
    ("json_text", "expected"),
    [
        ("9" * 15 + "." + "9" * 60,) * 2,
        ("-0.10", "-0.10"),
        ('"2.50"', "2.50"),
        ("1e3", "1000"),
        ("0e99", "0"),
        ("0", "0"),
    ],
)
def test_amount_keeps_every_digit(json_text, expected):
    assert f'"usd":{expected},'.encode() in VALIDATOR.validate_payload(encode_with_usd(json_text), "now")[0].to_json()


@pytest.mark.parametrize(
    ("since", "until", "tz", "is_valid"),
    [
        ("2027-01-01T23:59:59.9999999999Z", "2027-01-01", None, True),
        ("2027-01-02T00:00:00Z", "2027-01-01", None, False),
        ("2027-01-02T04:00:00Z", "2027-01-01", "America/New_York", True),
        ("2027-01-01T00:00:00.0000000002Z", "2027-01-01T00:00:00.0000000001Z", None, False),
        ("2027-01-01T00:00:00.50Z", "2027-01-01t01:00:00.5+01:00", None, True),
        ("2016-12-31T23:59:60Z", "2017-01-01", None, True),
        ("2016-12-31T23:59:60Z", "2016-12-31", None, True),
        ("2027-01-01T09:00:00", "2027-01-02", None, False),
        ("2027-01-01T09:00:00", "2027-01-02", "Europe/Paris", True),
        ("0001-01-01", "9999-12-31", "Pacific/Kiritimati", True),
        ("2027-02-30", "2027-03-01", None, False),
        ("20270101", "20270102", None, False),
        ("2027-01-01", "2027-01-02", "../../etc/passwd", False),
        (None, "", "Nowhere", True),
    ],
)
def test_window_bounds_are_validated(since, until, tz, is_valid):
    window = {"since": since, "until": until, "tz": tz}
    decision = get_decision(make_figure(basis__window=window))
    assert get_error_pairs(decision) == (set() if is_valid else {("invalid_window", "/basis/window")})
    if is_valid:
        expected_window = since and {name: value for name, value in window.items() if value}
        assert decision["figure"]["basis"].get("window") == expected_window


@pytest.mark.parametrize("link", ["https://a.example/b?c#d", "s3://bucket/key", "urn:run:7", "/runs/7", "/"])
def test_uri_or_absolute_path_is_accepted_as_evidence(link):
    assert get_decision(make_proven_figure(basis__evidence_ref=link))["outcome"] == "accepted"


@pytest.mark.parametrize(
    "text",
    ["JaVaScRiPt:x", "data:x", "vbscript:x", "//host", "/\\host", "runs/7", "http://a\tb", "/a\x7f", "/a\n", "/a\xa0b"],
)
def test_invalid_evidence_link_is_rejected(text):
    decision = get_decision(make_proven_figure(basis__evidence_ref=text))
    assert get_error_pairs(decision) == {("evidence_not_link", "/basis/evidence_ref")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (" Linear-Burn-V1 ", "linear-burn-v1"),
        ("linear-burn", "linear-burn-v1"),
        ("linaer-burn-v1", "linear-burn-v1"),
        ("linear_burn_v1", "linear-burn-v1"),
        ("linear-burn-v2", None),
        ("linear-burn-v11", None),
        ("linear-burn-v2.", None),
        ("lxnxxr-burn-v1", None),
    ],
)
def test_find_closest_name_allows_typos_but_not_other_versions(name, expected):
    assert find_closest_name(name, INITIAL_SNAPSHOT.methods) == expected


@pytest.mark.parametrize(
    ("since", "expected"),
    [
        ("2026-01-01 00:00:00+00", "2026-01-01T00:00:00+00:00"),
        ("2026-01-01 00:00:00.25 UTC", "2026-01-01T00:00:00.25Z"),
        ("2026-01-01T00:00Z", "2026-01-01T00:00:00Z"),
        ("2026-01-01T00:00:00-0530", "2026-01-01T00:00:00-05:30"),
        ("2026-01-01 00:00:00 +0100 CET", "2026-01-01T00:00:00+01:00"),
        ("2026-01-01T00:00+01:00[Europe/Paris]", "2026-01-01T00:00:00+01:00"),
        *((text, None) for text in ("2026-01-01 00:00:00 IST", "2026-01-01 00:00", "01/02/2026", "1767225600")),
    ],
)
def test_only_unambiguous_timestamp_is_normalized_to_rfc_3339(since, expected):
    decision = get_decision(make_figure(basis__window={"since": since, "until": "2026-02-01"}))
    assert (decision["figure"] and decision["figure"]["basis"]["window"]["since"]) == expected


def test_count_accepts_string_of_digits():
    assert get_decision(make_figure(basis__rows=str(2**63 - 1)))["figure"]["basis"]["rows"] == 2**63 - 1


@pytest.mark.parametrize(
    ("payload", "expected_text"),
    [
        (
            b'{"\xc3\xa9": 1,\n "usd": NaN}',
            "NaN is not a JSON number (send null or omit the field), at line 2, column 9",
        ),
        (
            b'{"\xc3\xa9": -Infinity}',
            "Infinity is not a JSON number (send null or omit the field), at line 1, column 8",
        ),
        (b'{"a": 1\n\n', "unexpected end of input, at line 3, column 1"),
        (b'{\n"a": "\xff"}', "invalid UTF-8, at line 2, column 7"),
        (b'{"a": "\\ud800"}', "unpaired surrogate, at line 1, column 8"),
        (b'{"a": %b}' % (b"1" * 5000), "too many digits, at line 1, column 7"),
        (b"\n" + b"[" * 2000, "nesting depth exceeds 500, at line 2, column 1"),
    ],
    ids=["NaN", "Infinity", "truncated", "encoding", "surrogate", "long integer", "depth"],
)
def test_syntax_error_reports_line_and_column(payload, expected_text):
    assert expected_text in get_decision(payload)["errors"][0]["issue"]


@pytest.mark.parametrize(
    ("figure", "expected_text"),
    [
        (
            make_figure(baseline__desc=make_figure()["baseline"]["desc"].replace(" ", "\xa0")),
            "At character 3, expected U+0020 SPACE but received U+00A0 NO-BREAK SPACE.",
        ),
        (
            make_figure(baseline__desc=make_figure()["baseline"]["desc"].replace("'", "\u2019")),
            "U+2019 RIGHT SINGLE QUOTATION",
        ),
        (
            make_figure(baseline__desc=make_figure()["baseline"]["desc"] + " "),
            "expected the end of the string but received U+0020 SPACE",
        ),
        (make_figure(basis__method="linear-burn-v1\u200b"), "“linear-burn-v1<U+200B>” is not"),
        (
            make_figure(basis__method="line\u0430r-burn-v1"),
            "expected U+0061 LATIN SMALL LETTER A but received U+0430 CYRILLIC SMALL LETTER A",
        ),
    ],
)
def test_error_identifies_invisible_character_difference(figure, expected_text):
    assert expected_text in get_decision(figure)["errors"][0]["issue"]


def test_suggestions_are_limited_to_ten_per_figure():
    decision = get_decision(make_figure(approximations=[f"fixed_usag{suffix}" for suffix in "abcdfghi" * 8]))
    assert ["Did you mean" in error["issue"] for error in decision["errors"]] == [True] * 10 + [False] * 40
    assert decision["repair"] is None


@pytest.mark.parametrize(
    ("figure", "expected"),
    [
        (make_figure(basis__rows="x"), "`rows` must be a non-negative integer."),
        (make_figure(basis=7), "`basis` must be a JSON object."),
        (make_figure(approximations=[1]), "Each item of `approximations` must be a string."),
        (make_figure(reference="x" * 201), "`reference` must have at most 200 characters."),
        (make_figure(guards=[PASSING_GUARD | {"params": {"private": []}}]), "A param must be a string."),
    ],
)
def test_field_error_message_names_only_declared_fields(figure, expected):
    assert [error["issue"] for error in get_decision(figure)["errors"]] == [expected]


@pytest.fixture(scope="module")
def scheduled_validator():
    """A validator where change 4 will register the label "sampled", and change 5 will make it mandatory."""
    method = {"id": "shadow-measured-delta-v1", "labels": [*MANDATORY_LABELS, "sampled"]}
    changes = [
        ScheduledChange(4, 1, datetime(2027, 2, 1, tzinfo=UTC), {"labels": [{"id": "sampled"}]}),
        ScheduledChange(5, 1, datetime(2027, 2, 9, tzinfo=UTC), {"methods": [method]}),
    ]
    return FigureValidator(INITIAL_SNAPSHOT, changes)


@pytest.mark.parametrize("figure", [make_figure(), make_figure(guards=[FAILING_GUARD])], ids=["accepted", "blocked"])
def test_scheduled_change_note_has_effective_time_and_fix(scheduled_validator, figure):
    issue = (
        "From 2027-02-09T00:00:00Z, change 5 will reject this figure."
        " `approximations` must include every mandatory label. Add “sampled”."
    )
    notes = get_decision(figure, scheduled_validator)["notes"]
    assert notes == [{"code": "will_be_rejected", "pointer": "/approximations", "issue": issue}]


def test_figure_unaffected_by_scheduled_change_has_no_note(scheduled_validator):
    assert get_decision(make_proven_figure(), scheduled_validator)["notes"] == []


def test_verdict_suggestion_ignores_case_and_whitespace():
    assert "Did you mean “PROVEN”?" in get_decision(make_proven_figure(verdict=" proven"))["errors"][0]["issue"]


def test_misspelled_verdict_is_not_repaired():
    assert get_decision(make_proven_figure(verdict="PROVED"))["repair"] is None


def test_retired_entry_error_names_replacement():
    assert "evidence-scoped-v1" in get_decision(make_figure(basis__method="evidence-global-v1"))["errors"][0]["issue"]


def test_deprecated_entry_note_names_replacement():
    [note] = get_decision(make_figure(approximations=[*MANDATORY_LABELS, "fingerprint_approximated"]))["notes"]
    assert note["code"] == "deprecated"
    assert note["pointer"] == "/approximations/2"
    assert "fixed_usage" in note["issue"]


def test_errors_are_limited_to_fifty():
    assert len(get_decision(make_figure(**{f"field{index}": 1 for index in range(500)}))["errors"]) == 50


def test_repair_renames_fields_before_downgrading_verdict():
    figure = make_proven_figure(verdict="proven", approximations=[], baseline__desc=OMIT, basis__evidence_ref=OMIT)
    figure["basis"]["evidence_rf"] = "/runs/7"
    figure["bassis"] = figure.pop("basis")
    repaired = jsonpatch.apply_patch(figure, get_decision(figure)["repair"])
    assert repaired == make_proven_figure(basis__evidence_ref="/runs/7")


def test_repair_does_not_overwrite_existing_field():
    assert get_decision(make_figure(excluded_rows=1, exluded_rows=2))["repair"] is None


def test_repair_does_not_convert_duplicate_members_to_list():
    payload = exactjson.encode(make_figure(approximations=OMIT))
    duplicate_members = b"".join(b',"aproximations":"%b"' % label.encode() for label in MANDATORY_LABELS)
    decision = get_decision(payload[:-1] + duplicate_members + b"}")
    assert get_error_pairs(decision) == {("unknown_field", "/aproximations")}
    assert decision["repair"] is None


@pytest.mark.parametrize("number", ["1e999999999999999999999", "-1e999999999999999999999"])
def test_repair_handles_number_that_overflows_to_infinity(number):
    def get_repair(**members):
        payload = exactjson.encode(make_figure(verdict="estimated", **members))
        return get_decision(payload.replace(b'"N"', number.encode()))["repair"]

    assert get_repair(usd="N") is None
    assert get_repair(guards=[PASSING_GUARD | {"params": {"n": "N"}}]) == get_repair()
    assert len(get_repair(baseline__desc="N")) == 2


@pytest.mark.parametrize(
    ("field_name", "expected"), [("id", None), ("uds", [{"op": "move", "from": "/uds", "path": "/usd"}])]
)
def test_repair_moves_only_misspelled_usd_to_usd(field_name, expected):
    assert get_decision(make_figure(usd=OMIT, **{field_name: 4187}))["repair"] == expected


def test_disclosure_lists_each_excluded_row_count_with_its_cause():
    disclosure = get_decision(make_figure(unpriced_excluded=1, excluded_rows=14))["figure"]["disclosure"]
    assert disclosure == "Leaves out 1 row that could not be priced and 14 rows that could not license this baseline."


def test_guard_params_are_converted_to_strings():
    guard = PASSING_GUARD | {"params": {"a": Decimal("0.10"), "b": True, "c": 3, "d": Decimal("0.0000001")}}
    decision = get_decision(make_figure(guards=[guard]))
    assert decision["guards"][0]["params"] == {"a": "0.10", "b": "true", "c": "3", "d": "0.0000001"}


def test_labels_are_deduplicated():
    assert (
        get_decision(make_figure(approximations=MANDATORY_LABELS * 2))["figure"]["approximations"] == MANDATORY_LABELS
    )


def test_amount_of_blocked_figure_may_be_outside_interval():
    assert get_decision(make_figure(ci=make_interval(1, 2), guards=[FAILING_GUARD]))["outcome"] == "blocked"


@pytest.mark.parametrize(
    "figure",
    [
        make_unprovable_figure(usd=9, ci=make_interval(1, 2)),
        make_figure(usd=None, unpriced=True, ci=make_interval(1, 2)),
    ],
    ids=["unprovable", "unpriced"],
)
def test_interval_is_dropped_from_figure_without_amount(figure):
    assert "ci" not in get_decision(figure)["figure"]


def test_canonical_figure_constructor_clears_amounts_when_unprovable():
    one = Decimal(1)
    figure = CanonicalFigure(
        usd=one,
        estimated=False,
        unpriced=False,
        verdict="UNPROVABLE",
        basis=CanonicalBasis("m", 1),
        baseline=CanonicalBaseline("k", "d"),
        unpriced_excluded=0,
        ci=CanonicalInterval(one, one, one),
    )
    assert figure.usd is None
    assert figure.ci is None
    assert figure.unpriced is True


def test_serializer_is_valid_accepts_valid_figure():
    assert FigureSerializer(data=make_figure(), context={"rule_engine": RuleEngine(INITIAL_SNAPSHOT)}).is_valid()


def test_serializer_errors_are_keyed_by_pointer():
    figure = make_figure(basis__rows="x", approximations=[])
    serializer = FigureSerializer(data=figure, context={"rule_engine": RuleEngine(INITIAL_SNAPSHOT)})
    assert not serializer.is_valid()
    codes = {pointer: details[0].code for pointer, details in serializer.errors.items()}
    assert codes == {"/basis/rows": "wrong_type", "/approximations": "label_dropped"}


@pytest.mark.parametrize("name", EXAMPLE_FIGURES)
def test_example_figure_outcome_matches_its_name(name):
    expected = name if name in ("blocked", "rejected") else "accepted"
    assert get_decision(EXAMPLE_FIGURES[name], FigureValidator(INITIAL_SNAPSHOT))["outcome"] == expected


@given(strategies.make_figure_strategy())
def test_resubmitted_canonical_figure_is_accepted_unchanged(figure):
    if canonical := get_decision(figure)["figure"]:
        assert get_decision(canonical)["figure"] == canonical


@given(strategies.make_figure_strategy())
def test_repaired_figure_is_never_rejected(figure):
    if repair := get_decision(figure)["repair"]:
        assert get_decision(jsonpatch.apply_patch(figure, repair))["outcome"] != "rejected"


@given(strategies.make_figure_strategy(amounts=st.just(Decimal("7654.321"))))
def test_withheld_amount_is_absent_from_decision(figure):
    decision = get_decision(figure)
    if decision["figure"] is None or decision["figure"]["verdict"] == "UNPROVABLE":
        assert b"7654" not in exactjson.encode(decision)


@given(strategies.make_figure_strategy())
def test_each_pointer_has_one_error_code(figure):
    decision = get_decision(figure)
    assert len(get_error_pairs(decision)) == len({error["pointer"] for error in decision["errors"]})


@given(strategies.make_figure_strategy())
def test_caching_does_not_change_decision(figure):
    assert get_decision(figure) == get_decision(figure, FigureValidator(VALIDATOR.registry))
