"""Formats the `details` of an audit event for display."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class DetailLine(NamedTuple):
    name: str  # path of the value, such as "proposal / labels"
    text: str
    before: str | None = None  # the previous value, if the line describes a change


def format_detail_value(value: Any) -> str:
    """Format a boolean as "yes" or "no", a blank value as "none", and a list as comma-separated text."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if _is_blank(value):
        return "none"
    return ", ".join(map(format_detail_value, value)) if isinstance(value, list) else str(value)


def build_detail_lines(details: dict[str, Any]) -> list[DetailLine]:
    """Return one line for each leaf value of `details`, omitting blank top-level values.

    If `details` has both a `before` and an `after` object, their leaves are paired and come first.
    """
    remaining = dict(details)
    change_lines = []
    if isinstance(remaining.get("before"), dict) and isinstance(remaining.get("after"), dict):
        before = dict(_iter_leaves("", remaining.pop("before")))
        after = dict(_iter_leaves("", remaining.pop("after")))
        change_lines = [
            DetailLine(path, format_detail_value(after.get(path)), format_detail_value(before.get(path)))
            for path in before | after
        ]
    remaining = {name: value for name, value in remaining.items() if not _is_blank(value)}
    return change_lines + [DetailLine(path, format_detail_value(value)) for path, value in _iter_leaves("", remaining)]


def _is_blank(value: Any) -> bool:
    return value in (None, "", [], {})


def _iter_leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(path, leaf)` for each leaf of `value`. A list that contains no object is a leaf."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(_split_item_key(item, position) for position, item in enumerate(value, 1))
    if isinstance(value, dict) and (value or not path):
        for key, child in value.items():
            yield from _iter_leaves(f"{path} / {key}" if path else key.replace("_", " "), child)
    else:
        yield path, value


def _split_item_key(item: Any, position: int) -> tuple[Any, Any]:
    """Return the `id` and other members of a list item that has both, else `(position, item)`."""
    if isinstance(item, dict) and "id" in item and len(item) > 1:
        return str(item["id"]), {name: value for name, value in item.items() if name != "id"}
    return position, item
