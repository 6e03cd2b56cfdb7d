"""The feed and the order of history, with several nodes on one database."""

import re
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from itertools import cycle
from threading import Event

import httpx

from portal.utils import exactjson
from tests.factories import make_figure
from tests.support.load import LoadGenerator
from tests.support.processes import MANAGE_COMMAND, PROJECT_ROOT, SHARED_KEY_SETTINGS, Node


def make_second_node(node, program=MANAGE_COMMAND, **settings):
    """Return another node that shares the database and keys of `node`."""
    settings |= SHARED_KEY_SETTINGS | {"DATABASE_URL": node.environment["DATABASE_URL"]}
    return Node(node.directory / "second", program, **settings)


def test_feed_consumer_gets_each_entry_once_while_node_is_killed(node):
    reader_key = node.run_checked("create_user", "follower", "--role", "auditor", "--token")
    entries, writes_finished = [], Event()

    def consume_feed(clients):
        query = {"limit": 70}
        for client in cycle(clients):
            is_final_poll = writes_finished.is_set()
            with suppress(httpx.TransportError):
                page = client.get("feed", params=query).raise_for_status().json()
                entries.extend(page["results"])
                query["after"] = page["cursor"]
                if is_final_poll and not page["more"]:
                    return

    with make_second_node(node) as second_node, ThreadPoolExecutor(1) as pool:
        nodes = [node.start("--workers", 1), second_node.start("--workers", 1)]
        consumer = pool.submit(consume_feed, [server.make_api_client(reader_key) for server in nodes])
        try:
            with LoadGenerator(nodes, node.run_checked("create_service", "router")).generate_load() as load:
                second_node.kill()
                load.wait_for_progress()
                second_node.start("--workers", 1)
            node.wait_until_sealed()
        finally:
            writes_finished.set()
        consumer.result()
    assert [entry["index"] for entry in entries] == list(range(len(entries)))
    decision_ids = [entry["data"]["id"] for entry in entries if entry["type"] == "decision"]
    assert sorted(decision_ids) == sorted(load.acknowledged_ids.values())


def test_documented_feed_loader_fills_table_and_resumes(node):
    [example] = re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / "docs/feed.md").read_text(), re.DOTALL)
    client = node.start("--workers", 1).make_api_client(node.run_checked("create_service", "router"))
    key = node.run_checked("create_user", "warehouse", "--role", "reader", "--token")

    def run_loader():
        node.wait_until_sealed()
        environment = node.environment | {"FIGURE_PORTAL_KEY": key}
        subprocess.run([sys.executable, "-c", example], env=environment, cwd=node.directory, check=True)
        with closing(sqlite3.connect(node.directory / "figures.db")) as database:
            return database.execute("SELECT usd, retracted FROM decision ORDER BY id").fetchall()

    first = client.post("figures", content=exactjson.encode(make_figure(usd="0.1234567890123456789"))).json()
    assert run_loader() == [("0.1234567890123456789", 0)]
    client.post("retractions", json={"ids": [first["id"]], "reason": "A test."})
    client.post("figures", content=b"{}")
    assert run_loader() == [("0.1234567890123456789", 1), (None, 0)]


def test_node_clock_skew_affects_neither_order_nor_authentication(node, find_program):
    key = node.start("--workers", 1).run_checked("create_service", "router")
    skewed_program = [find_program("faketime"), "-f", "+1d", *MANAGE_COMMAND]
    with make_second_node(node, skewed_program) as second_node:
        try:
            rejected = second_node.start("--workers", 1).make_api_client(key).post("figures", json={"reference": "r"})
        finally:
            second_node.kill()  # faketime does not forward signals.
    node_time = datetime.strptime(rejected.headers["Date"], "%a, %d %b %Y %H:%M:%S %Z").replace(tzinfo=UTC)
    assert node_time > datetime.now(UTC) + timedelta(hours=23)
    assert datetime.fromisoformat(rejected.json()["received_at"]) < datetime.now(UTC)

    client = node.make_api_client(key)
    assert client.post("figures", content=exactjson.encode(make_figure(reference="r"))).status_code == 201
    assert client.get(f"submissions/{rejected.json()['id']}").json()["standing"] == "superseded"
