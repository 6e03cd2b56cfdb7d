"""Search helpers: case-insensitive patterns, and API keys in search terms."""

import re

from django.http import HttpRequest, QueryDict

from portal.models import Key

# Only `prefix` is stored in plaintext.
_API_KEY_PATTERN = re.compile(r"(?P<prefix>fp_[\w-]{6})(?P<suffix>[\w-]{37})?", re.ASCII)


def build_case_insensitive_pattern(text: str) -> str:
    """Return a `__regex` pattern that matches `text` literally, ignoring case.

    The private cluster uses the C locale, in which `__icontains` folds only ASCII letters.
    """
    case_variants = (sorted({character, character.lower(), character.upper()}) for character in text)
    return "".join(f"({'|'.join(map(re.escape, variants))})" for variants in case_variants)


def parse_key_prefix(text: str) -> Key | None:
    """Return an unsaved `Key` with the first API key prefix in `text`, or None if `text` contains none."""
    match = _API_KEY_PATTERN.search(text)
    return Key(prefix=match["prefix"]) if match else None


def redact_query_keys(request: HttpRequest) -> None:
    """Replace `request.GET` with a mutable copy in which each complete API key is truncated to its prefix.

    This keeps a searched key out of the page, its links and an export's audit event.
    """

    def redact_key(match: re.Match[str]) -> str:
        return f"{match['prefix']}…" if match["suffix"] else match[0]

    query = QueryDict(mutable=True)
    for name, values in request.GET.lists():
        query.setlist(name, [_API_KEY_PATTERN.sub(redact_key, value) for value in values])
    request.GET = query  # type: ignore[assignment]
