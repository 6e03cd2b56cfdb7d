"""The model admin for subscriptions."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.html import format_html
from unfold import widgets
from unfold.decorators import display

from portal.accounts.admin import NO_CHANGES_MESSAGE, AccessAdmin
from portal.accounts.views import NewSecret
from portal.admin.forms import AtomicSaveForm, MergingModelForm
from portal.http.messages import build_public_url
from portal.models import Channel, Person, Subscription
from portal.notifications.events import EVENT_TYPES
from portal.notifications.services import create_subscription, update_subscription
from portal.notifications.views import build_signing_secret
from portal.roles import ADMIN_ROLES

SUBSCRIPTION_CREATE_FIELDS = ["url", "service", "events", "note"]
SUBSCRIPTION_EDIT_FIELDS = ["events", "note", "is_active"]


def _build_url_field(label: str, help_text: str, *, required: bool) -> forms.CharField:
    widget = widgets.UnfoldAdminTextInputWidget({"autocomplete": "off"})
    return forms.CharField(label=label, help_text=help_text, required=required, widget=widget)


def _get_event_choices() -> list[tuple[str, str]]:
    return [(name, f"{event_type.title} ({name})") for name, event_type in EVENT_TYPES.items()]


class SubscriptionForm(MergingModelForm):
    events = forms.MultipleChoiceField(
        required=False,
        choices=_get_event_choices,
        widget=widgets.UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="Select none to receive all event types.",
    )
    new_url = _build_url_field("New URL", "Leave blank to keep the current URL.", required=False)


class SubscriptionCreateForm(SubscriptionForm):
    url = _build_url_field(
        "URL",
        "An https:// webhook URL, a Slack or Teams webhook URL, or "
        "mailtos://USER:PASSWORD@smtp.example.com?from=portal@example.com&amp;to=team@example.com. "
        "It is stored encrypted, and not shown again.",
        required=True,
    )


@admin.register(Subscription)
class SubscriptionAdmin(AccessAdmin):
    read_roles = write_roles = ADMIN_ROLES
    form = SubscriptionForm
    list_display = ["__str__", "receiver", "note", "scope_display", "state", "deliveries_link"]
    list_filter = ["is_active"]
    search_fields = ["receiver", "note", "service__name"]
    list_select_related = ["service"]

    def get_form(self, request: HttpRequest, obj: Subscription | None = None, **options: Any) -> type[Any]:
        return super().get_form(request, obj, **options, form=SubscriptionForm if obj else SubscriptionCreateForm)

    def get_fields(self, request: HttpRequest, obj: Subscription | None = None) -> list[str]:
        if obj is None:
            return SUBSCRIPTION_CREATE_FIELDS
        return [*self.get_readonly_fields(request, obj), *SUBSCRIPTION_EDIT_FIELDS, "new_url"]

    def get_readonly_fields(self, request: HttpRequest, obj: Subscription | None = None) -> list[str]:
        return ["receiver_display", "scope_display", "deliveries_link"] if obj else []

    def save_instance(self, request: HttpRequest, form: AtomicSaveForm, *, change: bool) -> None:
        form.instance.portal_url = build_public_url(request)
        super().save_instance(request, form, change=change)

    def perform_create(self, obj: Subscription, values: dict[str, Any], actor: Person) -> NewSecret | str:
        field_values = {name: values[name] for name in SUBSCRIPTION_CREATE_FIELDS}
        subscription, secret = create_subscription(**field_values, portal_url=obj.portal_url, actor=actor)
        obj.pk = subscription.pk
        if subscription.channel == Channel.WEBHOOK:
            return build_signing_secret(subscription, secret)
        return f"Added {subscription}. Send a test message to check its URL."

    def perform_update(self, obj: Subscription, values: dict[str, Any], actor: Person) -> str:
        field_values = {name: values[name] for name in SUBSCRIPTION_EDIT_FIELDS}
        has_changed = update_subscription(
            obj, field_values, new_url=values["new_url"], initial_values=values["initial_state"], actor=actor
        )
        return f"Saved your changes to {obj}." if has_changed else NO_CHANGES_MESSAGE

    def response_post_save_change(self, request: HttpRequest, obj: Subscription) -> HttpResponse:
        return redirect(obj.deliveries_url)

    @display(description="receiver")
    def receiver_display(self, subscription: Subscription) -> str:
        return subscription.receiver

    @display(description="scope")
    def scope_display(self, subscription: Subscription) -> str:
        return subscription.scope

    @display(label={"active": "success", "failing": "danger", "paused": "warning"})
    def state(self, subscription: Subscription) -> str:
        return subscription.state

    @display(description="deliveries")
    def deliveries_link(self, subscription: Subscription) -> str:
        return format_html('<a class="link" href="{}">View deliveries or send a test</a>', subscription.deliveries_url)
