"""The page that lists a subscription's deliveries."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest, ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from portal.accounts.views import NewSecret, redirect_to_secret
from portal.admin.views import AdminView, PaginationForm, build_pagination_context
from portal.models import Subscription
from portal.notifications.services import retry_delivery, rotate_signing_secret, send_test_event
from portal.roles import ADMIN_ROLES
from portal.utils.pagination import make_queryset_fetcher


def build_signing_secret(subscription: Subscription, secret: str) -> NewSecret:
    """Wrap `secret` for the page that displays it once."""
    return NewSecret(f"The signing secret of {subscription}", secret)


class DeliveryListView(AdminView):
    """Lists recent deliveries. A POST rotates the secret, retries a delivery or sends a test message."""

    template_name = "portal/notifications/deliveries.html"
    allowed_roles = ADMIN_ROLES

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        subscription = get_object_or_404(Subscription, pk=context["id"])
        form = PaginationForm(self.request.GET)
        if not form.is_valid():
            raise BadRequest
        fetch_rows = make_queryset_fetcher(subscription.deliveries.all())
        pagination = build_pagination_context(fetch_rows, form.cleaned_data["before"])
        return super().get_context_data(title=str(subscription).capitalize(), subscription=subscription, **pagination)

    def post(self, request: HttpRequest, id: int) -> HttpResponse:
        subscription = get_object_or_404(Subscription, pk=id)
        if "rotate" in request.POST:
            secret = rotate_signing_secret(subscription, actor=self.person)
            return redirect_to_secret(request, build_signing_secret(subscription, secret), return_url=request.path)
        try:
            if "again" in request.POST:
                delivery = get_object_or_404(subscription.deliveries, pk=request.POST["again"])
                retry_delivery(delivery, actor=self.person)
            else:
                send_test_event(subscription, actor=self.person)
            messages.success(request, "The message is queued. Reload this page to see the result.")
        except ValidationError as error:
            messages.error(request, " ".join(error.messages))
        return redirect(request.path)
