"""Command startup and shutdown: settings modules, database requirements and signals."""

import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from django.apps import apps

from tests.support.processes import PROJECT_ROOT, SHARED_KEY_SETTINGS, Node, fetch_status_code, wait_until

UNREACHABLE_DATABASE = "postgresql://nobody@127.0.0.1:1/none"


@pytest.mark.parametrize("model", apps.get_models(), ids=lambda model: model._meta.label)
def test_model_is_instantiated_without_a_query(model):
    assert model()._state.adding  # pytest-django blocks the database, since this test does not ask for it.


@pytest.mark.process
@pytest.mark.parametrize("command", ["check", "spectacular"])
def test_command_runs_without_a_database(tmp_path, command):
    result = Node(tmp_path).run(command, DATABASE_URL=UNREACHABLE_DATABASE)
    assert result.returncode == 0
    assert result.stderr == ""


@pytest.mark.process
def test_settings_module_is_respected(tmp_path):
    (tmp_path / "site_settings.py").write_text("from portal.settings import *\nSESSION_COOKIE_AGE = 61")
    result = Node(tmp_path).run("diffsettings", DJANGO_SETTINGS_MODULE="site_settings", PYTHONPATH=str(tmp_path))
    assert "SESSION_COOKIE_AGE = 61" in result.stdout


@pytest.mark.process
@pytest.mark.parametrize(("module", "message"), [("missing", "can't be imported"), ("json", "does not install")])
def test_unusable_settings_module_is_named(tmp_path, module, message):
    result = Node(tmp_path).run("check", DJANGO_SETTINGS_MODULE=module)
    [line] = result.stderr.splitlines()
    assert line.startswith(f"DJANGO_SETTINGS_MODULE={module} {message}")


def test_run_jobs_seals_history_and_stops_on_sigterm(node):
    node.run_checked("create_service", "router")
    assert node.query("SELECT FROM portal_unsealed")
    with subprocess.Popen([*node.program, "run_jobs"], env=node.environment) as process:
        try:
            node.wait_until_sealed()
        finally:
            process.terminate()
    assert process.returncode == 0


def test_serve_stops_on_sighup(node):
    node.start("--workers", 1).process.send_signal(signal.SIGHUP)
    assert node.process.wait(60) == 0


def test_serve_ignores_sighup_under_nohup(node):
    node.program = ["nohup", *node.program]
    node.start("--workers", 1).process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        node.process.wait(2)
    assert fetch_status_code(f"{node.url}/readyz") == 200
    assert len(node.get_pids("web")) == 1


@pytest.mark.process
def test_debug_server_refuses_non_loopback_address(tmp_path):
    node = Node(tmp_path, DJANGO_SETTINGS_MODULE="portal.development_settings")
    result = node.run("serve", "--host", "0.0.0.0", "--port", node.port)
    assert result.returncode == 2
    assert "must be a loopback address" in result.stderr


def test_development_server_reloads_and_shows_tracebacks(tmp_path, postgres):
    for name in ("portal", "registry", "figures", "templates"):
        shutil.copytree(PROJECT_ROOT / name, tmp_path / name)
    program = [sys.executable, shutil.copy(PROJECT_ROOT / "manage.py", tmp_path)]
    settings = {"DJANGO_SETTINGS_MODULE": "portal.development_settings", "DATABASE_URL": postgres.create_database()}
    with Node(tmp_path, program, **settings, **SHARED_KEY_SETTINGS) as node:
        node.start("--reload").wait_until_sealed()
        with (tmp_path / "portal/urls.py").open("a") as urls:
            urls.write('urlpatterns.append(path("broken", lambda request: 1 / 0))\n')
        wait_until(lambda: fetch_status_code(f"{node.url}/broken") == 500)
        assert "ZeroDivisionError" in httpx.get(f"{node.url}/broken").text
