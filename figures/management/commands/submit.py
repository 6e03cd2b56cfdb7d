from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

import msgspec

from figures.cli.base import FigureFileCommand
from figures.cli.batches import InputFile, UploadBatch
from figures.cli.output import DecisionDiagnostics, format_diagnostics, format_figure_count
from figures.cli.uploader import BatchUploader
from portal.cli.client import APIClient


class Command(FigureFileCommand):
    help = "Send files of figures to a portal, with the API key in FIGURE_PORTAL_KEY."
    help_order = 20
    uploader: BatchUploader | None = None  # Stays `None` in a dry run, which has no stored figures to report.

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--dry-run", action="store_true", help="validate the figures without storing them")
        parser.add_argument("--again", action="store_true", help="store the figures even if the file was sent before")

    def process_files(self, options: dict[str, Any]) -> None:
        path = "figures/batch/check" if options["dry_run"] else "figures/batch"
        decision_type = msgspec.Raw if options["json"] else DecisionDiagnostics
        uploader = BatchUploader(APIClient(options["url"]), path, self.outcome_counts, decision_type)
        self.uploader = None if options["dry_run"] else uploader
        input_files = [InputFile(file_name) for file_name in options["files"]]
        batches = (
            batch
            for input_file in input_files
            for batch in input_file.iter_batches(self.read_figures(input_file.name), force_resend=options["again"])
        )
        uploader.send_batches(batches, _print_decisions if options["json"] else _print_diagnostics)

    def iter_final_messages(self, has_finished: bool) -> Iterator[str]:
        for file_name in self.empty_files:
            yield f"{file_name}: warning: the file contains no figures"
        if not (self.uploader and self.uploader.last_batch):
            return
        for batch in self.uploader.unconfirmed_batches:
            yield (
                f"No response for the batch of {format_figure_count(len(batch.figures))} starting at "
                f"{batch.figures[0].location}. The portal stored either the whole batch or none of it."
            )
        for file_name, replayed_count in self.uploader.replayed_counts.items():
            yield (
                f"{file_name}: {format_figure_count(replayed_count)} already stored, and skipped. "
                "Pass --again to store the file again."
            )
        if not has_finished and (self.outcome_counts or self.uploader.unconfirmed_batches):
            if self.uploader.last_batch.is_resumable:
                yield "Rerun the command to resume. If the file is unchanged, only the missing figures are stored."
            else:
                yield "An upload from a pipe or with --again can't be resumed: a rerun would store every figure again."


def _print_decisions(batch: UploadBatch, decisions: list[msgspec.Raw]) -> None:
    print(b"\n".join(decisions).decode())


def _print_diagnostics(batch: UploadBatch, decisions: list[DecisionDiagnostics]) -> None:
    pairs = zip(batch.figures, decisions, strict=True)
    if lines := [line for figure, decision in pairs for line in format_diagnostics(figure, decision)]:
        print("\n".join(lines))
