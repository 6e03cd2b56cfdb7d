"""The `lint` command, and the file reader that it shares with `submit`."""

import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from figures.cli import reader
from figures.cli.reader import parse_figure_file
from portal.cli.files import InputFileError
from portal.utils import exactjson
from tests.factories import EXTENDED_SNAPSHOT, FAILING_GUARD, OMIT, make_figure
from tests.support import strategies
from tests.support.processes import Node

VALID_FIGURE = make_figure(usd=41.07, reference="café")
INVALID_FIGURE = make_figure(usd=7654.321, verdict="estimated")
FIGURES = [VALID_FIGURE, INVALID_FIGURE]
JSON_LINES = "".join(json.dumps(figure, ensure_ascii=False) + "\n" for figure in FIGURES)

INVALID_LINES = ['{"a": ', '{"a": [', '{"a": "b', "{", "{},", "{} x", "[INFO] done", "[1, 2]", "7", '{"a": NaN}']
VALID_OBJECTS = ['{"é": [1]}', '{\n  "a": {\n    "b": 1\n  }\n}']
BLANK_LINES = ["", "\ufeff", " "]


@pytest.fixture
def lint(tmp_path):
    """A function that writes `content` to figures.json and lints it. Checks that no data directory is created."""
    node = Node(tmp_path)

    def run_lint(content, *arguments):
        (tmp_path / "figures.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return node.run("lint", "figures.json", *arguments)

    yield run_lint
    assert not node.data_directory.exists()


def parse_text(text):
    return list(parse_figure_file("f", io.StringIO(text)))


# The command


def test_diagnostics_use_compiler_format(lint):
    blocked_figure = make_figure(usd=1, guards=[FAILING_GUARD | {"reason": "\x1b[2Jcut\n"}])
    result = lint(JSON_LINES + json.dumps(blocked_figure) + "\n{broken")
    assert result.returncode == 1
    rejected_line, blocked_line, malformed_line, summary_line = result.stdout.splitlines()
    assert rejected_line == (
        "figures.json:2: error: /verdict: `verdict` must be PROVEN, ESTIMATED or UNPROVABLE, not “estimated”. "
        "Did you mean “ESTIMATED”? [verdict_unregistered]"
    )
    assert blocked_line == "figures.json:3: blocked: truncation-rate: \\x1b[2Jcut\\n"
    assert re.fullmatch(r"figures.json:4: error: .+ \[malformed_json\]", malformed_line)
    assert summary_line == "4 figures: 1 accepted, 1 blocked, 2 rejected"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(JSON_LINES.encode("utf-8-sig"), id="UTF-8 with BOM"),
        pytest.param(JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"), id="UTF-16 with CRLF"),
        pytest.param(JSON_LINES.encode("utf-16-le"), id="UTF-16LE"),
        pytest.param(f"\n{JSON_LINES}".encode("utf-16-be"), id="UTF-16BE"),
        pytest.param(json.dumps(FIGURES), id="array"),
        pytest.param(json.dumps(FIGURES, indent="\t").replace("\n", "\r\n"), id="indented array"),
        pytest.param("\n".join(json.dumps(figure, indent=2) for figure in FIGURES), id="indented objects"),
        pytest.param(json.dumps(VALID_FIGURE) + "\n" + json.dumps(INVALID_FIGURE, indent=2), id="mixed objects"),
        pytest.param("".join(f"\ufeff{line}\n\ufeff\n" for line in JSON_LINES.splitlines()), id="BOM on each line"),
        pytest.param("".join(f"\ufeff{json.dumps(figure, indent=2)}" for figure in FIGURES), id="concatenated files"),
    ],
)
def test_encoding_and_layout_do_not_affect_decisions(lint, content):
    decisions = [json.loads(line) for line in lint(content, "--json").stdout.splitlines()]
    assert [decision["outcome"] for decision in decisions] == ["accepted", "rejected"]
    assert [decision["reference"] for decision in decisions] == ["café", None]


@pytest.mark.parametrize(
    ("arguments", "content", "expected_message"),
    [
        ([], '{\n  "usd": 7654.321\n  "verdict": 1\n}', "figures.json:3:3: not JSON: Expecting ',' delimiter"),
        ([], "usd,verdict\n1,2", "figures.json:1:1: not JSON"),
        ([], JSON_LINES.encode("utf-16")[:-1], "figures.json: the file's encoding is neither UTF-8 nor UTF-16"),
        (["missing.json"], "", "missing.json: No such file or directory"),
        (["--registry", "figures.json"], '{"revision": 1, "methods": [{"id": "a"}]}', "/methods/0/answers"),
    ],
    ids=["syntax error", "CSV", "truncated UTF-16", "missing file", "invalid registry"],
)
def test_input_error_prints_one_line_and_exits_2(lint, arguments, content, expected_message):
    result = lint(content, *arguments)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert expected_message in line


@pytest.mark.process
def test_output_is_utf_8_in_any_locale(tmp_path):
    result = Node(tmp_path).run("lint", "-", "--json", input=JSON_LINES, PYTHONIOENCODING="ascii")
    assert json.loads(result.stdout.splitlines()[0])["reference"] == "café"


@pytest.mark.parametrize("content", ["", "[]", "\ufeff\n\ufeff\n"])
def test_file_without_figures_exits_1_even_with_valid_file(lint, tmp_path, content):
    (tmp_path / "valid.json").write_text(json.dumps(VALID_FIGURE))
    result = lint(content, "valid.json")
    assert result.returncode == 1
    assert result.stdout == "1 figure: 1 accepted, 0 blocked, 0 rejected\n"
    assert result.stderr.startswith("figures.json: error: the file contains no figures\n")


