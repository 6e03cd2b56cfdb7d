"""The private PostgreSQL cluster, which is used when DATABASE_URL is not set."""

import fcntl
import hashlib
import os
import pwd
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from django.core.management import CommandError

from portal import timeouts
from portal.db.programs import MIN_SERVER_VERSION, find_program, get_program_path
from portal.utils.data_directory import create_private_directory, get_owner_uid, set_file_owner
from portal.utils.process import MALLOC_ENVIRONMENT

CLUSTER_USER = "portal"
CLUSTER_DATABASE_NAME = "postgres"
CLUSTER_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",
    "max_connections": "200",
    "shared_buffers": "256MB",
    "max_wal_size": "4GB",
    "jit": "off",
    # An error's detail, statement and parameters can all quote a withheld amount.
    "log_error_verbosity": "terse",
    "log_min_error_statement": "panic",
}
POLL_INTERVAL_SECONDS = 0.05


def _try_lock(descriptor: int) -> bool:
    """Take an exclusive lock on `descriptor` without blocking. Return whether it was acquired."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _open_descriptor(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Yield a file descriptor for `path`. A newly created file gets mode 0600 and its directory's owner."""
    is_new = bool(flags & os.O_CREAT) and not os.path.lexists(path)
    descriptor = os.open(path, flags | (os.O_NOFOLLOW if is_new else 0), 0o600)
    try:
        if is_new:
            set_file_owner(descriptor, path.parent)
        yield descriptor
    finally:
        os.close(descriptor)


