from argparse import ArgumentParser
from typing import Any

from django.db import transaction

from portal.accounts.api_keys import issue_api_key
from portal.accounts.services import create_service
from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand


class Command(DatabaseCommand):
    help = "Create a service and print its API key."
    help_order = 30

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name")
        parser.add_argument("--owner", default="", help="the team or person responsible for the service")

    def handle(self, *, name: str, owner: str, **options: Any) -> None:
        with transaction.atomic():
            service = create_service(name, owner=owner.strip(), actor=OPERATOR_ACTOR)
            _, secret = issue_api_key(service, actor=OPERATOR_ACTOR)
        self.stdout.write(f"Added the service {service}. Its API key is shown only now:\n{secret}")
