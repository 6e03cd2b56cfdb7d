"""Three-way merge of a proposal with the revisions published after its base."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from portal.http.problems import ErrorItem, ProblemError
from portal.utils.merging import merge_values
from registry.diffs import format_field_value
from registry.invariants import FieldRef
from registry.proposals import Proposal, clean_proposal, upsert_proposal_entry
from registry.snapshot import Snapshot, get_singular_name, serialize_entry


class MergeConflict(NamedTuple):
    """A field that the proposal and a later revision set to different values."""

    field_ref: FieldRef
    pointer: str  # JSON pointer into the proposal
    proposed_value: Any
    published_value: Any

    @property
    def error(self) -> ErrorItem:
        kind, entry_id, field = self.field_ref
        issue = (
            f"A later revision set the {field} field of the {get_singular_name(kind)} {entry_id} to "
            f"{format_field_value(self.published_value)}, and this change sets it to "
            f"{format_field_value(self.proposed_value)}."
        )
        return ErrorItem("conflict", self.pointer, issue)


class MergeResult(NamedTuple):
    proposal: Proposal  # relative to the current revision, with entry indexes unchanged
    conflicts: list[MergeConflict]

    def resolve_conflicts(self, resolutions: Mapping[FieldRef, bool]) -> Proposal:
        """Return the merged proposal with every conflict resolved.

        `resolutions` maps each conflicting field to True for the proposed value, or False for the published one. Raise
        a `merge_conflict` problem if a conflict has no resolution.
        """
        if errors := [conflict.error for conflict in self.conflicts if conflict.field_ref not in resolutions]:
            raise build_merge_conflict_error(errors)
        proposal = self.proposal
        for conflict in self.conflicts:
            (kind, entry_id, field), use_proposed = conflict.field_ref, resolutions[conflict.field_ref]
            values = {"id": entry_id, field: conflict.proposed_value if use_proposed else conflict.published_value}
            [entry] = (entry for entry in proposal[kind] if entry["id"] == entry_id)
            if field == "sentence" and "former_sentences" in entry:
                # Senders may already use the published sentence, so add it to the change's `former_sentences`.
                former_sentences = dict.fromkeys([*entry["former_sentences"], conflict.published_value])
                values["former_sentences"] = [text for text in former_sentences if text != values["sentence"]]
            proposal = upsert_proposal_entry(proposal, kind, values)
        return proposal


def build_merge_conflict_error(errors: list[ErrorItem]) -> ProblemError:
    return ProblemError(409, "merge_conflict", "This change can't be merged with the current revision.", errors=errors)


def merge_proposal(proposal: Proposal, base: Snapshot, current: Snapshot) -> MergeResult:
    """Merge `proposal`, written against `base`, with `current`. A conflicting field keeps the proposed value."""
    result = MergeResult({}, [])
    for kind, entries in proposal.items():
        result.proposal[kind] = []
        for index, proposed_values in enumerate(entries):
            values, entry_id = proposed_values, proposed_values["id"]
            if entry_id in current.get_entries(kind):
                base_values = (
                    serialize_entry(base.get_entries(kind)[entry_id]) if entry_id in base.get_entries(kind) else {}
                )
                published_values = serialize_entry(current.get_entries(kind)[entry_id])
                values, conflicting_fields = merge_values(base_values, proposed_values, published_values)
                for field in conflicting_fields:
                    field_ref, pointer = FieldRef(kind, entry_id, field), f"/{kind}/{index}/{field}"
                    result.conflicts.append(
                        MergeConflict(field_ref, pointer, proposed_values[field], published_values[field])
                    )
            result.proposal[kind].append(values)
    return result


def rebase_proposal(proposal: Proposal, base: Snapshot, current: Snapshot) -> Proposal:
    """Return `proposal`, written against `base`, as a minimal proposal against `current`. It may be empty.

    Raise `ProblemError` if the merge has conflicts or the result is invalid.
    """
    return clean_proposal(merge_proposal(proposal, base, current).resolve_conflicts({}), current)
