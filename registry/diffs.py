"""Differences between two snapshots, by entry, field and word."""

import re
from dataclasses import dataclass
from datetime import datetime
from difflib import SequenceMatcher
from typing import Any

from registry.snapshot import Snapshot, SnapshotEntry, format_entry_address, get_singular_name, serialize_entry


@dataclass(frozen=True)
class FieldDiff:
    field: str
    before: Any
    after: Any

    @property
    def is_reordering(self) -> bool:
        """Whether both values are lists of the same items."""
        return isinstance(self.before, list) and isinstance(self.after, list) and set(self.before) == set(self.after)

    def get_word_diff(self) -> list[tuple[str, str]]:
        """Return a word-level diff as `(operation, text)` pairs. An operation is "same", "removed" or "added"."""
        before, after = _split_into_tokens(self.before), _split_into_tokens(self.after)
        segments = []
        matcher = SequenceMatcher(None, before, after, autojunk=False)
        for operation, before_start, before_end, after_start, after_end in matcher.get_opcodes():
            if operation == "equal":
                segments.append(("same", "".join(after[after_start:after_end])))
            else:
                segments += [
                    ("removed", "".join(before[before_start:before_end])),
                    ("added", "".join(after[after_start:after_end])),
                ]
        return [(operation, text) for operation, text in segments if text]


def format_field_value(value: Any) -> str:
    """Format a field's value for use in a message."""
    match value:
        case bool():
            return "yes" if value else "no"
        case datetime():
            return f"{value:%Y-%m-%d %H:%M} UTC"
        case None | "" | []:
            return "empty"
        case list():
            return ", ".join(map(format_field_value, value))
    return f"“{value}”"


def _split_into_tokens(value: Any) -> list[str]:
    """Split `value` into diff tokens: one per list item, or per word, whitespace run and punctuation mark."""
    match value:
        case None:
            return []
        case bool():
            return [format_field_value(value)]
        case list():
            return [f"{item}\n" for item in value]
    return re.findall(r"[\w-]+|\s+|.", value)


@dataclass(frozen=True)
class EntryDiff:
    kind: str
    id: str
    action: str  # "added", "changed", or "removed" when comparing with an earlier revision
    fields: list[FieldDiff]

    @property
    def address(self) -> str:
        return format_entry_address(self.kind, self.id)

    def __str__(self) -> str:
        return f"{get_singular_name(self.kind)} {self.id}"


def _diff_entries(kind: str, before: SnapshotEntry | None, after: SnapshotEntry | None) -> EntryDiff:
    old_values, new_values = serialize_entry(before) if before else {}, serialize_entry(after) if after else {}
    fields = [
        FieldDiff(name, old_values.get(name), new_values.get(name))
        for name in old_values | new_values
        if name != "id" and old_values.get(name) != new_values.get(name)
    ]
    action = "changed" if before and after else "added" if after else "removed"
    return EntryDiff(kind, (old_values | new_values)["id"], action, fields)


def diff_snapshots(before: Snapshot, after: Snapshot) -> list[EntryDiff]:
    """Return a diff for each added or changed entry, followed by one for each entry that `after` lacks."""
    diffs = [
        _diff_entries(kind, old_entry, entry)
        for kind, entry in after.iter_entries()
        if (old_entry := before.get_entries(kind).get(entry.id)) != entry
    ]
    removed_entries = [
        (kind, entry) for kind, entry in before.iter_entries() if entry.id not in after.get_entries(kind)
    ]
    return diffs + [_diff_entries(kind, entry, None) for kind, entry in removed_entries]
