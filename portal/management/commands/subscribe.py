import os
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand
from portal.models import Service
from portal.notifications.events import EVENT_TYPES
from portal.notifications.services import create_subscription
from portal.utils.text import find_closest_name, format_suggestion, quote_input


class Command(DatabaseCommand):
    help = "Send notifications to a webhook, mail, Slack or Teams, and print the signing secret."
    help_order = 35

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("url", metavar="URL", help="the receiver's webhook, mail, Slack or Teams URL")
        parser.add_argument("--service", metavar="NAME", help="deliver only events about this service")
        parser.add_argument(
            "--event",
            metavar="TYPE",
            nargs="+",
            action="extend",
            help=f"event types to deliver (default: all of {', '.join(EVENT_TYPES)})",
        )
        parser.add_argument("--note", default="", help="a description of the receiver")

    def handle(self, *, url: str, service: str | None, event: list[str] | None, note: str, **options: Any) -> None:
        subscription, secret = create_subscription(
            url,
            events=event or [],
            service=None if service is None else _get_service(service),
            note=note,
            portal_url=os.environ.get("FIGURE_PORTAL_URL", "").strip().rstrip("/") or "http://127.0.0.1:8000",
            actor=OPERATOR_ACTOR,
        )
        self.stdout.write(
            f"Added {subscription}: {subscription.receiver} receives {subscription.scope}. "
            f"Its signing secret, which only webhooks use, is shown only now:\n{secret}"
        )


def _get_service(name: str) -> Service:
    services = Service.objects.in_bulk(field_name="name")
    if name not in services:
        suggestion = format_suggestion(find_closest_name(name, list(services)))
        raise CommandError(f"There is no service named {quote_input(name)}.{suggestion}")
    return services[name]
