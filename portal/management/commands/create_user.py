from argparse import ArgumentParser
from typing import Any

from django.db import transaction

from portal.accounts.api_keys import issue_api_key
from portal.accounts.services import create_person
from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand
from portal.roles import PERSON_ROLE_CHOICES


class Command(DatabaseCommand):
    help = "Create a person and print their password."
    help_order = 30

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name")
        parser.add_argument(
            "--role", dest="roles", action="extend", nargs="+", required=True, choices=dict(PERSON_ROLE_CHOICES)
        )
        parser.add_argument("--token", action="store_true", help="print an API key after the password")

    def handle(self, *, name: str, roles: list[str], token: bool, **options: Any) -> None:
        with transaction.atomic():
            person, password = create_person(name, roles, actor=OPERATOR_ACTOR)
            secrets = [password, issue_api_key(person, actor=OPERATOR_ACTOR)[1]] if token else [password]
        secret_description = "password and API key are" if token else "password is"
        self.stdout.write(f"Added {person} as {' and '.join(person.roles)}. Their {secret_description} shown only now:")
        self.stdout.write("\n".join(secrets))
