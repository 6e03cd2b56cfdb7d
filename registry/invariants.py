"""The invariants that every revision must satisfy. This module does not use the database."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from portal.utils.text import find_closest_name, format_suggestion
from registry.snapshot import (
    DOT_SEGMENT_IDS,
    ENTRY_TYPES,
    MAX_ENTRY_LIST_LENGTH,
    Answers,
    BaselineEntry,
    Snapshot,
    SnapshotEntry,
    get_singular_name,
)

# Invisible characters outside the categories Cc and Cf: fillers, variation selectors and the Braille blank.
_INVISIBLE_CHARACTER_RE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)

# ASCII characters, each with its Cyrillic, Greek and typographic homoglyphs.
_HOMOGLYPHS = {
    "'": "`\u2018\u2019\u201b\u02b9\u02bc\u2032",
    '"': "\u201c\u201d\u201f",
    "-": "\u2010\u2012\u2013\u2014\u2015\u2212",
    "/": "\u2044\u2215",
    "A": "\u0410\u0391",
    "B": "\u0412\u0392",
    "C": "\u0421",
    "E": "\u0415\u0395",
    "H": "\u041d\u0397",
    "J": "\u0408",
    "K": "\u041a\u039a",
    "M": "\u041c\u039c",
    "N": "\u039d",
    "O": "\u041e\u039f",
    "P": "\u0420\u03a1",
    "S": "\u0405",
    "T": "\u0422\u03a4",
    "X": "\u0425\u03a7",
    "Y": "\u04ae\u03a5",
    "Z": "\u0396",
    "a": "\u0430\u03b1\u0251",
    "c": "\u0441",
    "d": "\u0501",
    "e": "\u0435",
    "g": "\u0261",
    "h": "\u04bb",
    "i": "\u0456\u03b9\u0131",
    "j": "\u0458\u03f3",
    "l": "I\u0406\u0399\u04cf",
    "o": "\u043e\u03bf",
    "p": "\u0440\u03c1",
    "q": "\u051b",
    "s": "\u0455",
    "u": "\u03c5",
    "v": "\u03bd\u0475",
    "w": "\u051d",
    "x": "\u0445\u00d7",
    "y": "\u0443",
}
_HOMOGLYPH_TRANSLATION = {ord(homoglyph): char for char, homoglyphs in _HOMOGLYPHS.items() for homoglyph in homoglyphs}


class FieldRef(NamedTuple):
    """Identifies one field of one entry."""

    kind: str
    id: str
    field: str


class InvariantViolation(NamedTuple):
    code: str
    issue: str
    field_refs: list[FieldRef]  # the fields involved, with the most likely cause first


def find_invariant_violations(proposed: Snapshot, published: Snapshot) -> list[InvariantViolation]:
    """Return every violation in `proposed`. `published` is the snapshot that the proposal was applied to."""
    return [
        *_check_methods(proposed, published),
        *_check_references(proposed),
        *_check_unique_sentences(proposed),
        *_check_list_lengths(proposed),
        # Older revisions may violate these rules, so they apply only to values that the proposal introduces.
        *_check_new_ids(proposed, published),
        *_check_new_replacements(proposed, published),
        *_check_new_sentences(proposed, published),
    ]


def _check_methods(proposed: Snapshot, published: Snapshot) -> Iterator[InvariantViolation]:
    """Check that each method's fields are mutually consistent, and that `answers` is unchanged."""
    for method in proposed.methods.values():
        answers_ref, proven_capable_ref, labels_ref, simulation_ref = (
            FieldRef("methods", method.id, field) for field in ("answers", "proven_capable", "labels", "simulation")
        )
        if method.answers is Answers.SAFETY and method.proven_capable:
            issue = f"{method.id} answers safety, so it can't be proven-capable."
            yield InvariantViolation("safety_method_proven_capable", issue, [proven_capable_ref, answers_ref])
        if (published_method := published.methods.get(method.id)) and published_method.answers is not method.answers:
            issue = f"{method.id} was published as answering {published_method.answers}. Add a new method instead."
            yield InvariantViolation("answers_changed", issue, [answers_ref])
        if method.simulation and not method.labels:
            issue = f"{method.id} is a simulation, so it needs at least one mandatory label."
            yield InvariantViolation("simulation_without_labels", issue, [labels_ref, simulation_ref])
        if method.labels and not method.simulation:
            issue = f"{method.id} is not a simulation, so it can't have mandatory labels."
            yield InvariantViolation("labels_without_simulation", issue, [labels_ref, simulation_ref])


