"""The evidence pack format and its offline verification, which needs no database."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from io import BufferedReader
from typing import IO

import msgspec
from msgspec import Struct

from figures.integrity import merkle
from figures.integrity.formats import (
    Checkpoint,
    InclusionProof,
    NoteSigner,
    VerifierKey,
    decode_utf8,
    from_base64,
    parse_hash_lines,
)
from figures.integrity.merkle import ProofError

ENTRIES_FILENAME = "entries.jsonl"
MANIFEST_FILENAME = "manifest.txt"
CHECKPOINT_FILENAME = "checkpoint.txt"
RANGE_PROOF_FILENAME = "proof.txt"
REPORT_FILENAME = "report.html"
INSTRUCTIONS_FILENAME = "README.html"

MAX_EVIDENCE_ITEM_BYTES = 64 * 1024 * 1024  # per line of ENTRIES_FILENAME, and per other file

# This is not a valid log name, so a signed manifest never verifies as a checkpoint.
_MANIFEST_HEADER = "figure-portal evidence v1\n"
_ERASED_LINE_PREFIX = b'{"erased_leaf":"'


def format_erased_line(leaf_hash: str) -> bytes:
    """Return the line that replaces an erased entry in `ENTRIES_FILENAME`. `leaf_hash` is in base64."""
    return _ERASED_LINE_PREFIX + leaf_hash.encode() + b'"}'


def get_erasure_filename(index: int) -> str:
    """Return the path, within a pack, of the proof that the entry at `index` was erased."""
    return f"erasures/{index}.tlog-proof"


def compute_sha256_hex(content: bytes) -> str:
    return sha256(content).hexdigest()


class EvidenceManifest(Struct):
    """The signed description of a pack: its period, its range of log indexes and the digests of its text files."""

    since: str | None
    until: str  # exclusive
    first_index: int | None  # None if the period has no entry
    last_index: int | None
    sha256: dict[str, str]  # hex digest by file name

    @property
    def leaf_range(self) -> merkle.LeafRange | None:
        return None if self.first_index is None or self.last_index is None else (self.first_index, self.last_index + 1)

    def to_signed_note(self, signer: NoteSigner) -> str:
        return signer.sign(f"{_MANIFEST_HEADER}{msgspec.json.format(msgspec.json.encode(self)).decode()}\n")

    @classmethod
    def from_signed_note(cls, note: str, key: VerifierKey) -> EvidenceManifest:
        """Parse `note`, or raise `ProofError` unless it is a manifest that is signed by `key`."""
        text = key.verify_note(note)
        if not text.startswith(_MANIFEST_HEADER):
            raise ProofError(f"{MANIFEST_FILENAME} is a signed note, but not an evidence manifest.")
        return msgspec.json.decode(text.removeprefix(_MANIFEST_HEADER), type=cls)


class _EntrySummary(Struct, gc=False):
    """The members of an entry that are needed to count outcomes. Only decisions have an `outcome`."""

    received_at: str = ""
    service: str = ""
    outcome: str | None = None


class _OutlineSummary(_EntrySummary):
    leaf_hash: str = ""


class _ErasureEntry(Struct):
    index: int
    outline: _OutlineSummary


_decode_entry = msgspec.json.Decoder(_EntrySummary).decode


@dataclass
class VerifiedEvidencePack:
    """The result of verifying a pack. `outcome_counts` includes only decisions within the manifest's period."""

    manifest: EvidenceManifest
    checkpoint: Checkpoint
    outcome_counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by (service, outcome)
    erased_indexes: list[int] = field(default_factory=list)


