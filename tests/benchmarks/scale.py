"""Benchmarks of reads and intake with a large history."""

import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import cycle
from statistics import median

import msgspec

from tests.benchmarks.harness import measure_seconds
from tests.benchmarks.proofs import measure_evidence_pack, measure_receipts
from tests.benchmarks.traffic import REFERENCE_PLACEHOLDER, generate_bodies

EXPORT_PATH = "/admin/submissions/?export=csv"
STANDING_QUERIES = {
    "standing": "outcome=accepted&standing=current",
    "unresolved": "outcome=rejected&standing=current",
    "standing, exposed": "exposed=true&standing=current",
    "superseded": "standing=superseded",
    "retracted": "standing=retracted",
}


def _build_reads(portal):
    """Return the `(client, path)` of each read to measure, by name. This opens two changes, for their impact."""
    now = datetime.now(UTC)
    midpoint, day = f"{now - timedelta(15, hours=5):%Y-%m-%dT%H:%M:%S}", (now - timedelta(15)).date()
    [deep_decision] = portal.api_client.get(f"submissions?until={midpoint}&outcome=rejected&limit=1").json()["results"]
    filters = {
        "all": "",
        "rejected": "outcome=rejected",
        "service": "service=router",
        "rule": "rule=4",
        "baseline": "baseline=prior-choice",
        "not exposed": "exposed=false",
        "exposed": "exposed=true",
        "rare": "service=router&code=evidence_required&method=linear-burn-v1&baseline=prior-choice",
        "empty": "verdict=PROVEN&outcome=blocked",
        "old revision": "revision=1&verdict=UNPROVABLE",
        **STANDING_QUERIES,
    }
    api_paths = {f"list {name}": f"submissions?{query}" for name, query in filters.items()}
    api_paths |= {
        f"list {name}, deep": f"submissions?{query}&cursor={deep_decision['id']}" for name, query in filters.items()
    }
    api_paths |= {
        "list by reference": f"submissions?reference={deep_decision['reference']}",
        "list of 1,000 rejected": "submissions?outcome=rejected&limit=1000",
        "one": f"submissions/{deep_decision['id']}",
        "summary": "summary",
        "summary from an instant": f"summary?since={midpoint}",
    }
    page_paths = {f"list {name}": f"submissions/?{query}" for name, query in filters.items()}
    page_paths |= {
        f"list {name}, deep": f"submissions/?{query}&before={deep_decision['id']}" for name, query in filters.items()
    }
    page_paths |= {
        "dashboard": "",
        "rejections": "rejections/",
        "rejections by method": "rejections/?method=linear-burn-v1",
        "rejections by rule": f"rejections/?rule=1&first={day}",
        "one": f"submissions/{deep_decision['id']}/",
        "audit trail": "audit/",
        "seals": "seals/",
        "unresolved": "unresolved/",
        "claim": f"claim/?service={deep_decision['service']}&reference={deep_decision['reference']}",
        "period report": "report/",
    }
    retirement_id = portal.propose(methods=[{"id": "linear-burn-v1", "state": "retired"}])
    new_label_id = portal.propose(methods=[{"id": "evidence-scoped-v1", "labels": ["fixed_usage", "same_segment"]}])
    return (
        {f"API {name}": (portal.api_client, path) for name, path in api_paths.items()}
        | {f"page {name}": (portal.admin_client, f"/admin/{path}") for name, path in page_paths.items()}
        | {"impact of retiring": (portal.api_client, f"changes/{retirement_id}/impact")}
        | {"impact of a new label": (portal.api_client, f"changes/{new_label_id}/impact")}
    )


def _measure_ms(client, path):
    return 1000 * measure_seconds(lambda: client.get(path).raise_for_status())


def _measure_median_ms(client, path, request_count=5):
    return median(_measure_ms(client, path) for _ in range(request_count))


