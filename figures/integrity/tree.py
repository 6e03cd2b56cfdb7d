"""Storage of the log's Merkle tree, and its backfill from existing seals.

Only every eighth level is stored, in tiles of 256 hashes. A proof reads a few tiles and computes the levels between.
`level` in this module counts stored levels, and leaves are on level 0.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from django.core.management import CommandError

from figures.integrity import merkle
from figures.integrity.digests import (
    VOID_LEAF_HASH,
    ErasedRowsById,
    compute_seal_digest,
    compute_tree_head_digest,
    get_erased_rows_by_seal,
    read_seal_contents,
)
from figures.integrity.merkle import HASH_SIZE_BYTES, LeafRange
from figures.models import Erasure, LogSegment, Seal, TreeHead
from portal.db.binary import BinaryCursor, ByteaArray

TILE_HEIGHT = 8
TILE_WIDTH = 2**TILE_HEIGHT
MAX_SEALS_PER_BACKFILL = 200

_SELECT_TILE_RUNS_SQL = (
    "SELECT hashes FROM figures_tilerun WHERE level = %s AND start >= %s AND start < %s ORDER BY start"
)
_INSERT_TILE_RUNS_SQL = """
    INSERT INTO figures_tilerun (level, start, hashes)
    SELECT * FROM unnest(%s::smallint[], %s::bigint[], %b) RETURNING 1
