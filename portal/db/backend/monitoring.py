"""A connection that distinguishes a slow statement from a stalled one.

A server-side timeout cannot make that distinction, and does not fire if the server itself hangs. So after
`timeouts.STATEMENT_SILENCE` seconds without data, a second connection checks whether the statement is running.
"""

import select
import time
from contextlib import closing, suppress
from threading import Thread
from typing import Any

import psycopg
from psycopg import pq
from psycopg.abc import RV, PQGen

from portal import timeouts
from portal.db.outages import OUTAGE_LOCK_WAIT, OUTAGE_REPLICATION_WAIT, OUTAGE_UNRESPONSIVE, StatementStalledError
from portal.db.sql import load_sql

_RUNNING_STATEMENTS_SQL = load_sql("portal", "statements_running")


class MonitoredConnection(psycopg.Connection[Any]):
    """Raises `StatementStalledError`, and closes, if a statement stalls or exceeds `statement_timeout`."""

    # The maximum seconds for one statement, even if it is making progress. `None` disables monitoring.
    statement_timeout: float | None = None

    def wait(self, gen: PQGen[RV], *args: Any, **kwargs: Any) -> RV:
        if self.statement_timeout is None:
            return super().wait(gen, *args, **kwargs)
        try:
            return super().wait(self._watch_statement(gen, self.statement_timeout), *args, **kwargs)
        except StatementStalledError:
            self._abort()
            raise

    def _abort(self) -> None:
        """Close this connection without blocking. A background thread takes the socket and cancels the statement."""
        detached = psycopg.Connection(self.pgconn)
        self.pgconn = pq.PGconn.connect_start(b"closed")  # An invalid conninfo string yields a closed connection.
        Thread(target=_cancel_and_close, args=[detached], name="cancel", daemon=True).start()

    def _watch_statement(self, gen: PQGen[RV], timeout: float) -> PQGen[RV]:
        """Wrap psycopg's I/O generator `gen`, and raise `StatementStalledError` on a stall or after `timeout`.

        psycopg resumes the generator when the socket is ready, and ten times a second while it is not.
        """
        sent_at = last_activity_at = time.monotonic()
        try:
            wait_events = next(gen)
            while True:
                ready_events = yield wait_events
                if ready_events:
                    last_activity_at = time.monotonic()
                elif time.monotonic() - sent_at > timeout:
                    raise StatementStalledError(OUTAGE_UNRESPONSIVE)
                elif time.monotonic() - last_activity_at > timeouts.STATEMENT_SILENCE:
                    cause = self._get_stall_cause(sent_at)
                    if cause and not is_socket_readable(self.fileno()):  # It may have finished meanwhile.
                        raise StatementStalledError(cause)
                    last_activity_at = time.monotonic()
                wait_events = gen.send(ready_events)
        except StopIteration as stop:
            return stop.value

    def _get_stall_cause(self, sent_at: float) -> str | None:
        """Return the outage cause for the statement sent at monotonic time `sent_at`, or `None` if it is running."""
        options: dict[str, Any] = {"password": self.info.password, "connect_timeout": timeouts.STALL_CHECK}
        try:
            with closing(self.connect(self.info.dsn, autocommit=True, **options)) as probe:
                probe.statement_timeout = timeouts.STALL_CHECK
                wait_types = {row[0] for row in probe.execute(_RUNNING_STATEMENTS_SQL, [time.monotonic() - sent_at])}
        except psycopg.OperationalError:
            return OUTAGE_UNRESPONSIVE
        if None in wait_types:
            return None
        if "standby" in wait_types:
            return OUTAGE_REPLICATION_WAIT
        return OUTAGE_LOCK_WAIT if wait_types else OUTAGE_UNRESPONSIVE


def _cancel_and_close(connection: psycopg.Connection[Any]) -> None:
    """Cancel before closing: a backend that waits for a lock misses the disconnect, and would still execute."""
    with closing(connection), suppress(psycopg.Error):
        connection.cancel_safe(timeout=0)  # No timeout: PgBouncer 1.18 crashes if a cancel request is aborted.


def is_socket_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
