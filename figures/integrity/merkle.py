"""RFC 6962 Merkle tree hashing and proofs, independent of storage."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import islice

HASH_SIZE_BYTES = 32
_MAX_BUFFERED_HASHES = 4096

type LeafRange = tuple[int, int]  # leaf indexes (start, stop), with `stop` exclusive


class ProofError(Exception):
    """A receipt, checkpoint or evidence pack failed verification. The message gives the reason."""


def hash_leaf(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def compute_merkle_root(hashes: Sequence[bytes]) -> bytes:
    """Return the root hash of the tree whose bottom level is `hashes`.

    Pairing one level at a time and promoting an unpaired last hash is equivalent to the RFC's recursive definition.
    """
    while len(hashes) > 1:
        iterator = iter(hashes)
        parents = [sha256(b"\1" + left + right).digest() for left, right in zip(iterator, iterator, strict=False)]
        hashes = [*parents, hashes[-1]] if len(hashes) % 2 else parents
    return hashes[0] if hashes else sha256().digest()


def split_leaf_range(leaf_range: LeafRange) -> tuple[LeafRange, LeafRange]:
    """Return the left and right subtrees. The left size is the largest power of two below the range's size."""
    start, stop = leaf_range
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return (start, middle), (middle, stop)


def get_inclusion_ranges(leaf_range: LeafRange, tree_range: LeafRange) -> list[LeafRange]:
    """Return the subtrees of `tree_range` outside `leaf_range`, whose hashes form its inclusion proof.

    For a single leaf, this is the RFC's audit path.
    """
    if leaf_range[0] <= tree_range[0] and tree_range[1] <= leaf_range[1]:
        return []
    left, right = split_leaf_range(tree_range)
    if leaf_range[1] <= left[1]:
        return [*get_inclusion_ranges(leaf_range, left), right]
    if leaf_range[0] >= right[0]:
        return [*get_inclusion_ranges(leaf_range, right), left]
    return get_inclusion_ranges(leaf_range, left) + get_inclusion_ranges(leaf_range, right)


def get_consistency_ranges(old_size: int, tree_range: LeafRange) -> list[LeafRange]:
    """Return the subtrees whose hashes prove that the tree of `old_size` leaves is a prefix of `tree_range`."""
    if old_size == 0:
        return []
    if old_size == tree_range[1]:
        return [tree_range] if tree_range[0] else []  # The verifier already has the old root.
    left, right = split_leaf_range(tree_range)
    if old_size <= left[1]:
        return [*get_consistency_ranges(old_size, left), right]
    return [*get_consistency_ranges(old_size, right), left]


def verify_inclusion(
    leaf_hashes: Iterator[bytes], leaf_range: LeafRange, proof: Sequence[bytes], size: int, root: bytes
) -> None:
    """Raise `ProofError` unless `leaf_hashes` are exactly the leaves in `leaf_range` of the tree `size`, `root`.

    `proof` has one hash for each range of `get_inclusion_ranges`. `leaf_hashes` is consumed in batches, so memory use
    is bounded.
    """
    if not 0 <= leaf_range[0] < leaf_range[1] <= size:
        raise ProofError(
            f"Entries {leaf_range[0]} to {leaf_range[1] - 1} are outside the checkpoint's tree of size {size}."
        )
    proof_ranges = get_inclusion_ranges(leaf_range, (0, size))
    if len(proof_ranges) != len(proof):
        raise ProofError(f"The proof has {len(proof)} hashes, but {len(proof_ranges)} are required.")
    proof_hashes = dict(zip(proof_ranges, proof, strict=True))

    def compute_subtree_hash(subtree: LeafRange) -> bytes:
        if subtree in proof_hashes:
            return proof_hashes[subtree]
        leaf_count = subtree[1] - subtree[0]
        if subtree[0] < leaf_range[0] or subtree[1] > leaf_range[1] or leaf_count > _MAX_BUFFERED_HASHES:
            return compute_merkle_root([compute_subtree_hash(child) for child in split_leaf_range(subtree)])
        batch = list(islice(leaf_hashes, leaf_count))
        if len(batch) < leaf_count:
            raise ProofError("An entry is missing: there are fewer entries than the proof covers.")
        return compute_merkle_root(batch)

    computed_root = compute_subtree_hash((0, size))
    if next(leaf_hashes, None):
        raise ProofError("An entry was added: there are more entries than the proof covers.")
    if computed_root != root:
        raise ProofError("The computed root differs from the checkpoint's: an entry or the proof was changed or moved.")
