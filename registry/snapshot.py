"""Immutable values for the registries at one revision. This module does not use the database."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from importlib.resources import files
from typing import Any

import msgspec

ENTRY_ID_PATTERN = r"^[a-z0-9_.-]{1,80}$"
DOT_SEGMENT_IDS = (".", "..")  # Browsers resolve these as relative path segments in a URL.
# A method's 32 labels plus one label from each of 32 guards fit a figure's limit of 64 labels.
MAX_ENTRY_LIST_LENGTH = 32


class EntryState(StrEnum):
    ACTIVE = "active"
    DEPRECATED = "deprecated"
    RETIRED = "retired"


class Answers(StrEnum):
    DOLLARS = "dollars"
    SAFETY = "safety"


class SnapshotEntry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    state: EntryState
    replaced_by: str | None = None
    description: str

    @property
    def is_retired(self) -> bool:
        return self.state is EntryState.RETIRED


class MethodEntry(SnapshotEntry, frozen=True, kw_only=True):
    answers: Answers
    proven_capable: bool
    simulation: bool
    labels: tuple[str, ...]


class BaselineEntry(SnapshotEntry, frozen=True, kw_only=True):
    sentence: str
    savings: bool
    former_sentences: tuple[str, ...] = ()


class LabelEntry(SnapshotEntry, frozen=True, kw_only=True):
    pass


class GuardEntry(SnapshotEntry, frozen=True, kw_only=True):
    pass


class DescriptorEntry(SnapshotEntry, frozen=True, kw_only=True):
    method: str
    guards: tuple[str, ...]


ENTRY_TYPES: dict[str, type[SnapshotEntry]] = {
    "methods": MethodEntry,
    "baselines": BaselineEntry,
    "labels": LabelEntry,
    "guards": GuardEntry,
    "descriptors": DescriptorEntry,
}


def get_singular_name(kind: str) -> str:
    return kind.removesuffix("s")


def format_entry_address(kind: str, entry_id: str) -> str:
    """Return the entry's address, "kind/id", which is unique across registries."""
    return f"{kind}/{entry_id}"


def serialize_entry(entry: SnapshotEntry) -> dict[str, Any]:
    """Return all fields of `entry` as JSON values, including those that have their default."""
    return msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(entry)))


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The five registries at one revision, each a mapping from id to entry. Instances compare by identity."""

    revision: int
    methods: Mapping[str, MethodEntry]
    baselines: Mapping[str, BaselineEntry]
    labels: Mapping[str, LabelEntry]
    guards: Mapping[str, GuardEntry]
    descriptors: Mapping[str, DescriptorEntry]

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Snapshot:
        registries: dict[str, Any] = {
            kind: {values["id"]: msgspec.convert(values, entry_type) for values in document.get(kind, [])}
            for kind, entry_type in ENTRY_TYPES.items()
        }
        return cls(document["revision"], **registries)

    def to_document(self) -> dict[str, Any]:
        registries = {kind: list(self.get_entries(kind).values()) for kind in ENTRY_TYPES}
        return msgspec.json.decode(msgspec.json.encode({"revision": self.revision, **registries}))

    def get_entries(self, kind: str) -> Mapping[str, SnapshotEntry]:
        return getattr(self, kind)

    @cached_property
    def preferred_ids(self) -> dict[str, list[str]]:
        """The ids that may be suggested to a sender, by kind: active entries first, then deprecated ones."""
        return {
            kind: [
                entry.id
                for state in (EntryState.ACTIVE, EntryState.DEPRECATED)
                for entry in self.get_entries(kind).values()
                if entry.state is state
            ]
            for kind in ENTRY_TYPES
        }

    def iter_entries(self) -> Iterator[tuple[str, SnapshotEntry]]:
        """Yield `(kind, entry)` for every entry of every registry."""
        for kind in ENTRY_TYPES:
            for entry in self.get_entries(kind).values():
                yield kind, entry


def load_initial_snapshot() -> Snapshot:
    """Load revision 1 from the packaged `revision_1.json`."""
    return Snapshot.from_document(msgspec.json.decode(files("registry").joinpath("revision_1.json").read_bytes()))
