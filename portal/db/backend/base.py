"""The database wrapper, which adds outage detection and support for poolers in transaction mode.

Behind such a pooler, one client's session settings leak to the next, and pg_dump leaves some that break every query,
such as an empty `search_path`. Each transaction therefore starts by resetting them. A statement in autocommit mode,
such as intake's, skips that round trip and is retried in a transaction if it fails.
"""

from collections.abc import Callable
from functools import cached_property, partial
from types import TracebackType
from typing import Any

import psycopg
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, OperationalError, transaction
from django.db.backends.postgresql import base, introspection
from django.db.utils import DatabaseErrorWrapper
from psycopg import errors, pq

from portal.db.backend.monitoring import MonitoredConnection, is_socket_readable
from portal.db.outages import record_outage
from portal.db.programs import MIN_SERVER_VERSION

PG_DUMP_SESSION_SETTINGS = [
    "search_path",
    "restrict_nonsystem_relation_kind",
    "row_security",
    "synchronize_seqscans",
    "statement_timeout",
    "lock_timeout",
    "idle_in_transaction_session_timeout",
    "transaction_timeout",
]


class OutageErrorWrapper(DatabaseErrorWrapper):
    """Converts every outage to Django's `OperationalError`, records it, and closes an unusable connection."""

    wrapper: DatabaseWrapper

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, psycopg.OperationalError | errors.ReadOnlySqlTransaction):
            database = self.wrapper
            if database.statement_timeout is not None and not is_session_state_error(error):
                record_outage(error)
            if isinstance(error, errors.ReadOnlySqlTransaction) or (database.connection and database.connection.closed):
                database.close()
            raise OperationalError(*error.args).with_traceback(traceback) from error
        if error:
            super().__exit__(error_type, error, traceback)


class PoolerSafeIntrospection(introspection.DatabaseIntrospection):
    def get_table_list(self, cursor: Any) -> Any:
        """Run in a transaction, which resets `search_path`. If that were empty, the query would return no tables."""
        with transaction.atomic(self.connection.alias, savepoint=False):
            return super().get_table_list(cursor)


class DatabaseWrapper(base.DatabaseWrapper):
    introspection_class = PoolerSafeIntrospection
    statement_timeout: float | None = None  # See `MonitoredConnection.statement_timeout`.
    reset_sql = ""  # Non-empty only behind a pooler.
    allows_unsupported_version = False  # Set by `backup`, which moves data off an unsupported server.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.execute_wrappers.append(self._wrap_execute)

    @cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return OutageErrorWrapper(self)

    def check_database_version_supported(self) -> None:
        version = self.get_database_version()[0]
        if version < MIN_SERVER_VERSION and not self.allows_unsupported_version:
            raise ImproperlyConfigured(_describe_server_upgrade(version))

    def get_new_connection(self, conn_params: dict[str, Any]) -> MonitoredConnection:
        self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        connection = MonitoredConnection.connect(**conn_params)
        connection.statement_timeout = self.statement_timeout
        return connection

    def init_connection_state(self) -> None:
        self.reset_sql = build_reset_sql(self.connection)
        if not self.reset_sql:
            # A pooler may not support prepared statements. This affects only `BinaryCursor`: Django prepares none.
            self.connection.prepare_threshold = 0
        super().init_connection_state()

    def prepare_connection(self, statement_timeout: float) -> None:
        """Set the statement timeout, in seconds, and close the connection if it is dead or read-only."""
        self.statement_timeout = statement_timeout
        if self.connection is not None:
            self.connection.statement_timeout = statement_timeout
            # Django's health check costs a round trip. An idle socket is readable only if the server closed it.
            if self.connection.closed or is_socket_readable(self.connection.fileno()) or self._is_read_only():
                self.close()

    def _is_read_only(self) -> bool:
        """Return whether the server last reported being read-only, in which case reconnecting may reach a primary.

        Always false behind a pooler, which keeps reporting the values from its first server connection.
        """
        get_parameter = self.connection.pgconn.parameter_status
        return not self.reset_sql and b"on" in (
            get_parameter(b"in_hot_standby"),
            get_parameter(b"default_transaction_read_only"),
        )

    def _set_autocommit(self, autocommit: bool) -> None:
        super()._set_autocommit(autocommit)  # type: ignore[misc]
        if self.reset_sql and not autocommit:
            with self.wrap_database_errors:
                self.connection.execute(self.reset_sql)

    def run_statement[Result](self, execute: Callable[[], Result]) -> Result:
        """Call `execute`. If a pooler's leaked session settings may have failed it, retry it in a transaction."""
        try:
            return execute()
        except DatabaseError as error:
            if not (self.reset_sql and is_session_state_error(error.__cause__) and self._is_idle()):
                raise
        with transaction.atomic(self.alias):
            return execute()

    def _is_idle(self) -> bool:
        return self.autocommit and self.connection.info.transaction_status == pq.TransactionStatus.IDLE

    def _wrap_execute(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: Any) -> Any:
        run = partial(execute, sql, params, many, context)
        return run() if many else self.run_statement(run)


def _describe_server_upgrade(version: int) -> str:
    """Return the error message for the unsupported major `version`, with the steps to move the data."""
    if settings.PRIVATE_DATABASE:
        steps = (
            f"(2) Install PostgreSQL {MIN_SERVER_VERSION} or later. "
            f"(3) Rename the directory {settings.DATA_DIRECTORY / 'postgres'}, and leave the keys beside it. "
        )
    else:
        steps = "(2) Create an empty database on a newer server. (3) Point DATABASE_URL at it. "
    return (
        f"The database is PostgreSQL {version}, and the portal needs {MIN_SERVER_VERSION} or later. To move it: "
        f"(1) Run the command `backup portal.dump`. {steps}(4) Run the command `restore portal.dump`."
    )


def build_reset_sql(connection: psycopg.Connection[Any]) -> str:
    """Return a RESET for each of `PG_DUMP_SESSION_SETTINGS` that the server has, or "" if there is no pooler."""
    query = "SELECT pg_backend_pid(), name FROM unnest(%s::text[]) name WHERE current_setting(name, true) IS NOT NULL"
    rows = connection.execute(query, [PG_DUMP_SESSION_SETTINGS]).fetchall()
    # A pooler reports a fake process id to its client, so it differs from `pg_backend_pid()`.
    return "".join(f"RESET {name};" for pid, name in rows if pid != connection.info.backend_pid)


def is_session_state_error(error: BaseException | None) -> bool:
    """Return whether pg_dump's settings can cause `error`: an undefined name, or restricted access to a view."""
    return isinstance(error, psycopg.ProgrammingError | errors.ObjectNotInPrerequisiteState)
