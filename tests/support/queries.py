"""Query capture at the psycopg level. Django's own capture misses `BinaryCursor` and other threads' connections."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import psycopg
import pytest

from portal.db.backend.base import DatabaseWrapper

_is_connecting = ContextVar("is_connecting", default=False)


@contextmanager
def capture_queries() -> Iterator[list[str]]:
    """Yield a list that receives the SQL of each statement that any thread executes on a psycopg cursor.

    `executemany` counts once. BEGIN, COMMIT and ROLLBACK use no cursor, and are not captured. Connection setup is
    excluded, because whether a request opens a connection depends on which pool thread handles it.
    """
    queries: list[str] = []
    connect = DatabaseWrapper.connect

    def connect_without_capture(database: DatabaseWrapper) -> None:
        with _is_connecting.set(True):
            connect(database)

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def capture_query(cursor: psycopg.Cursor[Any], query: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_connecting.get():
                queries.append(str(query))
            return method(cursor, query, *args, **kwargs)

        return capture_query

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DatabaseWrapper, "connect", connect_without_capture)
        for name in ("execute", "executemany", "stream", "copy"):
            patch.setattr(psycopg.Cursor, name, wrap_method(getattr(psycopg.Cursor, name)))
        patch.setattr(psycopg.ServerCursor, "execute", wrap_method(psycopg.ServerCursor.execute))
        yield queries
