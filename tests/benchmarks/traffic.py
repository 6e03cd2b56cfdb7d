"""Random figures to which the portal and both peers give the same outcomes."""

import json
import re
from functools import partial
from random import Random

from registry.snapshot import load_initial_snapshot

SNAPSHOT = load_initial_snapshot()
REFERENCE_PLACEHOLDER = "@@"  # The load generator replaces it with a unique value in each request.


def generate_figure(random, rejection_rate=0.1, guards=()):
    """Return a figure that is invalid with probability `rejection_rate`, and passes each guard named in `guards`."""
    method = random.choice(list(SNAPSHOT.methods.values()))
    baseline = random.choice(list(SNAPSHOT.baselines.values()))
    verdict = random.choice(
        ["PROVEN" if method.proven_capable else "ESTIMATED"] * 4 + ["ESTIMATED"] * 5 + ["UNPROVABLE"]
    )
    day, hour = random.randrange(1, 22), random.randrange(24)
    basis = {
        "method": method.id,
        "rows": random.randrange(1, 10**6),
        "window": {"since": f"2026-11-{day:02}T{hour:02}:00:00Z", "until": f"2026-11-{day + 7:02}T{hour:02}:00:00Z"},
    }
    if verdict == "PROVEN":
        basis["evidence_ref"] = f"https://runs.example.com/{random.randrange(10**6)}"
    if verdict == "UNPROVABLE":
        basis["reason"] = f"Only {random.randrange(30)} rows were graded."
    figure = {
        "reference": f"{random.getrandbits(32):08x}-{REFERENCE_PLACEHOLDER}",
        "usd": None if verdict == "UNPROVABLE" else round(random.uniform(-20, 5000), random.randrange(2, 10)),
        "estimated": random.random() < 0.3,
        "unpriced": verdict == "UNPROVABLE",
        "verdict": verdict,
        "basis": basis,
        "baseline": {"kind": baseline.id, "desc": baseline.sentence},
        "unpriced_excluded": random.choice([0, 0, random.randrange(100)]),
        "approximations": [*method.labels, *random.sample(list(SNAPSHOT.labels), int(random.random() < 0.15))],
    }
    if guards:
        figure["guards"] = [
            {"name": name, "passed": True, "params": {f"p{n}": str(random.random())[:6] for n in range(4)}}
            for name in guards
        ]
    if random.random() < rejection_rate:
        figure |= random.choice(
            [
                {"basis": basis | {"method": method.id.removesuffix("-v1")}},
                {"baseline": {"kind": baseline.id, "desc": "vs before"}},
                {"verdict": verdict.lower()},
                {"verdict": "PROVEN", "usd": 1, "unpriced": False, "basis": basis | {"evidence_ref": None}},
                {"unpriced_excluded": None},
                {"exluded_rows": 4},
                {"approximations": [] if method.labels else ["guesswork"]},
            ]
        )
    return figure


def generate_bodies(count, batch_size=None, **options):
    """Return `count` JSON bodies: single figures, or arrays of `batch_size`. `options` go to `generate_figure`."""
    generate = partial(generate_figure, Random(), **options)
    return [json.dumps([generate() for _ in range(batch_size)] if batch_size else generate()) for _ in range(count)]


def reuse_references(bodies, claim_count):
    """Return `bodies` with each reference replaced by a random one of `claim_count` fixed references."""
    random = Random()
    pattern = re.compile(rf"\w+-{REFERENCE_PLACEHOLDER}")
    return [pattern.sub(lambda _: f"claim-{random.randrange(claim_count)}", body) for body in bodies]
