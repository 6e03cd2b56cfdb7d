"""The fast decoder and the serializer produce byte-identical decisions."""

import json
from datetime import date
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from figures.demo.traffic import DEMO_SERVICES, generate_valid_figure
from figures.validation.validator import FigureValidator
from portal.utils import exactjson
from tests.factories import (
    EXTENDED_SNAPSHOT,
    FAILING_GUARD,
    FIGURE_CASES,
    PASSING_GUARD,
    make_figure,
    make_proven_figure,
)
from tests.support import strategies

VALIDATOR = FigureValidator(EXTENDED_SNAPSHOT)
FULL_FIGURE = make_proven_figure(
    reference="r",
    estimated=True,
    excluded_rows=2,
    basis__window={"since": "2026-12-01T00:00:00Z", "until": "2026-12-08", "tz": "UTC"},
    ci={"lo_usd": 1, "hi_usd": "99.5", "level": "0.9"},
    disclosure="d",
    unpriced=False,
    descriptor="tier-downshift",
    guards=[PASSING_GUARD | {"label": "fixed_usage"}, FAILING_GUARD],
)

BLANK_STRINGS = [character * 2 for character in map(chr, range(0x3001)) if character.isspace()]
EDGE_CASE_VALUES = [
    *BLANK_STRINGS,
    *(None, "", "\0", "a\0", ":", "12", " 12", "x" * 201, "x" * 2001),
    *(-1, 0, 2**63 - 1, 2**63, 1.0, 1e15, 1e-70, True),
    *([], {}, [None], [""], ["fixed_usage"] * 65, {"a": None}, {" ": "a"}, {"a": 1.50}, "2026-12-01 00:00Z"),
    *({"": "a"}, {"\0": "a"}, {"x" * 2001: "a"}, dict.fromkeys(map(str, range(65)), "a")),
]

VALID_PAYLOAD = exactjson.encode(make_figure(reference="r"))
DUPLICATE_MEMBER_PAYLOAD = VALID_PAYLOAD.replace(b"{", b'{"reference":1,', 1)
ESCAPED_COLON_PAYLOAD = VALID_PAYLOAD.replace(b'"r"', b'"\\u003a"')


def make_serializer_only_validator():
    """Return a validator that has empty caches and never uses the fast decoder."""
    validator = FigureValidator(EXTENDED_SNAPSHOT)
    validator.serializer.try_fast_decode = lambda payloads: [None] * len(payloads)
    return validator


def assert_decoder_matches_serializer(payload, serializer_only_validator=None):
    serializer_only_validator = serializer_only_validator or make_serializer_only_validator()
    decision, result = VALIDATOR.validate_payload(payload, "now")
    expected_decision, expected_result = serializer_only_validator.validate_payload(payload, "now")
    assert decision.to_json() == expected_decision.to_json(), payload
    assert result.rule_input == expected_result.rule_input, payload


def assert_batch_matches_single_validation(payloads):
    decisions, _ = VALIDATOR.validate_payloads(payloads, [(None, "now", None, None)] * len(payloads))
    expected = [VALIDATOR.validate_payload(payload, "now")[0].to_json() for payload in payloads]
    assert [decision.to_json() for decision in decisions] == expected


def iter_locations(container):
    """Yield `(parent, key)` for every object member and array item in `container`, at any depth."""
    for key, child in container.items() if isinstance(container, dict) else enumerate(container):
        yield container, key
        if isinstance(child, dict | list):
            yield from iter_locations(child)


@pytest.mark.parametrize(
    "guards",
    [FULL_FIGURE["guards"], [PASSING_GUARD | {"params": {"n": "1"}}], [PASSING_GUARD | {"params": {"n": 1}}]],
    ids=["blocked", "string params", "integer params"],
)
def test_decoder_matches_serializer_for_edge_case_values_in_every_field(guards):
    figure = json.loads(exactjson.encode(FULL_FIGURE | {"guards": guards, "descriptor": None}))
    serializer_only_validator = make_serializer_only_validator()
    for parent, key in list(iter_locations(figure)):
        original_value = parent[key]
        for index, value in enumerate(EDGE_CASE_VALUES):
            parent[key] = value
            payload = json.dumps(figure, ensure_ascii=index % 2).encode()
            assert_decoder_matches_serializer(payload, serializer_only_validator)
        parent[key] = original_value


@pytest.mark.parametrize(
    ("name", "value"),
    [pytest.param(key, parent[key], id=key) for parent, key in iter_locations(FULL_FIGURE) if isinstance(key, str)],
)
def test_decoder_matches_serializer_for_duplicate_member(name, value):
    payload = exactjson.encode(FULL_FIGURE)
    member = exactjson.encode({name: value})[1:-1]
    assert_decoder_matches_serializer(payload.replace(member, b"%b,%b" % (member, member), 1))
    # The escaped colon offsets the colon of the dropped duplicate in the decoder's colon count.
    with_duplicate = payload.replace(member, b'"%b":1,%b' % (name.encode(), member), 1)
    assert_decoder_matches_serializer(with_duplicate.replace(b'"r"', b'"\\u003a"'))


@settings(max_examples=settings().max_examples * 2)
@given(strategies.make_figure_strategy() | st.sampled_from([case["send"] for case in FIGURE_CASES]))
def test_decoder_matches_serializer_for_generated_figures(figure):
    assert_decoder_matches_serializer(exactjson.encode(figure))


def test_escaped_colon_does_not_hide_duplicate_member_of_another_figure_in_batch():
    assert_batch_matches_single_validation([DUPLICATE_MEMBER_PAYLOAD, ESCAPED_COLON_PAYLOAD])


def test_decision_does_not_depend_on_other_figures_in_batch():
    payloads = [
        *(b"", b"{", b"null", DUPLICATE_MEMBER_PAYLOAD, ESCAPED_COLON_PAYLOAD),
        VALID_PAYLOAD.replace(b'"r"', b'"\xff"'),
        *(exactjson.encode(make_figure(reference=value)) for value in EDGE_CASE_VALUES),
        *[VALID_PAYLOAD] * 60,
    ]
    random = Random(1)
    for _ in range(100):
        assert_batch_matches_single_validation(random.sample(payloads, 8))


def test_typical_figures_use_fast_decoder():
    random = Random(1)
    for service in DEMO_SERVICES * 20:
        figure = generate_valid_figure(service, date(2027, 1, 2), EXTENDED_SNAPSHOT, random) | {"ci": None}
        assert VALIDATOR.serializer.try_fast_decode([exactjson.encode(figure)])[0]


def test_indented_json_with_unicode_escape_uses_fast_decoder():
    payload = json.dumps(make_figure(usd=1.5, reference="café"), indent=2).encode()
    assert VALIDATOR.serializer.try_fast_decode([payload])[0]
