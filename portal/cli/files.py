"""Open and decode the files that commands take as arguments."""

import io
import json
from typing import TextIO

from django.core.management import CommandError

from portal.utils import exactjson


class InputFileError(CommandError):
    """An error in an input file, printed as `file:line:column: message`. The line and column are optional."""

    def __init__(self, file_name: str, message: str, line: int | None = None, column: int | None = None) -> None:
        location = ":".join(str(part) for part in (file_name, line, column) if part)
        super().__init__(f"{location}: {message}")


def open_binary(file_name: str) -> io.BufferedReader:
    """Open a file for reading. `-` is standard input, which stays open when the returned file is closed."""
    return open(0 if file_name == "-" else file_name, "rb", closefd=file_name != "-")


def wrap_text_stream(file: io.BufferedReader) -> TextIO:
    """Decode `file` as UTF-8 or UTF-16, with or without a BOM.

    Invalid UTF-8 bytes are preserved as surrogates, so that the caller can report their position.
    """
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def read_json_file(file_name: str) -> object:
    """Return the JSON value in a file, with exact decimals. Raise `InputFileError` if it is not valid JSON."""
    with wrap_text_stream(open_binary(file_name)) as file:
        try:
            text = file.read()
            json.loads(text)  # Called only for its exception, which has the line and column of a syntax error.
            return exactjson.decode(text.encode(errors="surrogateescape"))
        except json.JSONDecodeError as error:
            raise InputFileError(file_name, f"not JSON: {error.msg}", error.lineno, error.colno) from None
        except (ValueError, RecursionError) as error:
            raise InputFileError(file_name, f"not JSON in UTF-8 or UTF-16: {error}") from None
