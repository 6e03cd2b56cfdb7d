"""Serializers for registry documents and the changes API, and the loader for exported registry files."""

import re
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from portal.api.fields import (
    FieldValidationError,
    StrictBooleanField,
    StrictCharField,
    StrictIntegerField,
    StrictListField,
    build_field_error,
)
from portal.api.serializers import StrictSerializer, validate_or_raise
from portal.api.views import PaginationQuerySerializer
from portal.cli.files import InputFileError, read_json_file
from portal.http.problems import ErrorItem, ProblemError
from portal.utils.exactjson import format_json_pointer
from registry.impact import Impact
from registry.models import MAX_SENTENCE_LENGTH, MAX_TEXT_LENGTH, Change, ChangeState, Review
from registry.proposals import Proposal, parse_registry_document
from registry.snapshot import ENTRY_ID_PATTERN, ENTRY_TYPES, MAX_ENTRY_LIST_LENGTH, Answers, EntryState, Snapshot

MAX_ENTRY_COUNT = 10_000
MAX_PRINTED_ERROR_COUNT = 5

# The value that null or blank text stores in each clearable field. Other fields can be omitted, but not cleared.
CLEARED_FIELD_VALUES: dict[str, Any] = {
    "replaced_by": None,
    "description": "",
    "labels": [],
    "former_sentences": [],
    "guards": [],
}


