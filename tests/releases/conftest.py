import json
from pathlib import Path

import pytest

from tests.support.processes import SHARED_KEY_SETTINGS, Node

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"


@pytest.fixture(scope="session")
def recorded_release():
    """Return the responses and credentials that were recorded from the format 1 release."""
    return json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())


@pytest.fixture(scope="module")
def upgraded_node(tmp_path_factory, postgres):
    """Yield a node that runs the current code on the format 1 backup. The tests of a module share it."""
    directory = tmp_path_factory.mktemp("upgraded")
    with Node(directory, DATABASE_URL=postgres.create_database(), **SHARED_KEY_SETTINGS) as node:
        node.run_checked("restore", FORMAT_1_DIRECTORY / "portal.dump")
        yield node.start("--workers", 1)
