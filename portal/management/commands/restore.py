from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from portal.cli.base import DatabaseCommand
from portal.db.backups import restore_backup


class Command(DatabaseCommand):
    help = "Load a backup into a new data directory or an empty database."

    def prepare_database(self) -> None:
        """Skip migrations, since the backup contains the schema."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path)

    def handle(self, *, file: Path, **options: Any) -> None:
        restore_backup(file)
        self.stdout.write(f"Restored {file}. Run `verify` with the seal key that it was sealed with.")
