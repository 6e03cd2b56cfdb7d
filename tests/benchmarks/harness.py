"""Runs the portal and both peers on one PostgreSQL server, and measures them under load from wrk."""

import json
import random
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psycopg

from tests.benchmarks.traffic import generate_bodies
from tests.support.processes import (
    MANAGE_COMMAND,
    Node,
    PostgresServer,
    fetch_status_code,
    find_free_port,
    get_clean_environment,
    wait_until,
)
from tests.support.receivers import WebhookReceiver

BENCHMARKS_DIRECTORY = Path(__file__).parent
BATCH_SIZE = 500
MAX_LAG_SECONDS = 3


@dataclass
class Target:
    """A server to send load to. `node` is None for a peer."""

    urls: list[str]  # One for each of the two wrk processes.
    key: str
    node: Node | None = None


class Portal(Target):
    """Starts `node` with four services, and one person who is an auditor, a maintainer and an admin."""

    def __init__(self, node):
        key = node.run_checked("create_service", "router")
        super().__init__([node.url] * 2, key, node)
        self.keys = [key, *(node.run_checked("create_service", f"service-{number}") for number in range(3))]
        roles = ["--role", "auditor", "maintainer", "admin", "--token"]
        self.password, token = node.run("create_user", "reader", *roles).stdout.splitlines()[-2:]
        start_time = time.perf_counter()
        node.start()
        self.seconds_to_ready = time.perf_counter() - start_time
        self.api_client = node.make_api_client(token)
        self.admin_client = node.make_admin_client("reader", self.password)

    def count_submissions(self):
        return sum(self.api_client.get("summary").json()["totals"].values())

    def fill(self, submission_count, **settings):
        """Grow the history to `submission_count`, using the `fill` script of the release that the node runs."""
        count_per_process = (submission_count - self.count_submissions()) // 2
        command = [self.node.program[0], "-m", "tests.benchmarks.fill", str(count_per_process), *self.keys]
        environment = self.node.environment | {"DJANGO_SETTINGS_MODULE": "portal.settings"} | settings
        checkout = Path(self.node.program[1]).parent
        processes = [subprocess.Popen(command, env=environment, cwd=checkout) for _ in range(2)]
        assert [process.wait() for process in processes] == [0, 0]
        self.finish_maintenance()

    def finish_maintenance(self):
        """Wait for sealing and indexing, then vacuum and checkpoint, as PostgreSQL would have done over 30 days."""
        self.node.wait_until_sealed()
        with self.node.connect_database() as database:
            database.execute("VACUUM ANALYZE")
            database.execute("CHECKPOINT")

    def add_service(self, name):
        """Create a service through the admin site, which is faster than a command, and return its API key."""
        form = {"name": name, "is_active": "on", "csrfmiddlewaretoken": self.admin_client.cookies["csrftoken"]}
        page = self.admin_client.post("/admin/portal/service/add/", data=form, follow_redirects=True)
        return re.search(r'id="secret">(.*?)<', page.text)[1]

    def publish(self, **entries):
        change_id = self.propose(**entries)
        self.api_client.post(f"changes/{change_id}/approve", json={"version": 1, "rejects": 10**9}).raise_for_status()

    def propose(self, **entries):
        """Propose `entries`, keyed by registry, and return the change's id."""
        proposal = {"revision": self.api_client.get("registry").json()["revision"], "reason": "A benchmark.", **entries}
        return self.api_client.post("changes", json=proposal).raise_for_status().json()["id"]


