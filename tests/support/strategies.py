"""Hypothesis strategies for valid and almost valid figures, arbitrary JSON, and registry proposals."""

from decimal import Decimal

from hypothesis import strategies as st

from tests.factories import EXTENDED_SNAPSHOT, make_figure

text_strategy = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
decimal_strategy = st.decimals(allow_nan=False, allow_infinity=False)
json_strategy = st.recursive(
    st.none() | st.booleans() | st.integers() | decimal_strategy | text_strategy,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text_strategy, inner, max_size=3),
    max_leaves=6,
)


def choose_weighted(common, rare, odds=8):
    """Return a strategy that draws from `common` about `odds` times as often as from `rare`."""
    return st.integers(0, odds).flatmap(lambda roll: rare if roll == odds else common)


def make_id_strategy(*names):
    """Return a strategy for one of `names`, or occasionally a misspelled or unregistered id."""
    valid_ids = st.sampled_from(names)
    return choose_weighted(
        valid_ids, valid_ids.map(str.upper) | valid_ids.map(lambda name: name[:-1]) | st.just("newcomer"), odds=14
    )


label_strategy = make_id_strategy(*EXTENDED_SNAPSHOT.labels)
params_strategy = st.sampled_from([1, "1"]).map(lambda value: {"n": value})
guard_strategy = st.fixed_dictionaries(
    {
        "name": make_id_strategy(*EXTENDED_SNAPSHOT.guards),
        "passed": choose_weighted(st.just(True), st.just(False), 3),
        "params": params_strategy,
    },
    optional={
        "reason": st.just("Too many."),
        "label": label_strategy,
        "repriced": choose_weighted(st.just(False), st.just(True)),
    },
)


@st.composite
def make_figure_strategy(
    draw,
    amounts=decimal_strategy.map(lambda amount: round(amount, 2) if abs(amount) < 10**9 else Decimal(7)),  # noqa: B008
):
    """Draw a figure for EXTENDED_SNAPSHOT that may have errors. `amounts` is the strategy for its `usd`."""
    method = draw(make_id_strategy(*EXTENDED_SNAPSHOT.methods))
    baseline = draw(st.sampled_from(list(EXTENDED_SNAPSHOT.baselines.values())))
    mandatory_labels = list(EXTENDED_SNAPSHOT.methods[method].labels) if method in EXTENDED_SNAPSHOT.methods else []
    usd = draw(choose_weighted(amounts, st.none()))
    figure = make_figure(
        usd=usd,
        verdict=draw(make_id_strategy("ESTIMATED", "ESTIMATED", "PROVEN", "UNPROVABLE")),
        basis__method=method,
        basis__rows=draw(choose_weighted(st.just(5), st.just(0))),
        basis__evidence_ref=draw(choose_weighted(st.just("/runs/7"), st.none())),
        basis__reason=draw(choose_weighted(st.just("Too few."), st.none())),
        baseline__kind=draw(make_id_strategy(baseline.id)),
        baseline__desc=draw(
            choose_weighted(st.sampled_from([baseline.sentence, *baseline.former_sentences]), st.just("vs x"))
        ),
        approximations=draw(
            choose_weighted(st.sampled_from([mandatory_labels, None]), st.lists(label_strategy, max_size=3), 3)
        ),
        excluded_rows=draw(st.integers(0, 2)),
        descriptor=draw(choose_weighted(st.none(), make_id_strategy("tier-downshift"))),
        guards=draw(choose_weighted(st.none(), st.lists(guard_strategy, max_size=2), 2)),
        ci=usd and draw(choose_weighted(st.none(), st.just({"lo_usd": usd, "hi_usd": usd, "level": "0.9"}), 3)),
    )
    parent = draw(st.sampled_from([figure, figure["basis"], figure["baseline"]]))
    name = draw(st.sampled_from(sorted(parent)))
    match draw(st.integers(0, 11)):
        case 10:
            parent[f"{name}s"] = parent.pop(name)
        case 11:
            parent[name] = draw(json_strategy)
    return figure


_state_strategy = st.sampled_from(["active", "deprecated", "retired"])


def _make_entries_strategy(names, **fields):
    """Return a strategy for up to three entries with `fields`, each of which edits one of `names` or adds an id."""
    entry = st.fixed_dictionaries(
        {"id": st.sampled_from([*names, "newcomer"]), **fields}, optional={"state": _state_strategy}
    )
    return st.lists(entry, max_size=3, unique_by=lambda entry: entry["id"])


def _complete_methods(methods):
    """Set `simulation` and `answers` so that each method satisfies the registry's invariants."""
    return [method | {"simulation": bool(method["labels"]), "answers": "dollars"} for method in methods]


proposal_strategy = st.fixed_dictionaries(
    {},
    optional={
        "methods": _make_entries_strategy(
            [name for name, method in EXTENDED_SNAPSHOT.methods.items() if method.answers == "dollars"],
            proven_capable=st.booleans(),
            labels=st.lists(st.sampled_from(list(EXTENDED_SNAPSHOT.labels)), max_size=2, unique=True),
        ).map(_complete_methods),
        "baselines": _make_entries_strategy(
            EXTENDED_SNAPSHOT.baselines, sentence=st.sampled_from(["vs x", "vs y", "vs z"])
        ),
        "labels": _make_entries_strategy(["operator_asserted_eligibility", "fingerprint_approximated"]),
        "guards": _make_entries_strategy(EXTENDED_SNAPSHOT.guards),
        "descriptors": _make_entries_strategy(
            EXTENDED_SNAPSHOT.descriptors,
            method=st.just("shadow-grade-wilson-v1"),
            guards=st.lists(st.sampled_from(list(EXTENDED_SNAPSHOT.guards)), max_size=2, unique=True),
        ),
    },
)
