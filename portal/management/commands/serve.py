import os
import resource
import socket
from argparse import ArgumentParser
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from django.conf import settings
from django.core.management import CommandError
from django.db import connection, transaction
from django.db.models import Q
from django.template.loader import render_to_string

from portal.accounts import api_keys
from portal.accounts.services import create_person, create_service
from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand
from portal.db.connections import get_private_cluster
from portal.db.schema import migrate_database
from portal.db.sql import AdvisoryLock
from portal.models import Person, Service
from portal.roles import STAFF_ROLES
from portal.signals import first_service_added
lazy from portal.server.runner import run_server

BOOTSTRAP_LOCK = AdvisoryLock(4)
LISTEN_BACKLOG = 2048


class Command(DatabaseCommand):
    help = "Run the portal, its background jobs and, without DATABASE_URL, a private database."
    help_order = 10

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
        parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
        parser.add_argument(
            "--workers", type=int, default=min(os.process_cpu_count() or 1, 8), help="default: one per core, up to 8"
        )
        parser.add_argument("--reload", action="store_true", help="for development: one worker, restarted on edits")

    def execute(self, *args: Any, **options: Any) -> Any:
        if options["workers"] < 1:
            raise CommandError(f"--workers must be at least 1, not {options['workers']}.")
        # Bind first, so that the database is not modified if the port is unavailable.
        with _create_listener(options["host"], options["port"]) as self.listener:
            if settings.DEBUG and not ip_address(self.listener.getsockname()[0]).is_loopback:
                raise CommandError("With DEBUG on, error pages show secrets, so --host must be a loopback address.")
            return super().execute(*args, **options)

    def prepare_database(self) -> None:
        migrate_database()

    def handle(self, *, host: str, workers: int, reload: bool, **options: Any) -> None:
        address = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        url = settings.PUBLIC_URL or f"http://{address}:{self.listener.getsockname()[1]}"
        str(settings.SECRET_KEY)  # Create the key now, so that an unwritable directory fails at startup.
        self.create_initial_accounts(url)
        connection.close()
        self.stdout.write(f"Serving {url}/ (Ctrl-C stops it)")
        self.stdout.flush()
        _raise_open_file_limit()
        self.listener.listen(LISTEN_BACKLOG)
        run_server(self.listener, worker_count=workers, cluster=get_private_cluster(), reload=reload)

    def create_initial_accounts(self, url: str) -> None:
        """Create the `admin` user and a first service if they are needed, and print their credentials."""
        with transaction.atomic():
            BOOTSTRAP_LOCK.acquire()
            context: dict[str, Any] = {}
            # If a reviewer already exists, adding `admin` would end their right to publish as the only reviewer.
            existing_people = Person.objects.filter(Q(has_been_reviewer=True) | Q(username__iexact="admin"))
            if settings.PASSWORD_LOGIN_ENABLED and not existing_people.exists():
                context["person"], context["password"] = create_person("admin", STAFF_ROLES, actor=OPERATOR_ACTOR)
            if not Service.objects.exists():
                context["service"] = create_service("first-service", actor=OPERATOR_ACTOR)
                _, context["key"] = api_keys.issue_api_key(context["service"], actor=OPERATOR_ACTOR)
        if "key" in context:
            context["advice"] = [text for _, text in first_service_added.send(type(self), url=url, key=context["key"])]
        if context:
            self.stdout.write(render_to_string("portal/first_start.txt", {"url": url, **context}))


def _create_listener(host: str, port: int) -> socket.socket:
    """Return a socket bound to `host` and `port`, or raise `CommandError`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].rstrip(".")
        raise CommandError(f"Can't listen on {host} port {port}: {cause}. Choose another --port or --host.") from None


def _raise_open_file_limit() -> None:
    """Raise the soft limit on file descriptors, often 1,024, to the hard limit. Each connection uses one."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
