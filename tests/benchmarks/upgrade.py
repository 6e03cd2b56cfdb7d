"""A benchmark of upgrading a large history that release 0.1.0 wrote."""

import subprocess
import sys
import time

from tests.benchmarks.harness import measure_seconds
from tests.benchmarks.traffic import generate_bodies
from tests.support.processes import MANAGE_COMMAND, PROJECT_ROOT, wait_until

FORMAT_1_COMMIT = "3b8d857"


def measure_upgrade(harness, submission_count):
    """Measure the time until intake resumes, and until `submission_count` old submissions are indexed."""
    checkout = harness.directory / "release"
    subprocess.run(["git", "clone", "-q", "--no-checkout", PROJECT_ROOT, checkout], check=True)
    subprocess.run(["git", "-C", checkout, "checkout", "-q", FORMAT_1_COMMIT], check=True)
    # The release needs its own libraries, some of which are no longer dependencies.
    subprocess.run([sys.executable, "-m", "venv", checkout / ".venv"], check=True)
    python = str(checkout / ".venv/bin/python")
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", checkout / "requirements.txt"], check=True)
    with harness.run_portal([python, str(checkout / "manage.py")]) as portal:
        portal.fill(submission_count)
        node, figure = portal.node, generate_bodies(1, rejection_rate=0)[0]
        node.stop()
        node.program, start_time = MANAGE_COMMAND, time.perf_counter()
        node.start()
        client = node.make_api_client(portal.key)
        client.post("figures", content=figure).raise_for_status()
        yield "upgrade: from start to the first figure", f"{time.perf_counter() - start_time:.1f} s"

        latencies = []

        def is_history_indexed():
            latencies.append(measure_seconds(lambda: client.post("figures", content=figure).raise_for_status()))
            return not node.query("SELECT FROM figures_unranked WHERE seal IS NOT NULL LIMIT 1")

        wait_until(is_history_indexed, 900)
        yield "  until lists and counts are available", f"{time.perf_counter() - start_time:.0f} s"
        yield "  the slowest figure meanwhile", f"{max(latencies) * 1000:.0f} ms"
        assert portal.count_submissions() == submission_count + 1 + len(latencies)
