"""The base class of the `lint` and `submit` commands."""

import os
import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from figures.cli.output import format_outcome_summary
from figures.cli.reader import InputFigure, parse_figure_file
from figures.validation.codes import Outcome
from portal.cli.base import PortalCommand, add_url_argument
from portal.cli.files import open_binary, wrap_text_stream
from portal.utils.text import escape_unprintable

FIGURES_PER_PROGRESS_UPDATE = 1000


class FigureFileCommand(PortalCommand):
    """Reads files of figures, prints diagnostics and a summary line, and exits with status 1 if `has_failed`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.outcome_counts: Counter[str] = Counter()
        self.empty_files: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "files", nargs="+", metavar="FILE", help="a figure, an array or JSON Lines; - is standard input"
        )
        parser.add_argument("--json", action="store_true", help="print the decisions as JSON Lines")
        add_url_argument(parser)

    def process_files(self, options: dict[str, Any]) -> None:
        """Print the result for each figure in `options["files"]`, and count it in `outcome_counts`."""
        raise NotImplementedError

    def iter_final_messages(self, has_finished: bool) -> Iterator[str]:
        """Yield the lines to print to standard error on exit. `has_finished` is false if `process_files` raised."""
        raise NotImplementedError

    def has_failed(self) -> bool:
        return bool(self.outcome_counts[Outcome.REJECTED])

    def handle(self, **options: Any) -> None:
        try:
            with _create_progress_bar() as self.progress:
                self.process_files(options)
        except BaseException:
            if self.outcome_counts:
                print(f"Stopped after {format_outcome_summary(self.outcome_counts)}", file=sys.stderr)
            self._print_final_messages(has_finished=False)
            raise
        sys.stdout.flush()  # If both streams go to one log, the diagnostics must come first.
        self._print_final_messages(has_finished=True)
        summary_stream = sys.stderr if options["json"] else sys.stdout
        print(format_outcome_summary(self.outcome_counts), file=summary_stream, flush=True)
        if self.has_failed():
            sys.exit(1)

    def read_figures(self, file_name: str) -> Iterator[InputFigure]:
        """Yield the figures in a file (`-` for standard input). Add the file to `empty_files` if it has none."""
        display_name = "<stdin>" if file_name == "-" else file_name
        binary_file = open_binary(file_name)
        with wrap_text_stream(binary_file) as text_file:
            figures = parse_figure_file(display_name, text_file)
            if first_figure := next(figures, None):
                yield first_figure
                if self.progress:
                    figures = _track_progress(figures, binary_file, display_name, self.progress)
                yield from figures
            else:
                self.empty_files.append(display_name)

    def _print_final_messages(self, has_finished: bool) -> None:
        for message in self.iter_final_messages(has_finished):
            print(escape_unprintable(message), file=sys.stderr)


def _track_progress(
    figures: Iterator[InputFigure], file: BinaryIO, display_name: str, progress: Progress
) -> Iterator[InputFigure]:
    """Yield `figures`, and show the read offset of `file` in `progress`."""
    file_size = os.fstat(file.fileno()).st_size if file.seekable() else None
    task = progress.add_task(escape_unprintable(display_name), total=file_size)
    for index, figure in enumerate(figures):
        if file_size and index % FIGURES_PER_PROGRESS_UPDATE == 0:
            progress.update(task, completed=file.tell())
        yield figure
    progress.remove_task(task)


def _create_progress_bar() -> AbstractContextManager[Progress | None]:
    """Return a context manager for a progress bar, or for `None` if standard error is not a terminal."""
    if not sys.stderr.isatty():
        return nullcontext()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
