"""Digests of sealed rows, seals, tree heads and erasures.

Stored digests depend on every byte that is hashed here, so the inputs and their order must never change.

Rows are hashed in runs. A run is an aligned range of `get_run_length` consecutive ids. Ids are passed as integers
(`UUID.int`), so `id & -run_length` is the first id of a row's run.
"""

import hashlib
import hmac
import json
import struct
from base64 import b64decode
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.db import ProgrammingError, connection, transaction
from django.db.models import QuerySet

from figures.integrity import merkle
from figures.integrity.log import DECISION_ENTRY_TYPE, ENTRY_TYPE_BY_TABLE, encode_log_entry
from figures.integrity.outlines import decode_outline
from figures.models import Erasure, Seal, Submission
from figures.storage import DECISIONS_PER_BLOCK, iter_decision_json_or_empty
from portal import clock
from portal.db.binary import BinaryCursor, UUIDArray

# Seals cover this column by its decisions' leaf hashes, not by its bytes, because an erasure rewrites the block.
PACKED_DECISION_COLUMN = "packed_decision"
# Replaces the leaf hash of a row that was altered or deleted before it entered the tree, so the row gets no receipt.
VOID_LEAF_HASH = merkle.hash_leaf(b"")


class SealContents(NamedTuple):
    """The result of hashing a seal's rows. One read yields both the digest and the Merkle leaf hashes."""

    digest: str
    ids: list[int]  # ascending
    leaf_hashes: list[bytes]  # one per id; empty if the table holds no log entries or a row is missing

    def get_leaf_hashes_or_void(self, row_count: int) -> list[bytes]:
        """Return `row_count` leaf hashes. If a row is missing, positions are unknown, so all are `VOID_LEAF_HASH`."""
        return self.leaf_hashes if len(self.leaf_hashes) == row_count else [VOID_LEAF_HASH] * row_count


class ErasedRow(NamedTuple):
    """The hashes that an erasure preserves, so that the row's seal still verifies."""

    sealed_digest: bytes  # digest of the row's run when it was sealed
    remaining_digest: bytes  # digest of that run without this row and the rows erased earlier
    leaf_hash: bytes


type ErasedRowsById = Mapping[int, ErasedRow]  # the erased rows of one seal


class RunDigest(NamedTuple):
    digest: bytes
    row_count: int


def _compute_hmac(message: str) -> str:
    """Return the hex HMAC-SHA256 of `message` under `SEAL_KEY`."""
    return hmac.new(str(settings.SEAL_KEY).encode(), message.encode(), hashlib.sha256).hexdigest()


def get_seal_key_id() -> str:
    """Return a fingerprint that identifies `SEAL_KEY` without revealing it."""
    return _compute_hmac("key id")[:16]


def derive_signing_seed() -> bytes:
    """Derive the log's Ed25519 private key from `SEAL_KEY`."""
    return bytes.fromhex(_compute_hmac("log signing key"))


def get_run_length(columns: Sequence[str]) -> int:
    """Return the number of consecutive ids that share one digest in a seal over `columns`.

    Hashing submissions a block at a time is twice as fast as hashing each row. Other tables, and format 1 seals, have
    one digest per row.
    """
    return DECISIONS_PER_BLOCK if PACKED_DECISION_COLUMN in columns else 1


def build_run_digest_sql(table: str, columns: Sequence[str]) -> str:
    """Return a query that selects the digest and row count of each run, in id order.

    Its parameters are three uuid arrays: the runs' first ids, their last ids, and the ids to exclude from the digests.
    Rows are hashed in PostgreSQL's binary format, which no session setting affects.
    """
    quote = connection.ops.quote_name
    column_list = ", ".join(quote(name) for name in columns if name != PACKED_DECISION_COLUMN)
    row_bytes_sql = f"CASE WHEN id <> ALL (erased_ids) THEN pg_catalog.record_send(ROW({column_list})) ELSE '' END"
    if table == Submission._meta.db_table and PACKED_DECISION_COLUMN not in columns:
        # A block added to a format 1 row would override the decisions of adjacent rows, so it must break the seal.
        row_bytes_sql = f"CASE WHEN {PACKED_DECISION_COLUMN} IS NULL THEN {row_bytes_sql} ELSE 'altered' END"
    return f"""
        SELECT run_digest.* FROM unnest(%b, %b) AS run (run_start, run_end), CAST(%b AS uuid[]) AS erased_ids, LATERAL (
            SELECT pg_catalog.sha256(coalesce(pg_catalog.string_agg(data, ''), '')), count(*) FROM (
                SELECT {row_bytes_sql} AS data FROM {quote(table)}
                WHERE id BETWEEN run_start AND run_end ORDER BY id LIMIT {get_run_length(columns)}
            ) run_rows
        ) run_digest
        ORDER BY run_start
    """