class EntryIdField(StrictCharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.json_schema = {"type": "string", "pattern": ENTRY_ID_PATTERN}

    def to_internal_value(self, data: Any) -> str | None:
        text = super().to_internal_value(data)
        if text and not re.fullmatch(ENTRY_ID_PATTERN, text):
            raise build_field_error(
                "invalid", "An id must be 1 to 80 characters from a-z, 0-9, hyphen, underscore and dot."
            )
        return text


class TrimmedCharField(StrictCharField):
    """A text field that strips leading and trailing whitespace."""

    def to_internal_value(self, data: Any) -> str | None:
        text = super().to_internal_value(data)
        return text and text.strip()


class UniqueListField(StrictListField):
    """A list field that drops duplicates and keeps the order of first occurrence."""

    def __init__(self, child: StrictCharField) -> None:
        super().__init__(child, max_length=MAX_ENTRY_LIST_LENGTH)

    def to_internal_value(self, data: Any) -> list[Any] | None:
        items = super().to_internal_value(data)
        return items and list(dict.fromkeys(items))


class SequenceNumberField(serializers.IntegerField):
    """A revision, change or version number."""

    def __init__(self, **options: Any) -> None:
        super().__init__(min_value=1, max_value=2**31 - 1, **options)


class EntrySerializer(StrictSerializer):
    id = EntryIdField(required=True)
    state = serializers.ChoiceField([state.value for state in EntryState], required=False)
    replaced_by = EntryIdField()
    description = TrimmedCharField(max_length=MAX_TEXT_LENGTH)

    def to_internal_value(self, data: Any) -> dict[str, Any] | None:
        """Return only the fields in `data`, with null or blank ones set from `CLEARED_FIELD_VALUES`."""
        values = super().to_internal_value(data)
        if values is None:
            return None
        cleared_names = [name for name in data if name not in values]
        if unclearable_names := [name for name in cleared_names if name not in CLEARED_FIELD_VALUES]:
            issue = "This field can't be null or blank. Send a value, or omit the field."
            raise FieldValidationError(
                [ErrorItem("field_required", format_json_pointer(name), issue) for name in unclearable_names]
            )
        return values | {name: CLEARED_FIELD_VALUES[name] for name in cleared_names}


class MethodSerializer(EntrySerializer):
    answers = serializers.ChoiceField([answers.value for answers in Answers], required=False)
    proven_capable = StrictBooleanField()
    simulation = StrictBooleanField()
    labels = UniqueListField(EntryIdField(required=True))


class BaselineEntrySerializer(EntrySerializer):
    sentence = StrictCharField(max_length=MAX_SENTENCE_LENGTH)
    former_sentences = UniqueListField(StrictCharField(max_length=MAX_SENTENCE_LENGTH, required=True))
    savings = StrictBooleanField()


class DescriptorSerializer(EntrySerializer):
    method = EntryIdField()
    guards = UniqueListField(EntryIdField(required=True))


def _build_entry_list_field(serializer_class: type[EntrySerializer]) -> StrictListField:
    return StrictListField(serializer_class(required=True), max_length=MAX_ENTRY_COUNT)


class RegistrySerializer(StrictSerializer):
    revision = SequenceNumberField()
    methods = _build_entry_list_field(MethodSerializer)
    baselines = _build_entry_list_field(BaselineEntrySerializer)
    labels = _build_entry_list_field(EntrySerializer)
    guards = _build_entry_list_field(EntrySerializer)
    descriptors = _build_entry_list_field(DescriptorSerializer)


class ProposalSerializer(RegistrySerializer):
    reason = TrimmedCharField(required=True, max_length=MAX_TEXT_LENGTH)
    effective_at = serializers.DateTimeField(
        required=False,
        allow_null=True,
        help_text="If approved earlier, the change is scheduled for this time. UTC unless it has an offset.",
    )


def pop_proposal(values: dict[str, Any]) -> Proposal:
    """Remove the entry lists from the validated `values`, and return them as a proposal."""
    return {kind: values.pop(kind) for kind in ENTRY_TYPES if kind in values}


class EditSerializer(ProposalSerializer):
    version = SequenceNumberField(
        required=False, help_text="If given, the edit fails unless this is the change's current version."
    )


class RebaseSerializer(StrictSerializer):
    version = SequenceNumberField(required=False)


class CommentSerializer(StrictSerializer):
    comment = TrimmedCharField(required=True, max_length=MAX_TEXT_LENGTH)


class ClosingSerializer(RebaseSerializer):
    comment = TrimmedCharField(max_length=MAX_TEXT_LENGTH, help_text="Required to decline.")


class ApprovalSerializer(StrictSerializer):
    version = SequenceNumberField(help_text="The version of the change that you reviewed.")
    comment = TrimmedCharField(max_length=MAX_TEXT_LENGTH)
    rejects = StrictIntegerField(default=0, help_text="The `newly_rejected` count of the impact that you reviewed.")


class RegistryQuerySerializer(StrictSerializer):
    revision = SequenceNumberField(required=False)


class ChangeListQuerySerializer(PaginationQuerySerializer):
    cursor = SequenceNumberField(required=False)
    state = serializers.ChoiceField(ChangeState.values, required=False)


class ImpactQuerySerializer(StrictSerializer):
    days = serializers.IntegerField(min_value=1, max_value=36_500, default=30)


class ReviewSerializer(serializers.ModelSerializer):
    class Meta:
        model = Review
        fields = ["reviewer", "decision", "version", "comment", "at"]


class FieldDiffSerializer(serializers.Serializer):
    field = serializers.CharField()
    before = serializers.JSONField(allow_null=True)
    after = serializers.JSONField(allow_null=True)


class EntryDiffSerializer(serializers.Serializer):
    registry = serializers.CharField(source="kind")
    id = serializers.CharField()
    action = serializers.ChoiceField(["added", "changed"])
    changes = FieldDiffSerializer(many=True, source="fields")


class ChangeSerializer(serializers.ModelSerializer):
    author = serializers.CharField()
    revision = serializers.IntegerField(source="base_id")
    diff = EntryDiffSerializer(many=True)
    reviews = ReviewSerializer(many=True)
    published_revision = serializers.IntegerField(source="published_revision_id", allow_null=True)

    class Meta:
        model = Change
        fields = [
            "id",
            "state",
            "version",
            "author",
            "reason",
            "revision",
            "created_at",
            "effective_at",
            "diff",
            "reviews",
            "published_revision",
        ]
        read_only_fields = fields


@extend_schema_field(Impact)  # type: ignore[arg-type]
class ImpactField(serializers.Field):
    def to_representation(self, value: Impact) -> Impact:
        return value


class UpcomingChangeSerializer(serializers.Serializer):
    id = serializers.IntegerField()
    state = serializers.ChoiceField(ChangeState.choices)
    version = serializers.IntegerField()
    reason = serializers.CharField()
    effective_at = serializers.DateTimeField(allow_null=True)
    diff = EntryDiffSerializer(many=True)
    impact = ImpactField(required=False, help_text="Only for a service's key: the impact on its own figures.")


class UpcomingSerializer(serializers.Serializer):
    results = UpcomingChangeSerializer(
        many=True, help_text="Scheduled changes in publication order, then open changes."
    )


def load_registry_file(path: str) -> Snapshot:
    """Load the output of `registry export` from `path`. Raise `InputFileError` if it is unreadable or invalid."""
    try:
        document = validate_or_raise(RegistrySerializer(data=read_json_file(path)), 422, "invalid_registry", "")
        return parse_registry_document(document)
    except ProblemError as problem:
        raise InputFileError(
            path, f"not a registry as `registry export` writes it. {format_problem_errors(problem)}"
        ) from None


def format_problem_errors(problem: ProblemError) -> str:
    """Format the first errors of `problem` on one line, each as "pointer: issue"."""
    return " ".join(
        f"{error.pointer}: {error.issue}".removeprefix(": ") for error in problem.errors[:MAX_PRINTED_ERROR_COUNT]
    )
