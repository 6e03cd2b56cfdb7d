"""Factories for valid figures, and the registry snapshots that tests validate them against."""

import copy
from decimal import Decimal
from pathlib import Path

from portal.utils import exactjson
from registry.proposals import apply_proposal
from registry.snapshot import load_initial_snapshot

DATA_DIRECTORY = Path(__file__).parent / "data"
FIGURE_CASES = [exactjson.decode(line) for line in (DATA_DIRECTORY / "cases.jsonl").read_bytes().splitlines()]
EXTENSION_PROPOSAL = exactjson.decode((DATA_DIRECTORY / "cases-change.json").read_bytes())
INITIAL_SNAPSHOT = load_initial_snapshot()
EXTENDED_SNAPSHOT = apply_proposal(EXTENSION_PROPOSAL, INITIAL_SNAPSHOT)

OMIT = object()  # As a value in `changes`, removes the field.
PASSING_GUARD = {"name": "retry-inflation", "passed": True, "params": {"rows": "11"}}
FAILING_GUARD = {"name": "truncation-rate", "passed": False, "reason": "14 of 98 are cut.", "params": {"cap": "256"}}

_ESTIMATED_FIGURE = {
    "usd": Decimal("41.07"),
    "verdict": "ESTIMATED",
    "basis": {"method": "shadow-measured-delta-v1", "rows": 120},
    "baseline": {"kind": "measured-current", "desc": INITIAL_SNAPSHOT.baselines["measured-current"].sentence},
    "unpriced_excluded": 0,
    "approximations": ["fixed_usage", "volume_extrapolation"],
}


def make_figure(**changes):
    """Return a valid ESTIMATED figure with `changes`. `basis__rows=3` sets a nested field, and `OMIT` removes one."""
    figure = copy.deepcopy(_ESTIMATED_FIGURE)
    for path, value in changes.items():
        *parents, name = path.split("__")
        parent = figure[parents[0]] if parents else figure
        if value is OMIT:
            parent.pop(name, None)
        else:
            parent[name] = value
    return figure


def make_proven_figure(**changes):
    proven_fields = {
        "verdict": "PROVEN",
        "basis__method": "realized-counterfactual-v1",
        "basis__evidence_ref": "https://example.com/runs/7",
        "approximations": ["fixed_usage"],
    }
    return make_figure(**proven_fields | changes)


def make_unprovable_figure(**changes):
    return make_figure(**{"verdict": "UNPROVABLE", "usd": None, "basis__reason": "Too few rows."} | changes)


def get_error_pairs(decision):
    """Return the `(code, pointer)` of each error in `decision`, as a set."""
    return {(error["code"], error["pointer"]) for error in decision["errors"]}


def make_padded_guard(size):
    """Return a passing guard whose params make a decision at least `size` bytes long."""
    return PASSING_GUARD | {"params": {f"p{number}": "x" * 1000 for number in range(size // 1000 + 1)}}
