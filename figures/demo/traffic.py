"""The demo's services, and generators for their figures."""

from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from random import Random
from typing import Any

from registry.snapshot import Snapshot

type FigureDict = dict[str, Any]


@dataclass(frozen=True)
class DemoService:
    name: str
    owner: str
    description: str
    figures_per_day: int
    methods: tuple[str, ...]
    baseline: str
    descriptor: str | None = None


DEMO_SERVICES = [
    DemoService(
        "router",
        "Routing team",
        "Moves slices of traffic to cheaper tiers.",
        180,
        ("shadow-measured-delta-v1", "shadow-measured-delta-v1", "realized-counterfactual-v1"),
        "prior-choice",
        "tier-downshift",
    ),
    DemoService(
        "cache-advisor",
        "Caching team",
        "Finds requests that a cache could serve.",
        90,
        ("cache-licensed-replay-v1", "cache-shadow-would-hit-v1"),
        "measured-current",
    ),
    DemoService(
        "output-capper",
        "Quality team",
        "Proposes caps on output length.",
        50,
        ("evidence-scoped-v1",),
        "requested-model",
        "output-cap",
    ),
    DemoService(
        "forecaster",
        "Finance tools",
        "Projects next month's spend.",
        30,
        ("seasonal-quantile-v1", "linear-burn-v1"),
        "projected-spend",
    ),
]


def generate_valid_figure(service: DemoService, day: date, registry: Snapshot, random: Random) -> FigureDict:
    """Return a random figure that `registry` accepts or blocks, whose window is the week before `day`."""
    method = registry.methods[random.choice(service.methods)]
    usd = Decimal(round(random.lognormvariate(8, 1.1))) / 100
    figure: FigureDict = {
        "reference": f"{service.name[:3]}-{random.getrandbits(32):08x}",
        "usd": usd,
        "verdict": "ESTIMATED",
        "basis": {
            "method": method.id,
            "rows": random.randrange(40, 90_000),
            "window": {"since": str(day - timedelta(7)), "until": str(day - timedelta(1))},
        },
        "baseline": {"kind": service.baseline, "desc": registry.baselines[service.baseline].sentence},
        "unpriced_excluded": random.choice([0, 0, 0, 3, 17]),
        "excluded_rows": random.choice([0, 0, 42]),
        "approximations": list(method.labels),
    }
    if random.random() < 0.07:
        figure |= {"usd": None, "verdict": "UNPROVABLE"}
        figure["basis"] |= {
            "rows": random.randrange(2, 30),
            "reason": "Too few rows in the window; 30 are needed.",
        }
    elif method.proven_capable and random.random() < 0.85:
        figure["verdict"] = "PROVEN"
        figure["basis"]["evidence_ref"] = f"https://runs.example.com/{random.randrange(10_000)}"
    elif random.random() < 0.5:
        figure["ci"] = {
            "lo_usd": round(usd * 8 / 10, 2),
            "hi_usd": round(usd * 13 / 10, 2),
            "level": Decimal("0.9"),
        }
    if descriptor := registry.descriptors.get(service.descriptor or ""):
        figure |= {
            "descriptor": descriptor.id,
            "guards": [_generate_guard_result(name, random) for name in descriptor.guards],
        }
    return figure


def generate_priced_figure(service: DemoService, day: date, registry: Snapshot, random: Random) -> FigureDict:
    """Return an accepted figure with an amount and no `ci`, so that the caller can replace `usd` with any value."""
    while True:
        figure = generate_valid_figure(service, day, registry, random)
        if figure["usd"] and "ci" not in figure and all(guard["passed"] for guard in figure.get("guards", [])):
            return figure


def _generate_guard_result(name: str, random: Random) -> dict[str, Any]:
    row_count, passed = random.randrange(200, 900), random.random() > 0.05
    affected_count = int(row_count * (random.uniform(0, 0.04) if passed else random.uniform(0.08, 0.2)))
    result = {
        "name": name,
        "passed": passed,
        "params": {"rows": row_count, "affected": affected_count, "limit": "0.05"},
    }
    consequence = {
        "retry-inflation": "would be retried",
        "cache-trajectory": "would lose their cache hit",
        "truncation-rate": "would be cut short",
    }[name]
    if passed:
        return result
    return result | {"reason": f"{affected_count} of {row_count} requests {consequence}; the limit is 5%."}


def add_random_error(figure: FigureDict, random: Random) -> FigureDict:
    """Return a copy of `figure` with one of the errors that clients commonly make."""
    basis, baseline = figure["basis"], figure["baseline"]
    mutations: list[FigureDict] = [
        {"unpriced_excluded": None},
        {"unpriced_excluded": None},
        {"verdict": figure["verdict"].lower()},
        {"verdict": "PROVEN"},
        {"basis": basis | {"method": basis["method"].removesuffix("-v1")}},
        {"baseline": baseline | {"desc": "vs before"}},
        {"excluded_rows": None, "exluded_rows": 4},
    ]
    return figure | random.choice(mutations)


def drop_first_label(figure: FigureDict) -> FigureDict:
    return figure | {"approximations": figure["approximations"][1:]}
