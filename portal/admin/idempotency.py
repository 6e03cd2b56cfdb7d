"""Makes admin form submissions idempotent, across retries and nodes.

`{% csrf_token %}` is masked differently at each rendering, so two POSTs with the same URL and fields are duplicates.
A view that changes state responds with a redirect, and only redirects are stored. A request that produced any other
response (validation errors, a preview, a download) runs its view again.
"""

import json
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.messages.storage.cookie import MessageDecoder, MessageEncoder
from django.db import transaction
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponseBase, HttpResponseRedirect
from django.utils.crypto import salted_hmac

from portal.models import SubmittedForm

SIGNING_SALT = "portal.admin.once"  # Stored form digests depend on this exact value.

type ViewFunction = Callable[..., HttpResponseBase]


def make_idempotent(view: ViewFunction) -> ViewFunction:
    """Wrap `view` so that a form POST runs in one transaction, and a duplicate replays the original redirect."""

    @wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not _is_form_submission(request):
            return view(request, *args, **kwargs)
        # A form expires with its session, because signing in rotates the CSRF secret.
        SubmittedForm.objects.filter(sent_at__lt=Now() - timedelta(seconds=settings.SESSION_COOKIE_AGE)).delete()
        with transaction.atomic():
            # A concurrent duplicate blocks here, on the primary key, until the first request's transaction ends.
            submitted_form, created = SubmittedForm.objects.get_or_create(digest=_compute_digest(request))
            if created:
                response = view(request, *args, **kwargs)
                _store_response(submitted_form, request, response)
                return response
        return _replay_response(submitted_form, request)

    return wrapper


def replay_form_response(request: HttpRequest) -> HttpResponseRedirect | None:
    """Return the stored redirect if `request` duplicates a processed form, else None.

    This is for requests that cannot reach their view, because their session or CSRF token has expired.
    """
    submitted_form = SubmittedForm.objects.filter(digest=_compute_digest(request)).first()
    return _replay_response(submitted_form, request) if submitted_form else None


def _is_form_submission(request: HttpRequest) -> bool:
    return request.method == "POST" and "csrfmiddlewaretoken" in request.POST


def _compute_digest(request: HttpRequest) -> str:
    """Return an HMAC of the URL and POST data. It is keyed because the data may contain a password."""
    content = json.dumps([request.get_full_path(), sorted(request.POST.lists())])
    return salted_hmac(SIGNING_SALT, content, algorithm="sha256").hexdigest()


def _store_response(submitted_form: SubmittedForm, request: HttpRequest, response: HttpResponseBase) -> None:
    """Save a redirect and its messages in `submitted_form`. For any other response, delete `submitted_form`."""
    if not isinstance(response, HttpResponseRedirect):
        submitted_form.delete()
        return
    # On a double click, the browser discards the first response, including its messages cookie.
    submitted_form.messages = json.dumps(list(messages.get_messages(request)), cls=MessageEncoder)
    submitted_form.location = response.url
    submitted_form.save()
    _restore_messages(submitted_form, request)  # Reading the messages consumed them.


def _replay_response(submitted_form: SubmittedForm, request: HttpRequest) -> HttpResponseRedirect:
    list(messages.get_messages(request))  # Consume the original response's messages, so that none appears twice.
    _restore_messages(submitted_form, request)
    messages.info(request, "This form was already submitted, so it was not processed again.")
    return HttpResponseRedirect(submitted_form.location)


def _restore_messages(submitted_form: SubmittedForm, request: HttpRequest) -> None:
    for message in json.loads(submitted_form.messages, cls=MessageDecoder):
        messages.add_message(request, message.level, message.message, message.extra_tags)
