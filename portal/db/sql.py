"""SQL helpers: loading SQL files, an `= ANY` lookup, and advisory locks."""

from importlib.resources import files
from typing import Any

from django.db import connection
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Lookup


def load_sql(app: str, name: str) -> str:
    """Return the text of `<app>/sql/<name>.sql`.

    Migrations load numbered files, such as `record.v2`, which must not change after their release.
    """
    return files(app).joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")


class AnyLookup(Lookup):
    """`= ANY (array)`, for which PostgreSQL does one index lookup per item. For `IN` it might scan the table."""

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        value, value_params = self.process_lhs(compiler, connection)
        array, array_params = self.process_rhs(compiler, connection)
        return f"{value} = ANY ({array})", (*value_params, *array_params)


class AdvisoryLock:
    """A lock across all nodes. It is transaction-level, because session-level locks do not work through PgBouncer.

    SQL functions and released migrations acquire some of these locks by `number`, so a number must never change.
    """

    _used_numbers: set[int] = set()

    def __init__(self, number: int) -> None:
        assert number not in self._used_numbers, f"Another lock has the number {number}."
        self._used_numbers.add(number)
        self.number = number

    def acquire(self, database: BaseDatabaseWrapper = connection) -> None:
        """Block until the lock is acquired. `database` must be in a transaction, whose end releases the lock."""
        assert not database.get_autocommit(), "Outside a transaction the lock would be released at once."
        with database.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(hashtext('figure-portal'), %s)", [self.number])