def compute_rows_digest(columns: Sequence[str], run_digests: list[bytes], leaf_hashes: list[bytes]) -> str:
    """Return the value of `Seal.rows_digest`. `run_digests` and `leaf_hashes` must be in id order."""
    return hashlib.sha256(
        b"".join(run_digests + leaf_hashes if PACKED_DECISION_COLUMN in columns else run_digests)
    ).hexdigest()


def compute_tree_head_digest(size: int, root: bytes) -> str:
    """Return the HMAC that is stored as `TreeHead.digest`."""
    return _compute_hmac(f"tree {size} {root.hex()}")


def compute_erasure_digest(erasure: Erasure) -> str:
    """Return the HMAC that is stored as `Erasure.digest`."""
    field_names = [
        "id",
        "service_id",
        "submission_id",
        "index",
        "requested_by",
        "by",
        "reason",
        "outline",
        "group_id",
        "claim",
    ]
    values = [
        clock.format_rfc3339(erasure.at),
        erasure.sealed_as,
        *(str(getattr(erasure, name)) for name in field_names),
    ]
    return _compute_hmac(f"erasure {json.dumps(values, sort_keys=True)}")


def compute_seal_digest(seal: Seal, previous_digest: str) -> str:
    """Return the HMAC that is stored as `Seal.digest`. `previous_digest` is "" for the first seal."""
    sealed_at = clock.format_rfc3339(seal.sealed_at)
    values = [
        previous_digest,
        seal.number,
        sealed_at,
        seal.table,
        seal.columns,
        seal.row_count,
        seal.rows_digest,
        seal.key_id,
    ]
    return _compute_hmac(json.dumps(values))


def hash_table_rows(
    table: str, columns: Sequence[str], ids_sql: str, erased_rows: ErasedRowsById | None = None
) -> SealContents:
    """Hash `columns` of the rows of `table` whose ids the SQL array expression `ids_sql` yields.

    Rows in `erased_rows` contribute the hashes that they had before their erasure.
    """
    ids, erased_rows = _fetch_sorted_ids(ids_sql), erased_rows or {}
    runs = _compute_sealed_run_digests(table, columns, ids, erased_rows)
    leaf_hashes = _compute_leaf_hashes(table, ids, erased_rows)
    digest = compute_rows_digest(columns, [run.digest for run in runs.values()], leaf_hashes)
    return SealContents(digest, ids, leaf_hashes if sum(run.row_count for run in runs.values()) >= len(ids) else [])


def read_seal_contents(seal: Seal, erased_rows: ErasedRowsById | None = None) -> SealContents | None:
    """Rehash the rows that `seal` covers. Return None if it names an invalid or missing table or column."""
    # These names are interpolated into SQL, and an altered seal can contain arbitrary text.
    if not all(name and name.isidentifier() for name in [seal.table, *seal.columns]):
        return None
    try:
        with transaction.atomic():
            return hash_table_rows(seal.table, seal.columns, _build_row_ids_sql(seal), erased_rows)
    except ProgrammingError:
        return None


def get_sealed_row_ids(seal: Seal) -> list[int]:
    """Return `seal.row_ids` in ascending order, even if the array was altered to have NULLs or extra dimensions."""
    return _fetch_sorted_ids(_build_row_ids_sql(seal))


def get_erased_rows_by_seal(erasures: QuerySet[Erasure]) -> dict[int, dict[int, ErasedRow]]:
    """Return `{seal number: {row id: ErasedRow}}` for `erasures`, skipping any whose HMAC is invalid."""
    rows_by_seal: dict[int, dict[int, ErasedRow]] = defaultdict(dict)
    for erasure in erasures.iterator():
        if erasure.digest == compute_erasure_digest(erasure):
            leaf_hash = b64decode(decode_outline(erasure.outline).leaf_hash)
            for row_id, digests_by_seal in erasure.sealed_as.items():
                for seal_number, (sealed_digest, remaining_digest) in digests_by_seal.items():
                    rows_by_seal[int(seal_number)][UUID(row_id).int] = ErasedRow(
                        bytes.fromhex(sealed_digest), bytes.fromhex(remaining_digest), leaf_hash
                    )
    return rows_by_seal


