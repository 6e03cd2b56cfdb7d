"""Run every benchmark with `make bench`, or some of them with `make bench ARGS="peers --seconds 3"`."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.harness import Harness
from tests.benchmarks.intake import compare_with_peers, measure_commands, measure_costly_traffic, measure_peak_memory
from tests.benchmarks.scale import measure_large_history, measure_many_services, measure_resubmitted_claims
from tests.benchmarks.upgrade import measure_upgrade

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", help="any of peers, harder, commands, memory, scale, resent, services and upgrade; default: all"
)
parser.add_argument("--seconds", type=int, default=5, help="the duration of each run")
parser.add_argument("--rounds", type=int, default=3, help="the number of runs of which the median is reported")
parser.add_argument("--stored", type=int, default=2_000_000, help="the number of submissions in a large history")
options = parser.parse_args()

# Each benchmark takes the harness, and yields `(title, result)` lines for the report.
benchmarks = {
    "peers": compare_with_peers,
    "harder": measure_costly_traffic,
    "commands": measure_commands,
    "memory": measure_peak_memory,
    "scale": partial(measure_large_history, submission_count=options.stored),
    "resent": partial(measure_resubmitted_claims, submission_count=options.stored),
    "services": measure_many_services,
    "upgrade": partial(measure_upgrade, submission_count=options.stored),
}
print(
    f"{os.process_cpu_count()} cores; "
    f"medians of {options.rounds} alternating runs of {options.seconds} s, and of more runs against FastAPI"
)
with tempfile.TemporaryDirectory() as directory, Harness(Path(directory), options.seconds, options.rounds) as harness:
    for name in options.parts or benchmarks:
        for title, result in benchmarks[name](harness):
            print(f"{title:44}{result}", flush=True)
