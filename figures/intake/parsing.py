"""Decompress a request body and split it into payloads, the unparsed bytes of each figure."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec

from figures.validation.codes import Code
from figures.validation.validator import MAX_FIGURE_BYTES, build_malformed_json_error
from portal.http.messages import RawRequest
from portal.http.problems import ErrorItem, ProblemError
from portal.utils import exactjson

MAX_BATCH_BYTES = 8 * 1024 * 1024
MAX_BATCH_FIGURES = 1000
GZIP_MAGIC = b"\x1f\x8b"
JSON_LINES_CONTENT_TYPE = "application/x-ndjson"
ACCEPTED_JSON_LINES_TYPES = {
    JSON_LINES_CONTENT_TYPE,
    "application/ndjson",
    "application/jsonl",
    "application/jsonlines",
    "application/x-jsonlines",
}

NOT_AN_ARRAY_ERROR = ErrorItem(
    Code.WRONG_TYPE, "", f"Send a batch as a JSON array, or as JSON Lines with the type {JSON_LINES_CONTENT_TYPE}."
)

# Splitting stops one item past the limit, so that a body with millions of tiny items uses bounded memory.
_MAX_SPLIT_ITEMS = MAX_BATCH_FIGURES + 1
_NON_BLANK_LINE_PATTERN = re.compile(rb"^(?:\xef\xbb\xbf)?+[ \t\r]*[^ \t\r\n][^\n]*", re.MULTILINE)

# msgspec skips the items of an array that exceed the fields of an `array_like` struct.
_ArrayPrefix = msgspec.defstruct(
    "ArrayPrefix", [(f"item_{index}", msgspec.Raw, None) for index in range(_MAX_SPLIT_ITEMS)], array_like=True
)
_ARRAY_PREFIX_DECODER = msgspec.json.Decoder(_ArrayPrefix)
_SYNTAX_DECODER = msgspec.json.Decoder(msgspec.Raw)


class ParsedBody(NamedTuple):
    content: bytes  # The decompressed body.
    payloads: list[bytes]
    is_batch: bool = False  # Also false for a batch that can't be split, which is rejected as a single figure.
    parse_error: ErrorItem | None = None  # Why the batch can't be split.


def parse_figure_body(raw_request: RawRequest) -> ParsedBody:
    """Return the body as one payload. Raise `ProblemError` if `decompress_body` does."""
    content = decompress_body(raw_request, MAX_FIGURE_BYTES)
    return ParsedBody(content, [content])


def parse_batch_body(raw_request: RawRequest) -> ParsedBody:
    """Split a JSON array or JSON Lines into payloads.

    Any other body becomes one payload with a `parse_error`, so that it is stored as a rejection. Raise `ProblemError`
    if `decompress_body` does, or if the batch exceeds `MAX_BATCH_FIGURES` (413).
    """
    content = decompress_body(raw_request, MAX_BATCH_BYTES)
    document = content.removeprefix(codecs.BOM_UTF8)
    media_type = raw_request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if media_type in ACCEPTED_JSON_LINES_TYPES:
            lines = islice(_NON_BLANK_LINE_PATTERN.finditer(document), _MAX_SPLIT_ITEMS)
            payloads = [line[0].removesuffix(b"\r") for line in lines]
        elif document.lstrip().startswith(b"["):
            payloads = _split_array(document)
        else:
            exactjson.run_json_decoder(_SYNTAX_DECODER, document)
            return ParsedBody(content, [content], parse_error=NOT_AN_ARRAY_ERROR)
    except exactjson.MalformedJSONError as error:
        return ParsedBody(content, [content], parse_error=build_malformed_json_error(error))
    if len(payloads) > MAX_BATCH_FIGURES:
        detail = f"The batch exceeds the limit of {MAX_BATCH_FIGURES:,} figures. Split it into smaller batches."
        raise ProblemError(413, "too_large", detail)
    return ParsedBody(content, payloads, is_batch=True)


def decompress_body(raw_request: RawRequest, max_bytes: int) -> bytes:
    """Return the body, decoded according to its `Content-Encoding`. Decompression stops after `max_bytes`.

    Raise `ProblemError` for an unsupported or undeclared encoding (415), invalid gzip (400), or a decompressed size
    over `max_bytes` (413). The gateway limits the size of an uncompressed body.
    """
    encoding = raw_request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        if raw_request.body.startswith(GZIP_MAGIC):
            raise _build_encoding_error("The body is gzipped, so send the header `Content-Encoding: gzip`.")
        return raw_request.body
    if encoding not in ("gzip", "x-gzip"):
        raise _build_encoding_error("This `Content-Encoding` is not supported. Use `gzip` or no compression.")
    try:
        # `GzipFile` accepts empty input, so substitute a truncated header, which raises `EOFError`.
        content = gzip.GzipFile(fileobj=io.BytesIO(raw_request.body or GZIP_MAGIC)).read(max_bytes + 1)
    except OSError, EOFError, zlib.error:
        raise ProblemError(
            400, "malformed_gzip", "The body is truncated or invalid gzip. Nothing was stored."
        ) from None
    if len(content) > max_bytes:
        detail = f"The decompressed body exceeds this endpoint's limit of {max_bytes:,} bytes. Send a smaller body."
        raise ProblemError(413, "too_large", detail)
    return content


def _build_encoding_error(detail: str) -> ProblemError:
    return ProblemError(415, "unsupported_encoding", detail, headers={"Accept-Encoding": "gzip"})


def _split_array(array: bytes) -> list[bytes]:
    """Return the bytes of up to `_MAX_SPLIT_ITEMS` items of a JSON array.

    A non-finite number, a lone surrogate or excessive nesting invalidates only its item, which the validator rejects.
    Any other syntax error raises `MalformedJSONError` for the whole batch.
    """
    with suppress(exactjson.MalformedJSONError):
        items = msgspec.structs.astuple(exactjson.run_json_decoder(_ARRAY_PREFIX_DECODER, array))
        return [bytes(item) for item in items if item is not None]
    try:
        exactjson.run_json_decoder(_SYNTAX_DECODER, _mask_item_errors(array))
    except exactjson.JSONDepthError:
        if not all(map(_has_valid_syntax, islice(_iter_array_items(array.strip()), _MAX_SPLIT_ITEMS))):
            raise
    return list(islice(_iter_array_items(array.strip()), _MAX_SPLIT_ITEMS))


def _mask_item_errors(document: bytes) -> bytes:
    """Replace non-finite numbers and Unicode escapes with valid JSON of equal length, to preserve error offsets."""
    return exactjson.NON_FINITE_PATTERN.sub(lambda match: b"1" * len(match[0]), document).replace(b"\\u", b"\\/")


def _iter_array_items(array: bytes) -> Iterator[bytes]:
    """Split `array` at its top-level commas. The last item is empty, so invalid, unless the last byte closes it."""
    start = 1
    for token, depth in exactjson.iter_structural_tokens(array):
        if depth == 1 and token[0] == b",":
            yield array[start : token.start()].strip()
            start = token.end()
        elif depth < 1:
            is_closed = depth == 0 and array[token.end() - 1 :] == b"]"
            yield array[start:-1].strip() if is_closed else b""
            return
    yield b""


def _has_valid_syntax(item: bytes) -> bool:
    """Return whether `item` is valid JSON, ignoring the errors that invalidate only one item."""
    try:
        exactjson.run_json_decoder(_SYNTAX_DECODER, _mask_item_errors(item))
    except exactjson.MalformedJSONError as error:
        return isinstance(error, exactjson.JSONDepthError)
    return True