def _iter_dependencies(proposed: Snapshot) -> Iterator[tuple[SnapshotEntry, FieldRef, str, str]]:
    """Yield `(entry, field_ref, target_kind, target_id)` for each reference from a method or descriptor."""
    for method in proposed.methods.values():
        for label in method.labels:
            yield method, FieldRef("methods", method.id, "labels"), "labels", label
    for descriptor in proposed.descriptors.values():
        yield descriptor, FieldRef("descriptors", descriptor.id, "method"), "methods", descriptor.method
        for guard in descriptor.guards:
            yield descriptor, FieldRef("descriptors", descriptor.id, "guards"), "guards", guard


def _check_references(proposed: Snapshot) -> Iterator[InvariantViolation]:
    """Check that references are registered, that only retired entries use retired ones, and none replaces itself."""

    def build_unregistered_violation(field_ref: FieldRef, kind: str, target_id: str) -> InvariantViolation:
        hint = format_suggestion(find_closest_name(target_id, proposed.get_entries(kind)))
        issue = f"{field_ref.id} names the {get_singular_name(kind)} {target_id}, which is not registered.{hint}"
        return InvariantViolation("unregistered", issue, [field_ref])

    for entry, field_ref, kind, target_id in _iter_dependencies(proposed):
        if target_id not in proposed.get_entries(kind):
            yield build_unregistered_violation(field_ref, kind, target_id)
        elif proposed.get_entries(kind)[target_id].is_retired and not entry.is_retired:
            target = f"{get_singular_name(kind)} {target_id}"
            issue = f"{entry.id} is not retired, so it can't depend on the retired {target}."
            field_refs = [field_ref, FieldRef(kind, target_id, "state"), field_ref._replace(field="state")]
            yield InvariantViolation("depends_on_retired", issue, field_refs)

    for kind, entry in proposed.iter_entries():
        field_ref = FieldRef(kind, entry.id, "replaced_by")
        if entry.replaced_by == entry.id:
            yield InvariantViolation("replaced_by_itself", f"{entry.id} can't replace itself.", [field_ref])
        elif entry.replaced_by and entry.replaced_by not in proposed.get_entries(kind):
            yield build_unregistered_violation(field_ref, kind, entry.replaced_by)


def _check_unique_sentences(proposed: Snapshot) -> Iterator[InvariantViolation]:
    """Check that each baseline's sentence is non-blank and unique."""
    ids_by_sentence: dict[str, str] = {}
    for baseline in proposed.baselines.values():
        field_ref = FieldRef("baselines", baseline.id, "sentence")
        first_id = ids_by_sentence.setdefault(baseline.sentence, baseline.id)
        if not baseline.sentence.strip():
            yield InvariantViolation("blank_sentence", f"{baseline.id} needs a sentence.", [field_ref])
        elif first_id != baseline.id:
            issue = f"{baseline.id} and {first_id} can't share one sentence."
            yield InvariantViolation("shared_sentence", issue, [field_ref, field_ref._replace(id=first_id)])


def _check_list_lengths(proposed: Snapshot) -> Iterator[InvariantViolation]:
    """Check `MAX_ENTRY_LIST_LENGTH`, which a merge of two valid lists can exceed."""
    for kind, field in (("methods", "labels"), ("baselines", "former_sentences"), ("descriptors", "guards")):
        for entry in proposed.get_entries(kind).values():
            if len(getattr(entry, field)) > MAX_ENTRY_LIST_LENGTH:
                issue = f"{entry.id} can't have more than {MAX_ENTRY_LIST_LENGTH} items in its {field} field."
                yield InvariantViolation("out_of_range", issue, [FieldRef(kind, entry.id, field)])


def _check_new_ids(proposed: Snapshot, published: Snapshot) -> Iterator[InvariantViolation]:
    """Check that no new id is a URL dot segment."""
    for kind, entry in proposed.iter_entries():
        if entry.id in DOT_SEGMENT_IDS and entry.id not in published.get_entries(kind):
            issue = f"“{entry.id}” can't be an id, because it is a dot segment in URLs. Choose another."
            yield InvariantViolation("invalid", issue, [FieldRef(kind, entry.id, "id")])


