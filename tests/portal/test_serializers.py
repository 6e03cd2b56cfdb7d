"""`StrictSerializer` rejects the DRF options that it does not implement."""

from typing import Any

import pytest
from django.core.exceptions import ImproperlyConfigured
from rest_framework import serializers

from figures.validation.decoder import FastDecoder
from portal.api.fields import StrictCharField
from portal.api.serializers import StrictSerializer


class NameSerializer(StrictSerializer):
    name = StrictCharField(required=True)


@pytest.mark.parametrize("source", ["title", "owner.name", "*"])
@pytest.mark.parametrize("field_class", [StrictCharField, serializers.CharField, NameSerializer])
def test_source_on_a_declared_field_raises_at_class_definition(field_class: type, source: str) -> None:
    with pytest.raises(ImproperlyConfigured, match=r"RenamingSerializer\.name has source="):

        class RenamingSerializer(StrictSerializer):
            name = field_class(source=source)


def test_source_on_a_dynamic_field_raises_in_the_serializer_and_the_decoder() -> None:
    serializer = NameSerializer(data={"name": "a"})
    serializer.fields["alias"] = StrictCharField(source="title")
    with pytest.raises(ImproperlyConfigured, match=r"NameSerializer\.alias has source='title'"):
        serializer.is_valid()
    with pytest.raises(ImproperlyConfigured, match=r"NameSerializer\.alias has source='title'"):
        FastDecoder(serializer)


def test_source_on_a_read_only_field_is_supported() -> None:
    class OutputSerializer(StrictSerializer):
        name = serializers.CharField(source="title", read_only=True)

    assert OutputSerializer(instance={"title": "a"}).data == {"name": "a"}
    assert OutputSerializer(data={}).is_valid()


@pytest.mark.parametrize("options", [{"data": {}}, {"data": [{}], "many": True}])
def test_partial_raises_at_construction(options: dict[str, Any]) -> None:
    NameSerializer(partial=False, **options)
    with pytest.raises(ImproperlyConfigured, match="NameSerializer does not support partial=True"):
        NameSerializer(partial=True, **options)


def test_partial_on_a_parent_serializer_raises_at_validation() -> None:
    class ParentSerializer(serializers.Serializer):
        child = NameSerializer()

    data = {"child": {"name": "a"}}
    assert ParentSerializer(data=data).is_valid()
    with pytest.raises(ImproperlyConfigured, match="NameSerializer does not support partial=True"):
        ParentSerializer(data=data, partial=True).is_valid()