class Harness(ExitStack):
    """Owns the PostgreSQL server, the webhook receiver and the peers, and stops them on exit."""

    def __init__(self, directory, run_seconds, round_count):
        super().__init__()
        self.directory, self.run_seconds, self.round_count = directory, run_seconds, round_count
        self.postgres = PostgresServer(directory / "postgres")
        self.enter_context(self.postgres.cluster.ensure_running())
        self.postgres.execute("CREATE ROLE postgres SUPERUSER LOGIN")
        self.receiver = self.enter_context(WebhookReceiver())
        self.singles_path = self.write_lines("singles", generate_bodies(20_000))
        self.batches_path = self.write_lines("batches", generate_bodies(60, BATCH_SIZE))

    def write_lines(self, name, lines):
        """Write `lines` to the temporary file `name`, and return its path."""
        path = self.directory / name
        path.write_text("\n".join(lines))
        return path

    @contextmanager
    def run_portal(self, program=MANAGE_COMMAND):
        """Yield a running portal on a new database. Only the current release gets a webhook subscription."""
        url = self.postgres.create_database()
        name = url.rpartition("/")[2]
        with Node(self.directory / name, program, DATABASE_URL=url) as node:
            if program == MANAGE_COMMAND:
                node.run_checked("subscribe", self.receiver.url)
            yield Portal(node)
        self.postgres.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def start_peer(self, name):
        """Create the tables of the peer `name`, "fast" or "stock", start it, and return its `Target`."""
        self.postgres.create_database(name)
        options = {
            "cwd": BENCHMARKS_DIRECTORY / "peers",
            "env": get_clean_environment() | {"PEER_PG_PORT": str(self.postgres.port)},
        }
        subprocess.run([sys.executable, f"{name}.py"], check=True, **options)
        # Run two servers with half the load each. Two workers of one server would split so few connections unevenly.
        urls = []
        for port in (find_free_port(), find_free_port()):
            command = {
                "fast": f"uvicorn --no-access-log --port {port} fast:app",
                "stock": f"gunicorn -w 2 -b 127.0.0.1:{port} stock:app",
            }[name]
            process = subprocess.Popen([sys.executable, "-m", *command.split()], stderr=subprocess.DEVNULL, **options)
            self.callback(process.wait)
            self.callback(process.terminate)
            urls.append(f"http://127.0.0.1:{port}")
            wait_until(lambda: fetch_status_code(urls[-1]))
        return Target(urls, "benchkey")

    def send_singles(self, target, bodies_path=None, **options):
        """Send single figures over 16 connections, and check that about 10% are rejected. See `_run_wrk`."""
        result = self._run_wrk(target, "figures", 16, bodies_path or self.singles_path, **options)
        assert 0.05 < result["error_responses"] / result["requests"] < 0.15, result
        return result

    def send_batches(self, target, bodies_path=None, **options):
        """Send batches over 4 connections. The result is that of `_run_wrk`, with `rate` in figures per second."""
        result = self._run_wrk(target, "figures/batch", 4, bodies_path or self.batches_path, **options)
        assert not result["error_responses"], result
        return result | {"rate": result["rate"] * BATCH_SIZE}

    def _run_wrk(self, target, path, connection_count, bodies_path, is_idempotent=False, seconds=None):
        """Run wrk against each URL of `target`, and wait until the server is idle.

        With `is_idempotent`, each request has an Idempotency-Key. Return `rate` in requests per second, `p99_ms`, and
        the counts `requests` and `error_responses`.
        """
        options = f"-t1 -c{connection_count // 2} -d{seconds or self.run_seconds} --timeout 60 -s".split()
        generators = []
        for url in target.urls:
            run_id = random.randrange(2**28, 2**31)
            arguments = [bodies_path, target.key, str(run_id), "retryable" if is_idempotent else ""]
            command = ["wrk", *options, BENCHMARKS_DIRECTORY / "load.lua", f"{url}/api/v1/{path}", "--", *arguments]
            generators.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        if target.node:
            _watch_background_work(target.node, generators)
        results = [json.loads(generator.communicate()[0].splitlines()[-1]) for generator in generators]
        assert not any(result["socket_errors"] for result in results), results
        wait_until(self._are_peers_idle, 120)
        return {
            "rate": sum(result["requests"] / result["seconds"] for result in results),
            "requests": sum(result["requests"] for result in results),
            "error_responses": sum(result["error_responses"] for result in results),
            "p99_ms": max(result["p99_ms"] for result in results),
        }

    def _are_peers_idle(self):
        """Return whether every connection of the `postgres` role, which the peers use, is idle."""
        with psycopg.connect(self.postgres.cluster.url) as connection:
            query = "SELECT FROM pg_stat_activity WHERE usename = 'postgres' AND state <> 'idle'"
            return not connection.execute(query).fetchall()

    def measure_medians(self, runs, metric="rate", round_count=None):
        """Call each function in the dict `runs` once per round, and return the median of its `metric`, by name."""
        results = {name: [] for name in runs}
        for _ in range(round_count or self.round_count):
            for name, run in runs.items():
                results[name].append(run()[metric])
        return {name: median(values) for name, values in results.items()}


def _watch_background_work(node, generators):
    """Fail if sealing lags while `generators` run, since deferred work would inflate the measured rate.

    Then wait for sealing and indexing to finish, so that they take no CPU time from the next run.
    """
    lag_query = "SELECT coalesce(extract(epoch FROM clock_timestamp() - min(queued_at)), 0) FROM portal_unsealed"
    with node.connect_database() as database:
        while any(generator.poll() is None for generator in generators):
            [(seconds,)] = database.execute(lag_query)
            assert seconds <= MAX_LAG_SECONDS, f"Sealing fell {seconds:.1f} s behind."
            time.sleep(0.25)
    seconds = measure_seconds(node.wait_until_sealed)
    assert seconds <= MAX_LAG_SECONDS, f"Background work continued for {seconds:.1f} s after the run."


def measure_seconds(function):
    """Call `function`, and return the elapsed time in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