def _check_new_replacements(proposed: Snapshot, published: Snapshot) -> Iterator[InvariantViolation]:
    """Check that the proposal introduces no `replaced_by` cycle, and no replacement by a retired entry."""
    for kind in ENTRY_TYPES:
        entries, published_entries = proposed.get_entries(kind), published.get_entries(kind)
        replacements = {
            entry.id: entry.replaced_by
            for entry in entries.values()
            if entry.replaced_by and entry.replaced_by in entries
        }
        unchanged_ids = {
            entry_id
            for entry_id, target_id in replacements.items()
            if entry_id in published_entries and published_entries[entry_id].replaced_by == target_id
        }
        for entry_id, target_id in replacements.items():
            is_preexisting = entry_id in unchanged_ids and published_entries[target_id].is_retired
            if entry_id != target_id and entries[target_id].is_retired and not is_preexisting:
                issue = f"{entry_id} can't be replaced by the retired {target_id}. Name a non-retired entry, or none."
                field_refs = [FieldRef(kind, entry_id, "replaced_by"), FieldRef(kind, target_id, "state")]
                yield InvariantViolation("replaced_by_retired", issue, field_refs)
        for cycle in _find_cycles(replacements):
            if len(cycle) > 1 and not unchanged_ids.issuperset(cycle):
                issue = f"These replacements form a cycle: {', '.join(sorted(cycle))}. Clear or change one of them."
                yield InvariantViolation(
                    "replaced_in_a_circle", issue, [FieldRef(kind, entry_id, "replaced_by") for entry_id in cycle]
                )


def _find_cycles(replacements: dict[str, str]) -> Iterator[list[str]]:
    """Yield the ids in each cycle of `replacements`, which maps an entry's id to its `replaced_by`."""
    unvisited = dict(replacements)
    for entry_id in replacements:
        path = []
        while entry_id in unvisited:
            path.append(entry_id)
            entry_id = unvisited.pop(entry_id)
        if entry_id in path:
            yield path[path.index(entry_id) :]


def _check_new_sentences(proposed: Snapshot, published: Snapshot) -> Iterator[InvariantViolation]:
    """Check that each new sentence is normalized, and is not confusable with another baseline's."""
    reworded_ids = set()
    baselines_by_skeleton: dict[str, list[BaselineEntry]] = {}
    for baseline in proposed.baselines.values():
        baselines_by_skeleton.setdefault(compute_confusable_skeleton(baseline.sentence), []).append(baseline)
        published_baseline = published.baselines.get(baseline.id)
        published_sentences = (
            (published_baseline.sentence, *published_baseline.former_sentences) if published_baseline else ()
        )
        new_sentences = [
            ("former_sentences", text) for text in baseline.former_sentences if text not in published_sentences
        ]
        if published_baseline is None or published_baseline.sentence != baseline.sentence:
            reworded_ids.add(baseline.id)
            new_sentences.append(("sentence", baseline.sentence))
        for field, text in new_sentences:
            if text != (normalized := normalize_sentence(text)):
                issue = (
                    f"Senders must match a sentence of {baseline.id} exactly, so it can't have repeated, leading, "
                    "trailing or no-break spaces, line breaks, decomposed accents or invisible characters. "
                    f"Write “{normalized}”."
                )
                yield InvariantViolation("hidden_characters", issue, [FieldRef("baselines", baseline.id, field)])

    for confusable_baselines in baselines_by_skeleton.values():
        for first, second in pairwise(confusable_baselines):
            if first.sentence != second.sentence and reworded_ids & {first.id, second.id}:
                issue = f"The sentences of {second.id} and {first.id} look the same. Word them differently."
                field_refs = [FieldRef("baselines", baseline.id, "sentence") for baseline in (second, first)]
                yield InvariantViolation("shared_sentence", issue, field_refs)


def normalize_sentence(text: str) -> str:
    """Return `text` in NFC, with invisible characters removed and whitespace collapsed."""
    visible_text = "".join(
        char
        for char in _INVISIBLE_CHARACTER_RE.sub("", text)
        if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf")
    )
    return unicodedata.normalize("NFC", " ".join(visible_text.split()))


@lru_cache(maxsize=4096)
def compute_confusable_skeleton(text: str) -> str:
    """Return a key that is equal for visually indistinguishable sentences."""
    return unicodedata.normalize("NFKD", normalize_sentence(text)).translate(_HOMOGLYPH_TRANSLATION)
