"""Storage of decisions in compressed blocks. A block is one zstd frame with one line of JSON per decision.

The ids of a request are consecutive from a multiple of 64, and every 64th row stores the block for itself and the next
63. If a decision exceeds `MAX_SHARED_DECISION_BYTES`, each of those rows stores a one-line block instead. Format 1
decisions and the outlines of erased decisions are stored as text in `Submission.decision`.

Blocks are compressed with a dictionary that was trained on synthetic figures like the demo's. Stored frames reference
its id, 1, and cannot be decompressed without it, so it must never change. To read a block manually, run `zstd -d -D
decisions.v1.zdict`.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from compression import zstd
from functools import partial
from importlib.resources import files
from io import BytesIO
from itertools import chain, groupby, islice
from typing import NamedTuple
from uuid import UUID

from figures.models import Submission
from portal.db.binary import BinaryCursor, UUIDArray
from portal.http.problems import ProblemError

DECISIONS_PER_BLOCK = 64
MAX_SHARED_DECISION_BYTES = 4096  # bounds the data that is decompressed to read one decision
BLOCK_FETCH_ROW_COUNT = 128
COMPRESSION_LEVEL = -3  # Level 1 is 20% smaller, but takes up to twice as long to write and to read.

_ZSTD_DICTIONARY = zstd.ZstdDict(files("figures").joinpath("decisions.v1.zdict").read_bytes())
_SELECT_BLOCKS_SQL = "SELECT uuid_send(id), packed_decision FROM figures_submission WHERE id = ANY (%b)"
_SELECT_ROW_DECISIONS_SQL = (
    "SELECT uuid_send(id), textsend(decision), packed_decision FROM figures_submission WHERE id = ANY (%b)"
)


class _ThreadState(threading.local):
    """The compressor and cursor, which each thread reuses and cannot share."""

    def __init__(self) -> None:
        compressor = zstd.ZstdCompressor(COMPRESSION_LEVEL, zstd_dict=_ZSTD_DICTIONARY.as_digested_dict)
        self.compress = partial(compressor.compress, mode=zstd.ZstdCompressor.FLUSH_FRAME)
        self.cursor = BinaryCursor()


_thread_state = _ThreadState()


def pack_decisions(lines: list[bytes]) -> list[bytes | None]:
    """Return `packed_decision` for each row of a request. `lines` are its decisions as newline-terminated JSON."""
    blocks: list[bytes | None] = []
    for start in range(0, len(lines), DECISIONS_PER_BLOCK):
        block_lines = lines[start : start + DECISIONS_PER_BLOCK]
        if max(map(len, block_lines)) > MAX_SHARED_DECISION_BYTES:
            blocks += map(_thread_state.compress, block_lines)
        else:
            blocks += [_thread_state.compress(b"".join(block_lines)), *[None] * (len(block_lines) - 1)]
    return blocks


def unpack_block(block: bytes | None) -> list[bytes]:
    """Return the lines of `block` without their newlines, or [] if the block is None or corrupt."""
    try:
        return [line[:-1] for line in BytesIO(zstd.decompress(block, _ZSTD_DICTIONARY))] if block else []
    except zstd.ZstdError:  # The block was altered, which `verify` reports.
        return []


def iter_decision_json(ids: Iterable[int]) -> Iterator[bytes]:
    """Yield the decision JSON for each of `ids` (`UUID.int` values), in order, fetching in batches.

    Raise a 409 `ProblemError` if a decision is missing or corrupt.
    """
    for decision in iter_decision_json_or_empty(ids):
        if not decision:
            raise build_history_altered_error()
        yield decision


def iter_decision_json_or_empty(ids: Iterable[int]) -> Iterator[bytes]:
    """Like `iter_decision_json`, but yield b"" for a decision that is missing or corrupt."""
    return chain.from_iterable(_iter_decision_batches(ids))


def read_decision_json(submission_id: UUID) -> bytes:
    """Return one decision's JSON, or raise a 409 `ProblemError` if it is missing or corrupt."""
    return next(iter_decision_json([submission_id.int]))


class BlockRewrite(NamedTuple):
    """A replacement for the `packed_decision` of the submission `row_id`."""

    row_id: UUID
    old_block: bytes
    new_block: bytes


def build_block_rewrite(submission_id: UUID) -> BlockRewrite | None:
    """Return the rewrite that blanks the submission's line in its block, or None if no block contains its decision."""
    for block_row_id in (UUID(int=submission_id.int & -DECISIONS_PER_BLOCK), submission_id):
        block = Submission.objects.filter(id=block_row_id).values_list("packed_decision", flat=True).first()
        lines, line_index = unpack_block(block), submission_id.int - block_row_id.int
        if block and any(lines[line_index : line_index + 1]):
            lines[line_index] = b""
            return BlockRewrite(block_row_id, block, _thread_state.compress(b"".join(line + b"\n" for line in lines)))
    return None


def _iter_shared_block_lines(ids: Iterable[int]) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield `(ids, lines)` for each run of `ids` that share a block. An id that the block lacks gets b""."""
    runs = ((block_id, [*run_ids]) for block_id, run_ids in groupby(ids, key=lambda id: id & -DECISIONS_PER_BLOCK))
    while batch := [*islice(runs, BLOCK_FETCH_ROW_COUNT)]:
        rows = _fetch_columns_by_id(_SELECT_BLOCKS_SQL, [block_id for block_id, _ in batch])
        blocks = {block_id: block for block_id, [block] in rows.items()}
        for block_id, run_ids in batch:
            lines = unpack_block(blocks.get(block_id)) + [b""] * DECISIONS_PER_BLOCK
            yield run_ids, [lines[id - block_id] for id in run_ids]


def _iter_decision_batches(ids: Iterable[int]) -> Iterator[list[bytes]]:
    """Yield lists of decisions. Short runs are merged, so that one query fetches the missing lines of many runs."""
    batch_ids: list[int] = []
    batch_lines: list[bytes] = []
    for run_ids, run_lines in _iter_shared_block_lines(ids):
        batch_ids += run_ids
        batch_lines += run_lines
        if len(batch_ids) >= BLOCK_FETCH_ROW_COUNT:
            yield _fill_missing_lines(batch_ids, batch_lines)
            batch_ids, batch_lines = [], []
    yield _fill_missing_lines(batch_ids, batch_lines)


def _fill_missing_lines(ids: list[int], lines: list[bytes]) -> list[bytes]:
    """Return `lines`, with each empty line replaced by the text or one-line block in that submission's own row."""
    if all(lines):
        return lines
    rows = _fetch_columns_by_id(
        _SELECT_ROW_DECISIONS_SQL, [id for id, line in zip(ids, lines, strict=True) if not line]
    )
    decisions_by_id = {id: text or b"".join(unpack_block(block)[:1]) for id, (text, block) in rows.items()}
    return [line or decisions_by_id.get(id, b"") for id, line in zip(ids, lines, strict=True)]


def _fetch_columns_by_id(query: str, ids: Sequence[int]) -> dict[int, list[bytes | None]]:
    rows = _thread_state.cursor.fetch_all(query, UUIDArray.from_integers(ids))
    return {int.from_bytes(id): columns for id, *columns in rows}


def build_history_altered_error() -> ProblemError:
    """Return the 409 error for stored history that is missing, corrupt or inconsistent with its seal."""
    detail = "The stored history does not match its seals. Ask the operator to run `verify`."
    return ProblemError(409, "history_altered", detail)
