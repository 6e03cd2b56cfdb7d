"""A msgspec decoder, derived from a serializer, that decodes valid input several times faster than the serializer.

It returns a struct for input that is certainly valid, and None for any other. The serializer produces all errors.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType
from rest_framework.fields import Field, empty

from portal.api.fields import ABSENT_ITEM, FieldValidationError, StrictField, StrictListField, get_field_parser
from portal.api.serializers import StrictSerializer
from portal.utils import exactjson

MAX_CACHED_VALUE_BYTES = 256
MAX_CACHED_VALUE_COUNT = 4096

# In msgspec's output, a whitespace-only string starts with one of these bytes. Each pattern matches the byte first and
# then looks behind for the opening quote, because these bytes are far rarer than quotes.
_BLANK_START_PATTERNS = {byte: re.compile(rb'\x%x(?<=".)' % byte) for byte in b" \\\xc2\xe1\xe2\xe3"}
_ESCAPED_NUL_OR_COLON_PATTERN = re.compile(rb"\\u00(?:00|3[aA])")
_DECODE_ERRORS = (msgspec.MsgspecError, FieldValidationError, ValueError, RecursionError)
_encode = msgspec.json.Encoder().encode

type Converter = Callable[[Any], Any]


class StructSpec:
    """A struct type with a serializer's fields, and the converters that finish validating a decoded instance.

    In an instance, an absent field is UNSET and an invalid field is None.

    msgspec validates each field that has a `native_type` and no validators. Any other field gets a converter that calls
    the field's own parser, and so does a field that sets `needs_conversion`. With `native_only`, such a field uses its
    native type instead, and optional fields do not accept null.

    `has_hooks` is true if the serializer has validation or defaults that the struct type and converters may not apply.
    """

    def __init__(self, serializer: StrictSerializer, *, native_only: bool = False) -> None:
        serializer.check_field_sources(serializer.fields)
        self.native_only = native_only
        self.nested_specs: dict[str, StructSpec] = {}
        self.list_fields: set[str] = set()
        self.converters: list[tuple[str, Converter]] = []
        self.has_hooks = serializer.check_fields is not None or serializer.has_custom_validation
        self.required_fields = {name for name, field in serializer.fields.items() if field.required}
        struct_fields: list[Any] = []
        for name, field in serializer.fields.items():
            self.has_hooks |= hasattr(serializer, f"validate_{name}") or field.default is not empty
            field_type = self._register_field(name, field)
            struct_fields.append(
                (name, field_type) if field.required else (name, self._make_optional_type(field_type), UNSET)
            )
        self.struct_type = msgspec.defstruct(
            type(serializer).__name__, struct_fields, kw_only=True, forbid_unknown_fields=True, gc=False
        )
        self.decode = msgspec.json.Decoder(self.struct_type, float_hook=exactjson.to_decimal).decode

    def _register_field(self, name: str, field: Field) -> Any:
        """Record the nested spec and the converter that `field` needs, and return its msgspec type."""
        converter: Converter | None
        item_field = field.child if type(field) is StrictListField and not field.has_validators else field
        if isinstance(item_field, StrictSerializer) and item_field.check_fields is None:
            spec = self.nested_specs[name] = StructSpec(item_field, native_only=self.native_only)
            self.has_hooks |= spec.has_hooks or item_field.has_validators
            field_type, converter = spec.struct_type, spec.apply_converters if spec.converters else None
        elif isinstance(item_field, StrictField) and self._can_use_native_type(item_field):
            field_type, converter = item_field.native_type, None
        else:
            self.has_hooks |= not isinstance(field, StrictField) or field.has_validators
            if isinstance(field, StrictSerializer) and field.is_cacheable:
                self.converters.append((name, _make_caching_converter(_make_field_converter(field))))
                return Raw
            self.converters.append((name, _make_field_converter(field)))
            return Any
        if item_field is not field:
            assert isinstance(field, StrictListField)
            self.list_fields.add(name)
            field_type, converter = field.build_list_type(field_type), converter and _make_list_converter(converter)
        if converter:
            self.converters.append((name, converter))
        return field_type

    def _can_use_native_type(self, field: StrictField) -> bool:
        return bool(field.native_type) and not field.has_validators and (self.native_only or not field.needs_conversion)

    def _make_optional_type(self, field_type: Any) -> Any:
        if field_type in (Any, Raw):  # msgspec does not support these in a union, and both already accept null.
            return field_type
        return field_type | UnsetType if self.native_only else field_type | None | UnsetType

    def apply_converters(self, struct: Struct) -> Struct:
        """Convert the fields of `struct` in place and return it. Raise `FieldValidationError` if one is invalid."""
        for name, convert in self.converters:
            value = getattr(struct, name)
            if value is not UNSET:
                setattr(struct, name, convert(value))
        return struct

    def drop_nulls(self, struct: Struct) -> Struct:
        """Replace None with UNSET recursively, in place. Raise `FieldValidationError` if a required field is None."""
        for name, value in zip(struct.__struct_fields__, msgspec.structs.astuple(struct), strict=True):
            if value is None:
                if name in self.required_fields:
                    raise FieldValidationError([])
                setattr(struct, name, UNSET)
            elif value and name in self.nested_specs:
                for child in value if name in self.list_fields else [value]:
                    self.nested_specs[name].drop_nulls(child)
        return struct

    def build_struct(self, values: Any) -> Any:
        """Convert the serializer's validated or partial `values` to a struct. None and `ABSENT_ITEM` pass through."""
        if values is None or values is ABSENT_ITEM:
            return values
        members = {name: values.get(name, UNSET) for name in self.struct_type.__struct_fields__}
        for name, spec in self.nested_specs.items():
            if (value := members[name]) is not UNSET:
                members[name] = (
                    [*map(spec.build_struct, value)]
                    if value is not None and name in self.list_fields
                    else spec.build_struct(value)
                )
        return self.struct_type(**members)


