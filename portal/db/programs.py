"""Locates PostgreSQL's programs, of which several versions may be installed."""

import re
import shutil
import subprocess
from glob import glob

from django.core.management import CommandError

MIN_SERVER_VERSION = 15  # The oldest that Django supports.
POSTGRES_BIN_PATTERNS = [
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
]


def list_program_paths(name: str, version: str = "") -> list[str]:
    """Return the installed copies of `name`: those of major `version`, the one on PATH, then the newest first.

    Raise `CommandError` if there are none.
    """
    patterns = [f"{directory}/{name}" for directory in POSTGRES_BIN_PATTERNS]
    installed = sorted((path for pattern in patterns for path in glob(pattern)), reverse=True)  # noqa: PTH207
    preferred = [path for path in installed if version and f"{version}/bin/" in path]
    if paths := list(dict.fromkeys(filter(None, [*preferred, shutil.which(name), *installed]))):
        return paths
    raise CommandError(
        f"PostgreSQL's {name} is not installed. Install it (apt install postgresql, brew install "
        "postgresql@17 or conda install postgresql), or set DATABASE_URL."
    )


def get_program_path(name: str, version: str = "") -> str:
    """Return the first result of `list_program_paths`, which may be of another version."""
    return list_program_paths(name, version)[0]


def find_program(name: str, *, min_version: int, preferred_version: str = "") -> str:
    """Return the path of the first installed copy whose major version is `min_version` or later."""
    for path in list_program_paths(name, preferred_version):
        match = re.search(rb"\) (\d+)", subprocess.run([path, "--version"], capture_output=True).stdout)
        if match and int(match[1]) >= min_version:
            return path
    raise CommandError(f"PostgreSQL's {name} must be version {min_version} or later. Install one, or put it on PATH.")
