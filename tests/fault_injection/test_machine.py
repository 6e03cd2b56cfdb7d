"""Interference on the host: commands run as root, and deleted temporary or data directories."""

import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from portal.db.cluster import PrivateCluster
from tests.support.processes import PROJECT_ROOT, Node
from tests.support.raw_http import VALID_FIGURE_BODY
from tests.support.servers import get_postmaster_pid

# The interpreter may be readable only by root, so the script drops privileges after its imports.
RUN_CLUSTER_SCRIPT = """
import os, pathlib, sys
from portal.db.cluster import PrivateCluster
os.setgid(int(sys.argv[3])), os.setuid(int(sys.argv[2]))
with PrivateCluster(pathlib.Path(sys.argv[1])).ensure_running():
    print("running", flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.process
def test_root_uses_private_database_of_other_user_and_preserves_ownership(tmp_path):
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as directory_name:
        data_directory = Path(directory_name)
        os.chown(data_directory, user.pw_uid, user.pw_gid)
        root_node = Node(tmp_path, FIGURE_PORTAL_DATA=directory_name)
        root_node.run_checked("seal")
        assert {path.stat().st_uid for path in data_directory.rglob("*")} == {user.pw_uid}

        command = [sys.executable, "-c", RUN_CLUSTER_SCRIPT, directory_name, str(user.pw_uid), str(user.pw_gid)]
        with subprocess.Popen(
            command, cwd=PROJECT_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as owner_process:
            assert owner_process.stdout.readline() == b"running\n"
            postmaster_pid = get_postmaster_pid(PrivateCluster(data_directory))
            root_node.run_checked("backup", "portal.dump")
            assert get_postmaster_pid(PrivateCluster(data_directory)) == postmaster_pid
        assert not PrivateCluster(data_directory).is_alive()


def test_deleted_directories_break_neither_requests_nor_metrics(node, tmp_path):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    node.environment["TMPDIR"] = str(temporary_directory)
    node.start("--workers", 1)
    service_client = node.make_api_client(node.run_checked("create_service", "router"))
    auditor_client = node.make_api_client(node.run_checked("create_user", "a", "--role", "auditor", "--token"))

    shutil.rmtree(temporary_directory)
    assert service_client.post("figures", content=VALID_FIGURE_BODY).status_code == 201
    assert 'outcome="accepted",service="router"} 1.0' in auditor_client.get(f"{node.url}/metrics").text

    shutil.rmtree(node.data_directory)
    assert service_client.post("figures", content=b"{}").status_code == 422
    assert auditor_client.get(f"{node.url}/metrics").status_code == 200


@pytest.mark.empty_database
def test_node_with_database_url_and_keys_needs_no_data_directory(node):
    node.environment["FIGURE_PORTAL_DATA"] = "/dev/null/data"
    service_client = node.start("--workers", 1).make_api_client(node.run_checked("create_service", "router"))
    assert service_client.post("figures", content=VALID_FIGURE_BODY).status_code == 201
