"""Helpers that start the database and manage the current thread's connection."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import cast

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction

from portal.db.cluster import PrivateCluster
lazy from portal.db.backend.base import DatabaseWrapper


@contextmanager
def use_repeatable_read() -> Iterator[None]:
    """Run the block in a read-only REPEATABLE READ transaction. A nested block keeps the outer isolation level."""
    is_outermost = not connection.in_atomic_block
    with transaction.atomic():
        if is_outermost:
            connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        yield


def get_connection() -> DatabaseWrapper:
    """Return the current thread's connection."""
    return cast("DatabaseWrapper", connections[DEFAULT_DB_ALIAS])


def prepare_connection(*, statement_timeout: float = math.inf) -> None:
    """Close this thread's connection if it is dead or read-only, and enable stall monitoring.

    Call this before each request or job. `statement_timeout` is the maximum seconds for a statement that is making
    progress. Management commands do not call it, so their statements wait indefinitely.
    """
    get_connection().prepare_connection(statement_timeout)


def get_private_cluster() -> PrivateCluster | None:
    """Return the private cluster, or `None` if DATABASE_URL is set."""
    return PrivateCluster(settings.DATA_DIRECTORY) if settings.PRIVATE_DATABASE else None


@contextmanager
def ensure_database_running() -> Iterator[None]:
    """Keep the private cluster, if used, running during the block. Close this thread's connection on exit."""
    cluster = get_private_cluster()
    with cluster.ensure_running() if cluster else nullcontext(), closing(connection):
        yield
