"""Backup and restore of the portal's schema and rows with pg_dump and pg_restore. Backups exclude the key files."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from django.core.management import CommandError
from django.db import connection
from psycopg.conninfo import make_conninfo

from portal.db.programs import find_program, list_program_paths
from portal.db.schema import is_database_empty, migrate_database
from portal.db.sql import load_sql

type BinaryProcess = subprocess.Popen[bytes]

# Properties of the source server, which only a superuser may be able to restore.
RESTORE_EXCLUSIONS = [
    "owner",
    "privileges",
    "comments",
    "security-labels",
    "tablespaces",
    "publications",
    "subscriptions",
]


def create_backup(path: Path) -> None:
    """Dump the database to a new file at `path`. Raise `CommandError` if the file exists or pg_dump fails."""
    if path.exists():
        raise CommandError(f"{path} already exists. Choose another file name.")
    if not path.parent.is_dir():
        raise CommandError(f"{path.parent} is not a directory. Create it, or choose another path.")
    with connection.cursor() as cursor:
        cursor.execute(load_sql("portal", "dump_options"))
        scope_options = [option for (option,) in cursor.fetchall()]
    # Write to a file with mode 0600, and rename it to `path` only when it is complete.
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as directory,
        tempfile.TemporaryFile() as stderr_file,
    ):
        temporary_path = Path(directory, "draft")
        temporary_path.touch(mode=0o600)
        options = ["--format=custom", "--compress=1", f"--file={temporary_path}", *scope_options]
        with _run_client(_find_pg_dump(), options, stderr=stderr_file) as pg_dump:
            _check_exit_codes(stderr_file, pg_dump)
        temporary_path.rename(path)


def restore_backup(path: Path) -> None:
    """Restore the backup at `path` into an empty database, then migrate it. Raise `CommandError` on failure.

    pg_restore's script is piped to psql, so that statements that this server or role cannot run can be made optional.
    The script has its own BEGIN and COMMIT, so a truncated one restores nothing.
    """
    with path.open("rb") as backup, tempfile.TemporaryFile() as stderr_file:
        if not is_database_empty():
            raise CommandError("The database is not empty. Restore into a new data directory or an empty database.")
        pg_restore = _find_pg_restore(path)
        restore_command = [
            pg_restore,
            "--file=-",
            "--single-transaction",
            *(f"--no-{kind}" for kind in RESTORE_EXCLUSIONS),
        ]
        psql = str(Path(pg_restore).with_name("psql"))  # Other versions may lack the script's meta-commands.
        options = ["--no-psqlrc", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=terse", f"--output={os.devnull}"]
        with (
            _run_process(restore_command, stdin=backup, stdout=subprocess.PIPE, stderr=stderr_file) as restore_process,
            _run_client(psql, options, stdin=subprocess.PIPE, stderr=stderr_file) as psql_process,
        ):
            assert restore_process.stdout
            assert psql_process.stdin
            with restore_process.stdout, suppress(BrokenPipeError), psql_process.stdin:
                _copy_restore_script(restore_process.stdout, psql_process.stdin)
            _check_exit_codes(stderr_file, psql_process, restore_process)
    migrate_database()
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")


def _copy_restore_script(script: IO[bytes], target: IO[bytes]) -> None:
    """Copy `script` to `target`, wrapping each optional statement in a block that ignores its errors."""
    for line in script:
        # The schema usually exists. The portal needs no extension, and most require a superuser.
        # A server before version 17 has no transaction_timeout, which newer tools set.
        if line.startswith((b"CREATE SCHEMA ", b"CREATE EXTENSION ", b"SET transaction_timeout ")):
            line = b"DO $optional$ BEGIN %b EXCEPTION WHEN OTHERS THEN NULL; END $optional$;\n" % line.strip()
        target.write(line)
        if line.startswith(b"COPY "):  # Row data follows, which could match the prefixes above.
            break
    shutil.copyfileobj(script, target)


def _get_server_version() -> int:
    return connection.get_database_version()[0]


def _find_pg_dump() -> str:
    version = _get_server_version()
    return find_program("pg_dump", min_version=version, preferred_version=str(version))


def _find_pg_restore(backup_path: Path) -> str:
    """Return the first pg_restore that can read the backup, since an old one cannot read a newer pg_dump's format.

    If none can, return the preferred one, which will report the error.
    """
    paths = list_program_paths("pg_restore", str(_get_server_version()))
    if backup_path.is_file():  # A pipe can be read only once.
        for path in paths:
            if subprocess.run([path, "--list", "--", backup_path], capture_output=True).returncode == 0:
                return path
    return paths[0]


def _run_client(program: str, options: list[str], **streams: Any) -> AbstractContextManager[BinaryProcess]:
    """Run the PostgreSQL client `program` against the portal's database. `streams` are passed to `Popen`."""
    parameters = connection.get_connection_params()
    password = parameters.pop("password", None)
    conninfo = make_conninfo(**{name: value for name, value in parameters.items() if isinstance(value, str)})
    environment = dict(os.environ)
    if password:
        environment["PGPASSWORD"] = password  # Arguments are visible to all users in `ps`.
    return _run_process([program, f"--dbname={conninfo}", "--no-password", *options], env=environment, **streams)


@contextmanager
def _run_process(command: list[str], **options: Any) -> Iterator[BinaryProcess]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()  # It is still running only if this command was interrupted.


def _check_exit_codes(stderr_file: IO[bytes], *processes: BinaryProcess) -> None:
    """Wait for `processes`. If any failed, raise `CommandError` with the first error in `stderr_file`."""
    exit_codes = [process.wait() for process in processes]
    if any(exit_codes):
        stderr_file.seek(0)
        lines = stderr_file.read().decode(errors="replace").splitlines()
        # Report only one line, since later ones can quote a row.
        error_lines = [line for line in lines if re.search(r"\b(error|fatal):", line, re.IGNORECASE)]
        raise CommandError(next(iter(error_lines or lines), "A PostgreSQL client program was terminated."))
