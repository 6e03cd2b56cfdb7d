"""Periodic background jobs. Each app registers its own in its `jobs` module.

Every node runs every job, so a job that must not run concurrently takes an advisory lock.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Event, Thread

from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import connection

from portal.db.connections import prepare_connection
from portal.db.outages import get_outage_cause
from portal.http.problems import CONNECTION_ERRORS

logger = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 30

type JobFunction = Callable[[], None]


@dataclass(frozen=True)
class Job:
    function: JobFunction
    interval_seconds: float

    def run_until_stopped(self, stop: Event) -> None:
        """Run the job repeatedly until `stop` is set, with exponential backoff after failures."""
        failure_count = 0
        while not stop.is_set():
            failure_count = 0 if self._run_once() else failure_count + 1
            backoff_seconds = compute_backoff_seconds(failure_count) if failure_count else 0
            stop.wait(max(self.interval_seconds, backoff_seconds))

    def _run_once(self) -> bool:
        """Run the job and log any error. Return false to request a backoff, which a database outage does not."""
        log_fields = {"job": self.function.__name__}
        try:
            prepare_connection()
            self.function()
        except CONNECTION_ERRORS as error:
            logger.warning("job waits for the database", extra=log_fields | {"cause": get_outage_cause(error)})
            connection.close()
        except (CommandError, ImproperlyConfigured) as error:
            logger.error(str(error), extra=log_fields)
            return False
        except Exception:
            logger.exception("job failed", extra=log_fields)
            connection.close()
            return False
        return True


REGISTERED_JOBS: list[Job] = []


def register_job(*, interval_seconds: float) -> Callable[[JobFunction], JobFunction]:
    """Return a decorator that registers a function to run repeatedly, with `interval_seconds` between runs."""

    def register(function: JobFunction) -> JobFunction:
        REGISTERED_JOBS.append(Job(function, interval_seconds))
        return function

    return register


def run_jobs(jobs: Iterable[Job], stop: Event) -> None:
    """Run `jobs` until `stop` is set. Each has its own thread and connection, so none can block another."""
    for job in jobs:
        Thread(target=job.run_until_stopped, args=[stop], name=job.function.__name__, daemon=True).start()
    stop.wait()


def compute_backoff_seconds(failure_count: int) -> float:
    """Return the delay after `failure_count` consecutive failures: 0.25 s, doubling up to `MAX_BACKOFF_SECONDS`."""
    return min(0.25 * 2 ** min(failure_count - 1, 16), MAX_BACKOFF_SECONDS)
