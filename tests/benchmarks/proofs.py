"""Benchmarks of receipts and evidence packs."""

import re
from datetime import UTC, datetime, timedelta
from statistics import median
from tempfile import NamedTemporaryFile

from tests.benchmarks.harness import measure_seconds


def measure_receipts(portal):
    """Measure the latency of receipts, for one submission from each of the last 28 days."""
    end_times = [f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT%H:%M:%S}" for days in range(28)]
    pages = [portal.api_client.get(f"submissions?until={end_time}&limit=1").json() for end_time in end_times]
    ids = [decision["id"] for page in pages for decision in page["results"]]

    def measure_milliseconds(id):
        return 1000 * measure_seconds(lambda: portal.api_client.get(f"submissions/{id}/receipt").raise_for_status())

    measure_milliseconds(ids[0])  # Warm-up.
    times = list(map(measure_milliseconds, ids))
    yield "a receipt", f"{median(times):.0f} ms, and {max(times):.0f} ms at worst"


def measure_evidence_pack(portal):
    """Measure the download and verification of a pack of the whole history, including the command's start time."""
    key, outputs = portal.api_client.get("log/key").text.strip(), []
    with NamedTemporaryFile(suffix=".zip") as pack:

        def download():
            with portal.api_client.stream("GET", "evidence") as response:
                pack.writelines(response.raise_for_status().iter_bytes())
            pack.flush()

        download_seconds = measure_seconds(download)
        verify_seconds = measure_seconds(
            lambda: outputs.append(portal.node.run("verify_evidence", pack.name, "--key", key).stdout)
        )
        entry_count = int(re.search(r"entries 0 to (\d+)", outputs[0])[1]) + 1
        peak_megabytes = portal.node.get_peak_memory_megabytes()
        size = f"{pack.tell() / 1e6:,.0f} MB, with the worker's peak at {peak_megabytes:.0f} MB"
    yield "an evidence pack of the whole history", f"{entry_count / download_seconds:,.0f} entries/s, {size}"
    yield "verify_evidence", f"{entry_count / verify_seconds:,.0f} entries/s"
