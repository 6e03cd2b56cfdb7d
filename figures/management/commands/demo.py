import os
import shutil
import sys
import tempfile
from argparse import SUPPRESS, ArgumentParser
from datetime import timedelta
from typing import Any, NoReturn

from django.conf import settings
from django.core.management import CommandError

from figures.demo.scenario import DEMO_DURATION_DAYS, DemoScenario
from figures.demo.webhook import run_webhook_receiver
from portal import clock
from portal.management.commands import serve

RESTARTED_FLAG = "--on-temporary-data"
SETTINGS_VARIABLE_PREFIXES = ("DATABASE_URL", "DJANGO_SETTINGS_MODULE", "FIGURE_PORTAL_")


class Command(serve.Command):
    help = "Serve a month of synthetic data from a temporary directory."
    help_order = 11

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(RESTARTED_FLAG, dest="restarted", action="store_true", help=SUPPRESS)

    def execute(self, *args: Any, **options: Any) -> Any:
        if not options["restarted"]:
            _restart_with_temporary_data()
        if not settings.PRIVATE_DATABASE or any(settings.DATA_DIRECTORY.iterdir()):
            raise CommandError(
                "The demo needs a private database and an empty data directory. Run `figure-portal demo`."
            )
        try:
            with run_webhook_receiver() as self.webhook_url:
                return super().execute(*args, **options)
        finally:
            shutil.rmtree(settings.DATA_DIRECTORY)

    def prepare_database(self) -> None:
        with clock.freeze_time(clock.now() - timedelta(DEMO_DURATION_DAYS + 1)):
            super().prepare_database()

    def create_initial_accounts(self, url: str) -> None:
        self.stdout.write("Generating a month of traffic…")
        self.stdout.flush()
        scenario = DemoScenario(portal_url=url, webhook_url=self.webhook_url)
        scenario.run()
        self.stdout.write(
            f"\nSign in at {url}/admin/ as any of these users. The data is deleted when the demo stops.\n"
        )
        for person, password in scenario.passwords.items():
            self.stdout.write(f"  {person.username:12}{password}")
        self.stdout.write(f"\nThe key of the service router is {scenario.api_keys['router']}\n\n")


def _restart_with_temporary_data() -> NoReturn:
    """Re-execute this process with a temporary data directory, because the loaded settings refer to the real one."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS_VARIABLE_PREFIXES)}
    environment["FIGURE_PORTAL_DATA"] = tempfile.mkdtemp(prefix="figure-portal-demo-")
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:], RESTARTED_FLAG], environment)
