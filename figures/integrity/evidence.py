"""Building and streaming evidence packs, and the report context that they share with the admin pages."""

import io
import zipfile
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.http import StreamingHttpResponse
from django.template.loader import render_to_string

from figures import actions
from figures.indexing import process_index_queue
from figures.integrity.formats import Checkpoint, InclusionProof, format_hash_lines
from figures.integrity.log import ERASURE_ENTRY_TYPE, encode_log_entry, get_log_range, read_log_entries
from figures.integrity.merkle import LeafRange
from figures.integrity.outlines import decode_outline
from figures.integrity.packs import (
    CHECKPOINT_FILENAME,
    ENTRIES_FILENAME,
    INSTRUCTIONS_FILENAME,
    MANIFEST_FILENAME,
    RANGE_PROOF_FILENAME,
    REPORT_FILENAME,
    EvidenceManifest,
    compute_sha256_hex,
    format_erased_line,
    get_erasure_filename,
)
from figures.integrity.receipts import (
    build_verified_proof,
    ensure_log_index,
    get_latest_checkpoint,
    get_log_signer,
    seal_pending_for_request,
    wait_for_checkpoint,
)
from figures.integrity.seals import get_latest_seal
from figures.integrity.tree import MerkleTree
from figures.models import Erasure
from figures.selectors.filters import SubmissionFilter
from figures.selectors.reports import aggregate_service_totals
from figures.validation.codes import RULE_DESCRIPTIONS
from portal import clock
from portal.audit.services import record_audit_event
from portal.http.problems import ProblemError
from portal.ids import UNIX_EPOCH, get_min_id_at
from portal.models import Person
from registry.models import Revision

EVIDENCE_CHUNK_ENTRIES = 5000


def download_evidence_pack(since: datetime | None, until: datetime | None, *, actor: Person) -> StreamingHttpResponse:
    """Return a response that streams the evidence pack for the period [`since`, `until`) as a zip file.

    `since` defaults to the start of the history. `until` defaults to, and is capped at, the current time. Pending rows
    are indexed and sealed first, and the audit event is recorded before any byte is sent.
    """
    signer, now = get_log_signer(), clock.now()
    since, until = since and since.astimezone(UTC), min(until or now, now).astimezone(UTC)
    process_index_queue()
    report_context = build_report_context(SubmissionFilter(since=since, until=until))
    seal_pending_for_request()
    leaf_range = get_log_range(get_min_id_at(since or UNIX_EPOCH), get_min_id_at(until))
    checkpoint = wait_for_checkpoint(leaf_range[1] if leaf_range else 0)

    first_index, last_index = (leaf_range[0], leaf_range[1] - 1) if leaf_range else (None, None)
    manifest = EvidenceManifest(
        clock.format_rfc3339(since) if since else None, clock.format_rfc3339(until), first_index, last_index, {}
    )
    context = report_context | {"manifest": manifest, "key": str(signer.key), "checkpoint": checkpoint, "actor": actor}
    range_proof = MerkleTree(checkpoint.size).build_inclusion_proof(leaf_range) if leaf_range else []
    text_files = {
        CHECKPOINT_FILENAME: checkpoint.note,
        RANGE_PROOF_FILENAME: format_hash_lines(range_proof),
        REPORT_FILENAME: render_to_string("figures/evidence/report.html", context),
        INSTRUCTIONS_FILENAME: render_to_string("figures/evidence/instructions.html", context),
    }
    manifest.sha256 = {name: compute_sha256_hex(text.encode()) for name, text in text_files.items()}
    text_files[MANIFEST_FILENAME] = manifest.to_signed_note(signer)

    audit_details = {
        "since": manifest.since,
        "until": manifest.until,
        "first_index": first_index,
        "last_index": last_index,
        "checkpoint": checkpoint.note,
    }
    record_audit_event(actions.EVIDENCE_DOWNLOADED, "evidence", actor=actor, **audit_details)
    filename = f"evidence-{f'{since:%Y-%m-%d}' if since else 'start'}-until-{until:%Y-%m-%d}.zip"
    headers = {"Content-Disposition": f'attachment; filename="{filename}"', "Cache-Control": "no-store"}
    return StreamingHttpResponse(
        _stream_zip(text_files, leaf_range or (0, 0), checkpoint), "application/zip", headers=headers
    )


class _StreamBuffer(io.RawIOBase):
    """A write-only buffer. It is not seekable, so `zipfile` writes the archive in a single pass."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._chunks.append(bytes(data))
        return len(data)

    def drain(self) -> bytes:
        """Return the buffered bytes and clear the buffer."""
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)


def _stream_zip(text_files: dict[str, str], leaf_range: LeafRange, checkpoint: Checkpoint) -> Iterator[bytes]:
    """Yield chunks of a zip file with `text_files`, the log entries in `leaf_range` and a proof of each erasure."""
    buffer, (start, stop) = _StreamBuffer(), leaf_range
    erasure_ids = []
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as pack:
        for name, text in text_files.items():
            pack.writestr(name, text)
        with pack.open(ENTRIES_FILENAME, "w", force_zip64=True) as file:
            while start < stop:
                page = read_log_entries(start, min(start + EVIDENCE_CHUNK_ENTRIES, stop), limit=EVIDENCE_CHUNK_ENTRIES)
                lines = {entry.index: entry.data for entry in page.entries}
                for erasure in Erasure.objects.filter(index__gte=start, index__lt=page.next_index):
                    lines[erasure.index] = format_erased_line(decode_outline(erasure.outline).leaf_hash)
                    erasure_ids.append(erasure.id)
                file.write(b"".join([line + b"\n" for line in lines.values()]))
                start = page.next_index
                yield buffer.drain()
        for erasure_id in erasure_ids:
            erasure = Erasure.objects.get(id=erasure_id)
            pack.writestr(get_erasure_filename(erasure.index), _build_erasure_proof(erasure, checkpoint).to_bytes())
            yield buffer.drain()
    yield buffer.drain()


def _build_erasure_proof(erasure: Erasure, checkpoint: Checkpoint) -> InclusionProof:
    """Return the inclusion proof of `erasure`, against a newer checkpoint if it was logged after `checkpoint`."""
    index = ensure_log_index(erasure.id)
    covering_checkpoint = checkpoint if index < checkpoint.size else wait_for_checkpoint(index + 1)
    return build_verified_proof(encode_log_entry(ERASURE_ENTRY_TYPE, erasure), index, covering_checkpoint)


def build_report_context(period: SubmissionFilter) -> dict[str, Any]:
    """Return the template context of the period report, for the admin page and for evidence packs."""
    bounds = {"published_at__gte": period.since, "published_at__lt": period.until}
    revisions = Revision.objects.filter(**{lookup: bound for lookup, bound in bounds.items() if bound})
    return {
        "services": aggregate_service_totals(period),
        "rules": RULE_DESCRIPTIONS,
        "revisions": revisions.order_by("number"),
        "made_at": clock.now(),
        **build_seal_context(),
    }


def build_seal_context() -> dict[str, Any]:
    """Return the context of `figures/parts/seal.html`. If signing fails, include the error instead of raising it."""
    try:
        checkpoint_context = {"key": str(get_log_signer().key), "checkpoint": get_latest_checkpoint()}
    except ProblemError as error:
        checkpoint_context = {"why_unsigned": error.detail}
    return {"seal": get_latest_seal(), **checkpoint_context}