class PrivateCluster:
    """A cluster in `data_directory`, started by the first process that needs it and stopped by the last.

    Liveness is tracked with file locks, since a pid file survives SIGKILL. Every PostgreSQL process inherits an
    exclusive lock on the cluster directory, and every portal process holds a shared lock on `users.lock`. `start.lock`
    serializes starting and stopping.
    """

    def __init__(self, data_directory: Path) -> None:
        self.data_directory = data_directory
        self.cluster_directory = data_directory / "postgres"
        self.log_path = data_directory / "postgres.log"
        # A socket's path is limited to about 100 bytes, so it can't be in the data directory.
        path_hash = hashlib.sha256(bytes(data_directory)).hexdigest()[:16]
        self.socket_directory = Path(f"/tmp/figure-portal-{get_owner_uid(data_directory)}-{path_hash}")
        self.settings = CLUSTER_SETTINGS | {"unix_socket_directories": str(self.socket_directory)}

    @property
    def url(self) -> str:
        host = str(self.socket_directory).replace("/", "%2F")
        return f"postgresql://{CLUSTER_USER}@{host}:{self.settings['port']}/{CLUSTER_DATABASE_NAME}"

    @contextmanager
    def ensure_running(self) -> Iterator[None]:
        """Keep the cluster running during the block. On exit, stop it unless another process is using it."""
        create_private_directory(self.data_directory)
        with _open_descriptor(self.data_directory / "users.lock", os.O_CREAT) as users_lock:
            with self._acquire_start_lock():
                is_only_user = _try_lock(users_lock)
                fcntl.flock(users_lock, fcntl.LOCK_SH)
            try:
                if not is_only_user:
                    self._wait_for_socket()
                self.ensure_started()
                yield
            finally:
                with self._acquire_start_lock():
                    if _try_lock(users_lock):
                        self._stop()
                    fcntl.flock(users_lock, fcntl.LOCK_UN)

    def ensure_started(self) -> None:
        """Initialize and start the cluster if necessary, and wait until it accepts connections.

        Raise `CommandError` if it exits or `timeouts.CLUSTER_START` expires.
        """
        with self._acquire_start_lock():
            if not self.cluster_directory.exists():
                self._initialize()
            if not self.has_socket():
                self._stop()  # If a /tmp cleaner deleted the socket, only a restart recreates it.
            postmaster = None
            deadline = timeouts.Deadline(timeouts.CLUSTER_START)
            while not (self.is_alive() and self._can_connect()):
                if deadline.is_expired or (postmaster and postmaster.poll() is not None):
                    raise CommandError(f"PostgreSQL did not start: {self._read_last_log_line()} (see {self.log_path})")
                postmaster = postmaster or self._start_postmaster()
                time.sleep(POLL_INTERVAL_SECONDS)

    def is_alive(self) -> bool:
        """Return whether any PostgreSQL process holds the lock on the cluster directory."""
        if not self.cluster_directory.exists():
            return False
        with _open_descriptor(self.cluster_directory) as descriptor:
            return not _try_lock(descriptor)

    def is_reachable(self) -> bool:
        return self.is_alive() and self.has_socket()

    def has_socket(self) -> bool:
        return (self.socket_directory / f".s.PGSQL.{self.settings['port']}").exists()

    def _wait_for_socket(self) -> None:
        """Wait for the socket of a cluster that another process is using, or raise `CommandError`.

        That process may have a different /tmp, so the cluster must not be restarted. If the socket was deleted, `serve`
        soon recreates it.
        """
        deadline = timeouts.Deadline(timeouts.CLUSTER_SOCKET)
        while self.is_alive() and not self.has_socket():
            if deadline.is_expired:
                raise CommandError(
                    f"The database is in use, but its socket is not in {self.socket_directory}. "
                    "Run this with the same /tmp and FIGURE_PORTAL_DATA as `serve` has."
                )
            time.sleep(POLL_INTERVAL_SECONDS)

    @contextmanager
    def _acquire_start_lock(self) -> Iterator[None]:
        with _open_descriptor(self.data_directory / "start.lock", os.O_CREAT) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _initialize(self) -> None:
        """Run initdb in a temporary directory and rename it, so that an interrupted run leaves no partial cluster."""
        initdb = find_program("initdb", min_version=MIN_SERVER_VERSION)
        temporary_directory = self.cluster_directory.with_suffix(".new")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        self._create_owned_directory(temporary_directory)
        options = ["--auth=trust", "--data-checksums", "--encoding=UTF8", "--locale=C", f"--username={CLUSTER_USER}"]
        with _open_descriptor(temporary_directory) as descriptor:
            if self._spawn(initdb, temporary_directory, descriptor, options).wait():
                raise CommandError(f"PostgreSQL's initdb failed: {self._read_last_log_line()} (see {self.log_path})")
        temporary_directory.rename(self.cluster_directory)

    def _start_postmaster(self) -> subprocess.Popen[bytes] | None:
        """Start PostgreSQL. Return `None` if processes of an earlier start still hold the directory lock."""
        with _open_descriptor(self.cluster_directory) as descriptor:
            if not _try_lock(descriptor):
                return None
            self._create_owned_directory(self.socket_directory)
            for stale_file in [self.cluster_directory / "postmaster.pid", *self.socket_directory.iterdir()]:
                stale_file.unlink(missing_ok=True)
            options = [f"--{name}={value}" for name, value in self.settings.items()]
            version = (self.cluster_directory / "PG_VERSION").read_text().strip()
            return self._spawn(get_program_path("postgres", version), self.cluster_directory, descriptor, options)

    def _stop(self) -> None:
        """Request a fast shutdown, wait for every PostgreSQL process to exit, and remove the socket directory."""
        if self.is_alive():
            with suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int((self.cluster_directory / "postmaster.pid").read_text().split()[0]), signal.SIGINT)
            with _open_descriptor(self.cluster_directory) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        shutil.rmtree(self.socket_directory, ignore_errors=True)

    def _spawn(self, executable: str, path: Path, descriptor: int, options: list[str]) -> subprocess.Popen[bytes]:
        """Start `executable` on the cluster directory `path`. It inherits `descriptor`, and so any lock on it."""
        identity: dict[str, Any] = {}
        if os.geteuid() == 0:
            user, group = self._get_owner_ids()
            identity = {"user": user, "group": group, "extra_groups": []}
            # PostgreSQL refuses to run as root, and its user may lack access to the parent directories.
            path = Path(f"/proc/self/fd/{descriptor}")
        with _open_descriptor(self.log_path, os.O_CREAT | os.O_WRONLY | os.O_APPEND) as log:
            return subprocess.Popen(
                [executable, "-D", path, *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={"PATH": os.defpath, "LC_ALL": "C"} | MALLOC_ENVIRONMENT,
                pass_fds=[descriptor],
                start_new_session=True,
                **identity,
            )

    def _get_owner_ids(self) -> tuple[int, int]:
        """Return the uid and gid that root runs PostgreSQL as. Under `sudo`, these are the directory owner's."""
        stat_result = (self.cluster_directory if self.cluster_directory.exists() else self.data_directory).stat()
        if stat_result.st_uid:
            return stat_result.st_uid, stat_result.st_gid
        try:
            account = pwd.getpwnam("postgres")
        except KeyError:
            account = pwd.getpwnam("nobody")
        return account.pw_uid, account.pw_gid

    def _create_owned_directory(self, directory: Path) -> None:
        """Create `directory` for PostgreSQL's user. Raise `CommandError` if other users can access an existing one."""
        directory.mkdir(mode=0o700, exist_ok=True)
        owner = self._get_owner_ids()[0] if os.geteuid() == 0 else os.geteuid()
        stat_result = directory.lstat()
        if stat_result.st_uid not in (owner, os.geteuid()) or stat_result.st_mode & 0o077:
            raise CommandError(f"{directory} is accessible to other users. Remove it and start again.")
        os.chown(directory, owner, -1)

    def _can_connect(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=timeouts.DATABASE_CONNECT).close()
        except psycopg.OperationalError:
            return False
        return True

    def _read_last_log_line(self) -> str:
        return self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
