"""Base classes for forms that merge concurrent edits, or save through a service function."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django import forms
from django.core import signing
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils.datastructures import MultiValueDict

from portal.audit.formatting import format_detail_value
from portal.utils.merging import EditConflictError, FieldValues, merge_values

SIGNING_SALT = "portal.admin.forms"  # Open forms depend on this exact value.


class _Serializer(signing.JSONSerializer):
    """Serializes field values as JSON, and preserves those that are datetimes."""

    def dumps(self, values: FieldValues) -> bytes:
        timestamps = {name: value.isoformat() for name, value in values.items() if isinstance(value, datetime)}
        return super().dumps([values | timestamps, list(timestamps)])

    def loads(self, data: bytes) -> FieldValues:
        values, timestamp_names = super().loads(data)
        return values | {name: datetime.fromisoformat(values[name]) for name in timestamp_names}


def _sign_values(values: FieldValues) -> str:
    return signing.Signer(salt=SIGNING_SALT).sign_object(values, _Serializer, compress=True)


def _unsign_values(token: str) -> FieldValues | None:
    try:
        return signing.Signer(salt=SIGNING_SALT).unsign_object(token, _Serializer)
    except signing.BadSignature:
        return None


class MergingForm(forms.Form):
    """Carries its signed initial values in the hidden field `initial_state`, as the base of a three-way merge."""

    initial_state = forms.CharField(widget=forms.HiddenInput, required=False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        token = self.data.get("initial_state", "")
        self.initial_values = (_unsign_values(token) or {}) if self.is_bound else dict(self.initial)
        self.initial = {**self.initial, "initial_state": _sign_values(dict(self.initial))}

    def merge_with(self, current: FieldValues) -> FieldValues:
        """Return `current` with the submitted edits.

        Raise `EditConflictError` if a concurrent edit set one of the same fields to a different value. Without a
        valid `initial_state` field, every value that differs from `current` is a conflict.
        """
        submitted = {name: self._get_submitted_value(name) for name in current if name in self.fields}
        merged, conflicts = merge_values(self.initial_values, submitted, current)
        if conflicts:
            raise EditConflictError(conflicts, merged=merged, current=current)
        return current | merged

    def _get_submitted_value(self, name: str) -> Any:
        """Return the initial value of an unedited field, because cleaning may normalize it."""
        field = self.fields[name]
        if name in self.initial_values and not field.has_changed(self.initial_values[name], self[name].data):
            return self.initial_values[name]
        return self.cleaned_data[name]

    def add_error(self, field: str | None, error: Any) -> None:
        """On an `EditConflictError`, also rebase the form on the current values, so that resubmitting succeeds."""
        if isinstance(error, EditConflictError):
            rebased_values = error.merged | {"initial_state": _sign_values(error.current)}
            value_lists = {
                name: value if isinstance(value, list) else [value] for name, value in rebased_values.items()
            }
            self.data = MultiValueDict(dict(self.data.lists()) | value_lists)  # type: ignore[attr-defined]
            error = {
                name: f"{self.describe_conflict(name, error.current[name])}. Save again to replace that with yours."
                for name in error.error_dict
            }
        super().add_error(field, error)

    def describe_conflict(self, name: str, current_value: Any) -> str:
        """Return the error message for a conflict in the field `name`, without a final period."""
        return f"Someone else changed this after you opened the form. It is now: {format_detail_value(current_value)}"


class AtomicSaveForm(forms.ModelForm):
    """Calls `save_callback` as the last step of validation, and reports its `ValidationError` as form errors.

    Service functions check their rules under locks as they write, and `ModelAdmin.save_model` runs too late to
    invalidate the form. Don't combine this with inlines, which the admin validates after the form.
    """

    save_callback: Callable[[AtomicSaveForm], None]

    def full_clean(self) -> None:
        super().full_clean()
        if not self.is_valid():
            return
        try:
            with transaction.atomic():
                self.save_callback(self)
        except EditConflictError as error:
            self.add_error(None, error)
        except ValidationError as error:
            for name, errors in error.update_error_dict({}).items():
                self.add_error(name if name in self.fields else None, errors)


class MergingModelForm(MergingForm, AtomicSaveForm):
    """Pass `cleaned_data["initial_state"]` to the service function, which merges while it holds the row lock."""

    def clean_initial_state(self) -> FieldValues | None:
        token = self.cleaned_data["initial_state"]
        values = _unsign_values(token)
        if token and values is None:
            self.add_error(None, "This form is out of date. Reload the page.")
        return values
