"""The background job runner."""

import threading
from itertools import count

import pytest

from portal import jobs
from portal.jobs import compute_backoff_seconds
from tests.support.databases import execute_sql
from tests.support.processes import wait_until


@pytest.mark.django_db(transaction=True)
def test_failing_job_is_logged_and_retried_without_blocking_others(db, caplog):
    stop, attempts, completed_runs = threading.Event(), count(), []

    def fail_twice():
        execute_sql("SELECT 1 / %s", [next(attempts) // 2])
        completed_runs.append("fail_twice")

    def record_run():
        completed_runs.append("record_run")

    def block_until_stopped():
        stop.wait()

    runner = threading.Thread(
        target=jobs.run_jobs,
        args=([jobs.Job(function, 0.01) for function in (block_until_stopped, fail_twice, record_run)], stop),
    )
    runner.start()
    try:
        wait_until(lambda: "fail_twice" in completed_runs)
    finally:
        stop.set()
        runner.join()
    assert completed_runs[0] == "record_run"
    assert [(record.message, record.job) for record in caplog.records] == [("job failed", "fail_twice")] * 2


@pytest.mark.parametrize(("failure_count", "expected_seconds"), [(1, 0.25), (2, 0.5), (3, 1), (10_000, 30)])
def test_backoff_doubles_up_to_maximum(failure_count, expected_seconds):
    assert compute_backoff_seconds(failure_count) == expected_seconds