class FastDecoder:
    """Decode with the `native_only` spec first, then with the general spec, which accepts nulls and values to convert.

    The first attempt skips `drop_nulls` and the `needs_conversion` converters, which otherwise dominate the CPU time.
    """

    def __init__(self, serializer: StrictSerializer) -> None:
        self.spec = StructSpec(serializer)
        self._native_spec = StructSpec(serializer, native_only=True)

    def decode_many(self, payloads: Sequence[bytes]) -> list[Any]:
        """Return a struct for each payload, or None where the serializer must validate it.

        `self.spec.has_hooks` must be false, because this method does not run the serializer's hooks.
        """
        structs = _try_decode_each(self._native_spec.decode, payloads)
        retries = {index: payloads[index] for index, struct in enumerate(structs) if struct is None}
        for index, struct in zip(retries, _try_decode_each(self.spec.decode, retries.values()), strict=True):
            structs[index] = struct
        if not _is_lossless_decode(structs, payloads):
            pairs = zip(structs, payloads, strict=True)
            structs = [struct if _is_lossless_decode([struct], [payload]) else None for struct, payload in pairs]
        for index, struct in enumerate(structs):
            try:
                if struct and index in retries:
                    self.spec.apply_converters(self.spec.drop_nulls(struct))
                elif struct:
                    self._native_spec.apply_converters(struct)
            except _DECODE_ERRORS:
                structs[index] = None
        return structs


def _try_decode_each(decode: Callable[[bytes], Struct], payloads: Iterable[bytes]) -> list[Any]:
    """Return `decode(payload)` for each payload, or None where decoding fails."""
    structs: list[Any] = []
    for payload in payloads:
        try:
            structs.append(decode(payload))
        except _DECODE_ERRORS:
            structs.append(None)
    return structs


def _is_lossless_decode(structs: Sequence[Any], payloads: Sequence[bytes]) -> bool:
    """Return True only if the decoded payloads have no duplicate member, blank string or U+0000.

    The msgspec types accept all three. Payloads whose struct is None are ignored. The check is conservative: it can
    return False for valid input.
    """
    original = b"".join(compress(payloads, structs))
    try:
        reencoded = _encode(structs)
    except _DECODE_ERRORS:
        return False
    # msgspec keeps only the last of two duplicate members, so the re-encoded JSON has fewer colons.
    if reencoded.count(b":") != original.count(b":"):
        return False
    if any(byte in reencoded and pattern.search(reencoded) for byte, pattern in _BLANK_START_PATTERNS.items()):
        return False
    return not (b"\\" in original and _ESCAPED_NUL_OR_COLON_PATTERN.search(original))


def _make_field_converter(field: Field) -> Converter:
    """Return a converter that validates a value with `field`, and maps an absent optional value to UNSET."""
    parse_value, is_required = get_field_parser(field), field.required

    def convert_value(data: Any) -> Any:
        value = parse_value(data)
        if value is None and is_required:
            raise FieldValidationError([])
        return UNSET if value is None else value

    return convert_value


def _make_caching_converter(convert_value: Converter) -> Converter:
    """Return a converter that decodes `Raw` JSON, applies `convert_value`, and caches the result by the raw bytes."""
    cache: dict[bytes, Any] = {}

    def convert_raw(raw: Raw) -> Any:
        value = cache.get(encoded := bytes(raw))
        if value is None:
            value = convert_value(exactjson.decode(encoded))
            if len(cache) >= MAX_CACHED_VALUE_COUNT:
                cache.clear()
            if len(encoded) <= MAX_CACHED_VALUE_BYTES:
                cache[encoded] = value
        return value

    return convert_raw


def _make_list_converter(convert_item: Converter) -> Converter:
    return lambda items: [*map(convert_item, items)]
