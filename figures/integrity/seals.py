"""Sealing: dequeue history rows, create their seals and append them to the Merkle tree, in one transaction."""

from contextlib import suppress

from django.apps import apps
from django.conf import settings
from django.core.management import CommandError
from django.db import connection, transaction
from django.db.backends.utils import CursorWrapper
from django.db.models import Func, IntegerField, Sum
from django.db.models.expressions import RawSQL

from figures.integrity.digests import SealContents, compute_seal_digest, get_seal_key_id, hash_table_rows
from figures.integrity.log import LOG_ENTRY_TYPES, extend_log, get_log_size
from figures.integrity.tree import (
    CorruptTreeError,
    append_tree_leaves,
    backfill_tree_leaves,
    get_latest_tree_head,
    load_verified_tree,
)
from figures.models import Seal
from portal import clock
from portal.db.sql import AdvisoryLock, load_sql
from portal.models import AppendOnlyModel, SealQueueItem

MAX_SEAL_BATCH_ROWS = 20_000
SEALING_LOCK = AdvisoryLock(3)

_SEAL_QUEUE_BATCH_SQL = load_sql("figures", "seal_queue_batch")
_SEAL_ORDER_BY_TABLE = {entry_type.table: order for order, entry_type in enumerate(LOG_ENTRY_TYPES)}
# A tree head that has been signed must survive a crash, even if the server's default is asynchronous commit.
_ENABLE_SYNCHRONOUS_COMMIT_SQL = (
    "SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
)


class SealKeyMismatchError(CommandError):
    """This node's seal key is missing, or differs from the key of the existing seals."""

    def __init__(self) -> None:
        super().__init__(
            "The history was sealed with another key. Set FIGURE_PORTAL_SEAL_KEY to that key, "
            "or put its seal.key in the data directory."
        )


def get_sealed_models() -> list[type[AppendOnlyModel]]:
    return [model for model in apps.get_models() if issubclass(model, AppendOnlyModel)]


def get_latest_seal() -> Seal | None:
    return Seal.objects.defer("row_ids").first()


def count_unsealed_rows() -> int:
    row_count = Func("ids", function="cardinality", output_field=IntegerField())
    return SealQueueItem.objects.aggregate(rows=Sum(row_count, default=0))["rows"]


def _is_seal_key_configured() -> bool:
    return isinstance(settings.SEAL_KEY, str) or settings.SEAL_KEY_FILE.exists()


def check_seal_key() -> None:
    """Raise `SealKeyMismatchError` if seals exist and this node does not have their key."""
    first_seal = Seal.objects.only("key_id").last()
    # Reading SEAL_KEY generates a key if there is none, and a new key cannot match the existing seals.
    if first_seal and (not _is_seal_key_configured() or first_seal.key_id != get_seal_key_id()):
        raise SealKeyMismatchError


def seal_pending_rows() -> None:
    """Seal every row that is queued at the time of the call. Rows queued later may be left for the next call.

    Each batch takes `SEALING_LOCK` in its own transaction. Raise `SealKeyMismatchError` if the seal key is wrong.
    """
    while _backfill_log_segments():
        pass
    check_seal_key()
    last_queue_id = SealQueueItem.objects.order_by("id").values_list("id", flat=True).last()
    while last_queue_id and _seal_next_batch() and SealQueueItem.objects.filter(id__lte=last_queue_id).exists():
        pass


def seal_and_backfill() -> None:
    """Seal pending rows, then backfill the Merkle tree in batches, sealing between batches."""
    seal_pending_rows()
    while run_tree_backfill_batch():
        seal_pending_rows()


def run_tree_backfill_batch() -> bool:
    """Append one batch of sealed entries that the tree lacks. Return False if the tree was already complete.

    Take `SEALING_LOCK`. Raise `CorruptTreeError` if the stored tree was altered.
    """
    if get_log_size() <= get_latest_tree_head().size:
        return False
    with transaction.atomic():
        _prepare_sealing_transaction()
        backfill_tree_leaves(MAX_SEAL_BATCH_ROWS)
    return True


def _prepare_sealing_transaction() -> None:
    """Acquire `SEALING_LOCK`, check the seal key and make the current transaction commit synchronously."""
    SEALING_LOCK.acquire()
    check_seal_key()
    with connection.cursor() as cursor:
        cursor.execute(_ENABLE_SYNCHRONOUS_COMMIT_SQL)


@transaction.atomic
def _backfill_log_segments() -> bool:
    """Assign log indexes to one batch of seals that predate the log. Return whether more may remain."""
    SEALING_LOCK.acquire()
    return extend_log()


@transaction.atomic
def _seal_next_batch() -> bool:
    """Seal about `MAX_SEAL_BATCH_ROWS` queued rows, with one seal per table. Return False if none is queued."""
    _prepare_sealing_transaction()
    leaf_hashes = []
    with connection.cursor() as cursor:
        cursor.execute(_SEAL_QUEUE_BATCH_SQL, {"max_rows": MAX_SEAL_BATCH_ROWS})
        batch = sorted(cursor.fetchall(), key=lambda row: _SEAL_ORDER_BY_TABLE.get(row[0], -1))
        latest_seal = get_latest_seal()
        for table, queue_ids, row_count in batch:
            latest_seal, contents = _create_seal(cursor, table, queue_ids, row_count, latest_seal)
            leaf_hashes += contents.get_leaf_hashes_or_void(row_count) if table in _SEAL_ORDER_BY_TABLE else []
            cursor.execute("DELETE FROM portal_unsealed WHERE id = ANY (%s::bigint[])", [queue_ids])
    extend_log()
    with suppress(CorruptTreeError):  # Sealing continues. `run_tree_backfill_batch` raises the error.
        tree = load_verified_tree()
        if tree.size + len(leaf_hashes) == get_log_size():
            append_tree_leaves(tree, leaf_hashes)
    return bool(batch)


def _create_seal(
    cursor: CursorWrapper, table: str, queue_ids: str, row_count: int, previous_seal: Seal | None
) -> tuple[Seal, SealContents]:
    """Create a seal over the rows of `table` that are listed in the given queue items.

    `queue_ids` is a PostgreSQL array literal of `SealQueueItem` ids.
    """
    # The seal covers every column of the table, including any that a later migration adds.
    cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)} LIMIT 0")
    columns = [column.name for column in cursor.description]
    ids_sql = f"ARRAY(SELECT unnest(ids) FROM portal_unsealed WHERE id = ANY ('{queue_ids}'::bigint[]))"
    contents = hash_table_rows(table, columns, ids_sql)
    seal = Seal(
        number=previous_seal.number + 1 if previous_seal else 1,
        sealed_at=clock.now(),
        table=table,
        columns=columns,
        row_ids=RawSQL(ids_sql, []),
        row_count=row_count,
        rows_digest=contents.digest,
        key_id=get_seal_key_id(),
    )
    seal.digest = compute_seal_digest(seal, previous_seal.digest if previous_seal else "")
    seal.save(force_insert=True)
    return seal, contents
