from argparse import ArgumentParser
from typing import Any

from django.conf import settings

from portal.accounts.services import get_person_by_name
from portal.accounts.sso.services import SIGN_IN_LINK_TTL_MINUTES, issue_sign_in_link
from portal.audit.services import OPERATOR_ACTOR
from portal.cli.base import DatabaseCommand, add_url_argument


class Command(DatabaseCommand):
    help = "Print a single-use sign-in link, which works without a password or single sign-on."
    help_order = 30

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("name")
        add_url_argument(parser)

    def handle(self, *, name: str, url: str, **options: Any) -> None:
        person = get_person_by_name(name)
        path = issue_sign_in_link(person, actor=OPERATOR_ACTOR)
        link = (settings.PUBLIC_URL or url.rstrip("/")) + path
        self.stdout.write(
            f"Single-use sign-in link for {person}, valid for {SIGN_IN_LINK_TTL_MINUTES} minutes:\n{link}"
        )
