from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from portal.cli.base import DatabaseCommand
from portal.db.backups import create_backup
from portal.db.connections import get_connection
from portal.db.schema import require_initialized_database


class Command(DatabaseCommand):
    help = "Write the whole database to a file, even while serving."

    def prepare_database(self) -> None:
        """Skip migrations and the server version check, so that a backup can be taken before an upgrade."""
        get_connection().allows_unsupported_version = True
        require_initialized_database()

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path)

    def handle(self, *, file: Path, **options: Any) -> None:
        create_backup(file)
        self.stdout.write(f"Wrote {file}. It does not contain the seal key. Back that up separately.")