def verify_evidence_pack(file: IO[bytes], key: VerifierKey) -> VerifiedEvidencePack:
    """Verify the zip file `file` against `key`. Raise `ProofError` if anything was changed, added, moved or removed."""
    try:
        with zipfile.ZipFile(file) as pack:
            return _verify_zip_contents(pack, key)
    except msgspec.DecodeError, RecursionError:
        raise ProofError("An entry was changed: it is not valid entry JSON.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise ProofError(f"The zip file is invalid or truncated: {error}") from None


def _verify_zip_contents(pack: zipfile.ZipFile, key: VerifierKey) -> VerifiedEvidencePack:
    manifest = EvidenceManifest.from_signed_note(decode_utf8(_read_member(pack, MANIFEST_FILENAME)), key)
    for name, digest in manifest.sha256.items():
        if compute_sha256_hex(_read_member(pack, name)) != digest:
            raise ProofError(f"{name} was changed: its SHA-256 digest differs from the manifest's.")
    checkpoint = Checkpoint.from_signed_note(decode_utf8(_read_member(pack, CHECKPOINT_FILENAME)), key)
    result = VerifiedEvidencePack(manifest, checkpoint)
    leaf_hashes = _iter_leaf_hashes(pack, key, result)
    if manifest.leaf_range:
        proof = parse_hash_lines(decode_utf8(_read_member(pack, RANGE_PROOF_FILENAME)))
        merkle.verify_inclusion(leaf_hashes, manifest.leaf_range, proof, checkpoint.size, checkpoint.root)
    elif next(leaf_hashes, None):
        raise ProofError(f"An entry was added: the manifest requires an empty {ENTRIES_FILENAME}.")
    # Duplicate names count as added files, because another zip reader might extract the copy that was not verified.
    expected_names = [
        MANIFEST_FILENAME,
        ENTRIES_FILENAME,
        *manifest.sha256,
        *map(get_erasure_filename, result.erased_indexes),
    ]
    name_counts = Counter(name for name in pack.namelist() if not name.endswith("/"))
    if unexpected_names := name_counts - Counter(expected_names):
        raise ProofError(f"{min(unexpected_names)} was added: the manifest does not cover it.")
    return result


def _iter_leaf_hashes(pack: zipfile.ZipFile, key: VerifierKey, result: VerifiedEvidencePack) -> Iterator[bytes]:
    """Yield the leaf hash of each entry, and record outcome counts and erased indexes in `result`."""
    since, until, outcome_counts = result.manifest.since or "", result.manifest.until, result.outcome_counts
    entry: _EntrySummary
    with BufferedReader(_open_member(pack, ENTRIES_FILENAME), 1024 * 1024) as file:  # type: ignore[type-var]
        lines = iter(lambda: file.readline(MAX_EVIDENCE_ITEM_BYTES), b"")
        for index, line in enumerate(lines, result.manifest.first_index or 0):
            leaf = line.removesuffix(b"\n")
            if leaf.startswith(_ERASED_LINE_PREFIX):
                entry = outline = _verify_erased_line(pack, key, index, leaf)
                result.erased_indexes.append(index)
                leaf_hash = from_base64(outline.leaf_hash)
            else:
                entry, leaf_hash = _decode_entry(leaf), merkle.hash_leaf(leaf)
            # Timestamps have a fixed width, so string order is chronological order.
            if entry.outcome and since <= entry.received_at < until:
                outcome_counts[entry.service, entry.outcome] += 1
            yield leaf_hash


def _verify_erased_line(pack: zipfile.ZipFile, key: VerifierKey, index: int, line: bytes) -> _OutlineSummary:
    """Return the outline of the erased entry at `index`, or raise `ProofError`.

    A hash may replace an entry only if the pack proves that the log contains an erasure of that index and hash.
    """
    erasure = msgspec.json.decode(
        InclusionProof.parse_and_verify(_read_member(pack, get_erasure_filename(index)), key).leaf, type=_ErasureEntry
    )
    if (erasure.index, format_erased_line(erasure.outline.leaf_hash)) != (index, line):
        raise ProofError(f"Entry {index} is marked as erased, but its erasure proof is for a different entry.")
    return erasure.outline


def _open_member(pack: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return pack.open(name)
    except KeyError:
        raise ProofError(f"{name} is missing.") from None


def _read_member(pack: zipfile.ZipFile, name: str) -> bytes:
    with _open_member(pack, name) as file:
        content = file.read(MAX_EVIDENCE_ITEM_BYTES + 1)
    if len(content) > MAX_EVIDENCE_ITEM_BYTES:
        raise ProofError(f"{name} exceeds the limit of {MAX_EVIDENCE_ITEM_BYTES:,} bytes.")
    return content
