from threading import Event
from typing import Any

from portal import jobs
from portal.cli.base import DatabaseCommand
from portal.utils.process import register_stop_handler


class Command(DatabaseCommand):
    help = "Run the background jobs without a web server, until stopped."
    help_order = 12

    def handle(self, **options: Any) -> None:
        stop_event = Event()
        register_stop_handler(lambda signal_number: stop_event.set())
        jobs.run_jobs(jobs.REGISTERED_JOBS, stop_event)
