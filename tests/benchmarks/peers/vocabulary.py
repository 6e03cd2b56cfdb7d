"""The first revision's registries, and the five rules over plain values, for both peers."""

# id: (proven-capable, mandatory labels)
METHODS = {
    "realized-counterfactual-v1": (True, ["fixed_usage"]),
    "cache-licensed-replay-v1": (True, []),
    "shadow-measured-delta-v1": (False, ["fixed_usage", "volume_extrapolation"]),
    "cache-shadow-would-hit-v1": (False, ["fixed_usage"]),
    "evidence-scoped-v1": (False, ["fixed_usage"]),
    "evidence-global-v1": (False, ["fixed_usage"]),
    "seasonal-quantile-v1": (False, []),
    "linear-burn-v1": (False, []),
    "shadow-grade-wilson-v1": (False, []),
    "mechanism-byte-identical-v1": (False, []),
    "quality-calibrated-delta-v1": (False, ["same_segment", "fixed_window"]),
    "quality-reported-delta-v1": (False, []),
}
BASELINES = {
    "requested-model": "vs what you asked for, at your recorded usage",
    "top-tier-would": "vs always serving the top tier — assumes clients request the top tier",
    "measured-current": "vs this slice's actual recorded spend over the window",
    "prior-choice": "vs the tier that was serving this slice before the change, at your recorded usage",
    "projected-spend": "projected from your recorded traffic patterns; not a savings claim",
}
LABELS = [
    "fixed_usage",
    "volume_extrapolation",
    "cache_trajectory_modeled",
    "operator_asserted_eligibility",
    "fingerprint_approximated",
    "same_segment",
    "fixed_window",
]


def broken_rules(verdict, capable, mandatory, sentence, desc, evidence_ref, reason, labels):
    broken = []
    if desc != sentence:
        broken.append("baseline_desc_mismatch")
    if verdict == "PROVEN" and not (capable and evidence_ref):
        broken.append("proven_unlicensed")
    if verdict == "UNPROVABLE" and not reason:
        broken.append("reason_required")
    if not set(mandatory) <= set(labels):
        broken.append("label_dropped")
    return broken
