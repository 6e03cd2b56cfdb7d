from argparse import ArgumentParser
from typing import Any

from portal.accounts.services import get_person_by_name, update_person
from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand


class Command(DatabaseCommand):
    help = "Deactivate a person: end their sessions, suspend their API keys and block sign-in."
    help_order = 30

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name")

    def handle(self, *, name: str, **options: Any) -> None:
        person = get_person_by_name(name)
        # Passing the same roles as the merge base preserves a concurrent role change.
        has_changed = update_person(
            person, roles=person.roles, is_active=False, initial_values={"roles": person.roles}, actor=OPERATOR_ACTOR
        )
        self.stdout.write(f"Deactivated {person}." if has_changed else f"{person} is already deactivated.")
