import sys
from argparse import ArgumentParser
from typing import Any

from django.db.models import Count, Sum
from django.template.defaultfilters import pluralize

from figures.integrity.seals import SealKeyMismatchError, count_unsealed_rows
from figures.integrity.verification import verify_history
from figures.models import Erasure, Seal
from portal.cli.base import DatabaseCommand
from portal.db.schema import require_initialized_database
from portal.utils.text import escape_unprintable


class Command(DatabaseCommand):
    help = "Check the whole history against its seals."
    help_order = 40

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--seal", metavar="DIGEST", help="fail unless a seal has this previously recorded digest")

    def prepare_database(self) -> None:
        require_initialized_database()
        super().prepare_database()

    def handle(self, *, seal: str | None, **options: Any) -> None:
        finding_count = 0
        try:
            # An empty --seal, such as an unset shell variable, must fail instead of skipping the check.
            for finding in verify_history(None if seal is None else seal.strip().lower() or "(none)"):
                finding_count += 1
                self.stdout.write(escape_unprintable(finding))
        except SealKeyMismatchError as error:
            sys.exit(f"The history can't be verified. {error}")
        if finding_count:
            sys.exit(f"The history does not match its seals. Differences: {finding_count:,}.")
        seal_summary = "{rows:,} rows under {seals:,} seals".format(
            **Seal.objects.aggregate(seals=Count("*"), rows=Sum("row_count", default=0))
        )
        self.stdout.write(f"The history is whole: {seal_summary}, and {count_unsealed_rows():,} still to seal.")
        if erasure_count := Erasure.objects.count():
            self.stdout.write(
                f"{erasure_count:,} submission{pluralize(erasure_count, ' was,s were')} erased, each by two people."
            )