def test_built_in_registry_is_the_default(lint):
    result = lint(json.dumps(make_figure(usd=1, basis__method="evidence-global-v1")))
    assert result.returncode == 0
    assert result.stderr.startswith("Validated against revision 1, which is built in.")


def test_registry_option_loads_exported_registry(lint, tmp_path):
    registry_json = exactjson.encode(EXTENDED_SNAPSHOT.to_document()).decode()
    (tmp_path / "registry.json").write_text(registry_json, encoding="utf-16")
    result = lint(json.dumps(make_figure(usd=1, basis__method="evidence-global-v1")), "--registry", "registry.json")
    assert "[method_retired]" in result.stdout
    assert result.stderr == f"Validated against revision {EXTENDED_SNAPSHOT.revision}, from registry.json.\n"


def test_deprecation_note_fails_only_with_strict(lint, tmp_path):
    (tmp_path / "registry.json").write_bytes(exactjson.encode(EXTENDED_SNAPSHOT.to_document()))
    deprecated_baseline = {"kind": "requested-model", "desc": EXTENDED_SNAPSHOT.baselines["requested-model"].sentence}
    content = json.dumps(make_figure(usd=1, baseline=deprecated_baseline))
    assert lint(content, "--registry", "registry.json").returncode == 0

    result = lint(content, "--registry", "registry.json", "--strict", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["outcome"] == "accepted"
    assert "--strict fails 1 figure " in result.stderr


def test_strict_allows_other_notes(lint):
    result = lint(json.dumps(make_figure(usd=1, approximations=OMIT)), "--strict")
    assert result.returncode == 0
    assert "[labels_filled]" in result.stdout


# The reader


def test_array_item_location_has_line_and_index():
    assert [figure.location for figure in parse_text('[\n {"a":\n 1},\n\n 2]')] == ["f:2[0]", "f:5[1]"]


def test_malformed_first_line_does_not_affect_later_lines():
    assert [figure.payload for figure in parse_text('{"a": \n{"b": 2}\n{}')] == [b'{"a":', b'{"b": 2}', b"{}"]


def test_multiline_values_are_parsed_after_first_chunk():
    repeat_count = reader.READ_CHUNK_CHARS // len(JSON_LINES) + 1
    line_count = len(FIGURES) * repeat_count
    multiline_text = json.dumps(VALID_FIGURE, indent=2) + "\n" + json.dumps([INVALID_FIGURE, VALID_FIGURE], indent=2)
    figures = parse_text(JSON_LINES * repeat_count + multiline_text)[line_count:]
    assert [json.loads(figure.payload) for figure in figures] == [VALID_FIGURE, INVALID_FIGURE, VALID_FIGURE]
    assert figures[0].line_number == line_count + 1


@pytest.mark.parametrize(
    "text", ['{\n  "a": 1\n  "b": 2\n}', "{\n  a: 1\n}", '{"a": 1,\n"b": }', '{\n"a": 1\n},', '[\n{"a": 1}\n{}\n]']
)
def test_malformed_multiline_value_raises(text):
    with pytest.raises(InputFileError, match=r"f:[456]:\d+: not JSON"):
        parse_text("{}\n{}\n" + text + "\n{}\n")


@pytest.mark.parametrize("text", ["[1,]", "[1 2]", "[1", '[{"a": "b', pytest.param("[" * 5000, id="deep"), "[1] x"])
def test_malformed_array_raises(text):
    with pytest.raises(InputFileError, match="not JSON"):
        parse_text(text)


@pytest.mark.parametrize("payload", ['{"usd": NaN}', '{"usd": -Infinity}', '{"usd": 1.10, "usd": 2e400}'])
@pytest.mark.parametrize("template", ["{0}\n{0}\n", "[{0}, {0}]", "{0}{0}"])
def test_non_finite_numbers_and_duplicate_keys_are_preserved(payload, template):
    assert [figure.payload.decode() for figure in parse_text(template.format(payload))] == [payload, payload]


@given(samples=st.lists(st.sampled_from(INVALID_LINES + VALID_OBJECTS + BLANK_LINES)), chunk_size=st.integers(1, 40))
def test_json_lines_parsing_is_independent_of_chunk_size(samples, chunk_size):
    texts = [text for sample in samples for text in ("{}", "{}", sample)]
    expected, line_number = [], 1
    for text in texts:
        if text not in BLANK_LINES:
            expected.append((line_number, text.strip().replace("\n", " ")))
        line_number += text.count("\n") + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "READ_CHUNK_CHARS", chunk_size)
        figures = parse_text("\n".join(texts))
    assert [(figure.line_number, figure.payload.decode()) for figure in figures] == expected


@given(items=st.lists(strategies.json_strategy, max_size=5), chunk_size=st.integers(1, 40), is_ascii=st.booleans())
def test_array_parsing_is_independent_of_chunk_size(items, chunk_size, is_ascii):
    texts = [exactjson.encode(item).decode() for item in items]
    if is_ascii:
        texts = [json.dumps(json.loads(text)) for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "READ_CHUNK_CHARS", chunk_size)
        figures = parse_text("[" + " ,\n".join(texts) + "]")
    assert [figure.payload.decode() for figure in figures] == texts
