"""Forms for entries, changes and revisions."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils.text import capfirst

from portal.admin.forms import MergingForm
from portal.api.serializers import validate_or_raise
from portal.http.problems import ProblemError
from portal.models import Person
from portal.utils.merging import FieldValues
from registry.api.serializers import RegistrySerializer
from registry.diffs import format_field_value
from registry.invariants import FieldRef
from registry.models import ENTRY_MODELS, MAX_TEXT_LENGTH, Change, Revision
from registry.proposals import NEW_ENTRY_DEFAULTS
from registry.selectors import find_last_revision_for_field, get_current_snapshot, get_upcoming_changes
from registry.services import edit_change_entry, propose_change
from registry.snapshot import Snapshot, serialize_entry

ENTRY_FORM_FIELD_ORDER = [
    "id",
    "description",
    "sentence",
    "keep_sentence",
    "former_sentences",
    "savings",
    "answers",
    "proven_capable",
    "simulation",
    "labels",
    "method",
    "guards",
    "state",
    "replaced_by",
    "change",
    "reason",
    "effective_at",
]


def _build_choices(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(value, value) for value in values]


class NormalizedTextField(forms.CharField):
    """A text field that ignores CRLF line endings and outer whitespace, so that neither counts as an edit."""

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n")

    def has_changed(self, initial: Any, data: Any) -> bool:
        return self.to_python(initial) != self.to_python(data)


class EffectiveAtField(forms.DateTimeField):
    widget = forms.DateTimeInput({"type": "datetime-local"}, format="%Y-%m-%dT%H:%M")

    def __init__(self, help_text: str) -> None:
        super().__init__(label="Takes effect (UTC)", required=False, help_text=help_text)

    def has_changed(self, initial: Any, data: Any) -> bool:
        """Compare to the minute, which is the widget's precision."""
        return super().has_changed(initial and initial.replace(second=0, microsecond=0), data)


class CheckboxListField(forms.MultipleChoiceField):
    """Checkboxes whose submitted values have CRLF normalized, since a former sentence may contain line breaks."""

    widget = forms.CheckboxSelectMultiple

    def to_python(self, value: Any) -> list[str]:
        return [text.replace("\r\n", "\n") for text in super().to_python(value) or []]


class DraftChangeChoiceField(forms.ModelChoiceField):
    def label_from_instance(self, change: Change) -> str:
        warning = "" if change.is_open else " (scheduled: this reopens it)"
        return f"Change {change.pk}{warning}: {change.reason[:80]}"


