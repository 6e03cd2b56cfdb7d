"""Prometheus counters for stored decisions."""

import collections
from collections.abc import Iterable
from functools import cache

from prometheus_client import Counter

from figures.intake.requests import IntakeRequest
from figures.validation.engine import RuleResult
from portal.server.metrics import log_metric_errors

DECISION_COUNTER = Counter("figure_portal_decisions", "Stored decisions.", ["service", "outcome"])
ERROR_COUNTER = Counter("figure_portal_errors", "Stored rejections that have this error code.", ["service", "code"])

_get_labeled_counter = cache(Counter.labels)


@log_metric_errors
def record_decision_metrics(requests: Iterable[IntakeRequest]) -> None:
    """Count the outcomes and error codes of the stored `requests`. A code counts once for each figure that has it."""
    results_by_service: dict[str, list[RuleResult]] = collections.defaultdict(list)
    for request in requests:
        results_by_service[request.caller.name] += request.rule_results
    for service_name, results in results_by_service.items():
        for outcome, count in collections.Counter([result.outcome for result in results]).items():
            _get_labeled_counter(DECISION_COUNTER, service_name, outcome).inc(count)
        codes = [code for result in results if result.errors for code in {error.code for error in result.errors}]
        for code, count in collections.Counter(codes).items():
            _get_labeled_counter(ERROR_COUNTER, service_name, code).inc(count)
