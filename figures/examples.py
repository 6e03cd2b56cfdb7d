"""Example figures. Under registry revision 1, each has the verdict or the outcome that its key names."""

from typing import Any

EXAMPLE_WINDOW = {"since": "2026-12-01T00:00:00Z", "until": "2026-12-08T00:00:00Z", "tz": "UTC"}

ESTIMATED_FIGURE_EXAMPLE: dict[str, Any] = {
    "reference": "rec-17",
    "usd": "41.07",
    "verdict": "ESTIMATED",
    "basis": {
        "method": "shadow-measured-delta-v1",
        "rows": 1200,
        "window": EXAMPLE_WINDOW,
    },
    "baseline": {"kind": "requested-model", "desc": "vs what you asked for, at your recorded usage"},
    "unpriced_excluded": 3,
    "approximations": ["fixed_usage", "volume_extrapolation"],
}

EXAMPLE_FIGURES: dict[str, dict[str, Any]] = {
    "estimated": ESTIMATED_FIGURE_EXAMPLE,
    "proven": ESTIMATED_FIGURE_EXAMPLE
    | {
        "verdict": "PROVEN",
        "basis": {
            "method": "realized-counterfactual-v1",
            "rows": 900,
            "window": EXAMPLE_WINDOW,
            "evidence_ref": "https://example.com/runs/77",
        },
        "approximations": ["fixed_usage"],
    },
    "unprovable": ESTIMATED_FIGURE_EXAMPLE
    | {
        "usd": None,
        "verdict": "UNPROVABLE",
        "basis": {
            "method": "shadow-measured-delta-v1",
            "rows": 3,
            "window": EXAMPLE_WINDOW,
            "reason": "Only 3 rows were graded.",
        },
    },
    "blocked": ESTIMATED_FIGURE_EXAMPLE
    | {
        "guards": [
            {
                "name": "truncation-rate",
                "passed": False,
                "reason": "31 of 200 answers are longer than the cap.",
                "params": {"cap": 256, "over": 31, "rows": 200},
            }
        ]
    },
    "rejected": ESTIMATED_FIGURE_EXAMPLE | {"verdict": "estimated", "approximations": ["fixed_usage"]},
}
