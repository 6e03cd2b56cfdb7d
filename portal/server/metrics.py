"""Prometheus metrics, aggregated across a node's processes, and request logging."""

import logging
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from portal.utils.data_directory import create_private_directory

logger = logging.getLogger("portal.requests")

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

REQUEST_LATENCY = Histogram(
    "figure_portal_request_seconds",
    "Time from a request's arrival to its response.",
    ["route"],
    buckets=[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10],
)
REFUSAL_COUNTER = Counter("figure_portal_refusals", "Requests that were refused or failed.", ["status"])


_collectors: list[Collector] = []
_get_latency_histogram = cache(REQUEST_LATENCY.labels)


def allocate_metric_files() -> None:
    """Create this process's metric files and allocate their disk blocks. Call it at process start.

    Afterwards, updating a metric works even if the directory is deleted or the disk is full.
    """
    directory = _ensure_metrics_directory()
    _get_latency_histogram("other")
    REFUSAL_COUNTER.labels(503)
    for path in directory.glob(f"*_{os.getpid()}.db"):
        with path.open("r+b") as file:  # Writing to a sparse memory-mapped file on a full disk raises SIGBUS.
            file.write(path.read_bytes())


def _ensure_metrics_directory() -> Path:
    directory = Path(os.environ[METRICS_DIRECTORY_VARIABLE])
    create_private_directory(directory)
    return directory


def log_metric_errors[**Parameters](function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Decorate a function that records metrics, so that an exception is logged and does not fail the response."""

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception:
            logger.exception("counting failed")

    return wrapper


@log_metric_errors
def observe_request(
    method: str, route: str, status: int, seconds: float, *, is_refusal: bool, code: str | None = None
) -> None:
    """Record a request's metrics and log it.

    `route` is a URL pattern, never the requested path. `seconds` is the latency, and `code` is the problem code of a
    refusal, if known.
    """
    _get_latency_histogram(route).observe(seconds)
    if is_refusal:
        REFUSAL_COUNTER.labels(status).inc()
    level = logging.INFO if is_refusal else logging.DEBUG
    if logger.isEnabledFor(level):
        log_fields = {"method": method, "route": route, "status": status, "code": code, "seconds": round(seconds, 4)}
        logger.log(level, "request", extra=log_fields)


def register_collector(collector: Collector) -> None:
    """Register a collector that runs at each scrape, for values that are read from the database."""
    _collectors.append(collector)


def render_metrics() -> bytes:
    """Return all metrics in the Prometheus text format."""
    registry = CollectorRegistry()
    process_collector = (
        MultiProcessCollector(None, str(_ensure_metrics_directory()))
        if METRICS_DIRECTORY_VARIABLE in os.environ
        else REGISTRY
    )
    for collector in (process_collector, *_collectors):
        registry.register(collector)
    return generate_latest(registry)
