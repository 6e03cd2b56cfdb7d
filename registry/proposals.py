"""Pure functions that apply, validate and build proposals.

A proposal is a partial registry document: an omitted entry or field is unchanged.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from portal.http.problems import ErrorItem, ProblemError
from registry.diffs import diff_snapshots
from registry.invariants import FieldRef, InvariantViolation, find_invariant_violations
from registry.snapshot import (
    ENTRY_TYPES,
    EntryState,
    Snapshot,
    SnapshotEntry,
    format_entry_address,
    get_singular_name,
    serialize_entry,
)

type Proposal = dict[str, list[dict[str, Any]]]

NEW_ENTRY_DEFAULTS = {
    "state": "active",
    "description": "",
    "proven_capable": False,
    "simulation": False,
    "labels": [],
    "savings": True,
    "guards": [],
}


@dataclass(frozen=True)
class ScheduledChange:
    """An immutable copy of a scheduled change, usable without a database."""

    id: int
    version: int
    effective_at: datetime
    proposal: Proposal = dataclasses.field(hash=False, repr=False)

    @classmethod
    def from_upcoming(cls, result: Mapping[str, Any]) -> ScheduledChange:
        """Build an instance from a result of `GET /upcoming` whose `state` is `scheduled`."""
        proposal: Proposal = {}
        for entry in result["diff"]:
            values = {change["field"]: change["after"] for change in entry["changes"]}
            proposal.setdefault(entry["registry"], []).append({"id": entry["id"], **values})
        return cls(result["id"], result["version"], datetime.fromisoformat(result["effective_at"]), proposal)

    def apply_to(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with this change applied. Applying it again has no effect."""
        return apply_proposal(self.proposal, snapshot)


def apply_proposal(proposal: Proposal, base: Snapshot) -> Snapshot:
    """Return `base` with `proposal` applied, without checking invariants or incrementing the revision number."""
    registries: dict[str, Any] = {}
    for kind, entry_type in ENTRY_TYPES.items():
        entries = registries[kind] = dict(base.get_entries(kind))
        for values in proposal.get(kind, []):
            base_entry = entries.get(values["id"])
            entries[values["id"]] = msgspec.convert(
                (serialize_entry(base_entry) if base_entry else NEW_ENTRY_DEFAULTS) | values, entry_type
            )
    return Snapshot(base.revision, **registries)


def find_proposal_violations(proposal: Proposal, base: Snapshot) -> list[InvariantViolation]:
    return find_invariant_violations(apply_proposal(proposal, base), base)


def find_proposal_errors(
    proposal: Proposal, base: Snapshot, ignored_violations: Collection[InvariantViolation] = ()
) -> list[ErrorItem]:
    """Return the errors in `proposal`, with JSON pointers into it, except for `ignored_violations`.

    Invariants are checked only if there are no structural errors.
    """
    return list(_find_structural_errors(proposal, base)) or [
        ErrorItem(violation.code, _find_error_pointer(violation.field_refs, proposal, base), violation.issue)
        for violation in find_proposal_violations(proposal, base)
        if violation not in ignored_violations
    ]


def clean_proposal(
    proposal: Proposal, base: Snapshot, ignored_violations: Collection[InvariantViolation] = ()
) -> Proposal:
    """Validate and normalize `proposal`. Raise an `invalid_proposal` problem if `find_proposal_errors` finds any."""
    _raise_for_errors(find_proposal_errors(proposal, base, ignored_violations))
    return normalize_proposal(proposal, base)


def parse_registry_document(document: dict[str, Any]) -> Snapshot:
    """Return the snapshot of an exported revision, or raise an `invalid_proposal` problem.

    The document is validated against itself, which skips the rules for new values that older revisions may violate.
    """
    empty_snapshot = Snapshot.from_document({"revision": document["revision"]})
    _raise_for_errors(list(_find_structural_errors(document, empty_snapshot)))
    snapshot = apply_proposal(document, empty_snapshot)
    _raise_for_errors(find_proposal_errors(document, snapshot))
    return snapshot


