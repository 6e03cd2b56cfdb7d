"""Split a file into batches whose idempotency keys derive from its content, so that a rerun stores no duplicates."""

import hashlib
import io
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from figures.cli.reader import InputFigure, parse_figure_file
from figures.intake.parsing import MAX_BATCH_BYTES, MAX_BATCH_FIGURES
from portal.cli.files import InputFileError, wrap_text_stream

type EncodedChunk = tuple[list[InputFigure], bytes]  # (figures, request body)


class _FigureReference(msgspec.Struct, gc=False):
    reference: str | None = None


_decode_reference = msgspec.json.Decoder(_FigureReference).decode


@dataclass
class UploadBatch:
    figures: list[InputFigure]
    body: bytes
    idempotency_key: str
    is_resumable: bool  # Whether a rerun would derive the same idempotency key.

    @cached_property
    def references(self) -> set[str] | None:
        """The `reference` values of the figures, or `None` if any figure can't be decoded."""
        try:
            return {reference for figure in self.figures if (reference := _decode_reference(figure.payload).reference)}
        except msgspec.DecodeError, UnicodeError, RecursionError:
            return None

    def can_send_concurrently_with(self, earlier_batch: UploadBatch) -> bool:
        """Return whether this batch may be stored before `earlier_batch`.

        Figures with the same reference must be stored in file order. Both batches must also be resumable, because
        only a rerun can fill the gap if `earlier_batch` fails.
        """
        is_duplicate = self.idempotency_key == earlier_batch.idempotency_key  # The same content was passed twice.
        if is_duplicate or not (self.is_resumable and earlier_batch.is_resumable):
            return False
        if self.references is None or earlier_batch.references is None:
            return False
        return self.references.isdisjoint(earlier_batch.references)


class InputFile:
    """A file to submit.

    Unless the file is a pipe, the constructor parses and hashes all of it. A syntax error therefore raises
    `InputFileError` before any batch is sent.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._digest: str | None = None
        self._expected_chunks: list[tuple[int, int]] = []  # (figure count, hash of the body) for each batch
        if _can_read_twice(name):
            hashing_file = _HashingFile(name)
            with wrap_text_stream(io.BufferedReader(hashing_file)) as text_file:
                chunks = _iter_encoded_chunks(parse_figure_file(name, text_file))
                self._expected_chunks = [(len(figures), hash(body)) for figures, body in chunks]
            self._digest = hashing_file.sha256.hexdigest()

    def iter_batches(self, figures: Iterator[InputFigure], *, force_resend: bool) -> Iterator[UploadBatch]:
        """Group `figures`, a new read of this file, into batches.

        The idempotency keys are random for a pipe or with `force_resend`. Raise `InputFileError` if the figures
        differ from those that the constructor read.
        """
        is_resumable = bool(self._digest) and not force_resend
        upload_id = self._digest if is_resumable else uuid4().hex
        chunks = self._iter_verified_chunks(figures) if self._digest else _iter_encoded_chunks(figures)
        for index, (chunk, body) in enumerate(chunks):
            # Idempotency keys never expire. Changing this format would store old files twice, and changing the batch
            # boundaries would cause a 409.
            yield UploadBatch(chunk, body, f"submit-{upload_id}-{index}", is_resumable)

    def _iter_verified_chunks(self, figures: Iterator[InputFigure]) -> Iterator[EncodedChunk]:
        """Yield chunks only while they match the content that `_digest` covers."""
        for figure_count, expected_hash in self._expected_chunks:
            chunk = list(islice(figures, figure_count))
            body = _encode_body(chunk)
            if hash(body) != expected_hash:
                raise InputFileError(self.name, "the file changed during the upload. A rerun would store all of it")
            yield chunk, body
        if next(figures, None):
            raise InputFileError(self.name, "the file grew during the upload. Submit only the appended figures")


class _HashingFile(io.FileIO):
    """Hashes bytes as the parser reads them, because a separate read might see different content."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.sha256 = hashlib.sha256()

    def readinto(self, buffer: Any) -> int:
        byte_count = super().readinto(buffer) or 0
        self.sha256.update(buffer[:byte_count])
        return byte_count


def _can_read_twice(file_name: str) -> bool:
    """Return true for a regular file, and for a directory so that opening it fails before any batch is sent."""
    return file_name != "-" and stat.S_IFMT(Path(file_name).stat().st_mode) in (stat.S_IFREG, stat.S_IFDIR)


def _iter_encoded_chunks(figures: Iterator[InputFigure]) -> Iterator[EncodedChunk]:
    """Group `figures` into the largest chunks that fit `MAX_BATCH_FIGURES` and `MAX_BATCH_BYTES`."""
    chunk: list[InputFigure] = []
    chunk_bytes = 0
    for figure in figures:
        if len(chunk) == MAX_BATCH_FIGURES or chunk_bytes + len(figure.payload) > MAX_BATCH_BYTES:
            yield chunk, _encode_body(chunk)
            chunk, chunk_bytes = [], 0
        chunk.append(figure)
        chunk_bytes += len(figure.payload) + 1
    if chunk:
        yield chunk, _encode_body(chunk)


def _encode_body(figures: list[InputFigure]) -> bytes:
    return b"\n".join([figure.payload for figure in figures])