def _compare_read_times(small, large):
    """Alternate each read between the two portals, and return its median milliseconds on `(small, large)`, by name."""
    small_reads, large_reads = _build_reads(small), _build_reads(large)
    times = {}
    for name in small_reads:
        pairs = [(_measure_ms(*small_reads[name]), _measure_ms(*large_reads[name])) for _ in range(5)]
        times[name] = tuple(map(median, zip(*pairs, strict=True)))
    return times


def _stream_export(portal, path, max_row_count, stop_event=None):
    """Stream the export at `path` until it ends, exceeds `max_row_count`, or `stop_event` is set."""
    row_count = 0
    with portal.admin_client.stream("GET", path) as response:
        for chunk in response.iter_raw():
            row_count += chunk.count(b"\n")
            if row_count > max_row_count or (stop_event and stop_event.is_set()):
                break


@contextmanager
def _run_concurrent_reads(portal):
    """Stream an export, and load the dashboard twice a second, during the block."""
    stop_event = threading.Event()

    def poll_dashboard():
        while not stop_event.wait(0.5):
            portal.admin_client.get("/admin/").raise_for_status()

    threads = [
        threading.Thread(target=poll_dashboard),
        threading.Thread(target=_stream_export, args=(portal, EXPORT_PATH, 10**9, stop_event)),
    ]
    for thread in threads:
        thread.start()
    yield
    stop_event.set()
    for thread in threads:
        thread.join()