class EntryForm(MergingForm):
    """Edits one entry of the registry `kind`. Saving opens or edits a change, and never writes the live entry.

    `entry_id` is None for a new entry. `draft` is one of the `author`'s upcoming changes, whose edits are applied to
    the initial values.
    """

    change = DraftChangeChoiceField(
        Change.objects.none(),
        label="Save to",
        required=False,
        empty_label="A new change",
        help_text="Entries that need each other, such as a new method and its labels, go in one change.",
        error_messages={"invalid_choice": "That change was closed after you opened this form. Choose another."},
    )
    reason = NormalizedTextField(
        required=False,
        max_length=MAX_TEXT_LENGTH,
        widget=forms.Textarea({"rows": 2}),
        help_text="Shown to reviewers and in the history. For an existing change, it is appended to its reason.",
    )
    effective_at = EffectiveAtField(
        "If blank, a new change takes effect once approved, and an existing one keeps its time."
    )

    def __init__(self, data: Any, *, kind: str, entry_id: str | None, author: Person, draft: Change | None) -> None:
        self.kind, self.entry_id, self.author = kind, entry_id, author
        self.current_snapshot = get_current_snapshot()
        published_baseline = self.current_snapshot.baselines.get(entry_id or "") if kind == "baselines" else None
        self.published_sentence = published_baseline and published_baseline.sentence
        self.entry_values = self._get_entry_values(self._get_snapshot_for(draft))
        super().__init__(data, initial=self._to_form_values(self.entry_values or NEW_ENTRY_DEFAULTS), label_suffix="")
        self.initial.update(id=entry_id, change=draft)

        drafts = self.fields["change"].queryset = get_upcoming_changes().filter(author=author)  # type: ignore[attr-defined]
        snapshots = [self.current_snapshot, *map(self._get_snapshot_for, drafts)]
        model_fields = ENTRY_MODELS[kind]._meta.fields
        self.entry_field_names = [field.name for field in model_fields]
        self.fields |= {field.name: self._build_form_field(field, snapshots) for field in model_fields}
        if self.published_sentence:
            self.fields["keep_sentence"] = forms.BooleanField(
                label="Keep accepting the old sentence",
                required=False,
                help_text="Applies if you reword the sentence. If unchecked, figures with the old one are rejected.",
            )
        if not self._collect_former_sentences(snapshots):
            self.fields.pop("former_sentences", None)
        self.fields["id"].disabled = entry_id is not None
        self.order_fields(ENTRY_FORM_FIELD_ORDER)

    def _get_snapshot_for(self, change: Change | None) -> Snapshot:
        """Return the current snapshot, with `change` applied if one is given."""
        return change.apply_to(self.current_snapshot) if change else self.current_snapshot

    def _get_entry_values(self, snapshot: Snapshot) -> FieldValues:
        """Return this entry's values in `snapshot`, or an empty dict if it is absent."""
        entry = snapshot.get_entries(self.kind).get(self.entry_id or "")
        return serialize_entry(entry) if entry else {}

    def _to_form_values(self, entry: FieldValues) -> FieldValues:
        """Convert entry values to form values, where `keep_sentence` represents a baseline's published sentence."""
        if not self.published_sentence:
            return entry
        former_sentences = entry["former_sentences"]
        return entry | {
            "former_sentences": [text for text in former_sentences if text != self.published_sentence],
            "keep_sentence": self.published_sentence in [entry["sentence"], *former_sentences],
        }

    def _to_entry_values(self, form_values: FieldValues) -> FieldValues:
        """Convert form values to entry values. This is the inverse of `_to_form_values`."""
        entry = {name: form_values[name] for name in self.entry_field_names if name in form_values}
        if self.published_sentence:
            kept_sentences = [self.published_sentence] if form_values["keep_sentence"] else []
            former_sentences = form_values["former_sentences"] + kept_sentences
            entry["former_sentences"] = [text for text in former_sentences if text != entry["sentence"]]
        return entry

    def _collect_former_sentences(self, snapshots: list[Snapshot]) -> list[str]:
        """Return the choices for `former_sentences`: those in any of `snapshots`, or in the form as first rendered."""
        versions = [self._to_form_values(entry) for entry in map(self._get_entry_values, snapshots) if entry]
        sentences = (
            text for form_values in [*versions, self.initial_values] for text in form_values.get("former_sentences", [])
        )
        return list(dict.fromkeys(sentences))

    def _build_form_field(self, model_field: Any, snapshots: list[Snapshot]) -> forms.Field:
        """Build the form field for `model_field`. References may name an entry in any of `snapshots`."""

        def list_entry_ids(kind: str) -> list[str]:
            return sorted({entry_id for snapshot in snapshots for entry_id in snapshot.get_entries(kind)})

        options = {
            "label": capfirst(model_field.verbose_name),
            "help_text": model_field.help_text,
            "required": not model_field.blank,
        }
        match model_field.name:
            case "labels" | "guards":
                return CheckboxListField(choices=_build_choices(list_entry_ids(model_field.name)), **options)
            case "former_sentences":
                return CheckboxListField(choices=_build_choices(self._collect_former_sentences(snapshots)), **options)
            case "method" | "replaced_by":
                if model_field.name == "method":
                    target_ids = list_entry_ids("methods")
                else:
                    target_ids = [entry_id for entry_id in list_entry_ids(self.kind) if entry_id != self.entry_id]
                choices = [("", "—"), *_build_choices(target_ids)]
                return forms.TypedChoiceField(choices=choices, empty_value=None, **options)
            case "description" | "sentence":
                return NormalizedTextField(
                    max_length=model_field.max_length, widget=forms.Textarea({"rows": 2}), **options
                )
        return model_field.formfield()

    def clean(self) -> None:
        """Merge the submitted edits into the selected change's entry, and set `edited_values` and `change_details`."""
        cleaned_data = self.cleaned_data
        if not (cleaned_data.get("change") or cleaned_data.get("reason") or self.errors.keys() & {"reason", "change"}):
            self.add_error("reason", "A reason is required for a new change.")
        if self.errors:
            return
        if (change := cleaned_data["change"]) and change.merge_onto(self.current_snapshot).conflicts:
            issue = f"Change {change.pk} conflicts with a later revision. Resolve that on its page, then save again."
            raise ValidationError({"change": issue})
        target_snapshot = self._get_snapshot_for(change)
        if self.entry_id is None and cleaned_data["id"] in target_snapshot.get_entries(self.kind):
            raise ValidationError({"id": "An entry with this id already exists. Choose another id."})
        self.change_details = self._clean_change_details(change)
        self.target_entry = self._get_entry_values(target_snapshot)
        entry = self._to_entry_values(
            self.merge_with(self._to_form_values(self.target_entry)) if self.target_entry else cleaned_data
        )
        self.edited_values = {
            name: value
            for name, value in entry.items()
            if name == "id" or (name, value) not in self.target_entry.items()
        }

    def _clean_change_details(self, change: Change | None) -> FieldValues:
        """Return the `reason` and `effective_at` to save. A new reason is appended to that of `change`."""
        reason, effective_at = self.cleaned_data["reason"], self.cleaned_data["effective_at"]
        if change:
            is_duplicate = f"\n{reason}\n" in f"\n{change.reason}\n"
            reason = f"{change.reason}\n{reason}" if reason and not is_duplicate else change.reason
            if len(reason) > MAX_TEXT_LENGTH:
                self.add_error("reason", f"With the change's own reason, this is over {MAX_TEXT_LENGTH:,} characters.")
            effective_at = effective_at or change.effective_at
        return {"reason": reason, "effective_at": effective_at}

    def describe_conflict(self, name: str, current_value: Any) -> str:
        is_published = self.target_entry.get(name) == self._get_entry_values(self.current_snapshot).get(name)
        if is_published and (revision := find_last_revision_for_field(FieldRef(self.kind, str(self.entry_id), name))):
            return f"In {revision}, {revision.author} changed this to {format_field_value(current_value)}"
        return f"Your change has meanwhile set this to {format_field_value(current_value)}"

    def save(self) -> Change | None:
        """Open or edit the change, and return it. On a `ProblemError`, add form errors and return None."""
        change, revision, entry_index = self.cleaned_data["change"], self.current_snapshot.revision, 0
        try:
            serializer = RegistrySerializer(data={"revision": revision, self.kind: [self.edited_values]})
            [entry_values] = validate_or_raise(serializer, 422, "invalid_proposal", "")[self.kind]
            if change is None:
                return propose_change(
                    {self.kind: [entry_values]}, revision=revision, actor=self.author, **self.change_details
                )
            entry_ids = [entry["id"] for entry in change.proposal.get(self.kind, [])]
            entry_index = [*entry_ids, entry_values["id"]].index(entry_values["id"])
            return edit_change_entry(
                change,
                self.kind,
                entry_values,
                revision=revision,
                version=change.version,
                actor=self.author,
                **self.change_details,
            )
        except ProblemError as problem:
            self._add_problem_errors(problem, entry_index)
            return None

    def _add_problem_errors(self, problem: ProblemError, entry_index: int) -> None:
        """Add `problem` to the form's errors, by field where it points into the proposal's entry at `entry_index`."""
        if problem.code != "invalid_proposal":
            self.add_error(None, str(problem) if problem.status == 409 else problem.detail)
            return
        for error in problem.errors:
            name = error.pointer.removeprefix(f"/{self.kind}/{entry_index}/").partition("/")[0]
            self.add_error(name if name in self.fields else None, error.issue)


