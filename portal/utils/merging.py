"""Three-way merges of field values. Lists merge as sets, and a scalar conflicts if both sides change it differently."""

from typing import Any

from django.core.exceptions import ValidationError

type FieldValues = dict[str, Any]


class EditConflictError(ValidationError):
    """Concurrent edits conflict in `field_names`. `merged` has both edits, and the submitted value in those fields."""

    def __init__(self, field_names: list[str], *, merged: FieldValues, current: FieldValues) -> None:
        super().__init__({name: f"`{name}` was changed by a concurrent edit." for name in field_names})
        self.merged, self.current = merged, current


def merge_values(base: FieldValues, submitted: FieldValues, current: FieldValues) -> tuple[FieldValues, list[str]]:
    """Merge `submitted` and `current`, which both derive from `base`.

    Return the merged value of each field in `submitted`, and the names of the conflicting fields. A conflicting field
    keeps the submitted value.
    """
    merged, conflicts = {}, []
    for name, value in submitted.items():
        if isinstance(value, list):
            merged[name] = _merge_sets(base.get(name, []), value, current[name])
        elif name in base and value == base[name]:
            merged[name] = current[name]
        else:
            merged[name] = value
            if current[name] not in (value, base.get(name, value)):
                conflicts.append(name)
    return merged, conflicts


def merge_edit(*, initial: FieldValues, submitted: FieldValues, current: FieldValues) -> FieldValues:
    """Return `current` with the changes from `initial` to `submitted` applied, and with merged lists sorted.

    Raise `EditConflictError` if a scalar conflicts, or if a non-empty list in `submitted` merges to an empty list.
    """
    merged, conflicts = merge_values(current | initial, submitted, current)
    for name, value in submitted.items():
        if isinstance(value, list):
            if value and not merged[name]:
                conflicts.append(name)
            merged[name] = sorted(set(merged[name] or value))
    if conflicts:
        raise EditConflictError(conflicts, merged=merged, current=current)
    return current | merged


def apply_edit(
    instance: object, submitted: FieldValues, initial: FieldValues | None
) -> tuple[FieldValues, FieldValues]:
    """Merge `submitted` into the attributes of `instance`, without saving. The caller must hold its row lock.

    `initial` holds the values that the edit started from, or is None to overwrite unconditionally. Return the old and
    the new values of the changed attributes. Raise `EditConflictError` as `merge_edit` does.
    """
    current = {name: getattr(instance, name) for name in submitted}
    merged = merge_edit(initial=initial or {}, submitted=submitted, current=current)
    new_values = {name: value for name, value in merged.items() if value != current[name]}
    for name, value in new_values.items():
        setattr(instance, name, value)
    return {name: current[name] for name in new_values}, new_values


def _merge_sets(base: list[str], submitted: list[str], current: list[str]) -> list[str]:
    """Return `current` without the items that `submitted` removed from `base`, followed by the items that it added."""
    retained = [item for item in current if item in submitted or item not in base]
    return retained + [item for item in submitted if item not in base and item not in current]
