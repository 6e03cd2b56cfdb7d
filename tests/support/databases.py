"""Database isolation between tests: a rollback by default, and a copy of a template after real commits."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from psycopg import errors, pq

# The savepoint is always open, so that a transaction costs one more round trip, not two.
BEGIN = "SAVEPOINT emulated_transaction"
COMMIT = f"SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED; RELEASE emulated_transaction; {BEGIN}"
ROLLBACK = "ROLLBACK TO emulated_transaction"
MARK_HINT = "Mark the test with `pytest.mark.django_db(transaction=True)`."


class TemplateDatabase:
    """A copy of the migrated test database."""

    def __init__(self):
        self.database = connection.settings_dict["NAME"]
        self.name = f"{self.database}_template"
        self.sequences = execute_sql(
            "SELECT format('%I.%I', schemaname, sequencename), coalesce(last_value, start_value), "
            "last_value IS NOT NULL FROM pg_sequences"
        )
        self._copy(self.database, self.name)

    def restore(self):
        """Replace the test database, which also ends its connections and reverts its schema and settings."""
        self._copy(self.name, self.database)

    def reset_sequences(self):
        """Reset every sequence, which a rollback does not do, so that ids are independent of earlier tests."""
        calls = ", ".join(["setval(%s, %s, %s)"] * len(self.sequences))
        execute_sql(f"SELECT {calls}", [argument for sequence in self.sequences for argument in sequence])

    def drop(self):
        with connection._nodb_cursor() as cursor:
            cursor.execute(f"DROP DATABASE {self.name}")

    def _copy(self, source, target):
        connection.close()
        with connection._nodb_cursor() as cursor:
            cursor.execute(f"DROP DATABASE IF EXISTS {target} WITH (FORCE)")
            cursor.execute(f"CREATE DATABASE {target} TEMPLATE {source}")


class SharedConnection:
    """Share the test's connection with all threads, and hide the transaction that pytest-django rolls back.

    Django reports autocommit mode, as in production. Each outermost `atomic` block, and each statement outside one,
    runs in a savepoint whose release emulates the commit. So a failed statement aborts only its own transaction,
    deferred constraints are checked at each commit, `on_commit` callbacks run, and code that lacks a required
    `atomic` still fails.

    `now()` is constant, and locks and `SET LOCAL` last until the test ends. A second connection or overlapping
    transactions fail the test.
    """

    def __init__(self):
        self.database = connections[DEFAULT_DB_ALIAS]
        self.transaction_thread = None
        self.failures = []

    @contextmanager
    def install(self):
        """Share the connection within the block. The test's transaction must not have run a query yet."""
        # A savepoint can't change the isolation level, which `repeatable_read` sets. With one connection, all
        # levels behave alike.
        execute_sql(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; {BEGIN}")
        overrides = {
            "autocommit": True,
            "in_atomic_block": False,
            "atomic_blocks": [],
            "savepoint_ids": [],
            "_set_autocommit": self._set_autocommit,
            "_commit": self._commit,
            "_rollback": self._rollback,
            "run_statement": self._run_statement,
        }
        self.database.inc_thread_sharing()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(connections, "_connections", SimpleNamespace(**{DEFAULT_DB_ALIAS: self.database}))
            patch.setattr(type(self.database), "connect", lambda _: self._fail("The test opened another connection."))
            for name, value in overrides.items():
                patch.setitem(vars(self.database), name, value)
            yield
        self.database.dec_thread_sharing()
        # The gateway turns an exception into a 500, which a test may ignore.
        assert not self.failures, self.failures[0]

    def _fail(self, reason):
        self.failures.append(f"{reason} {MARK_HINT}")
        raise AssertionError(self.failures[-1])

    def _check_thread(self):
        if self.transaction_thread not in (None, threading.current_thread()):
            self._fail("Two threads used the test's connection concurrently.")

    def _execute(self, statements):
        """Execute `statements` through libpq, since a cursor would double the client's cost of most queries."""
        result = self.database.connection.pgconn.exec_(statements.encode())
        if result.status != pq.ExecStatus.COMMAND_OK:
            with self.database.wrap_database_errors:
                raise errors.error_from_result(result)

    def _set_autocommit(self, autocommit):
        if not autocommit:
            self._begin()

    def _begin(self):
        self._check_thread()
        self.transaction_thread = threading.current_thread()

    def _commit(self):
        self._execute(COMMIT)
        self.transaction_thread = None

    def _rollback(self):
        self.transaction_thread = None
        self._execute(ROLLBACK)

    def _run_statement(self, run):
        if not self.database.autocommit:
            self._check_thread()
            return run()
        self._begin()
        try:
            result = run()
            self._commit()
        except BaseException:
            self._rollback()
            raise
        return result


def is_connection_shared():
    return connection.allow_thread_sharing


def check_concurrency_allowed():
    """Fail the test if it lacks the mark that gives each thread its own connection."""
    assert not is_connection_shared(), f"Concurrent calls need a connection each. {MARK_HINT}"


def execute_sql(statement, parameters=None):
    """Execute `statement` on Django's connection. Return its rows, or None if it has no result set."""
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def execute_without_triggers(statement):
    """Execute `statement` with triggers disabled, as a superuser who tampers with history would."""
    with transaction.atomic():
        execute_sql(f"SET LOCAL session_replication_role = replica; {statement}; RESET session_replication_role")


@contextmanager
def rollback_changes():
    """Restore every row after the block, to isolate the examples of a property test, which share their fixtures."""
    with _roll_back_to_savepoint() if is_connection_shared() else _restore_rows():
        yield


@contextmanager
def _roll_back_to_savepoint():
    # Use psycopg's connection, because SharedConnection would release a savepoint along with its statement.
    with connection.connection.transaction(force_rollback=True):
        connection.connection.execute(BEGIN)
        yield


@contextmanager
def _restore_rows():
    tables = connection.introspection.table_names()
    execute_sql("; ".join(f"CREATE TEMPORARY TABLE saved_{table} AS TABLE {table}" for table in tables))
    try:
        yield
    finally:
        execute_without_triggers(
            "; ".join(
                f"DELETE FROM {table}; INSERT INTO {table} TABLE saved_{table}; DROP TABLE saved_{table}"
                for table in tables
            )
        )