"""


class CorruptTreeError(CommandError):
    """The stored tiles or the latest tree head were altered."""

    def __init__(self) -> None:
        super().__init__("The log's tree was altered, so it cannot be extended or issue receipts. Run `verify`.")


class MerkleTree:
    """The tree over the first `size` log entries. An instance caches tiles, so use it for one operation only."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._cursor = BinaryCursor()  # `verify` reads every tile, and the ORM is several times slower.
        self._get_tile = lru_cache(maxsize=16)(self._read_tile)

    def compute_root(self) -> bytes:
        return self._compute_subtree_hash((0, self.size)) if self.size else merkle.compute_merkle_root([])

    def build_inclusion_proof(self, leaf_range: LeafRange) -> list[bytes]:
        """Return the hashes that prove the inclusion of the leaves in `leaf_range`."""
        subtrees = merkle.get_inclusion_ranges(leaf_range, (0, self.size))
        return [self._compute_subtree_hash(subtree) for subtree in subtrees]

    def build_consistency_proof(self, old_size: int) -> list[bytes]:
        """Return the hashes that prove that the tree of `old_size` leaves is a prefix of this tree."""
        subtrees = merkle.get_consistency_ranges(old_size, (0, self.size))
        return [self._compute_subtree_hash(subtree) for subtree in subtrees]

    def get_leaf_hashes(self, start: int, stop: int) -> list[bytes]:
        """Return the stored leaf hashes with `start <= index < stop`, up to the size of the tree."""
        tile_numbers = range(start // TILE_WIDTH, (min(stop, self.size) - 1) // TILE_WIDTH + 1)
        leaf_hashes = [leaf_hash for tile_number in tile_numbers for leaf_hash in self._get_tile(0, tile_number)]
        return leaf_hashes[start % TILE_WIDTH :][: stop - start]

    def append(self, leaf_hashes: Sequence[bytes]) -> bytes:
        """Store `leaf_hashes`, which must not be empty, and return the new root. The caller must hold `SEALING_LOCK`.

        The new root depends only on stored hashes that the old root also depends on, so verifying the old root is
        sufficient.
        """
        tile_runs, partial_tiles, new_hashes, level = [], [], list(leaf_hashes), 0
        while (start := self.size >> TILE_HEIGHT * level) or new_hashes:
            tile_number, stored_count = divmod(start, TILE_WIDTH)
            level_hashes = [*(self._get_tile(level, tile_number) if stored_count else ()), *new_hashes]
            for offset in range(0, len(level_hashes), TILE_WIDTH):
                run_start = max(offset, stored_count)
                if run_hashes := level_hashes[run_start : offset + TILE_WIDTH]:
                    tile_runs.append((level, tile_number * TILE_WIDTH + run_start, b"".join(run_hashes)))
            full_length = len(level_hashes) - len(level_hashes) % TILE_WIDTH
            partial_tiles.append(level_hashes[full_length:])
            new_hashes = [
                merkle.compute_merkle_root(level_hashes[offset : offset + TILE_WIDTH])
                for offset in range(0, full_length, TILE_WIDTH)
            ]
            level += 1
        levels, starts, packed_hashes = zip(*tile_runs, strict=True)
        self._cursor.fetch_all(_INSERT_TILE_RUNS_SQL, [*levels], [*starts], ByteaArray(packed_hashes))
        self.size += len(leaf_hashes)
        self._get_tile.cache_clear()
        root: list[bytes] = []
        # The root of the partial tiles below a level is the last subtree of that level's partial tile.
        for partial_tile in partial_tiles:
            root = [merkle.compute_merkle_root(partial_tile + root)] if partial_tile or root else []
        return merkle.compute_merkle_root(root)

    def find_corrupt_tiles(self) -> Iterator[LeafRange]:
        """Yield the leaf range of each full tile whose root differs from its parent hash on the next level."""
        level = 0
        while tile_count := self.size >> TILE_HEIGHT * (level + 1):
            for tile_number in range(tile_count):
                parent_hashes = self._get_tile(level + 1, tile_number // TILE_WIDTH)[tile_number % TILE_WIDTH :]
                if parent_hashes[:1] != [merkle.compute_merkle_root(self._get_tile(level, tile_number))]:
                    yield tile_number << TILE_HEIGHT * (level + 1), tile_number + 1 << TILE_HEIGHT * (level + 1)
            level += 1

    def _compute_subtree_hash(self, subtree: LeafRange) -> bytes:
        leaf_count = subtree[1] - subtree[0]
        if leaf_count.bit_count() > 1:
            return merkle.compute_merkle_root(
                [self._compute_subtree_hash(child) for child in merkle.split_leaf_range(subtree)]
            )
        level = (leaf_count.bit_length() - 1) // TILE_HEIGHT
        tile_number, offset = divmod(subtree[0] >> TILE_HEIGHT * level, TILE_WIDTH)
        return merkle.compute_merkle_root(
            self._get_tile(level, tile_number)[offset : offset + (leaf_count >> TILE_HEIGHT * level)]
        )

    def _read_tile(self, level: int, tile_number: int) -> list[bytes]:
        """Return the hashes of one tile, without any that were appended beyond `self.size`."""
        start = tile_number * TILE_WIDTH
        hash_count = min(TILE_WIDTH, (self.size >> TILE_HEIGHT * level) - start)
        runs = self._cursor.fetch_all(_SELECT_TILE_RUNS_SQL, level, start, start + hash_count)
        packed_hashes = b"".join(run for (run,) in runs)[: hash_count * HASH_SIZE_BYTES]
        return [
            packed_hashes[offset : offset + HASH_SIZE_BYTES] for offset in range(0, len(packed_hashes), HASH_SIZE_BYTES)
        ]


def get_latest_tree_head() -> TreeHead:
    """Return the latest tree head, or an unsaved head of size 0 if there is none.

    Raise `CorruptTreeError` if its HMAC is invalid, so that database access alone cannot get a forged root signed.
    """
    head = TreeHead.objects.order_by("size").last()
    if head is None:
        return TreeHead(size=0, root=merkle.compute_merkle_root([]))
    if head.digest != compute_tree_head_digest(head.size, bytes(head.root)):
        raise CorruptTreeError
    return head


def load_verified_tree() -> MerkleTree:
    """Return the latest tree, or raise `CorruptTreeError` if its tiles do not hash to the root of the tree head."""
    head = get_latest_tree_head()
    tree = MerkleTree(head.size)
    if tree.compute_root() != head.root:
        raise CorruptTreeError
    return tree


def append_tree_leaves(tree: MerkleTree, leaf_hashes: Sequence[bytes]) -> None:
    """Append `leaf_hashes` to `tree` and store the new tree head. The caller must hold `SEALING_LOCK`."""
    if leaf_hashes:
        root = tree.append(leaf_hashes)
        TreeHead.objects.create(size=tree.size, root=root, digest=compute_tree_head_digest(tree.size, root))


def backfill_tree_leaves(max_rows: int) -> None:
    """Append the leaves of the next seals that the tree lacks, such as seals from before an upgrade.

    Stop after `MAX_SEALS_PER_BACKFILL` seals, or after the seal that reaches `max_rows` leaves. The caller must hold
    `SEALING_LOCK`.
    """
    tree = load_verified_tree()
    pending_segments = LogSegment.objects.filter(stop__gt=tree.size).select_related("seal").defer("seal__row_ids")
    leaf_hashes: list[bytes] = []
    erased_rows_by_seal = get_erased_rows_by_seal(Erasure.objects.all())
    for segment in pending_segments.order_by("stop")[:MAX_SEALS_PER_BACKFILL]:
        leaf_hashes += _compute_verified_leaf_hashes(segment.seal, erased_rows_by_seal.get(segment.seal_id))[
            max(tree.size - segment.start, 0) :
        ]
        if len(leaf_hashes) >= max_rows:
            break
    append_tree_leaves(tree, leaf_hashes)


def _compute_verified_leaf_hashes(seal: Seal, erased_rows: ErasedRowsById | None) -> list[bytes]:
    """Return the leaf hashes of the rows of `seal`, or `VOID_LEAF_HASH` for each if the seal does not verify."""
    previous_digest = Seal.objects.filter(number=seal.number - 1).values_list("digest", flat=True).first()
    contents = read_seal_contents(seal, erased_rows)
    if (
        contents
        and contents.digest == seal.rows_digest
        and seal.digest == compute_seal_digest(seal, previous_digest or "")
    ):
        return contents.get_leaf_hashes_or_void(seal.row_count)
    return [VOID_LEAF_HASH] * seal.row_count
