from argparse import ArgumentParser
from typing import Any

from portal.accounts.services import get_person_by_name, reset_password
from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand


class Command(DatabaseCommand):
    help = "Reset a person's password and print the new one."
    help_order = 30

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name")

    def handle(self, *, name: str, **options: Any) -> None:
        person = get_person_by_name(name)
        password = reset_password(person, actor=OPERATOR_ACTOR)
        self.stdout.write(f"The new password of {person} is shown only now:\n{password}")
