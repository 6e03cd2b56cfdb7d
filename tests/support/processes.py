"""Real processes for tests and benchmarks: the portal's commands, and a PostgreSQL server on TCP."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import httpx
import psycopg

from portal.db.cluster import CLUSTER_USER, PrivateCluster

PROJECT_ROOT = Path(__file__).parents[2]
MANAGE_COMMAND = [sys.executable, str(PROJECT_ROOT / "manage.py")]
SHARED_KEY_SETTINGS = {
    "FIGURE_PORTAL_SECRET_KEY": "s3cr3t-for-tests-" * 4,
    "FIGURE_PORTAL_SEAL_KEY": "seal-key-for-tests",
}


def find_free_port():
    """Return a port in TIME_WAIT: SO_REUSEADDR can bind it, and for a minute the kernel assigns it to no one else."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a true value, and return that value. Fail the test on timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} seconds."
        time.sleep(0.05)
    return result


def fetch_status_code(url):
    """Return the status of a GET request to `url`, or None if the connection fails."""
    with suppress(httpx.TransportError):
        return httpx.get(url, timeout=30, verify=False).status_code


def get_clean_environment():
    """Return the environment without the variables that configure the portal or `make`."""
    excluded_prefixes = ("FIGURE_PORTAL_", "DATABASE_URL", "DJANGO_SETTINGS_MODULE", "MAKE", "MFLAGS")
    return {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}


class PostgresServer:
    """A cluster in `directory` that listens on a free loopback port. Start it with `cluster.ensure_running()`."""

    def __init__(self, directory):
        self.port = find_free_port()
        self.cluster = PrivateCluster(directory)
        self.cluster.settings |= {"listen_addresses": "127.0.0.1", "port": str(self.port)}
        self.database_counter = count()

    def get_url(self, name):
        return f"postgresql://{CLUSTER_USER}@127.0.0.1:{self.port}/{name}"

    def execute(self, statement):
        with psycopg.connect(self.cluster.url, autocommit=True) as connection:
            connection.execute(statement)

    def create_database(self, name=None):
        """Create an empty database, and return its URL."""
        name = name or f"portal_{next(self.database_counter)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def create_migrated_database(self):
        """Create a database from a template that is migrated once, and return its URL."""
        name = f"portal_{next(self.database_counter)}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {self._migrated_template}")
        return self.get_url(name)

    @cached_property
    def _migrated_template(self):
        name = "migrated_template"
        node = Node(self.cluster.data_directory / name, DATABASE_URL=self.create_database(name), **SHARED_KEY_SETTINGS)
        node.run_checked("migrate")
        return name


class Node:
    """Runs the portal's commands as processes, with their data directory and log under `directory`.

    `program` is the command line that precedes the subcommand, and `settings` are environment variables.
    """

    def __init__(self, directory, program=MANAGE_COMMAND, **settings):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.program = directory, program
        self.data_directory = directory / "data"
        self.log_path = directory / "serve.log"
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = (
            get_clean_environment()
            | {"FIGURE_PORTAL_DATA": str(self.data_directory), "FIGURE_PORTAL_URL": self.url}
            | settings
        )
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def run(self, *arguments, input=None, **settings):
        """Run a command with the additional environment variables `settings`, and return the completed process."""
        command = [*self.program, *map(str, arguments)]
        environment = self.environment | settings
        return subprocess.run(command, env=environment, cwd=self.directory, input=input, capture_output=True, text=True)

    def run_checked(self, *arguments):
        """Run a command, assert that it succeeds, and return the last line of its standard output."""
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1]

    def launch(self, *arguments, command="serve"):
        """Start the server in a new process group, without waiting until it is ready."""
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [*self.program, command, "--port", str(self.port), *map(str, arguments)],
                env=self.environment,
                cwd=self.directory,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def wait_until_ready(self):
        wait_until(lambda: self.process.poll() is not None or fetch_status_code(f"{self.url}/readyz") == 200)
        assert self.process.poll() is None, self.read_log()
        return self

    def start(self, *arguments, command="serve"):
        return self.launch(*arguments, command=command).wait_until_ready()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.wait(60)

    def kill(self):
        """Send SIGKILL to the process group of the supervisor and its children. PostgreSQL is in another group."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def read_log(self):
        return self.log_path.read_text()

    def read_log_records(self):
        return [json.loads(line) for line in self.read_log().splitlines() if line.startswith("{")]

    def get_pids(self, role):
        """Return the ids of all the processes that were started with `role`, oldest first, including exited ones."""
        return [
            record["pid"]
            for record in self.read_log_records()
            if record["message"] == "process started" and record["role"] == role
        ]

    def make_api_client(self, key):
        return httpx.Client(base_url=f"{self.url}/api/v1", headers={"Authorization": f"Bearer {key}"}, timeout=120)

    def make_admin_client(self, name, password):
        """Return an httpx client that is signed in to the admin site."""
        client = httpx.Client(base_url=self.url, timeout=600)
        client.get("/admin/login/")
        form = {"username": name, "password": password, "csrfmiddlewaretoken": client.cookies["csrftoken"]}
        assert client.post("/admin/login/", data=form).status_code == 302
        return client

    def get_peak_memory_megabytes(self):
        """Return the highest peak resident set size among the running web workers."""
        statuses = [path.read_text() for pid in self.get_pids("web") for path in Path(f"/proc/{pid}").glob("status")]
        return max(int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) for status in statuses) / 1024

    def connect_database(self):
        return psycopg.connect(
            self.environment.get("DATABASE_URL") or PrivateCluster(self.data_directory).url, autocommit=True
        )

    def query(self, statement):
        with self.connect_database() as connection:
            return connection.execute(statement).fetchall()

    def wait_until_sealed(self):
        """Wait until the seal queue and the index queue are empty. A format 1 database has no index queue."""
        [(index_queue,)] = self.query("SELECT to_regclass('figures_unranked')")
        for queue in filter(None, ["portal_unsealed", index_queue]):
            wait_until(lambda queue=queue: not self.query(f"SELECT FROM {queue} LIMIT 1"), 600)
