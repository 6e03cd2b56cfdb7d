"""Pages that request, confirm, decline and list erasures."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from figures.models import Erasure
from figures.services.erasures import ERASURE_ROLES, decline_erasure, erase_submission, get_pending_erasure_requests
from figures.views.retractions import ReasonForm
from portal.admin.views import AdminView, PaginationForm, build_pagination_context
from portal.api.fields import MAX_TEXT_LENGTH
from portal.utils.pagination import make_queryset_fetcher


def get_pending_erasure_badge(request: HttpRequest) -> str:
    """Return the sidebar badge: the number of pending erasure requests, or "" if there are none."""
    return str(get_pending_erasure_requests().count() or "")


class ErasureListView(AdminView):
    title = "Erasures"
    template_name = "figures/erasures.html"
    allowed_roles = ERASURE_ROLES

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        pagination_form = PaginationForm(self.request.GET)
        pagination_form.full_clean()
        fetch_erasures = make_queryset_fetcher(Erasure.objects.select_related("service"))
        return super().get_context_data(
            pending_requests=get_pending_erasure_requests().order_by("at"),
            **build_pagination_context(fetch_erasures, pagination_form.cleaned_data.get("before")),
        )


class SubmissionEraseView(AdminView):
    """Creates an erasure request, or confirms another person's if the POST has `confirm`."""

    allowed_roles = ERASURE_ROLES
    http_method_names = ["post"]

    def post(self, request: HttpRequest, id: UUID) -> HttpResponse:
        form = ReasonForm(request.POST)
        if not form.is_valid():
            messages.error(request, f"Nothing was erased. Enter a reason of at most {MAX_TEXT_LENGTH:,} characters.")
            return redirect("submission", id)
        result = erase_submission(id, **form.cleaned_data, actor=self.person, allow_confirm="confirm" in request.POST)
        if isinstance(result, Erasure):
            messages.success(request, "This submission is erased.")
        elif result.by != self.person:
            messages.info(request, f"Nothing was erased: {result.by} requested this meanwhile. Confirm it below.")
        else:
            messages.success(request, "Nothing is erased yet. Another admin or auditor must confirm your request.")
        return redirect("submission", id)


class ErasureDeclineView(AdminView):
    allowed_roles = ERASURE_ROLES
    http_method_names = ["post"]

    def post(self, request: HttpRequest, id: UUID) -> HttpResponse:
        if decline_erasure(id, actor=self.person):
            messages.success(request, "The request to erase this submission is dropped.")
        else:
            messages.info(request, "This submission has no pending erasure request.")
        return redirect("submission", id)
