"""Benchmarks of intake: throughput, the command line tools and peak memory."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from portal.db.programs import get_program_path
from tests.benchmarks.harness import BATCH_SIZE, measure_seconds
from tests.benchmarks.traffic import REFERENCE_PLACEHOLDER, generate_bodies, reuse_references


def compare_with_peers(harness):
    """Compare the intake rate with FastAPI, stock DRF and plain PostgreSQL inserts."""
    fast, stock = harness.start_peer("fast"), harness.start_peer("stock")
    for title, send in (("single figures", harness.send_singles), ("batches of 500", harness.send_batches)):
        with harness.run_portal() as portal:
            runs = {"portal": partial(send, portal), "fast": partial(send, fast)}
            for warm_up in runs.values():
                warm_up(seconds=2)
            rates = harness.measure_medians(runs, round_count=2 * harness.round_count + 1)
            # Measured afterwards, so that these rows don't enlarge the portal's tables during the comparison.
            key_runs = {"without": runs["portal"], "with": partial(send, portal, is_idempotent=True)}
            key_rates = harness.measure_medians(key_runs)
            # The stock peer runs once, last, and longer for batches, since one batch can take it ten seconds.
            is_batch = send == harness.send_batches
            rates["stock"] = send(stock, seconds=20 if is_batch else harness.run_seconds)["rate"]
            insert_rate = _measure_insert_rate(harness, portal, row_count=BATCH_SIZE if is_batch else 1)
        portal_rate = rates["portal"]
        yield title, f"{portal_rate:,.0f}/s"
        yield "  to the FastAPI peer", f"{portal_rate / rates['fast']:.2f}x ({rates['fast']:,.0f}/s)"
        yield "  to the stock DRF peer", f"{portal_rate / rates['stock']:.0f}x ({rates['stock']:,.0f}/s)"
        yield "  with idempotency keys", f"{key_rates['with'] / key_rates['without']:.0%}"
        yield "  to PostgreSQL alone", f"{portal_rate / insert_rate:.0%} ({insert_rate:,.0f}/s)"


def _measure_insert_rate(harness, portal, row_count):
    """Return the rows per second that pgbench inserts into a copy of the submissions table without triggers.

    Each transaction inserts `row_count` rows, as one request would.
    """
    with portal.node.connect_database() as database:
        database.execute("CREATE TABLE alone (LIKE figures_submission INCLUDING ALL)")
        database.execute(f"CREATE TABLE sample AS SELECT * FROM figures_submission LIMIT {row_count}")
        database.execute("CREATE SEQUENCE ids CACHE 1000")
    script = harness.write_lines(
        "alone.sql",
        [
            "INSERT INTO alone",
            "(id, received_at, service_id, revision_id, profile_id, reference, payload, packed_decision)",
            "SELECT lpad(to_hex(nextval('ids')), 32, '0')::uuid, now(), service_id, revision_id, profile_id,",
            "random()::text, payload, packed_decision FROM sample",
        ],
    )
    options = f"-n -M prepared -c {16 if row_count == 1 else 4} -T {harness.run_seconds} -f".split()
    command = [get_program_path("pgbench"), *options, script, portal.node.environment["DATABASE_URL"]]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(re.search(r"tps = ([\d.]+)", output)[1]) * row_count


def measure_costly_traffic(harness):
    """Compare plain batches with rejections, guards, corrections and large registries."""
    guards = [f"guard-{number}" for number in range(16)]
    rejected_path = harness.write_lines("rejected", generate_bodies(60, BATCH_SIZE, rejection_rate=1))
    guarded_path = harness.write_lines("guarded", generate_bodies(20, BATCH_SIZE, guards=guards))
    corrections_path = harness.write_lines("resent", reuse_references(generate_bodies(60, BATCH_SIZE), 1000))
    with harness.run_portal() as portal, harness.run_portal() as large_portal:
        portal.publish(guards=[{"id": name} for name in guards])
        large_portal.publish(
            methods=[{"id": f"method-{number}-v1", "answers": "dollars"} for number in range(500)],
            labels=[{"id": f"label_{number}"} for number in range(473)],
        )
        rates = harness.measure_medians(
            {
                "plain": partial(harness.send_batches, portal),
                "batches that are all rejected": partial(harness.send_batches, portal, rejected_path),
                "batches with 16 guards per figure": partial(harness.send_batches, portal, guarded_path),
                "batches that correct 1,000 claims": partial(harness.send_batches, portal, corrections_path),
                "batches under 1,000 entries": partial(harness.send_batches, large_portal),
            }
        )
        plain_rate = rates.pop("plain")
        for title, rate in rates.items():
            yield title, f"{rate / plain_rate:.0%} of plain ({rate:,.0f}/s)"
        paths = [
            "",
            "submissions/",
            "reference/",
            "registry/method/",
            "registry/method/linear-burn-v1/change/",
            "revisions/2/",
        ]
        times = {
            path: min(measure_seconds(partial(large_portal.admin_client.get, f"/admin/{path}")) for _ in range(5))
            for path in paths
        }
        slowest = max(times, key=times.get)
        yield "slowest page under 1,000 entries", f"{times[slowest] * 1000:.0f} ms (/admin/{slowest})"


def measure_commands(harness):
    """Measure the start time of `serve`, and the speed of `lint` and `submit`."""
    single_path = harness.write_lines("one.json", generate_bodies(1, rejection_rate=0))
    figures = generate_bodies(200_000)
    large_path = harness.write_lines("many.jsonl", figures)
    with harness.run_portal() as portal:
        run = partial(portal.node.run, FIGURE_PORTAL_KEY=portal.key)
        yield "serve to ready", f"{portal.seconds_to_ready:.1f} s"
        lint_seconds = min(measure_seconds(partial(run, "lint", single_path)) for _ in range(3))
        yield "lint, one figure", f"{lint_seconds:.2f} s"
        yield "lint, 200,000 figures", f"{200_000 / measure_seconds(partial(run, 'lint', large_path)):,.0f}/s"

        def submit_file():
            initial_count = portal.count_submissions()
            suffix = f"{initial_count:014x}"  # Each run has new references, as with wrk.
            path = harness.write_lines(
                "new.jsonl", [figure.replace(REFERENCE_PLACEHOLDER, suffix) for figure in figures]
            )
            rate = 200_000 / measure_seconds(partial(run, "submit", path))
            assert portal.count_submissions() == initial_count + 200_000
            portal.node.wait_until_sealed()
            return {"rate": rate}

        rates = harness.measure_medians(
            {"submit": submit_file, "wrk": partial(harness.send_batches, portal)}, round_count=3
        )
        yield (
            "submit, 200,000 figures",
            f"{rates['submit']:,.0f}/s, {rates['submit'] / rates['wrk']:.0%} of batches by wrk",
        )


def measure_peak_memory(harness):
    """Measure a worker's peak memory under worst-case bodies within the size limit, each sent 8 times concurrently."""
    valid_figure = json.loads(generate_bodies(1, rejection_rate=0)[0])
    guards = [{"name": "retry-inflation", "passed": True, "params": {f"p{n}": "x" * 110 for n in range(62)}}]
    figures = [
        valid_figure | {"guards": guards},
        valid_figure | {"guards": [{"name": f"retry-inflatio{n}", "label": "fixed_usag", "x": 1} for n in range(32)]},
        valid_figure | {f"{n:x}" * 30: [] for n in range(16, 120)},
        valid_figure | {"approximations": ["fixed_usag" * 10 + str(n) for n in range(64)]},
        {"x": [{}] * 2000},
    ]
    bodies = [json.dumps([figure] * 1000).encode() for figure in figures]
    bodies += [json.dumps([{"x": [[]] * 15_000}] * 120).encode(), b"[%b]" % b",".join([b"[]"] * 2_700_000)]
    with harness.run_portal() as portal, ThreadPoolExecutor(8) as pool:

        def send(path, body):
            with portal.node.make_api_client(portal.key) as client:
                assert client.post(path, content=body).status_code in (200, 413, 503)

        for body in bodies:
            assert len(body) <= 8 * 1024 * 1024
            list(pool.map(send, ["figures/batch", "figures/batch/check"] * 4, [body] * 8))
        for path in ("/admin/submissions/?export=csv", "/admin/submissions/?export=jsonl", "/admin/"):
            portal.admin_client.get(path).raise_for_status()
        yield "a worker's peak memory", f"{portal.node.get_peak_memory_megabytes():.0f} MB"
