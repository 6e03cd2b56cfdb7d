"""The C2SP signed-note, tlog-checkpoint and tlog-proof formats. See https://c2sp.org."""

import base64
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from figures.integrity import merkle
from figures.integrity.merkle import ProofError

_ED25519_ALGORITHM_ID = b"\1"
_SIGNATURE_PREFIX = "\N{EM DASH}"
_NUMBER_PATTERN = r"0|[1-9][0-9]{0,18}"
_HASH_PATTERN = r"[A-Za-z0-9+/]{43}="
_SIGNATURES_RE = re.compile(rf"(?:{_SIGNATURE_PREFIX} [^\s+]+ \S+\n){{1,100}}")
_CHECKPOINT_RE = re.compile(rf"(.+)\n({_NUMBER_PATTERN})\n({_HASH_PATTERN})\n(?:.+\n)*")
_PROOF_HEADER = "c2sp.org/tlog-proof@v1\n"
_PROOF_RE = re.compile(
    rf"{re.escape(_PROOF_HEADER)}extra (\S+)\nindex ({_NUMBER_PATTERN})\n((?:{_HASH_PATTERN}\n)*)\n(.+)", re.DOTALL
)


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    """Decode canonical base64, or raise `ProofError`. Other encodings of a value would let edits go undetected."""
    try:
        data = base64.b64decode(text)
    except ValueError:
        data = b""
    if to_base64(data) != text:
        raise ProofError("A value is not canonical base64.")
    return data


def format_hash_lines(hashes: Iterable[bytes]) -> str:
    """Return `hashes` in base64, one per line."""
    return "".join(f"{to_base64(node_hash)}\n" for node_hash in hashes)


def parse_hash_lines(text: str) -> list[bytes]:
    return [from_base64(line) for line in text.splitlines()]


def decode_utf8(content: bytes) -> str:
    """Decode `content`, or raise `ProofError`."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise ProofError("The content is not valid UTF-8.") from None


class VerifierKey(NamedTuple):
    """A log's name and Ed25519 public key. `str()` returns the published form, `NAME+ID+KEY`."""

    name: str
    public_bytes: bytes

    @classmethod
    def parse(cls, line: str) -> VerifierKey:
        """Parse the published form, or raise `ValueError` if it is malformed or its key id does not match."""
        line = line.strip()
        if match := re.fullmatch(r"([^\s+]+)\+[0-9a-f]{8}\+([A-Za-z0-9+/]{44})", line):
            key = cls(match[1], from_base64(match[2])[1:])
            if str(key) == line:
                return key
        raise ValueError("Invalid verifier key. Pass the NAME+ID+KEY line that the log's operator published.")

    @property
    def id(self) -> bytes:
        return sha256(f"{self.name}\n".encode() + _ED25519_ALGORITHM_ID + self.public_bytes).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{to_base64(_ED25519_ALGORITHM_ID + self.public_bytes)}"

    def verify_note(self, note: str) -> str:
        """Return the text of `note`, or raise `ProofError` unless it has a valid signature by this key.

        Signatures by other keys, such as a witness's cosignature, are ignored.
        """
        text, _, signature_lines = note.rpartition("\n\n")
        if not _SIGNATURES_RE.fullmatch(signature_lines):
            raise ProofError("The note's signature is missing or malformed.")
        text += "\n"
        signatures = [(name, from_base64(encoded)) for _, name, encoded in map(str.split, signature_lines.splitlines())]
        own_signatures = [
            signature[4:] for name, signature in signatures if (name, signature[:4]) == (self.name, self.id)
        ]
        if not own_signatures:
            raise ProofError(f"The note has no signature by this key ({self.name}).")
        try:
            for signature in own_signatures:
                Ed25519PublicKey.from_public_bytes(self.public_bytes).verify(signature, text.encode())
        except InvalidSignature:
            raise ProofError("The signature is invalid: the note was modified after it was signed.") from None
        return text


class NoteSigner:
    """Signs notes with the Ed25519 private key `seed`, under the key name `name`."""

    def __init__(self, name: str, seed: bytes) -> None:
        self._private_key = Ed25519PrivateKey.from_private_bytes(seed)
        self.key = VerifierKey(name, self._private_key.public_key().public_bytes_raw())

    def sign(self, text: str) -> str:
        """Return `text`, which must end with a newline, as a signed note."""
        signature = self.key.id + self._private_key.sign(text.encode())
        return f"{text}\n{_SIGNATURE_PREFIX} {self.key.name} {to_base64(signature)}\n"


class Checkpoint(NamedTuple):
    """A tree size and root hash, with the signed note that states them."""

    size: int
    root: bytes
    note: str

    @classmethod
    def sign(cls, size: int, root: bytes, signer: NoteSigner) -> Checkpoint:
        return cls(size, root, signer.sign(f"{signer.key.name}\n{size}\n{to_base64(root)}\n"))

    @classmethod
    def from_signed_note(cls, note: str, key: VerifierKey) -> Checkpoint:
        """Parse `note`, or raise `ProofError` unless it is a checkpoint of the log that is signed by `key`."""
        match = _CHECKPOINT_RE.fullmatch(key.verify_note(note))
        if not match or match[1] != key.name:
            raise ProofError(f"The signed note is not a checkpoint of the log {key.name}.")
        return cls(int(match[2]), from_base64(match[3]), note)


class InclusionProof(NamedTuple):
    """A proof that `leaf` is at index `position` of the checkpoint's tree. The `extra` line carries the leaf."""

    leaf: bytes
    position: int
    path: list[bytes]
    checkpoint: Checkpoint

    @classmethod
    def parse_and_verify(cls, content: bytes, key: VerifierKey) -> InclusionProof:
        """Parse a tlog-proof and verify its signature and audit path. Raise `ProofError` on any failure."""
        match = _PROOF_RE.fullmatch(decode_utf8(content))
        if not match:
            raise ProofError("The content is not a tlog-proof with its leaf in the `extra` line.")
        proof = cls(
            from_base64(match[1]), int(match[2]), parse_hash_lines(match[3]), Checkpoint.from_signed_note(match[4], key)
        )
        proof.verify()
        return proof

    def verify(self) -> None:
        """Raise `ProofError` unless `leaf` and `path` hash to the checkpoint's root. The signature is not checked."""
        leaf_hashes, leaf_range = iter([merkle.hash_leaf(self.leaf)]), (self.position, self.position + 1)
        merkle.verify_inclusion(leaf_hashes, leaf_range, self.path, self.checkpoint.size, self.checkpoint.root)

    def to_bytes(self) -> bytes:
        header = f"{_PROOF_HEADER}extra {to_base64(self.leaf)}\nindex {self.position}\n"
        return f"{header}{format_hash_lines(self.path)}\n{self.checkpoint.note}".encode()
