"""Checks the database's migration state and applies migrations."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from django.core.management import CommandError, call_command
from django.db import connection, connections
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder

from portal.db.sql import AdvisoryLock

MIGRATION_LOCK = AdvisoryLock(1)


def is_database_empty() -> bool:
    """Return whether the portal's tables are absent. Other relations, such as an extension's views, are ignored."""
    return not MigrationRecorder(connection).has_table()


def require_initialized_database() -> None:
    """Raise `CommandError` if the database is empty, so that a mistyped setting is not backed up or verified."""
    if is_database_empty():
        raise CommandError("The database is empty. Check FIGURE_PORTAL_DATA or DATABASE_URL.")


@contextmanager
def lock_migrations() -> Iterator[None]:
    """Hold `MIGRATION_LOCK` during the block, on a second connection so that each migration commits separately."""
    with closing(connections.create_connection("default")) as lock_connection:
        lock_connection.set_autocommit(False)
        MIGRATION_LOCK.acquire(lock_connection)
        yield


def migrate_database(*, upgrade: bool = True) -> None:
    """Apply pending migrations under `MIGRATION_LOCK`.

    If `upgrade` is false, migrate only an empty database, and raise `CommandError` for an outdated one, which an older
    release may still be serving.
    """
    with lock_migrations():
        executor = MigrationExecutor(connection)
        if not executor.migration_plan(executor.loader.graph.leaf_nodes()):
            return
        if not (upgrade or is_database_empty()):
            raise CommandError(
                "The database schema is from an older version of the portal. Use that version, "
                "or take a backup and upgrade the database with `serve` or `migrate`."
            )
        call_command("migrate", verbosity=0, skip_checks=True)
