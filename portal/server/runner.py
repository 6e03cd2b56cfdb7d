"""Runs and supervises uvicorn's worker processes, the jobs process and the private database."""

import logging
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import uvicorn
from django.apps import apps
from django.conf import settings
from django.core.management import CommandError
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import ChangeReload, Multiprocess
from uvicorn.supervisors.multiprocess import SIGNALS

from portal import timeouts
from portal.db.cluster import PrivateCluster
from portal.jobs import compute_backoff_seconds
from portal.server import workers
from portal.server.metrics import METRICS_DIRECTORY_VARIABLE
from portal.server.workers import run_jobs_process
from portal.utils.data_directory import create_runtime_directory
from portal.utils.process import MALLOC_ENVIRONMENT, register_stop_handler

logger = logging.getLogger(__name__)

UVICORN_OPTIONS: dict[str, Any] = {
    "factory": True,
    "http": "portal.server.protocol:HttpProtocol",
    "loop": "uvloop",
    "ws": "none",
    "lifespan": "off",
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,  # The gateway applies FIGURE_PORTAL_PROXIES.
    "server_header": False,
    "timeout_keep_alive": timeouts.KEEP_ALIVE,
    "timeout_graceful_shutdown": timeouts.GRACEFUL_SHUTDOWN,
    "timeout_worker_healthcheck": timeouts.WORKER_HEALTH_CHECK,
}
BACKOFF_RESET_SECONDS = 10  # A process that ran for this long is restarted after the shortest delay again.


def run_server(listener: socket.socket, *, worker_count: int, cluster: PrivateCluster | None, reload: bool) -> None:
    """Serve on `listener` until a stop signal. With `reload`, one worker restarts whenever a source file changes."""
    # Nodes may share a data directory, but not an address.
    node_name = "-".join(map(str, [socket.gethostname(), *listener.getsockname()[:2]]))
    with create_runtime_directory(settings.DATA_DIRECTORY, node_name) as metrics_directory:
        os.environ.update({METRICS_DIRECTORY_VARIABLE: str(metrics_directory), **MALLOC_ENVIRONMENT})
        if reload:
            _run_reloader(listener)
        else:
            config = uvicorn.Config(f"{workers.__name__}:create_application", workers=worker_count, **UVICORN_OPTIONS)
            supervisor = Supervisor(config, listener, cluster)
            supervisor.run()
            if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
                raise CommandError("A web worker failed to start. The log has the cause.")


def _run_reloader(listener: socket.socket) -> None:
    directories = [apps.get_app_config(label).path for label in settings.PORTAL_APPS]
    factory = f"{workers.__name__}:create_reloading_application"
    config = uvicorn.Config(factory, reload=True, reload_dirs=directories, **UVICORN_OPTIONS)
    ChangeReload(config, uvicorn.Server(config).run, [listener]).run()


@dataclass
class Watchdog:
    """Restarts a process that uvicorn does not manage, with exponential backoff."""

    role: str
    is_alive: Callable[[], bool]
    start: Callable[[], None]
    failure_count: int = 0
    started_at: float = 0
    restart_at: float | None = None

    def poll(self) -> None:
        """Schedule a restart if the process has died, or perform one that is due. Call this periodically."""
        if self.is_alive():
            self.restart_at = None
            return
        now = time.monotonic()
        if self.restart_at is None:
            self.failure_count = self.failure_count + 1 if now - self.started_at < BACKOFF_RESET_SECONDS else 1
            delay = compute_backoff_seconds(self.failure_count)
            self.restart_at = now + delay
            logger.error("process died", extra={"role": self.role, "restart_in_seconds": delay})
        elif now >= self.restart_at:
            self.started_at, self.restart_at = now, None
            try:
                self.start()
            except (CommandError, OSError) as error:
                logger.error(str(error), extra={"role": self.role})


class Supervisor(Multiprocess):
    """uvicorn's supervisor, which also keeps the jobs process and the private database running."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, cluster: PrivateCluster | None) -> None:
        # uvicorn takes over SIGHUP and SIGQUIT, so `serve` would outlive its terminal and disregard `nohup`.
        handlers = {signal_number: signal.getsignal(signal_number) for signal_number in SIGNALS}
        super().__init__(config, [listener])
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        register_stop_handler(lambda signal_number: self.signal_queue.append(signal.SIGTERM))

        self.watchdogs = [Watchdog("background", lambda: self.jobs_process.is_alive(), self._start_jobs_process)]
        if cluster:
            self.watchdogs.append(Watchdog("database", cluster.is_reachable, cluster.ensure_started))

    def init_processes(self) -> None:
        super().init_processes()
        for process in self.processes:
            logger.info("process started", extra={"role": "web", "pid": process.pid})
        self._start_jobs_process()

    def keep_subprocess_alive(self) -> None:
        """Restart dead processes and log each restart. uvicorn calls this on every iteration of its loop."""
        previous_processes = list(self.processes)
        super().keep_subprocess_alive()
        for old_process, new_process in zip(previous_processes, self.processes, strict=True):
            if new_process is not old_process:
                logger.error("process died", extra={"role": "web", "status": old_process.exitcode})
                logger.info("process started", extra={"role": "web", "pid": new_process.pid})
        if not self.should_exit.is_set():
            for watchdog in self.watchdogs:
                watchdog.poll()

    def terminate_all(self) -> None:
        self.sockets[0].close()  # Otherwise new connections would wait in its backlog until the workers have exited.
        super().terminate_all()
        self.jobs_process.terminate()
        self.jobs_process.join()

    def _start_jobs_process(self) -> None:
        self.jobs_process = multiprocessing.get_context("spawn").Process(target=run_jobs_process, daemon=True)
        self.jobs_process.start()
        logger.info("process started", extra={"role": "background", "pid": self.jobs_process.pid})
