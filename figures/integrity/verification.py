"""Verification of the whole history against its seals, in bounded memory.

Each check yields findings: one sentence for each discrepancy.
"""

from collections.abc import Iterator
from uuid import UUID

from django.core.exceptions import ObjectDoesNotExist
from django.db import connection
from django.db.models import OuterRef, Subquery

from figures.integrity.digests import (
    VOID_LEAF_HASH,
    ErasedRowsById,
    SealContents,
    compute_erasure_digest,
    compute_seal_digest,
    get_erased_rows_by_seal,
    get_sealed_row_ids,
    read_seal_contents,
)
from figures.integrity.log import get_log_size, verify_log_numbering
from figures.integrity.outlines import decode_outline, get_erased_column_values
from figures.integrity.seals import check_seal_key, get_sealed_models
from figures.integrity.tree import CorruptTreeError, MerkleTree, load_verified_tree
from figures.models import Erasure, LogSegment, Seal, Submission
from figures.storage import build_block_rewrite
from portal.db.connections import use_repeatable_read
from portal.db.sql import load_sql
from registry.selectors import verify_live_entries, verify_published_changes

_SEALED_OR_QUEUED_IDS_SQL = """
    SELECT unnest(row_ids) AS id FROM figures_seal WHERE "table" = %(table)s
    UNION ALL SELECT unnest(ids) FROM portal_unsealed WHERE "table" = %(table)s
"""
_SEGMENT_START = LogSegment.objects.filter(seal=OuterRef("number")).values("start")


def verify_history(expected_digest: str | None = None) -> Iterator[str]:
    """Yield a finding for each discrepancy in one REPEATABLE READ snapshot of the database.

    `expected_digest` is a seal digest that was recorded outside the portal. Requiring it detects a truncated history.
    Raise `SealKeyMismatchError` if this node has the wrong seal key.
    """
    with use_repeatable_read():
        check_seal_key()
        if expected_digest and not Seal.objects.filter(digest=expected_digest).exists():
            yield f"No seal has the digest {expected_digest}: the history was rewritten or truncated before that seal."
        try:
            tree = load_verified_tree()
        except CorruptTreeError:
            tree = MerkleTree(0)
            yield "The log's tree was altered: its tiles or its tree head do not match the sealed root."
        yield from _verify_tree(tree)
        yield from _verify_seals(tree)
        yield from _verify_erasures()
        for model in get_sealed_models():
            yield from _verify_rows_sealed_or_queued(model._meta.db_table)
        yield from verify_log_numbering()
        yield from _verify_registry()
        yield from _verify_standings_and_rollups()


def _verify_tree(tree: MerkleTree) -> Iterator[str]:
    if tree.size > get_log_size():
        yield f"The log's tree has {tree.size:,} entries, but the seals cover only {get_log_size():,}."
    for start, stop in tree.find_corrupt_tiles():
        yield f"The log's tree was altered over entries {start} to {stop - 1}."


def _verify_seals(tree: MerkleTree) -> Iterator[str]:
    """Check each seal's chained digest, rows and leaves.

    Every `Seal` row is checked, even one with an out-of-sequence number, because the other checks trust all of them.
    """
    previous_number, previous_digest, erased_rows_by_seal = 0, "", get_erased_rows_by_seal(Erasure.objects.all())
    for seal in Seal.objects.defer("row_ids").annotate(start=Subquery(_SEGMENT_START)).order_by("number").iterator():
        if seal.number > previous_number + 1:
            yield f"Seals {previous_number + 1} to {seal.number - 1} were removed."
        elif seal.digest != compute_seal_digest(seal, previous_digest):
            yield f"Seal {seal.number} was altered or inserted."
        contents = read_seal_contents(seal, erased_rows_by_seal.get(seal.number))
        tree_hashes = [] if seal.start is None else tree.get_leaf_hashes(seal.start, seal.start + seal.row_count)
        mismatched_ids = (
            _find_mismatched_row_ids(contents, tree_hashes) if contents and len(contents.ids) == seal.row_count else []
        )
        if not contents or (contents.digest, len(contents.ids)) != (seal.rows_digest, seal.row_count):
            yield from _describe_seal_mismatch(seal, mismatched_ids, erased_rows_by_seal.get(seal.number, {}))
        elif mismatched_ids:
            rows = _format_row_range(len(mismatched_ids), mismatched_ids[0], mismatched_ids[-1])
            yield f"{seal.table}: the log's tree has a different leaf hash for {rows} ({seal})."
        previous_number, previous_digest = seal.number, seal.digest