def compute_erasure_run_digests(seal: Seal, ids: Collection[UUID]) -> dict[UUID, list[str]]:
    """Return the hex `[sealed_digest, remaining_digest]` (see `ErasedRow`) of each of `ids` that `seal` covers.

    Call this before the rows are changed or deleted.
    """
    covered_ids = {id.int for id in ids}.intersection(get_sealed_row_ids(seal))
    run_length, digests_by_id = get_run_length(seal.columns), {}
    for id in covered_ids:
        run_start = id & -run_length
        run_erasures = Erasure.objects.filter(
            submission_id__range=(UUID(int=run_start), UUID(int=run_start + run_length - 1))
        )
        erased_rows = get_erased_rows_by_seal(run_erasures)[seal.number]
        [sealed_run] = _compute_sealed_run_digests(seal.table, seal.columns, [id], erased_rows).values()
        [remaining_run] = _fetch_run_digests(seal.table, seal.columns, [id], excluded_ids=[id, *erased_rows]).values()
        digests_by_id[UUID(int=id)] = [sealed_run.digest.hex(), remaining_run.digest.hex()]
    return digests_by_id


def _build_row_ids_sql(seal: Seal) -> str:
    """Return an SQL expression for `seal.row_ids`."""
    return f"(SELECT row_ids FROM {Seal._meta.db_table} WHERE number = {seal.number} LIMIT 1)::uuid[]"


def _fetch_sorted_ids(ids_sql: str) -> list[int]:
    query = f"SELECT pg_catalog.string_agg(pg_catalog.uuid_send(id), '') FROM (SELECT unnest({ids_sql}) AS id) ids"
    [(packed_ids,)] = BinaryCursor().fetch_all(query)
    return sorted(map(int.from_bytes, chain.from_iterable(struct.iter_unpack("16s", packed_ids or b""))))


def _compute_sealed_run_digests(
    table: str, columns: Sequence[str], ids: Iterable[int], erased_rows: ErasedRowsById
) -> dict[int, RunDigest]:
    """Return the digests of the runs that contain `ids`, by first id, compensating for erasures.

    A run that matches an erasure's `remaining_digest` gets that erasure's `sealed_digest`. An empty run that no erasure
    accounts for is omitted.
    """
    run_length = get_run_length(columns)
    sealed_digests = {(id & -run_length, row.remaining_digest): row.sealed_digest for id, row in erased_rows.items()}
    return {
        run_start: RunDigest(sealed_digests.get((run_start, digest), digest), row_count)
        for run_start, (digest, row_count) in _fetch_run_digests(table, columns, ids, excluded_ids=erased_rows).items()
        if row_count or (run_start, digest) in sealed_digests
    }


def _fetch_run_digests(
    table: str, columns: Sequence[str], ids: Iterable[int], excluded_ids: Iterable[int]
) -> dict[int, RunDigest]:
    """Return the current digests of the runs that contain `ids`, by first id, without the rows in `excluded_ids`."""
    run_length = get_run_length(columns)
    run_starts = sorted({id & -run_length for id in ids})
    bounds = (
        UUIDArray.from_integers(run_starts),
        UUIDArray.from_integers(run_start + run_length - 1 for run_start in run_starts),
    )
    rows = BinaryCursor().fetch_all(
        build_run_digest_sql(table, columns), *bounds, UUIDArray.from_integers(excluded_ids)
    )
    return dict(zip(run_starts, map(RunDigest._make, rows), strict=True))


def _compute_leaf_hashes(table: str, ids: list[int], erased_rows: ErasedRowsById) -> list[bytes]:
    """Return the rows' Merkle leaf hashes in id order, or [] if `table` holds no log entries."""
    entry_type = ENTRY_TYPE_BY_TABLE.get(table)
    if entry_type is None:
        return []
    if entry_type is not DECISION_ENTRY_TYPE:
        rows = entry_type.model.objects.defer(None).filter(id__in=[UUID(int=id) for id in ids]).order_by("id")
        return [merkle.hash_leaf(encode_log_entry(entry_type, row)) for row in rows.iterator(100)]
    leaf_hashes = list(map(merkle.hash_leaf, iter_decision_json_or_empty(ids)))
    if erased_rows:
        return [
            erased_rows[id].leaf_hash if id in erased_rows else leaf_hash
            for id, leaf_hash in zip(ids, leaf_hashes, strict=True)
        ]
    return leaf_hashes
