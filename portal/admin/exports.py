"""Streaming CSV and JSON Lines exports of list pages."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.http import StreamingHttpResponse

from portal.audit import actions
from portal.audit.services import record_audit_event
from portal.models import Person
from portal.utils import exactjson

EXPORT_QUERY_ROW_COUNT = 1000
EXPORT_WRITE_ROW_COUNT = 200
EXPORT_CONTENT_TYPES = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}
MAX_FILE_STEM_LENGTH = 200

_FORMULA_PREFIX = r"[-=+@\uff1d\uff0b\uff0d\uff20]"  # ASCII and fullwidth forms
_LEADING_FORMULA_PATTERN = re.compile(rf"[\t\r\n]|\s*{_FORMULA_PREFIX}")
# A spreadsheet whose delimiter is not the comma ignores the quoting, and starts a cell after each of these characters.
_EMBEDDED_FORMULA_PATTERN = re.compile(rf"""([;\t\r\n])(?=[ "]*{_FORMULA_PREFIX})""")


@dataclass(frozen=True)
class Exporter[Row]:
    """The definition of one export.

    `name` is the target of its audit event. `get_cells` returns a row's values in the order of `columns`.
    `encode_row` returns a row's JSON, which by default is an object that maps `columns` to those values.
    """

    name: str
    columns: Sequence[str]
    get_cells: Callable[[Row], Iterable[Any]]
    encode_row: Callable[[Row], bytes] | None = None

    def build_response(
        self, format: str, chunks: Iterable[Sequence[Row]], *, file_name: str, filters: dict[str, Any], actor: Person
    ) -> StreamingHttpResponse:
        """Record the export and its `filters` in the audit trail, and stream `chunks` as an attachment.

        `format` is a key of `EXPORT_CONTENT_TYPES`. `file_name` has no extension, and is sanitized here.
        """
        record_audit_event(actions.LIST_EXPORTED, self.name, actor=actor, format=format, filters=filters)
        # Small batches let the server run other requests between writes.
        batches = (
            rows[start : start + EXPORT_WRITE_ROW_COUNT]
            for rows in chunks
            for start in range(0, len(rows), EXPORT_WRITE_ROW_COUNT)
        )
        content = self._iter_csv(batches) if format == "csv" else self._iter_json_lines(batches)
        file_stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", file_name.replace(":", ""))[:MAX_FILE_STEM_LENGTH]
        headers = {"Content-Disposition": f'attachment; filename="{file_stem}.{format}"'}
        return StreamingHttpResponse(content, EXPORT_CONTENT_TYPES[format], headers=headers)

    def _iter_csv(self, batches: Iterable[Sequence[Row]]) -> Iterator[bytes]:
        yield codecs.BOM_UTF8 + _encode_csv([self.columns])  # Excel needs the BOM to detect UTF-8.
        for rows in batches:
            yield _encode_csv(map(_escape_formulas, self.get_cells(row)) for row in rows)

    def _iter_json_lines(self, batches: Iterable[Sequence[Row]]) -> Iterator[bytes]:
        encode_row = self.encode_row or self._encode_cells
        for rows in batches:
            yield b"".join([encode_row(row) + b"\n" for row in rows])

    def _encode_cells(self, row: Row) -> bytes:
        return exactjson.encode(dict(zip(self.columns, self.get_cells(row), strict=True)))


def _escape_formulas(value: Any) -> Any:
    """Prefix an apostrophe to any text in `value` that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    value = _EMBEDDED_FORMULA_PATTERN.sub(r"\1'", value)
    return f"'{value}" if _LEADING_FORMULA_PATTERN.match(value) else value


def _encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return buffer.getvalue().encode()
