"""Stream the figures in a file as unparsed payloads.

The format is detected from the content, not the file name: JSON Lines, an array, or concatenated objects.
"""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from typing import TextIO

import msgspec

from figures.intake.parsing import MAX_BATCH_BYTES
from portal.cli.files import InputFileError

READ_CHUNK_CHARS = 256 * 1024
MAX_INPUT_FIGURE_BYTES = MAX_BATCH_BYTES - 1  # A figure and its newline must fit in one batch.
INPUT_TOO_LARGE_MESSAGE = "the figure exceeds the batch size limit of 8 MiB"
MAX_TOKEN_LENGTH = 16  # Covers each token that is invalid when truncated, such as a surrogate pair of \u escapes.

_NON_WHITESPACE_PATTERN = re.compile(r"[^\s\ufeff]")  # Concatenated files can have a BOM in the middle.
_FIGURE_END_PATTERN = re.compile(r"[ \t\r\ufeff]*(?:[\n{]|\Z)")
# These distinguish the start of a multi-line object or array from a truncated line of JSON Lines.
_MULTILINE_OBJECT_PATTERN = re.compile(r'\{[ \t]*\n\s*[^\s\ufeff{]|\{.*(?:[,{\[][ \t]*\n|\n[ \t]+)"')
_MULTILINE_ARRAY_PATTERN = re.compile(r"\[(?:[ \t]*\{(?:.*[,{\[])?)?[ \t]*\n")

# Only the end offset is used, so `len` replaces number conversion. NaN and duplicate keys pass, for the validator
# to reject.
_scan_json = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode
_check_json_syntax = msgspec.json.Decoder(msgspec.Raw).decode

type ScannedValue = tuple[int, int | None, str]  # (line number, array index, JSON text)


class InputFigure(msgspec.Struct, gc=False):
    file_name: str
    line_number: int
    array_index: int | None  # `None` unless the figure is an item of an array.
    payload: bytes  # The source text in UTF-8, with newlines replaced by spaces.

    @property
    def location(self) -> str:
        """`file:line`, or `file:line[index]` for an array item."""
        return f"{self.file_name}:{self.line_number}" + ("" if self.array_index is None else f"[{self.array_index}]")


def parse_figure_file(file_name: str, file: TextIO) -> Iterator[InputFigure]:
    """Yield each figure in `file`. `file_name` is used only in locations and errors.

    A malformed line of JSON Lines is yielded, for the validator to reject. Raise `InputFileError` for any other
    syntax error, an unsupported encoding, or a figure over `MAX_INPUT_FIGURE_BYTES`.
    """
    try:
        for line_number, array_index, text in _Scanner(file_name, file).scan_values():
            payload = text.encode(errors="surrogateescape")
            if len(payload) > MAX_INPUT_FIGURE_BYTES:
                raise InputFileError(file_name, INPUT_TOO_LARGE_MESSAGE, line_number)
            yield InputFigure(file_name, line_number, array_index, payload.strip(b" \t\n").replace(b"\n", b" "))
    except UnicodeError:
        raise InputFileError(file_name, "the file's encoding is neither UTF-8 nor UTF-16") from None


def _is_json_lines(prefix: str) -> bool:
    """Return whether either of the first two non-blank lines is a complete object, since the first may be malformed."""
    lines = filter(str.strip, prefix.replace("\ufeff", "").split("\n"))
    first_line, second_line = [*islice(lines, 2), "", ""][:2]
    if first_line.lstrip().startswith("["):
        return False
    first_line = first_line.strip()
    return _is_json_object(first_line) or (len(first_line) > 1 and _is_json_object(second_line.rstrip()))


def _is_json_object(text: str) -> bool:
    try:
        return text.startswith("{") and _scan_json(text)[1] == len(text)
    except ValueError, RecursionError:
        return False


class _ScanError(Exception):
    """A JSON syntax error at `offset` in the scanner's buffer."""

    def __init__(self, message: str, offset: int) -> None:
        self.message, self.offset = message, offset


