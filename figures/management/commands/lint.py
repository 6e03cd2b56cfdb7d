from argparse import ArgumentParser
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.core.management import CommandError

from figures.cli.base import FigureFileCommand
from figures.cli.output import format_diagnostics, format_figure_count
from figures.validation.codes import NoteCode
from figures.validation.validator import FigureValidator
from portal import clock
from portal.cli.base import get_api_key
from portal.utils import exactjson
from registry.api.serializers import load_registry_file
from registry.proposals import ScheduledChange
from registry.snapshot import Snapshot, load_initial_snapshot
lazy from portal.cli.client import APIClient

STRICT_NOTE_CODES = {NoteCode.DEPRECATED, NoteCode.WILL_BE_REJECTED}


class Command(FigureFileCommand):
    help = "Validate files of figures locally, without storing them."
    help_order = 21
    strict_failure_count = 0

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--registry",
            metavar="FILE",
            help="output of `registry export`; default: the live registry if FIGURE_PORTAL_KEY is set, else revision 1",
        )
        parser.add_argument(
            "--strict", action="store_true", help="also fail on a `deprecated` or `will_be_rejected` note"
        )

    def process_files(self, options: dict[str, Any]) -> None:
        validator, self.registry_source = load_validator(options["registry"], options["url"])
        self.registry = validator.registry
        received_at = clock.format_rfc3339(datetime.now(UTC))
        for file_name in options["files"]:
            for figure in self.read_figures(file_name):
                decision = validator.validate_payload(figure.payload, received_at)[0]
                self.outcome_counts[decision.outcome] += 1
                if options["strict"] and any(note["code"] in STRICT_NOTE_CODES for note in decision.notes):
                    self.strict_failure_count += 1
                for line in [decision.to_json().decode()] if options["json"] else format_diagnostics(figure, decision):
                    print(line)

    def iter_final_messages(self, has_finished: bool) -> Iterator[str]:
        if not (has_finished or self.outcome_counts):
            return
        for file_name in self.empty_files:
            yield f"{file_name}: error: the file contains no figures"
        if self.strict_failure_count:
            figure_count = format_figure_count(self.strict_failure_count)
            yield f"error: --strict fails {figure_count} with a `deprecated` or `will_be_rejected` note"
        yield f"Validated against revision {self.registry.revision}, {self.registry_source}."

    def has_failed(self) -> bool:
        return super().has_failed() or bool(self.empty_files or self.strict_failure_count)


def load_validator(registry_file: str | None, url: str) -> tuple[FigureValidator, str]:
    """Return a validator, and a phrase that describes the source of its registry.

    The source is `registry_file` if given, else the portal at `url` if an API key is set, else the built-in revision.
    """
    if registry_file:
        return FigureValidator(load_registry_file(registry_file)), f"from {registry_file}"
    if get_api_key():
        return _fetch_live_validator(url), f"live from {url}"
    source = "which is built in. To use your portal's registry, set FIGURE_PORTAL_KEY or pass --registry"
    return FigureValidator(load_initial_snapshot()), source


def _fetch_live_validator(url: str) -> FigureValidator:
    """Return a validator for the portal's current registry and scheduled changes, or raise `CommandError`."""
    client = APIClient(url)
    try:
        # Fetch the schedule first, so that a change that is published between the two requests is not missed.
        upcoming = exactjson.decode(client.request("GET", "upcoming"))["results"]
        registry = Snapshot.from_document(exactjson.decode(client.request("GET", "registry")))
        scheduled = [ScheduledChange.from_upcoming(change) for change in upcoming if change["state"] == "scheduled"]
        return FigureValidator(registry, scheduled)
    except CommandError as error:
        cause = str(error).rstrip(".")
        raise CommandError(f"{cause}. To lint offline, pass --registry or unset FIGURE_PORTAL_KEY.") from None
    except ValueError, TypeError, KeyError, AttributeError:
        raise client.build_unexpected_response_error() from None
