"""The base class of `verify_receipt` and `verify_evidence`."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import IO, Any

from django.core.management import CommandError

from figures.integrity.formats import VerifierKey
from figures.integrity.merkle import ProofError
from portal.cli.base import PortalCommand
from portal.cli.files import open_binary
from portal.utils.text import escape_unprintable


class OfflineVerificationCommand(PortalCommand):
    """Verifies a file against the log's verifier key, without a database or network. Exits 1 on failure."""

    help_order = 41

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE")
        parser.add_argument("--key", required=True, help="the log's verifier key, from a trusted source")

    def handle(self, *, file: str, key: str, **options: Any) -> None:
        try:
            verifier_key = VerifierKey.parse(key)
        except ValueError as error:
            raise CommandError(f"--key: {error}") from None
        with open_binary(file) as stream:
            try:
                lines = list(self.verify_file(stream, verifier_key))
            except ProofError as error:
                sys.exit(escape_unprintable(f"{file} does not verify. {error}"))
        for line in lines:
            self.stdout.write(escape_unprintable(line))

    def verify_file(self, file: IO[bytes], key: VerifierKey) -> Iterator[str]:
        """Verify `file` and yield the lines to print, or raise `ProofError`, in which case none is printed."""
        raise NotImplementedError
