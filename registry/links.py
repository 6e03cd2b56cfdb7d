"""Admin URLs of registry entries."""

from django.contrib.admin.utils import quote, unquote
from django.urls import reverse

from registry.snapshot import DOT_SEGMENT_IDS, get_singular_name

# Older revisions may contain the ids `.` and `..`. Escape them in the format of the admin's `quote`.
_ESCAPED_IDS = {entry_id: entry_id.replace(".", "_2E") for entry_id in DOT_SEGMENT_IDS}


def get_entry_url(kind: str, entry_id: str | None = None) -> str:
    """Return the URL of the entry's form, or of the add form if `entry_id` is empty."""
    url_name_prefix = f"admin:registry_{get_singular_name(kind)}"
    if not entry_id:
        return reverse(f"{url_name_prefix}_add")
    return reverse(f"{url_name_prefix}_change", args=[_ESCAPED_IDS.get(entry_id) or quote(entry_id)])


def parse_entry_id(url_segment: str) -> str:
    """Return the entry id that `get_entry_url` encoded as `url_segment`."""
    return next(
        (entry_id for entry_id, escaped_id in _ESCAPED_IDS.items() if escaped_id == url_segment), unquote(url_segment)
    )
