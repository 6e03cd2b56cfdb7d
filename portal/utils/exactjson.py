"""JSON encoding and decoding that represent fractional numbers as `Decimal`, never as `float`."""

import codecs
import decimal
import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import msgspec

from portal.utils.text import quote_input

MAX_JSON_DEPTH = 500
JSON_NUMBER_PATTERN = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
NON_FINITE_PATTERN = re.compile(rb"NaN|Infinity")  # Invalid JSON, but Python's `json.dumps` emits both.

_MSGSPEC_SYNTAX_ERROR_PATTERN = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")
_LONG_INTEGER_PATTERN = re.compile(rb"(?<![0-9])[0-9]{4000}")
_TRAILING_HIGH_SURROGATE_PATTERN = re.compile(rb"\\u[dD][89abAB]..(?=\")")
_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_TOKEN_PATTERN = re.compile(_STRING_PATTERN.pattern + rb"|([\[{]+)|([\]}]+)|(,)", re.DOTALL)
_BRACKET_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes.
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))

# This context never rounds or raises. An exponent that overflows gives an infinity, which range checks then reject.
to_decimal = decimal.Context(
    prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[]
).create_decimal

_encoder = msgspec.json.Encoder(decimal_format="number")
encode, encode_lines = _encoder.encode, _encoder.encode_lines
_decoder = msgspec.json.Decoder(float_hook=to_decimal)


class MalformedJSONError(ValueError):
    """Invalid JSON. The message has `reason` and the line and column of `offset` in `data`, but never a value."""

    def __init__(self, reason: str, data: bytes = b"", offset: int | None = None) -> None:
        if offset is not None:
            line_prefix = data[data.rfind(b"\n", 0, offset) + 1 : offset].decode(errors="replace")
            line_number = data.count(b"\n", 0, offset) + 1
            reason += f", at line {line_number}, column {len(line_prefix) + 1}"
        super().__init__(reason)


class JSONDepthError(MalformedJSONError):
    """The document is nested more than `MAX_JSON_DEPTH` levels deep."""

    def __init__(self, data: bytes) -> None:
        offset = next((token.start() for token, depth in iter_structural_tokens(data) if depth > MAX_JSON_DEPTH), 0)
        super().__init__(f"the nesting depth exceeds {MAX_JSON_DEPTH}", data, offset)


class DuplicateValues(list[Any]):
    """All values of a member name that occurs more than once in an object."""


def decode(data: bytes) -> Any:
    """Decode a JSON document. Raise `MalformedJSONError` if it is invalid or an object has a duplicate member name."""

    def reject_duplicates(pairs: list[tuple[str, Any]]) -> None:
        for name, value in _group_duplicates(pairs).items():
            if type(value) is DuplicateValues:
                raise MalformedJSONError(f"an object has the member {quote_input(name)} twice")

    document = _decode_with_depth_limit(data)
    if _can_have_duplicates(data, document):
        _decode_with_pairs_hook(data, reject_duplicates)
    return document


def decode_with_duplicates(data: bytes) -> Any:
    """Decode as `decode` does, but give a duplicate member name a `DuplicateValues` value instead of raising."""
    document = _decode_with_depth_limit(data)
    return _decode_with_pairs_hook(data, _group_duplicates) if _can_have_duplicates(data, document) else document


def _decode_with_depth_limit(data: bytes) -> Any:
    # The limit is explicit because the depth at which Python raises `RecursionError` depends on the caller's stack.
    can_exceed_limit = len(data) > 2 * MAX_JSON_DEPTH and data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH
    if can_exceed_limit and _measure_depth(data) > MAX_JSON_DEPTH:
        raise JSONDepthError(data)
    return run_json_decoder(_decoder, data)


def _measure_depth(data: bytes) -> int:
    """Return the maximum nesting depth. This avoids a Python loop, because a batch can hold millions of brackets."""
    depth_deltas = _STRING_PATTERN.sub(b"", data).translate(_BRACKET_DEPTH_DELTAS, _NON_BRACKET_BYTES)
    return max(accumulate(memoryview(depth_deltas).cast("b")), default=0)


def _can_have_duplicates(data: bytes, document: Any) -> bool:
    """Return False only if `data`, which decoded to `document`, certainly has no duplicate member name.

    msgspec keeps only the last duplicate, so re-encoding `document` gives fewer colons than `data` has. An escaped
    colon in `data` is re-encoded as a literal one, and could cancel that difference.
    """
    return data.count(b":") != msgspec.json.encode(document).count(b":") or b"\\u003" in data


def _decode_with_pairs_hook(data: bytes, pairs_hook: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    return json.loads(data.decode("utf-8-sig"), parse_float=to_decimal, object_pairs_hook=pairs_hook)


def _group_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name not in members:
            members[name] = value
        elif type(members[name]) is DuplicateValues:
            members[name].append(value)
        else:
            members[name] = DuplicateValues([members[name], value])
    return members


def run_json_decoder(decoder: msgspec.json.Decoder[Any], data: bytes) -> Any:
    """Decode `data` with `decoder`, ignoring a UTF-8 byte order mark. Raise `MalformedJSONError` on failure."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _convert_decode_error(str(error), data) from None
    except RecursionError:
        raise JSONDepthError(data) from None


def _convert_decode_error(message: str, data: bytes) -> MalformedJSONError:
    """Build an error with a line and column from msgspec's `message`, which has at most a byte offset."""
    if syntax_error := _MSGSPEC_SYNTAX_ERROR_PATTERN.fullmatch(message):
        reason, offset = syntax_error[1], int(syntax_error[2])
        if constant := NON_FINITE_PATTERN.match(data, offset):
            reason = f"{constant[0].decode()} is not a JSON number (send null or omit the field)"
        return MalformedJSONError(reason, data, offset)
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return MalformedJSONError("invalid UTF-8", data, error.start)
    if message.startswith("Integer") and (digits := _LONG_INTEGER_PATTERN.search(data)):
        return MalformedJSONError("an integer has too many digits", data, digits.start())
    if surrogate := _TRAILING_HIGH_SURROGATE_PATTERN.search(data, max(len(data) - 12, 0)):
        return MalformedJSONError("a string has an unpaired surrogate", data, surrogate.start())
    return MalformedJSONError("unexpected end of input", data, len(data))


def iter_structural_tokens(data: bytes) -> Iterator[tuple[re.Match[bytes], int]]:
    """Yield each comma and each run of brackets outside strings, with the nesting depth after that token."""
    depth = 0
    for token in _TOKEN_PATTERN.finditer(data):
        if token.lastindex:
            depth += len(token[1] or b"") - len(token[2] or b"")
            yield token, depth


def merge_json_objects(first: bytes, second: bytes) -> bytes:
    """Concatenate the members of two non-empty encoded objects into one object, without re-encoding them."""
    return b"%b,%b" % (first[:-1], second[1:])


def format_json_pointer(key: object) -> str:
    """Return the RFC 6901 pointer to the member name or array index `key`, relative to its parent."""
    return "/" + str(key).replace("~", "~0").replace("/", "~1")


def split_json_pointer(pointer: str) -> tuple[str, str]:
    """Return the pointer to the parent, and the last reference token, unescaped."""
    parent_pointer, _, token = pointer.rpartition("/")
    return parent_pointer, token.replace("~1", "/").replace("~0", "~")