def _raise_for_errors(errors: list[ErrorItem]) -> None:
    if errors:
        raise ProblemError(422, "invalid_proposal", "This would violate a registry invariant.", errors=errors)


def normalize_proposal(proposal: Proposal, base: Snapshot) -> Proposal:
    """Return `proposal` without the values that `base` already has."""
    return build_proposal(apply_proposal(proposal, base), base)


def build_proposal(target: Snapshot, base: Snapshot) -> Proposal:
    """Return the minimal proposal that turns `base` into `target`. Entries that `target` lacks are retired."""
    proposal: Proposal = {}
    for entry_diff in diff_snapshots(base, target):
        if entry_diff.action != "removed":
            values = {field.field: field.after for field in entry_diff.fields if not field.is_reordering}
        else:
            values = _build_retirement_values(
                base.get_entries(entry_diff.kind)[entry_diff.id], target.get_entries(entry_diff.kind)
            )
        if values:
            proposal.setdefault(entry_diff.kind, []).append({"id": entry_diff.id, **values})
    return proposal


def _build_retirement_values(entry: SnapshotEntry, target_entries: Mapping[str, SnapshotEntry]) -> dict[str, Any]:
    """Return the values that retire `entry`, since entries are never deleted.

    They clear `replaced_by` if the replacement is missing or retired in `target_entries`.
    """
    values: dict[str, Any] = {} if entry.is_retired else {"state": EntryState.RETIRED.value}
    if entry.replaced_by and (entry.replaced_by not in target_entries or target_entries[entry.replaced_by].is_retired):
        values["replaced_by"] = None
    return values


def get_proposal_addresses(proposal: Proposal) -> list[str]:
    return [format_entry_address(kind, entry["id"]) for kind, entries in proposal.items() for entry in entries]


def upsert_proposal_entry(proposal: Proposal, kind: str, values: dict[str, Any]) -> Proposal:
    """Return a copy of `proposal` with `values` merged into the entry `values["id"]`, which is appended if absent."""
    entries = {entry["id"]: entry for entry in proposal.get(kind, [])}
    entries[values["id"]] = entries.get(values["id"], {}) | values
    return proposal | {kind: list(entries.values())}


def remove_proposal_entry(proposal: Proposal, entry_address: str) -> Proposal:
    """Return a copy of `proposal` without the entry at `entry_address`."""
    return {
        kind: [entry for entry in entries if format_entry_address(kind, entry["id"]) != entry_address]
        for kind, entries in proposal.items()
    }


def _get_required_fields(entry_type: type[SnapshotEntry]) -> list[str]:
    return [
        field.name
        for field in msgspec.structs.fields(entry_type)
        if field.required and field.name not in NEW_ENTRY_DEFAULTS
    ]


def _find_structural_errors(proposal: Proposal, base: Snapshot) -> Iterable[ErrorItem]:
    """Yield an error for each duplicate id, and for each required field that a new entry lacks."""
    for kind, entry_type in ENTRY_TYPES.items():
        listed_ids = set()
        required_fields = _get_required_fields(entry_type)
        for index, values in enumerate(proposal.get(kind, [])):
            entry_id = values["id"]
            if entry_id in listed_ids:
                yield ErrorItem("duplicate", f"/{kind}/{index}/id", f"{entry_id} is listed twice.")
            elif entry_id not in base.get_entries(kind):
                for field in (field for field in required_fields if field not in values):
                    issue = f"{entry_id} is a new {get_singular_name(kind)}, so its {field} field is required."
                    yield ErrorItem("required", f"/{kind}/{index}/{field}", issue)
            listed_ids.add(entry_id)


def _find_error_pointer(field_refs: list[FieldRef], proposal: Proposal, base: Snapshot) -> str:
    """Return a JSON pointer to the first of `field_refs` that `proposal` modifies, or "" if it modifies none."""
    for kind, entry_id, field in field_refs:
        base_entry = base.get_entries(kind).get(entry_id)
        for index, values in enumerate(proposal.get(kind, [])):
            if values["id"] != entry_id:
                continue
            if base_entry is None or (field in values and values[field] != serialize_entry(base_entry)[field]):
                return f"/{kind}/{index}/{field}"
    return ""
