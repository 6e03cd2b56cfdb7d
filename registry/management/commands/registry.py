import sys
from argparse import ArgumentParser
from typing import Any

import msgspec

from portal.api.serializers import validate_or_raise
from portal.cli.base import PortalCommand, add_url_argument
from portal.cli.client import APIClient, APIResponseError
from portal.cli.files import InputFileError, read_json_file
from portal.http.problems import ProblemError
from portal.utils import exactjson
from portal.utils.text import escape_unprintable
from registry.api.serializers import EntryDiffSerializer, ProposalSerializer, format_problem_errors, pop_proposal
from registry.conflicts import rebase_proposal
from registry.diffs import diff_snapshots
from registry.proposals import apply_proposal
from registry.snapshot import Snapshot

NO_CHANGE_MESSAGE = "This changes nothing: the current revision already has these values."


class Command(PortalCommand):
    help = "Export the registries as a file, or compare or propose an edited one."
    help_order = 22

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True)
        export_parser = subparsers.add_parser("export", help="print the registries as JSON")
        export_parser.add_argument("--revision", type=int, help="the revision number (default: the latest)")
        diff_parser = subparsers.add_parser(
            "diff", help="print what propose would change; exit 1 if there are differences"
        )
        propose_parser = subparsers.add_parser("propose", help="open a change from a file, unless it changes nothing")
        for subparser in (diff_parser, propose_parser):
            subparser.add_argument("file", help="an edited export, or only the fields to change; - is standard input")
        propose_parser.add_argument("--reason", help="the reason for the change; required unless the file has `reason`")
        propose_parser.add_argument("--effective-at", metavar="TIME", help="when to publish it, if approved by then")
        for subparser in (export_parser, diff_parser, propose_parser):
            add_url_argument(subparser)

    def handle(self, *, action: str, url: str, **options: Any) -> None:
        client = APIClient(url)
        if action == "export":
            self.stdout.write(msgspec.json.format(_fetch_registry(client, options["revision"]), indent=2).decode())
        elif action == "diff":
            self.handle_diff(client, options["file"])
        else:
            overrides = {name: options[name] for name in ("reason", "effective_at") if options[name]}
            self.handle_propose(client, _read_document(options["file"]) | overrides)

    def handle_diff(self, client: APIClient, path: str) -> None:
        """Print what the file at `path` would change in the current revision. Exit with 1 if there are differences."""
        try:
            # The serializer requires `reason`, which a diff does not use.
            values = validate_or_raise(
                ProposalSerializer(data=_read_document(path) | {"reason": "None."}), 422, "invalid_body", ""
            )
            base, current = (
                Snapshot.from_document(exactjson.decode(_fetch_registry(client, revision)))
                for revision in (values["revision"], None)
            )
            proposal = rebase_proposal(pop_proposal(values), base, current)
        except ProblemError as problem:
            raise InputFileError(path, f"the proposal is invalid. {format_problem_errors(problem)}") from None
        if not proposal:
            self.stderr.write(NO_CHANGE_MESSAGE, style_func=str)
            return
        self.print_diff(EntryDiffSerializer(diff_snapshots(current, apply_proposal(proposal, current)), many=True).data)
        sys.exit(1)

    def handle_propose(self, client: APIClient, document: dict[str, Any]) -> None:
        """Open a change from `document`, and print its diff and URL. An empty diff is not an error."""
        try:
            change = exactjson.decode(
                client.request("POST", "changes", content=exactjson.encode(document), retry=False)
            )
        except APIResponseError as error:
            if error.code != "no_change":
                raise
            self.stdout.write(NO_CHANGE_MESSAGE)
            return
        self.print_diff(change["diff"])
        self.stdout.write(f"Opened change {change['id']} for review: {client.url}/admin/changes/{change['id']}/")

    def print_diff(self, diff: Any) -> None:
        """Print `diff`, a list in the format of `EntryDiffSerializer`."""
        for entry in diff:
            fields = ", ".join(field["field"] for field in entry["changes"])
            self.stdout.write(escape_unprintable(f"{entry['action']} {entry['registry']}/{entry['id']}: {fields}"))
            for field in entry["changes"]:
                before, after = (exactjson.encode(field[side]).decode() for side in ("before", "after"))
                self.stdout.write(escape_unprintable(f"  {field['field']}: {before} -> {after}"))


def _fetch_registry(client: APIClient, revision: int | None) -> bytes:
    """Return the JSON document of `revision`, or of the latest revision if it is None."""
    return client.request("GET", "registry", params={} if revision is None else {"revision": revision})


def _read_document(path: str) -> dict[str, Any]:
    document = read_json_file(path)
    if not isinstance(document, dict):
        raise InputFileError(path, "a proposal is one JSON object, as `registry export` writes it")
    return document