class ChangeDetailsForm(MergingForm):
    """Edits a change's `reason` and `effective_at`, merging concurrent edits."""

    reason = NormalizedTextField(max_length=MAX_TEXT_LENGTH, widget=forms.Textarea({"rows": 4}))
    effective_at = EffectiveAtField(
        "If approved earlier, the change is scheduled and senders are warned. Leave blank to publish on approval."
    )

    def __init__(self, data: Any, change: Change) -> None:
        self.current_values = {"reason": change.reason, "effective_at": change.effective_at}
        super().__init__(data, initial=self.current_values, label_suffix="")

    def clean(self) -> dict[str, Any] | None:
        return None if self.errors else self.merge_with(self.current_values)

    def describe_conflict(self, name: str, current_value: Any) -> str:
        return f"After you opened this form, you changed this elsewhere to {format_field_value(current_value)}"


class ReviewForm(forms.Form):
    """Parses the POST of any action on a change's page."""

    version = forms.IntegerField()
    comment = NormalizedTextField(required=False, max_length=MAX_TEXT_LENGTH)
    # Only some actions submit these fields.
    revision = forms.IntegerField(required=False)
    rejects = forms.IntegerField(required=False, min_value=0)
    reschedule = forms.DateTimeField(required=False)


class RevisionCompareForm(forms.Form):
    before = forms.ModelChoiceField(
        Revision.objects.all(), to_field_name="number", widget=forms.NumberInput, label="From"
    )
    after = forms.ModelChoiceField(Revision.objects.all(), to_field_name="number", widget=forms.NumberInput, label="To")


class RevertReasonForm(forms.Form):
    reason = NormalizedTextField(max_length=MAX_TEXT_LENGTH)
