"""The data directory, which contains a node's private cluster, its two key files and its runtime files."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs
from django.core.exceptions import ImproperlyConfigured


def get_default_data_directory() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/figure-portal")
    return platformdirs.user_data_path("figure-portal")


def create_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def get_owner_uid(directory: Path) -> int:
    """Return the uid of the owner of `directory`, or the effective uid if it is missing or inaccessible."""
    try:
        return directory.stat().st_uid
    except OSError:
        return os.geteuid()


def set_file_owner(descriptor: int, directory: Path) -> None:
    """When running as root, give the open file to the owner of `directory`, so that `sudo` does not lock them out."""
    if os.geteuid() == 0:
        os.fchown(descriptor, get_owner_uid(directory), -1)


@contextmanager
def create_runtime_directory(directory: Path, name: str) -> Iterator[Path]:
    """Yield the empty directory `run-<name>` in `directory`, and remove it on exit.

    The system's temporary directory is only a fallback, because cleaners delete files from it.
    """
    path = directory / f"run-{name}"
    shutil.rmtree(path, ignore_errors=True)  # Left behind if the previous process was killed.
    try:
        create_private_directory(directory)
        create_private_directory(path)
    except OSError:  # With DATABASE_URL and both keys set, a node need not have a writable data directory.
        path = Path(tempfile.mkdtemp(prefix="figure-portal-run-"))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@cache
def load_or_create_key(path: Path) -> str:
    """Return the key in the file `path`, generating it on first use. Raise `ImproperlyConfigured` if it is empty."""
    if not path.exists():
        create_private_directory(path.parent)
        # `os.link` is atomic and never overwrites, so processes that start concurrently get the same key.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            print(secrets.token_urlsafe(48), file=temporary_file, flush=True)
            set_file_owner(temporary_file.fileno(), path.parent)
            os.fsync(temporary_file.fileno())
            os.link(temporary_file.name, path)
    if key := path.read_text().strip():
        return key
    raise ImproperlyConfigured(f"{path} is empty. Restore the key from a backup.")
