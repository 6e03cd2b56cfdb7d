"""Spelling suggestions for error messages, and safe display of untrusted text."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import zip_longest

lazy from rapidfuzz.distance import Levenshtein

MAX_NAME_LENGTH = 80
MAX_EDIT_DISTANCE = 2
MAX_SUGGESTION_COUNT = 10  # Per object or figure, because each suggestion is a search of all candidates.

_VERSION_SUFFIX_PATTERN = re.compile(r"-v[0-9]+\Z")
_NON_GRAPHIC_ASCII_PATTERN = re.compile(r"[^!-~]+")
_DIGITS_PATTERN = re.compile(r"[0-9]+")


@lru_cache(maxsize=4096)
def _split_version(name: str) -> tuple[str, str]:
    """Return `name` without its `-vN` suffix, and the last run of digits in `name` ("" if there is none)."""
    return _VERSION_SUFFIX_PATTERN.sub("", name), "".join(_DIGITS_PATTERN.findall(name)[-1:])


def find_closest_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that is closest to `name`, or None if none is within `MAX_EDIT_DISTANCE` edits.

    Case, surrounding whitespace and a missing `-vN` suffix do not count as edits. A candidate with a different version
    number never matches. The first candidate wins a tie.
    """
    name = name.strip().lower()
    if len(name) > MAX_NAME_LENGTH + MAX_EDIT_DISTANCE:
        return None
    _, version = _split_version(name)
    closest = None
    distance_limit = min(MAX_EDIT_DISTANCE + 1, len(name))  # The edits must not replace every character of `name`.
    for candidate in candidates:
        stem, candidate_version = _split_version(candidate)
        distance = Levenshtein.distance(name, candidate, score_cutoff=MAX_EDIT_DISTANCE)
        if candidate_version and not version:
            distance = min(distance, Levenshtein.distance(name, stem, score_cutoff=MAX_EDIT_DISTANCE))
        if distance < distance_limit and not (version and candidate_version not in ("", version)):
            closest, distance_limit = candidate, distance
    return closest


def format_suggestion(suggestion: str | None, actual: str = "") -> str:
    """Return a "Did you mean" sentence with a leading space, or "" if there is no `suggestion`.

    If `actual` is given and looks the same as `suggestion`, a second sentence identifies the differing character.
    """
    if not suggestion:
        return ""
    return f" Did you mean “{suggestion}”?{describe_invisible_difference(actual, suggestion) if actual else ''}"


def describe_invisible_difference(actual: str, expected: str) -> str:
    """Return a sentence, with a leading space, that identifies the first differing character of two look-alike strings.

    This covers differences such as a no-break space or a Cyrillic letter. Return "" if the difference is visible.
    """
    if _strip_to_graphic_ascii(actual) != _strip_to_graphic_ascii(expected) and (
        actual.isascii() or not _is_within_edit_distance(actual, expected)
    ):
        return ""
    for position, (actual_char, expected_char) in enumerate(zip_longest(actual, expected, fillvalue=""), start=1):
        if actual_char != expected_char:
            if all(char.isascii() and char.isalnum() for char in (actual_char, expected_char)):
                return ""
            return (
                f" At character {position}, expected {_describe_character(expected_char)}"
                f" but received {_describe_character(actual_char)}."
            )
    return ""


def _strip_to_graphic_ascii(text: str) -> str:
    return _NON_GRAPHIC_ASCII_PATTERN.sub("", text)


def _is_within_edit_distance(actual: str, expected: str) -> bool:
    return Levenshtein.distance(actual, expected, score_cutoff=MAX_EDIT_DISTANCE) <= MAX_EDIT_DISTANCE


def _describe_character(char: str) -> str:
    return f"U+{ord(char):04X} {unicodedata.name(char, '')}".rstrip() if char else "the end of the string"


def quote_input(text: str) -> str:
    """Quote untrusted `text` for a message: truncate it to `MAX_NAME_LENGTH`, and escape unprintable characters."""
    excerpt = text[:MAX_NAME_LENGTH]
    if not excerpt.isprintable():
        excerpt = "".join(char if char.isprintable() else f"<U+{ord(char):04X}>" for char in excerpt)
    return f"“{excerpt}”" if len(text) <= MAX_NAME_LENGTH else f"“{excerpt}…”"


def escape_unprintable(text: str) -> str:
    """Backslash-escape unprintable characters, so that `text` cannot inject newlines or terminal control sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
