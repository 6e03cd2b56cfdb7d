"""The `/healthz` and `/readyz` probes.

Load balancers request them by IP address over plain HTTP, so the gateway serves them before its security checks.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from django.db import DatabaseError, connection, transaction

from portal import timeouts
from portal.db.connections import prepare_connection
from portal.db.outages import OUTAGE_OTHER, OUTAGE_UNRESPONSIVE, get_outage_cause
from portal.db.sql import load_sql
from portal.http.messages import RawRequest, RawResponse
from portal.http.problems import CONNECTION_ERRORS, build_database_unavailable_error

logger = logging.getLogger(__name__)

HEALTHY_RESPONSE = RawResponse(200, b'{"status": "ok"}')

type ReadinessCheck = Callable[[], None]

_CAN_WRITE_SQL = load_sql("portal", "can_write")
_readiness_checks: list[ReadinessCheck] = []


def register_readiness_check(check: ReadinessCheck) -> ReadinessCheck:
    """Register a check that `/readyz` runs in a committed transaction. A `DatabaseError` from it means not ready."""
    _readiness_checks.append(check)
    return check


class HealthProbes:
    def __init__(self) -> None:
        self.handlers_by_path = {"/healthz": self.check_liveness, "/readyz": self.check_readiness}
        self._executor = ThreadPoolExecutor(1, "readyz")
        self._current_check: asyncio.Future[str | None] | None = None

    async def check_liveness(self, request: RawRequest) -> RawResponse:
        return HEALTHY_RESPONSE

    async def check_readiness(self, request: RawRequest) -> RawResponse:
        """Return 200 if the database accepts writes, else 503. Concurrent probes share one check, so none queues."""
        if self._current_check is None or self._current_check.done():
            self._current_check = asyncio.get_running_loop().run_in_executor(self._executor, _run_readiness_checks)
        done, _ = await asyncio.wait([self._current_check], timeout=timeouts.READINESS)
        cause = done.pop().result() if done else OUTAGE_UNRESPONSIVE
        return build_database_unavailable_error(cause).to_response(request.id) if cause else HEALTHY_RESPONSE


def _run_readiness_checks() -> str | None:
    """Return the outage cause if a check fails, else `None`."""
    try:
        prepare_connection(statement_timeout=timeouts.READINESS_STATEMENT)
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(_CAN_WRITE_SQL)
            for check in _readiness_checks:
                check()
    except CONNECTION_ERRORS as error:
        return get_outage_cause(error)
    except DatabaseError:
        logger.exception("readiness check failed")
        return OUTAGE_OTHER
    return None
