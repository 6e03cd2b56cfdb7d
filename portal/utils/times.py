"""Parsing of the timestamp formats that databases and programming languages commonly emit."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from rest_framework import serializers

_TIMESTAMP_PATTERN = re.compile(
    r"""
    (?P<date>\d{4}-\d\d-\d\d) (?P<separator>[Tt ])
    (?P<hour_minute>\d\d:\d\d) (?P<second>:\d\d(?:\.\d+)?)?
    (?:
        (?P<zulu>[Zz]) | \ ?(?P<utc>UTC|GMT)
        | \ ?(?P<offset_hours>[+-]\d\d) (?::?(?P<offset_minutes>\d\d))?
          (?:\ [A-Z]{3,5})?  # Go appends a zone abbreviation.
    )?
    (?P<zone_name>\[[\w/+:-]+\])?  # Java appends the zone name.
    """,
    re.ASCII | re.VERBOSE,
)


@lru_cache(maxsize=2048)  # Most figures of a service share a few windows.
def normalize_timestamp(text: str) -> str:
    """Rewrite an unambiguous timestamp in RFC 3339 syntax. Return any other `text` unchanged.

    The result has no UTC offset if `text` has none.
    """
    match = _TIMESTAMP_PATTERN.fullmatch(text)
    if match is None:
        return text
    if match["offset_hours"]:
        offset = f"{match['offset_hours']}:{match['offset_minutes'] or '00'}"
    else:
        offset = "Z" if match["utc"] else match["zulu"] or ""
    if match["zone_name"] and not offset:
        return text
    separator = match["separator"].strip() or "T"
    return f"{match['date']}{separator}{match['hour_minute']}{match['second'] or ':00'}{offset}"


class QueryDateTimeField(serializers.DateTimeField):
    """A query parameter that accepts a date, or a timestamp in any format that `normalize_timestamp` supports."""

    def to_internal_value(self, value: Any) -> datetime:
        # `datetime.fromisoformat` would parse the Unix time 1801011200000 as a date in the year 1801.
        if re.match(r"[0-9]{8}[^Tt ]", value):
            raise serializers.ValidationError(
                "Use an RFC 3339 timestamp such as 2027-01-02T09:30:00Z, not a count of seconds since the Unix epoch."
            )
        return super().to_internal_value(normalize_timestamp(value))
