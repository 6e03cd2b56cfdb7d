"""Shared by the tests that move data between PostgreSQL versions or portal releases."""

import os
from pathlib import Path

import pytest

from tests.support.processes import PROJECT_ROOT

FORMAT_1_BACKUP = PROJECT_ROOT / "tests/releases/format-1/portal.dump"


def build_search_path(version):
    """Return PATH with the programs of PostgreSQL `version` first. Skip the test if they are not installed.

    `.ci/run` installs them in the directory POSTGRES_VERSIONS if micromamba is available.
    """
    bin_directory = Path(os.environ.get("POSTGRES_VERSIONS", "/nonexistent"), str(version), "bin")
    if not bin_directory.exists():
        pytest.skip(f"PostgreSQL {version} is not in POSTGRES_VERSIONS")
    return f"{bin_directory}:{os.environ['PATH']}"
