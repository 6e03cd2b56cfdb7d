"""drf-spectacular extensions and helpers that generate the OpenAPI schema."""

from typing import Any

import msgspec
from drf_spectacular.extensions import (
    OpenApiAuthenticationExtension,
    OpenApiSerializerExtension,
    OpenApiSerializerFieldExtension,
)
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ComponentIdentity, ResolvedComponent, get_doc
from drf_spectacular.utils import OpenApiResponse, inline_serializer
from rest_framework import serializers

from portal.api.fields import StrictField, StrictListField
from portal.api.serializers import StrictSerializer
from portal.api.views import BatchedAPIView, PortalAPIView, PortalViewSet
from portal.http.messages import PROBLEM_CONTENT_TYPE
from portal.http.problems import ProblemBody

# Added to every operation that does not describe the status itself.
COMMON_ERROR_DESCRIPTIONS = {
    "400": "The request is malformed.",
    "401": "The API key is missing, invalid, expired or revoked.",
    "403": "The API key's roles do not permit this operation.",
    "404": "The resource does not exist.",
    "413": "The request body exceeds the size limit.",
    "503": "The database is unavailable. Retry after `Retry-After` seconds.",
}


def build_problem_responses(descriptions: dict[int, str]) -> dict[Any, OpenApiResponse]:
    """Return problem responses for `extend_schema(responses=...)`, from a description for each HTTP status."""
    return {
        (status, PROBLEM_CONTENT_TYPE): OpenApiResponse(ProblemBody, description)
        for status, description in descriptions.items()
    }


def build_page_schema(item_class: Any) -> Any:
    """Return the response type of a paginated list of `item_class`, which is a serializer or a msgspec struct."""
    name = f"{item_class.__name__.removesuffix('Serializer')}Page"
    if issubclass(item_class, msgspec.Struct):
        return msgspec.defstruct(name, [("results", list[item_class]), ("next", str | None)])
    return inline_serializer(name, {"results": item_class(many=True), "next": serializers.CharField(allow_null=True)})


class StructSchemaExtension(OpenApiSerializerExtension):
    """Generate the schema of a response from the msgspec struct that encodes it."""

    target_class = msgspec.Struct
    match_subclasses = True

    def get_name(self, auto_schema: AutoSchema, direction: Any) -> str:
        return _get_component_name(self.target.__name__)

    def map_serializer(self, auto_schema: AutoSchema, direction: Any) -> dict[str, Any]:
        _, schemas = msgspec.json.schema_components([self.target], ref_template="#/components/schemas/{name}")
        _patch_struct_schema(schemas)
        target_schema = schemas.pop(self.target.__name__)
        for class_name, schema in schemas.items():
            name = schema["title"] = _get_component_name(class_name)
            component = ResolvedComponent(name, ResolvedComponent.SCHEMA, schema, ComponentIdentity(name))
            auto_schema.registry.register_on_missing(component)
        return target_schema | {"title": self.get_name(auto_schema, direction)}

    def get_identity(self, auto_schema: AutoSchema, direction: Any) -> Any:
        return ComponentIdentity(self.target.__name__)


def _get_component_name(class_name: str) -> str:
    """Drop the `Body` suffix, which distinguishes a response struct from the exception that it serializes."""
    return class_name.removesuffix("Body")


def _patch_struct_schema(schema: Any) -> None:
    """Correct msgspec's schema in place: decimals are numbers, enums are strings, and `$ref` uses component names."""
    if isinstance(schema, dict):
        if "$ref" in schema:
            schema["$ref"] = _get_component_name(schema["$ref"])
        if schema.get("format") == "decimal":
            schema |= {"type": "number", "x-go-type": "json.Number"}
        if "enum" in schema:
            schema["type"] = "string"
        _patch_struct_schema(list(schema.values()))
    elif isinstance(schema, list):
        for child in schema:
            _patch_struct_schema(child)


class StrictFieldExtension(OpenApiSerializerFieldExtension):
    """Generate the schema of a `StrictField` from its `json_schema` attribute."""

    target_class = StrictField
    match_subclasses = True

    @classmethod
    def _matches(cls, instance: Any) -> bool:
        return super()._matches(instance) and not isinstance(instance, StrictSerializer)

    def map_serializer_field(self, auto_schema: AutoSchema, direction: Any) -> dict[str, Any]:
        if isinstance(self.target, StrictListField):
            items = auto_schema._map_serializer_field(self.target.child, direction)
            return {"type": "array", "maxItems": self.target.max_length, "items": items}
        return dict(self.target.json_schema)


class PortalAutoSchema(AutoSchema):
    """Add the common error responses to every operation, and keep internal docstrings out of the schema."""

    def get_description(self) -> str:  # type: ignore[override]
        # drf-spectacular falls back to inherited docstrings, but those of the base views describe no operation.
        description = super().get_description()
        base_docstrings = map(get_doc, (PortalAPIView, PortalViewSet, BatchedAPIView, BatchedAPIView.post))
        return "" if description in base_docstrings else description

    def _map_basic_serializer(self, serializer: Any, direction: Any) -> Any:
        schema = super()._map_basic_serializer(serializer, direction)
        schema.pop("description", None)  # A serializer's docstring is internal documentation.
        return schema

    def get_operation(self, path: str, path_regex: str, path_prefix: str, method: str, registry: Any) -> Any:
        operation = super().get_operation(path, path_regex, path_prefix, method, registry)
        if operation:
            problem_component = self.resolve_serializer(ProblemBody, "response")  # type: ignore[arg-type]
            content = {PROBLEM_CONTENT_TYPE: {"schema": problem_component.ref}}
            for status, description in COMMON_ERROR_DESCRIPTIONS.items():
                operation["responses"].setdefault(status, {"description": description, "content": content})
        return operation


class BearerAuthenticationScheme(OpenApiAuthenticationExtension):
    target_class = "portal.api.authentication.BearerAuthentication"
    name = "key"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}
