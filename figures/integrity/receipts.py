"""Signing checkpoints and issuing receipts.

Checkpoints are signed on demand from a committed `TreeHead`, so a transaction that rolls back has signed nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from django.http import Http404, HttpResponse

from figures.integrity.digests import derive_signing_seed, get_seal_key_id
from figures.integrity.formats import Checkpoint, InclusionProof, NoteSigner
from figures.integrity.log import get_log_index, get_log_size
from figures.integrity.merkle import ProofError
from figures.integrity.outlines import check_not_erased
from figures.integrity.seals import SealKeyMismatchError, check_seal_key, run_tree_backfill_batch, seal_pending_rows
from figures.integrity.tree import CorruptTreeError, MerkleTree, get_latest_tree_head
from figures.models import Submission
from figures.storage import build_history_altered_error, read_decision_json
from portal import timeouts
from portal.http.problems import ProblemError

PLAIN_TEXT_CONTENT_TYPE = "text/plain; charset=utf-8"


@contextmanager
def translate_integrity_errors() -> Iterator[None]:
    """Convert `SealKeyMismatchError` to a 503 and `CorruptTreeError` to a 409 `ProblemError`."""
    try:
        yield
    except SealKeyMismatchError:
        detail = "This node lacks the seal key. Ask the operator to set FIGURE_PORTAL_SEAL_KEY."
        raise ProblemError(503, "wrong_seal_key", detail) from None
    except CorruptTreeError:
        raise build_history_altered_error() from None


@translate_integrity_errors()
def get_log_signer() -> NoteSigner:
    """Return the log's signer, or raise a 503 `ProblemError` if this node has the wrong seal key."""
    check_seal_key()
    return NoteSigner(f"figure-portal/{get_seal_key_id()}", derive_signing_seed())


@translate_integrity_errors()
def get_latest_checkpoint() -> Checkpoint:
    """Sign the latest tree head. Raise `ProblemError` if the seal key is wrong or the head was altered."""
    signer = get_log_signer()
    head = get_latest_tree_head()
    return Checkpoint.sign(head.size, bytes(head.root), signer)


@translate_integrity_errors()
def wait_for_checkpoint(min_size: int) -> Checkpoint:
    """Return a checkpoint of at least `min_size` entries (at most the log size), backfilling the tree if necessary.

    The tree lags behind the seals only after an upgrade. Raise a 503 `ProblemError` after `timeouts.CHECKPOINT`.
    """
    deadline = timeouts.Deadline(timeouts.CHECKPOINT)
    while (checkpoint := get_latest_checkpoint()).size < min(min_size, get_log_size()):
        if deadline.is_expired:
            detail = "The log's Merkle tree is being backfilled. New figures are accepted. Retry after 5 seconds."
            raise ProblemError(503, "catching_up", detail, headers={"Retry-After": "5"})
        run_tree_backfill_batch()
    return checkpoint


@translate_integrity_errors()
def seal_pending_for_request() -> None:
    """Call `seal_pending_rows`, and raise its integrity errors as `ProblemError`."""
    seal_pending_rows()


def download_receipt(id: UUID, *, service_id: int | None = None) -> HttpResponse:
    """Return the inclusion proof of submission `id` as an attachment, sealing the submission first if necessary.

    Raise `Http404` if the submission does not exist or, when `service_id` is given, belongs to another service. Raise
    `ProblemError` if it was erased (410) or altered (409).
    """
    service_filter = {"service": service_id} if service_id else {}
    if not Submission.objects.filter(id=id, **service_filter).exists():
        raise Http404
    decision = read_decision_json(id)
    check_not_erased(id)
    index = ensure_log_index(id)
    proof = build_verified_proof(decision, index, wait_for_checkpoint(index + 1))
    headers = {"Content-Disposition": f'attachment; filename="{id}.tlog-proof"', "Cache-Control": "no-store"}
    return HttpResponse(proof.to_bytes(), PLAIN_TEXT_CONTENT_TYPE, headers=headers)


def ensure_log_index(row_id: UUID) -> int:
    """Return the log index of a committed row, sealing pending rows first if it has none.

    Raise a 409 `ProblemError` if the row is neither sealed nor queued.
    """
    if (index := get_log_index(row_id)) is None:
        seal_pending_for_request()
        if (index := get_log_index(row_id)) is None:
            raise build_history_altered_error()
    return index


def build_verified_proof(leaf: bytes, index: int, checkpoint: Checkpoint) -> InclusionProof:
    """Return the inclusion proof of `leaf` at `index`, or raise a 409 `ProblemError` if it does not verify."""
    proof = InclusionProof(
        leaf, index, MerkleTree(checkpoint.size).build_inclusion_proof((index, index + 1)), checkpoint
    )
    try:
        proof.verify()
    except ProofError:
        raise build_history_altered_error() from None
    return proof
