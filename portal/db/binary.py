"""Queries with binary parameters and results. Django's cursor uses the text format, which doubles the size of bytea.

The array types have custom dumpers because psycopg inspects each item of a plain list, which is slow for a batch.
"""

import struct
from collections.abc import Iterable
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from psycopg import Cursor, postgres, pq
from psycopg.adapt import Dumper
from psycopg.types import TypeInfo

from portal.db.connections import get_connection

_pack_length = struct.Struct("!i").pack
_NULL_LENGTH = _pack_length(-1)


class ByteaArray(list[bytes | None]):
    """A `bytea[]` parameter."""


class TextArray(list[str | None]):
    """A `text[]` parameter."""


class UUIDArray(list[str]):
    """A `uuid[]` parameter. Items are hex strings, with or without hyphens."""

    @classmethod
    def from_integers(cls, numbers: Iterable[int]) -> UUIDArray:
        return cls(f"{number:032x}" for number in numbers)


class _ArrayDumper(Dumper):
    format = pq.Format.BINARY
    item_type: TypeInfo

    def dump(self, items: list[Any]) -> bytes:
        # The header: dimension count, has-nulls flag, item type OID, item count and lower bound.
        return b"".join([struct.pack("!5i", 1, 1, self.item_type.oid, len(items), 1), *self.encode_items(items)])

    def encode_items(self, items: list[Any]) -> list[bytes]:
        """Return byte strings that concatenate to the length-prefixed `items`."""
        parts = [b""] * 2 * len(items)
        parts[::2] = [_NULL_LENGTH if item is None else _pack_length(len(item)) for item in items]
        parts[1::2] = [item or b"" for item in items]
        return parts


class _ByteaArrayDumper(_ArrayDumper):
    item_type = postgres.types["bytea"]
    oid = item_type.array_oid


class _TextArrayDumper(_ArrayDumper):
    item_type = postgres.types["text"]
    oid = item_type.array_oid

    def encode_items(self, items: list[str | None]) -> list[bytes]:
        return [_NULL_LENGTH if item is None else _pack_length(len(data := item.encode())) + data for item in items]


class _UUIDArrayDumper(_ArrayDumper):
    item_type = postgres.types["uuid"]
    oid = item_type.array_oid

    def encode_items(self, items: list[str]) -> list[bytes]:
        return [bytes.fromhex(_pack_length(16).hex().join(["", *items]).replace("-", ""))]


class BinaryCursor:
    """A binary-format cursor on Django's connection. It is not thread-safe. Use `%b` for binary parameters.

    Set `prepare` for frequent queries whose best plan does not depend on the size of the tables.
    """

    def __init__(self, *, prepare: bool = False) -> None:
        self._prepare = prepare
        self._cursor: Cursor[Any] | None = None

    def fetch_all(self, query: str, *parameters: Any) -> list[Any]:
        database = get_connection()
        return database.run_statement(partial(self._fetch, database, query, parameters or None))

    def _fetch(self, database: BaseDatabaseWrapper, query: str, parameters: tuple[Any, ...] | None) -> list[Any]:
        if self._cursor is None or self._cursor.connection is not database.connection:
            database.ensure_connection()
            self._cursor = Cursor(database.connection)
            self._cursor.adapters.register_dumper(ByteaArray, _ByteaArrayDumper)
            self._cursor.adapters.register_dumper(TextArray, _TextArrayDumper)
            self._cursor.adapters.register_dumper(UUIDArray, _UUIDArrayDumper)
        with database.wrap_database_errors:
            return self._cursor.execute(query, parameters, prepare=self._prepare, binary=True).fetchall()
