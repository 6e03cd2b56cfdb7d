"""Django does not support PostgreSQL 14, but a portal that runs on it must be able to move its data."""

import subprocess

import pytest

from portal.db import cluster
from portal.db.cluster import PrivateCluster
from portal.db.programs import find_program
from tests.fault_injection.postgres_versions import FORMAT_1_BACKUP, build_search_path
from tests.support.processes import SHARED_KEY_SETTINGS, Node

pytestmark = pytest.mark.process


@pytest.fixture
def node_on_14(tmp_path, monkeypatch):
    """A node whose private cluster is PostgreSQL 14 and holds a released database."""
    with Node(tmp_path, PATH=build_search_path(14), **SHARED_KEY_SETTINGS) as node:
        with monkeypatch.context() as patch:
            patch.setenv("PATH", build_search_path(14))
            patch.setattr(cluster, "MIN_SERVER_VERSION", 14)
            old_cluster = PrivateCluster(node.data_directory)
            with old_cluster.ensure_running():
                pg_restore = find_program("pg_restore", min_version=15)
                subprocess.run([pg_restore, "--no-owner", "--dbname", old_cluster.url, FORMAT_1_BACKUP], check=True)
        yield node


@pytest.mark.parametrize("command", ["serve", "migrate", "verify"])
def test_command_prints_server_upgrade_steps(node_on_14, command):
    result = node_on_14.run(command, *(["--port", node_on_14.port] if command == "serve" else []))
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.startswith("The database is PostgreSQL 14, and the portal needs 15 or later.")
    assert f"Rename the directory {node_on_14.data_directory / 'postgres'}" in line


def test_server_upgrade_steps_move_private_cluster(node_on_14):
    node_on_14.run_checked("backup", "portal.dump")
    (node_on_14.data_directory / "postgres").rename(node_on_14.data_directory / "postgres-14")
    node_on_14.run_checked("restore", "portal.dump")  # PostgreSQL 14 is still first on PATH.
    assert int((node_on_14.data_directory / "postgres/PG_VERSION").read_text()) >= 15
    assert "whole" in node_on_14.run_checked("verify")
