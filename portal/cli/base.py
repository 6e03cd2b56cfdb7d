"""Base classes and shared options of management commands.

The URL and API key options are here, not in `portal.cli.client`, so that parsing arguments does not import httpx.
"""

import os
from argparse import ArgumentParser
from typing import Any

from django.core.management import BaseCommand, CommandParser

from portal.db.connections import ensure_database_running
from portal.db.schema import migrate_database


class PortalCommand(BaseCommand):
    """A command that is listed by `--help` and skips Django's system checks."""

    help_order = 50  # The sort key in the `--help` list.
    requires_system_checks = []
    suppressed_base_arguments = {
        "--force-color",
        "--no-color",
        "--pythonpath",
        "--settings",
        "--traceback",
        "--verbosity",
        "--version",
    }

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        # Django then re-raises a CommandError, which `main` prints as one escaped line with exit status 2.
        parser.set_defaults(traceback=True)
        return parser


class DatabaseCommand(PortalCommand):
    """A command that needs the database. The private cluster, if used, runs until the command exits."""

    def execute(self, *args: Any, **options: Any) -> Any:
        with ensure_database_running():
            self.prepare_database()
            return super().execute(*args, **options)

    def prepare_database(self) -> None:
        """Migrate an empty database, and refuse an outdated one. Runs before `handle`; subclasses may override it."""
        migrate_database(upgrade=False)


def add_url_argument(parser: ArgumentParser) -> None:
    default = os.environ.get("FIGURE_PORTAL_URL") or "http://127.0.0.1:8000"
    parser.add_argument("--url", default=default, help="default: FIGURE_PORTAL_URL, or http://127.0.0.1:8000")


def get_api_key() -> str:
    return os.environ.get("FIGURE_PORTAL_KEY", "").strip()
