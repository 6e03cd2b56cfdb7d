"""Session storage for a comment or reason whose action failed, so that the form can restore it after a redirect."""

from django.db.models import Model
from django.http import HttpRequest

from registry.models import MAX_TEXT_LENGTH

# Above the form's limit, so that the user can shorten text that was rejected as too long.
MAX_DRAFT_LENGTH = 10 * MAX_TEXT_LENGTH


def get_draft_text(request: HttpRequest, subject: Model) -> str:
    return request.session.get(_get_session_key(subject), "")


def save_draft_text(request: HttpRequest, subject: Model, text: str) -> None:
    """Store `text` for `subject`, a change or revision, truncated and without NUL characters."""
    request.session[_get_session_key(subject)] = text[:MAX_DRAFT_LENGTH].replace("\0", "")


def clear_draft_text(request: HttpRequest, subject: Model) -> None:
    request.session.pop(_get_session_key(subject), None)


def _get_session_key(subject: Model) -> str:
    return f"unsent {subject}"
