"""Classifies and logs database outages. Each `OUTAGE_*` cause is a message for clients, which the manual quotes."""

import logging
import math
import time

import psycopg
from psycopg import errors

logger = logging.getLogger(__name__)

OUTAGE_UNREACHABLE = "The database can't be reached."
OUTAGE_UNRESPONSIVE = "The database does not answer."
OUTAGE_LOCK_WAIT = "The database is held up by a lock."
OUTAGE_REPLICATION_WAIT = "The database is waiting for its synchronous standby."
OUTAGE_READ_ONLY = "The database is read-only."
OUTAGE_DISK_FULL = "The database's disk is full."
OUTAGE_OTHER = "The database can't do this now."

OUTAGE_LOG_INTERVAL_SECONDS = 10
# These SQLSTATE classes describe the server's state. Messages of other classes can quote a row.
_LOGGABLE_SQLSTATE_CLASSES = ("08", "25", "53", "57", "58")

_logged_at_by_cause: dict[str, float] = {}
_last_stall = (-math.inf, "")  # The monotonic time and the cause.


class StatementStalledError(psycopg.OperationalError):
    """The client stopped waiting for a statement. The message is an `OUTAGE_*` cause."""


def get_outage_cause(error: BaseException | None) -> str:
    """Return the `OUTAGE_*` cause of a psycopg error, or of a Django error that wraps one."""
    match error and (error.__cause__ or error):
        case StatementStalledError() as stall_error:
            return str(stall_error)
        case errors.ConnectionTimeout():
            return OUTAGE_UNRESPONSIVE
        case errors.LockNotAvailable():
            return OUTAGE_LOCK_WAIT
        case errors.ReadOnlySqlTransaction():
            return OUTAGE_READ_ONLY
        case errors.DiskFull():
            return OUTAGE_DISK_FULL
        case psycopg.Error(sqlstate=str(state)) if not state.startswith(("08", "57P")):
            return OUTAGE_OTHER
    return OUTAGE_UNREACHABLE


def record_outage(error: psycopg.Error) -> None:
    """Record `error` for `get_stall_cause_since`, and log each cause at most once per logging interval."""
    global _last_stall
    now, cause = time.monotonic(), get_outage_cause(error)
    if isinstance(error, StatementStalledError | errors.ConnectionTimeout):
        _last_stall = now, cause
    if now - _logged_at_by_cause.get(cause, -math.inf) > OUTAGE_LOG_INTERVAL_SECONDS:
        _logged_at_by_cause[cause] = now
        is_loggable = error.sqlstate is None or error.sqlstate.startswith(_LOGGABLE_SQLSTATE_CLASSES)
        message = (error.diag.message_primary or str(error)) if is_loggable else type(error).__name__
        logger.error("database unavailable", extra={"cause": cause, "sqlstate": error.sqlstate, "error": message})


def get_stall_cause_since(since: float) -> str | None:
    """Return the cause of this process's last stall if it was after the monotonic time `since`, else `None`."""
    stalled_at, cause = _last_stall
    return cause if stalled_at > since else None
