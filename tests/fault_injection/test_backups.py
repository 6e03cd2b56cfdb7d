"""Backup and restore with real PostgreSQL clusters, across server versions and roles."""

import subprocess
from contextlib import contextmanager

import psycopg
import pytest

from portal.db.programs import get_program_path
from tests.fault_injection.postgres_versions import FORMAT_1_BACKUP, build_search_path
from tests.support.load import LoadGenerator
from tests.support.processes import SHARED_KEY_SETTINGS, Node, PostgresServer


@contextmanager
def run_postgres_version(version, directory, monkeypatch):
    server = PostgresServer(directory)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", build_search_path(version))
        with server.cluster.ensure_running():
            yield server


def create_managed_database(server):
    """Return the URL of a database like a cloud provider's: an unprivileged owner, plus the provider's objects."""
    url = server.create_database()
    name = url.rpartition("/")[2]
    with psycopg.connect(url, autocommit=True) as superuser:
        superuser.execute(f"""
            CREATE ROLE {name} LOGIN;
            ALTER DATABASE {name} OWNER TO {name};
            CREATE EXTENSION pg_stat_statements;
            CREATE PUBLICATION everything FOR ALL TABLES WITH (publish = 'insert');
            CREATE SCHEMA provider CREATE TABLE secrets (value text);
            CREATE FUNCTION provider.watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
            CREATE EVENT TRIGGER watch ON ddl_command_end EXECUTE FUNCTION provider.watch();
        """)
    return url.replace("//portal@", f"//{name}@")


def assert_backup_round_trip(directory, source_url, target_urls, **settings):
    """Back up `source_url` while it is being served, then restore and verify it in each of `target_urls`."""
    node = Node(directory, DATABASE_URL=source_url, **SHARED_KEY_SETTINGS, **settings)
    digest = node.run_checked("seal")
    with node.start("--workers", 1):
        node.run_checked("backup", "portal.dump")
    for target_url in target_urls:
        node.environment["DATABASE_URL"] = target_url
        node.run_checked("restore", "portal.dump")
        assert "whole" in node.run_checked("verify", "--seal", digest)


@pytest.mark.empty_database
def test_backup_under_load_restores_into_new_cluster_or_database(private_node, node, tmp_path):
    source, backup_path = private_node.start(), tmp_path / "portal.dump"
    key = source.run_checked("create_service", "router")
    with LoadGenerator([source], key).generate_load() as load:
        digest, acknowledged_ids = source.run_checked("seal"), set(load.acknowledged_ids.values())
        source.run_checked("backup", backup_path)
    assert backup_path.stat().st_mode & 0o077 == 0
    assert "not empty" in source.run("restore", backup_path).stderr
    source.stop()

    seal_key = (source.data_directory / "seal.key").read_text().strip()
    node.environment["FIGURE_PORTAL_SEAL_KEY"] = seal_key
    with Node(tmp_path / "new", FIGURE_PORTAL_SEAL_KEY=seal_key) as new_node:
        for target in (new_node, node):
            target.run_checked("restore", backup_path)
            assert "whole" in target.run_checked("verify", "--seal", digest)
            target.start()
            assert acknowledged_ids <= {id for (id,) in target.query("SELECT id::text FROM figures_submission")}
            assert target.make_api_client(key).post("figures", content=b"{}").status_code == 422
            target.wait_until_sealed()
            assert "whole" in target.run_checked("verify")

    with node.connect_database() as database:
        database.execute("SET session_replication_role = replica")
        database.execute("UPDATE figures_submission SET reference = 'x' WHERE id = %s", [acknowledged_ids.pop()])
    verify_result = node.run("verify")
    assert verify_result.returncode == 1
    assert "figures_submission: something was altered" in verify_result.stdout


def test_truncated_backup_restores_nothing(node, tmp_path, postgres):
    backup_path = tmp_path / "portal.dump"
    node.run_checked("create_service", "router")
    node.run_checked("backup", backup_path)
    backup_path.write_bytes(backup_path.read_bytes()[:-200])
    node.environment["DATABASE_URL"] = postgres.create_database()
    result = node.run("restore", backup_path)
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert node.query("SELECT FROM pg_tables WHERE schemaname = 'public'") == []


def test_unprivileged_role_backs_up_and_restores_managed_database(postgres, tmp_path):
    url_without_extension = create_managed_database(postgres)
    with psycopg.connect(postgres.get_url(url_without_extension.rpartition("/")[2])) as superuser:
        superuser.execute("DROP EXTENSION pg_stat_statements")
    assert_backup_round_trip(
        tmp_path, create_managed_database(postgres), [create_managed_database(postgres), url_without_extension]
    )


@pytest.mark.parametrize("version", [15, 18])
def test_backup_by_newest_tools_restores_on_same_or_other_version(version, postgres, tmp_path, monkeypatch):
    with run_postgres_version(version, tmp_path / "postgres", monkeypatch) as server:
        target_urls = [create_managed_database(server), postgres.create_database()]
        assert_backup_round_trip(tmp_path, create_managed_database(server), target_urls, PATH=build_search_path(18))


@pytest.mark.empty_database
def test_failed_restore_is_rolled_back(node):
    with node.connect_database() as database:
        database.execute("CREATE TABLE registry_revision ()")
    result = node.run("restore", FORMAT_1_BACKUP)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert '"registry_revision" already exists' in line
    assert node.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("registry_revision",)]


@pytest.mark.parametrize("upgrade_command", ["migrate", "serve"])
@pytest.mark.empty_database
def test_only_serve_and_migrate_upgrade_outdated_database(node, upgrade_command):
    url = node.environment["DATABASE_URL"]
    subprocess.run([get_program_path("pg_restore"), "--no-owner", "--dbname", url, FORMAT_1_BACKUP], check=True)
    applied_migrations = node.query("TABLE django_migrations")
    for command in (["verify"], ["seal"], ["create_service", "new"]):
        result = node.run(*command)
        assert result.returncode == 2
        assert "older version" in result.stderr
    node.run_checked("backup", "before.dump")
    assert node.query("TABLE django_migrations") == applied_migrations

    if upgrade_command == "serve":
        node.start()
    else:
        node.run_checked("migrate")
    assert "whole" in node.run_checked("verify")