class _Scanner:
    """Finds the boundaries of JSON values in a file of any size, buffering about one chunk and one figure.

    `offset` is the current index in `buffer`, and `line` and `column` are its position in the file. Reading a chunk
    resets `offset`, so the `_measure_*` methods return lengths relative to it.
    """

    def __init__(self, file_name: str, file: TextIO) -> None:
        self.file_name, self.file = file_name, file
        self.buffer = file.read(READ_CHUNK_CHARS) + file.readline(MAX_INPUT_FIGURE_BYTES)
        self.offset = 0
        self.line, self.column = 1, 1

    def scan_values(self) -> Iterator[ScannedValue]:
        try:
            yield from self._scan_json_lines() if _is_json_lines(self.buffer) else self._scan_concatenated_json()
        except _ScanError as error:
            self._advance_to(error.offset)
            raise InputFileError(self.file_name, f"not JSON: {error.message}", self.line, self.column) from None

    def _scan_concatenated_json(self) -> Iterator[ScannedValue]:
        """Yield each top-level object, and the items of each top-level array."""
        while character := self._peek_character():
            if character == "[":
                yield from self._scan_array()
            elif character == "{":
                yield self.line, None, self._consume_text(self._measure_value())
            else:
                raise _ScanError("Expecting an object or an array", self.offset)

    def _scan_json_lines(self) -> Iterator[ScannedValue]:
        """Yield each line, even a malformed one. Multi-line objects and arrays are accepted too."""
        while self._peek_character():
            yield from self._scan_valid_lines()
            if not (character := self._peek_character()):
                return
            line_number, line_length = self.line, self._measure_line()
            if _MULTILINE_ARRAY_PATTERN.match(self.buffer, self.offset):
                yield from self._scan_array()
            else:
                object_length = self._measure_object() if character == "{" else None
                yield line_number, None, self._consume_text(object_length or line_length)

    def _scan_valid_lines(self) -> Iterator[ScannedValue]:
        """Fast path: yield the buffered lines up to the first that is not a complete JSON value."""
        while (end := self.buffer.find("\n", self.offset)) > 0:
            text = self.buffer[self.offset : end]
            try:
                _check_json_syntax(text)
            except msgspec.DecodeError, UnicodeError, RecursionError:
                return
            yield self.line, None, text
            self.offset, self.line, self.column = end + 1, self.line + 1, 1

    def _scan_array(self) -> Iterator[ScannedValue]:
        """Yield the items of the array that starts at `offset`."""
        self._advance_to(self.offset + 1)
        if self._peek_character() != "]":
            for index in count():
                yield self.line, index, self._consume_text(self._measure_value())
                if self._peek_character() != ",":
                    break
                self._advance_to(self.offset + 1)
                self._peek_character()
        if self._peek_character() != "]":
            raise _ScanError("Expecting ',' or ']'", self.offset)
        self._advance_to(self.offset + 1)

    def _measure_line(self) -> int:
        """Return the number of characters from `offset` to the end of the line."""
        while (end := self.buffer.find("\n", self.offset)) < 0:
            if not self._read_chunk():
                return len(self.buffer) - self.offset
        return end - self.offset

    def _measure_object(self) -> int | None:
        """Return the length of the JSON Lines object at `offset`, or `None` if the line is malformed.

        Raise `_ScanError` for a malformed multi-line object, which would otherwise become one rejection per line.
        """
        try:
            length = self._measure_value()
            if not _FIGURE_END_PATTERN.match(self.buffer, self.offset + length):
                raise _ScanError("Expecting a new line", self.offset + length)
        except _ScanError:
            if _MULTILINE_OBJECT_PATTERN.match(self.buffer, self.offset):
                raise
            return None
        return length

    def _measure_value(self) -> int:
        """Return the length of the JSON value at `offset`, reading chunks as needed, or raise `_ScanError`."""
        while True:
            try:
                end = _scan_json(self.buffer, self.offset)[1]
            except json.JSONDecodeError as error:
                is_near_buffer_end = len(self.buffer) - error.pos < MAX_TOKEN_LENGTH
                may_be_truncated = is_near_buffer_end or error.msg.startswith("Unterminated")
                if not (may_be_truncated and self._read_chunk()):
                    raise _ScanError(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise _ScanError("The value is nested too deeply", self.offset) from None
            else:
                # A number at the end of the buffer may continue in the next chunk.
                if len(self.buffer) - end > MAX_TOKEN_LENGTH or not self._read_chunk():
                    return end - self.offset

    def _consume_text(self, length: int) -> str:
        text = self.buffer[self.offset : self.offset + length]
        self._advance_to(self.offset + length)
        return text

    def _peek_character(self) -> str:
        """Skip whitespace, and return the next character without consuming it, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE_PATTERN.search(self.buffer, self.offset)):
            self._advance_to(len(self.buffer))
            if not self._read_chunk():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _advance_to(self, offset: int) -> None:
        if newline_count := self.buffer.count("\n", self.offset, offset):
            self.line += newline_count
            self.column = offset - self.buffer.rindex("\n", self.offset, offset)
        else:
            self.column += offset - self.offset
        self.offset = offset

    def _read_chunk(self) -> bool:
        """Append a chunk to the buffer and drop the consumed text. Return false at the end of the file."""
        if len(self.buffer) - self.offset > MAX_INPUT_FIGURE_BYTES:
            raise InputFileError(self.file_name, INPUT_TOO_LARGE_MESSAGE, self.line)
        if chunk := self.file.read(READ_CHUNK_CHARS):
            self.buffer, self.offset = self.buffer[self.offset :] + chunk, 0
        return bool(chunk)