def _find_mismatched_row_ids(contents: SealContents, tree_hashes: list[bytes]) -> list[UUID]:
    """Return the ids of the rows whose leaf hash differs from the tree's, ignoring void and absent leaves."""
    pairs = zip(contents.ids, contents.leaf_hashes, tree_hashes, strict=False)
    return [UUID(int=id) for id, row_hash, tree_hash in pairs if row_hash != tree_hash != VOID_LEAF_HASH]


def _describe_seal_mismatch(seal: Seal, mismatched_ids: list[UUID], erased_rows: ErasedRowsById) -> Iterator[str]:
    """Yield the most specific findings available for a seal whose rows do not match `rows_digest`."""
    ids = [UUID(int=id) for id in get_sealed_row_ids(seal)]
    model = {model._meta.db_table: model for model in get_sealed_models()}.get(seal.table)
    unerased_ids = {id for id in ids if id.int not in erased_rows}
    if not (ids and model) or len(ids) != seal.row_count:
        yield f"Seal {seal.number} has an invalid `table` or `row_ids`."
    elif missing_ids := sorted(unerased_ids - set(model.objects.filter(id__in=ids).values_list("id", flat=True))):
        yield f"{seal.table}: {_format_row_range(len(missing_ids), missing_ids[0], missing_ids[-1])} removed ({seal})."
    elif mismatched_ids:
        for id in mismatched_ids:
            yield f"{seal.table}: something was altered in row {id}: its leaf hash differs from the log's ({seal})."
    else:
        yield f"{seal.table}: something was altered in {_format_row_range(len(ids), ids[0], ids[-1])} ({seal})."


def _verify_erasures() -> Iterator[str]:
    """Check each erasure's HMAC and the remaining columns of its submission, which seal verification skips."""
    for erasure in Erasure.objects.iterator():
        if erasure.digest != compute_erasure_digest(erasure):
            yield f"The erasure of row {erasure.submission_id} was altered, or was not made by the portal."
            continue
        outline = decode_outline(erasure.outline)
        unchanged_values = {
            "received_at": outline.received_at,
            "service": erasure.service_id,
            "revision": outline.revision,
        }
        row = Submission.objects.filter(
            id=erasure.submission_id, **unchanged_values, **get_erased_column_values(erasure)
        )
        if not row.exists() or build_block_rewrite(erasure.submission_id):
            yield f"{Submission._meta.db_table}: row {erasure.submission_id} differs from the outline in its erasure."


def _verify_rows_sealed_or_queued(table: str) -> Iterator[str]:
    with connection.cursor() as cursor:
        cursor.execute(
            f"""
            SELECT count(*), min(id::text), max(id::text)
            FROM (SELECT id FROM {table} EXCEPT ({_SEALED_OR_QUEUED_IDS_SQL})) unaccounted
            """,
            {"table": table},
        )
        row_count, first_id, last_id = cursor.fetchone()
    if row_count:
        yield f"{table}: {_format_row_range(row_count, first_id, last_id)} inserted, but not sealed or queued."


def _verify_standings_and_rollups() -> Iterator[str]:
    with connection.cursor() as cursor:
        cursor.execute(load_sql("figures", "standing_mismatches"))
        row_count, first_id, last_id = cursor.fetchone()
        if row_count:
            rows = _format_row_range(row_count, first_id, last_id)
            yield f"The standing of {rows} differs from a replay of the history."
        cursor.execute(load_sql("figures", "rollup_mismatches"))
        for (day,) in cursor.fetchall():
            yield f"The totals of {day or 'all time'} differ from a recount of its submissions."


def _verify_registry() -> Iterator[str]:
    """Check the live registry entries and the published changes against their revisions."""
    try:
        yield from verify_live_entries()
        yield from verify_published_changes()
    except LookupError, ValueError, TypeError, AttributeError, ObjectDoesNotExist:
        yield "A revision or a published change can't be read."


def _format_row_range(row_count: int, first_id: object, last_id: object) -> str:
    return f"row {first_id}" if row_count == 1 else f"{row_count:,} rows from {first_id} to {last_id}"
