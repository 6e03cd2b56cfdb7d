"""Shared fixtures, and the order in which test modules run."""

import os
import shutil
import sys
from contextlib import nullcontext

import pytest
from django.db import connection
from django.test import TransactionTestCase
from hypothesis import HealthCheck, settings
from whitenoise.middleware import WhiteNoiseMiddleware

from portal.db.connections import get_private_cluster
from tests.support.actors import Actors
from tests.support.databases import SharedConnection, TemplateDatabase
from tests.support.gateway import GatewayClient, GatewayServer
from tests.support.processes import PROJECT_ROOT, SHARED_KEY_SETTINGS, Node, PostgresServer

PROCESS_FIXTURES = {"postgres", "own_postgres", "private_node", "demo_node", "chromium", "lint"}
MAX_WORKER_COUNT = 8
# xdist gives each module to one worker. These start first, so that no worker runs alone at the end.
SLOWEST_MODULES = [
    "fault_injection/test_outages.py",
    "fault_injection/test_crashes.py",
    "browser/test_journeys.py",
    "figures/test_pages.py",
    "fault_injection/test_backups.py",
    "browser/test_failures.py",
    "figures/test_filters.py",
    "portal/test_serving.py",
    "browser/test_unfold.py",
    "figures/test_submit.py",
    "browser/test_review.py",
    "browser/test_installing.py",
    "fault_injection/test_feed.py",
    "browser/test_sign_on.py",
    "fault_injection/test_nodes.py",
    "figures/test_history.py",
    "portal/test_every_form.py",
]
NON_DURABLE_SETTINGS = {"fsync": "off", "full_page_writes": "off"}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 150)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Add the `process` mark before `-m` is applied, and sort the modules after pytest-django has sorted the tests."""
    for item in items:
        if PROCESS_FIXTURES.intersection(item.fixturenames):
            item.add_marker("process")
    result = yield
    ranks = {PROJECT_ROOT / "tests" / path: rank for rank, path in enumerate(SLOWEST_MODULES)}
    items.sort(key=lambda item: (ranks.get(item.path, len(ranks)), item.path))
    return result


def pytest_xdist_auto_num_workers():
    """Run one more worker than there are cores, to use the time that tests spend waiting for timeouts."""
    return min(os.process_cpu_count() + 1, MAX_WORKER_COUNT)


@pytest.fixture(scope="session", autouse=True)
def remove_temporary_bytecode(tmp_path_factory):
    """Remove the cached bytecode of the virtual environments that tests create, whose paths are never reused."""
    yield
    if sys.pycache_prefix:
        shutil.rmtree(f"{sys.pycache_prefix}{tmp_path_factory.getbasetemp()}", ignore_errors=True)


@pytest.fixture(scope="session")
def django_db_modify_db_settings(django_db_modify_db_settings_parallel_suffix):
    """Start this worker's cluster, unless DATABASE_URL is set, before pytest-django creates the test database."""
    cluster = get_private_cluster()
    if cluster:
        # Autovacuum would record the tables as empty, since rows are rolled back, and so change the query plans.
        cluster.settings |= NON_DURABLE_SETTINGS | {"autovacuum": "off"}
    with cluster.ensure_running() if cluster else nullcontext():
        yield


@pytest.fixture(scope="session")
def template_database(django_db_setup, django_db_blocker):
    """Copy the migrated test database, and restore it from that copy after each test that commits."""
    with django_db_blocker.unblock():
        template = TemplateDatabase()
    with pytest.MonkeyPatch.context() as patch:
        # Replaces `flush`, whose TRUNCATE the history tables refuse, and which would delete the migrations' rows.
        patch.setattr(TransactionTestCase, "_fixture_teardown", lambda _: template.restore())
        yield template
    with django_db_blocker.unblock():
        template.drop()


@pytest.fixture(autouse=True)
def isolate_database(request):
    """Extend pytest-django's `db` fixture and `django_db` mark to the threads of the gateway."""
    if not ({"db", "transactional_db"} & set(request.fixturenames) or request.node.get_closest_marker("django_db")):
        yield
        return
    template = request.getfixturevalue("template_database")
    request.getfixturevalue("db")
    with SharedConnection().install() if connection.in_atomic_block else nullcontext():
        template.reset_sequences()
        yield


@pytest.fixture(scope="session")
def cache_static_files():
    """Scan the static files once, not for each gateway."""
    files = WhiteNoiseMiddleware().files
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WhiteNoiseMiddleware, "add_files_from_finders", lambda middleware: middleware.files.update(files))
        yield


@pytest.fixture
def server(db, cache_static_files):
    """Run the gateway in this process, on the test database."""
    with GatewayServer() as server:
        yield server


@pytest.fixture
def client(server):
    return GatewayClient()


@pytest.fixture
def actors(server):
    return Actors()


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """Run a PostgreSQL server on TCP, for tests that start the portal as a process."""
    server = PostgresServer(tmp_path_factory.mktemp("postgres"))
    server.cluster.settings |= NON_DURABLE_SETTINGS  # A test that crashes PostgreSQL starts its own cluster.
    with server.cluster.ensure_running():
        yield server


@pytest.fixture
def node(request, tmp_path, postgres):
    """Yield an unstarted node with its own database, which is migrated unless the test is marked `empty_database`."""
    is_empty = request.node.get_closest_marker("empty_database")
    url = postgres.create_database() if is_empty else postgres.create_migrated_database()
    with Node(tmp_path / "node", DATABASE_URL=url, **SHARED_KEY_SETTINGS) as node:
        yield node


@pytest.fixture
def private_node(tmp_path):
    """Yield an unstarted node without DATABASE_URL, in a directory whose path is too long for a Unix socket."""
    with Node(tmp_path / "a long path, with spaces" / ("deep " * 20).strip()) as node:
        yield node


@pytest.fixture(scope="session")
def find_program():
    """Return a function that gives the path of the first installed program among its arguments.

    If none is installed, the function skips the test, or fails it in CI.
    """

    def find(*names):
        paths = [path for name in names if (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"))]
        if not paths:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
        return paths[0]

    return find
