from typing import Any

from django.core.management import CommandError

from figures.integrity.seals import get_latest_seal, seal_and_backfill
from portal.cli.base import DatabaseCommand


class Command(DatabaseCommand):
    help = "Seal pending rows, and print the newest seal's digest."
    help_order = 40

    def handle(self, **options: Any) -> None:
        seal_and_backfill()
        latest_seal = get_latest_seal()
        if latest_seal is None:
            raise CommandError("The database has no seals and no pending rows. Run `verify`.")
        self.stdout.write(
            f"All is sealed, up to {latest_seal}. Note its digest outside the portal:\n{latest_seal.digest}"
        )
