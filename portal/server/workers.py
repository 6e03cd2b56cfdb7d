"""Entry points of the child processes of `serve`."""

import gc
import multiprocessing
import os
import signal
import sys
from threading import Event, Thread

import django

from portal import jobs
from portal.server.metrics import allocate_metric_files
lazy from portal.server.gateway import Gateway


def create_application() -> Gateway:
    """Initialize a uvicorn worker process and return its ASGI application."""
    _initialize_process()
    application = Gateway()
    # Everything loaded so far lives as long as the process, so the garbage collector need not traverse it.
    gc.freeze()
    # A batcher thread releases the GIL at each query. By default it would wait 5 ms for a page's thread to yield it.
    sys.setswitchinterval(0.0005)
    return application


def create_reloading_application() -> Gateway:
    """Like `create_application`, but run the jobs in the same process, so that they are reloaded with it."""
    application = create_application()
    Thread(target=jobs.run_jobs, args=[jobs.REGISTERED_JOBS, Event()], daemon=True).start()
    return application


def run_jobs_process() -> None:
    """Initialize the jobs process and run the registered jobs until it is terminated."""
    # Ctrl-C reaches the whole process group. The parent sends SIGTERM when this process should stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _initialize_process()
    gc.freeze()
    jobs.run_jobs(jobs.REGISTERED_JOBS, stop=Event())


def _initialize_process() -> None:
    Thread(target=_terminate_when_orphaned, daemon=True).start()
    allocate_metric_files()
    django.setup()


def _terminate_when_orphaned() -> None:
    """Terminate this process when its parent exits. After a SIGKILL, orphans would keep the port bound."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