def measure_large_history(harness, submission_count):
    """Measure reads and intake with `submission_count` submissions, and compare the reads with a tenth as many."""
    with harness.run_portal() as small, harness.run_portal() as large:
        for portal, total in ((small, submission_count // 10), (large, submission_count)):
            portal.fill(total)
            portal.publish(methods=[{"id": "cache-licensed-replay-v1", "proven_capable": False}])
            portal.publish(methods=[{"id": "evidence-global-v1", "labels": ["fixed_usage", "fixed_window"]}])
        [(group_count,)] = large.node.query("SELECT count(*) FROM figures_profile")
        [(rollup_count,)] = large.node.query("SELECT count(*) FROM figures_rollup")
        yield "groups and rollup rows", f"{group_count:,} and {rollup_count:,}"
        for name, (small_ms, large_ms) in _compare_read_times(small, large).items():
            yield name, f"{large_ms:.0f} ms, {large_ms / small_ms:.1f}x its time at a tenth of the size"
        for portal in (small, large):  # Restore the rules, so that a tenth of the traffic is rejected again.
            portal.publish(
                methods=[
                    {"id": "cache-licensed-replay-v1", "proven_capable": True},
                    {"id": "evidence-global-v1", "labels": ["fixed_usage"]},
                ]
            )
        yield from _measure_full_scans(large, submission_count)
        yield from _measure_intake(harness, large)


def _measure_full_scans(portal, submission_count):
    """Measure storage size, and the operations whose time is proportional to the history's size."""
    [(size,)] = portal.node.query("SELECT pg_database_size(current_database())")
    yield "bytes stored per submission", f"{size / submission_count:,.0f}"
    row_count = submission_count // 2
    for export_format in ("csv", "jsonl"):
        seconds = measure_seconds(
            partial(_stream_export, portal, f"/admin/submissions/?export={export_format}", row_count)
        )
        yield f"export as {export_format}", f"{row_count / seconds:,.0f} rows/s"
    yield "a sample of 25", f"{_measure_ms(portal.api_client, 'submissions?seed=Q4&limit=25'):,.0f} ms"
    server_rate, total_rate = _measure_feed_rates(portal, submission_count // 4)
    yield "the feed", f"{server_rate:,.0f} entries/s, and {total_rate:,.0f} with the client's parsing"
    yield from measure_receipts(portal)
    yield from measure_evidence_pack(portal)
    verify_seconds = measure_seconds(partial(portal.node.run_checked, "verify"))
    yield "verify", f"{submission_count / verify_seconds:,.0f} rows/s"
    yield "a worker's peak memory during these reads", f"{portal.node.get_peak_memory_megabytes():.0f} MB"


def _measure_feed_rates(portal, min_entry_count):
    """Read the feed at the default `limit`. Return entries per second, excluding and including the client's parsing."""
    entry_count, request_seconds, query = 0, 0, {}
    start_time = time.perf_counter()
    while entry_count < min_entry_count:
        request_time = time.perf_counter()
        content = portal.api_client.get("feed", params=query).content
        request_seconds += time.perf_counter() - request_time
        page = msgspec.json.decode(content)
        entry_count += len(page["results"])
        query = {"after": page["cursor"]}
    return entry_count / request_seconds, entry_count / (time.perf_counter() - start_time)


def measure_resubmitted_claims(harness, submission_count):
    """Measure reads when all `submission_count` submissions are attempts at the same 20 claims."""
    with harness.run_portal() as portal:
        portal.fill(submission_count, REFERENCES="20")
        portal.publish(methods=[{"id": "cache-licensed-replay-v1", "proven_capable": False}])
        reads = {
            f"API list {name}": (portal.api_client, f"submissions?{query}") for name, query in STANDING_QUERIES.items()
        }
        reads |= {
            f"page list {name}": (portal.admin_client, f"/admin/submissions/?{query}")
            for name, query in STANDING_QUERIES.items()
        }
        reads["API a claim's current"] = portal.api_client, "submissions?reference=claim-7&standing=current"
        for path in ("", "unresolved/", "report/", "claim/?service=router&reference=claim-7"):
            reads[f"page /admin/{path.partition('?')[0]}"] = portal.admin_client, f"/admin/{path}"
        for name, read in reads.items():
            yield f"resent: {name}", f"{_measure_median_ms(*read):.0f} ms"


def measure_many_services(harness):
    """Measure impact and pages after 200 services have each submitted figures under 50 revisions."""
    with harness.run_portal() as portal, portal.node.make_api_client("") as client:
        keys = [*portal.keys, *(portal.add_service(f"team-{number}") for number in range(196))]
        bodies = cycle(generate_bodies(997, 10))
        for revision in range(50):
            for key in keys:
                body = next(bodies).replace(REFERENCE_PLACEHOLDER, f"{revision}")
                client.post(
                    "figures/batch", content=body, headers={"Authorization": f"Bearer {key}"}
                ).raise_for_status()
            portal.publish(labels=[{"id": f"label_{revision}"}])
        portal.finish_maintenance()
        yield "groups of 200 services", f"{portal.node.query('SELECT count(*) FROM figures_profile')[0][0]:,}"
        for name, entries in {
            "retiring": {"methods": [{"id": "linear-burn-v1", "state": "retired"}]},
            "a new label": {"methods": [{"id": "evidence-scoped-v1", "labels": ["fixed_usage", "same_segment"]}]},
        }.items():
            path = f"changes/{portal.propose(**entries)}/impact"
            yield f"  impact of {name}", f"{_measure_median_ms(portal.api_client, path):.0f} ms"
        for path in ("", "submissions/?outcome=accepted&standing=current", "unresolved/", "report/"):
            milliseconds = _measure_median_ms(portal.admin_client, f"/admin/{path}", request_count=3)
            yield f"  /admin/{path[:12]}", f"{milliseconds:.0f} ms"


def _measure_intake(harness, portal):
    """Measure intake latency with and without concurrent reads, and the batch rate against an empty portal's."""

    def send_during_reads():
        with _run_concurrent_reads(portal):
            return harness.send_singles(portal)

    p99 = harness.measure_medians(
        {"alone": partial(harness.send_singles, portal), "in use": send_during_reads}, "p99_ms"
    )
    yield "p99 of single figures", f"{p99['alone']:.1f} ms"
    yield "  with the dashboard and an export", f"{p99['in use'] / p99['alone']:.1f}x"
    with harness.run_portal() as empty:
        rates = harness.measure_medians(
            {"empty": partial(harness.send_batches, empty), "full": partial(harness.send_batches, portal)}
        )
    yield "batches into the full history", f"{rates['full'] / rates['empty']:.0%} of a new one ({rates['full']:,.0f}/s)"
