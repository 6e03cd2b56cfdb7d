"""Model admins for people, SSO identities, services and API keys."""

from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import BadRequest, ValidationError
from django.db.models import Count, F, Max, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import reverse
from django.utils.html import format_html
from unfold.decorators import display

from portal import clock
from portal.accounts.api_keys import issue_api_key, revoke_api_key
from portal.accounts.exports import KEY_EXPORTER, PERSON_EXPORTER, SERVICE_EXPORTER
from portal.accounts.forms import IdentityForm, KeyForm, PersonForm
from portal.accounts.selectors import build_case_insensitive_pattern, parse_key_prefix, redact_query_keys
from portal.accounts.services import create_person, create_service, reset_password, update_person, update_service
from portal.accounts.sso.services import link_identity
from portal.accounts.views import NewSecret, redirect_to_secret
from portal.admin.exports import EXPORT_CONTENT_TYPES, Exporter
from portal.admin.forms import AtomicSaveForm, MergingModelForm
from portal.admin.options import PortalModelAdmin
from portal.admin.permissions import get_request_person
from portal.models import Identity, Key, Person, Service
from portal.roles import ACCESS_REVIEW_ROLES, ADMIN_ROLES
from portal.templatetags.portal import format_timestamp

NO_CHANGES_MESSAGE = "Nothing was changed."
BADGE_STYLE_BY_KEY_STATE = {
    "live": "success",
    "revoked": "danger",
    **dict.fromkeys(["expired", "owner deactivated", "sign-in overdue"], "warning"),
}
MAX_SEARCH_TERM_LENGTH = 500  # No searched field is longer, and PostgreSQL rejects an oversized regex.


def _format_optional_timestamp(timestamp: datetime | None) -> str | None:
    return format_timestamp(timestamp) if timestamp else None


class AccessAdmin(PortalModelAdmin):
    """Base model admin that saves through service functions, as the last step of form validation.

    Subclasses implement `perform_create` and `perform_update`. Both receive the form's unsaved instance as `obj` and
    its cleaned data as `values`. A `ValidationError` from either is displayed as a form error.
    """

    read_roles, write_roles = ACCESS_REVIEW_ROLES, ADMIN_ROLES
    form: type[AtomicSaveForm] = MergingModelForm
    change_form_before_template = "portal/partials.html#initial_state_field"

    def perform_create(self, obj: Any, values: dict[str, Any], actor: Person) -> NewSecret | str:
        """Create the row. Return a new secret to display, or a status message."""
        raise NotImplementedError

    def perform_update(self, obj: Any, values: dict[str, Any], actor: Person) -> NewSecret | str:
        """Update the row. Return a new secret to display, or a status message."""
        raise NotImplementedError

    def get_form(self, request: HttpRequest, obj: Any = None, **options: Any) -> type[AtomicSaveForm]:
        form_class = super().get_form(request, obj, **options)  # A new subclass per call, so it is safe to modify.
        form_class.save_callback = staticmethod(partial(self.save_instance, request, change=obj is not None))
        return form_class

    def save_instance(self, request: HttpRequest, form: AtomicSaveForm, *, change: bool) -> None:
        """Call `perform_update` or `perform_create`, and store the result on the instance for `response_change`."""
        save = self.perform_update if change else self.perform_create
        form.instance.save_result = save(form.instance, dict(form.cleaned_data), get_request_person(request))

    def save_model(self, request: HttpRequest, obj: Any, form: AtomicSaveForm, change: bool) -> None:
        """Do nothing: the form has already called `save_instance`."""

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: Any = None) -> HttpResponse:
        return self.response_change(request, obj)

    def response_change(self, request: HttpRequest, obj: Any) -> HttpResponse:
        response = self.response_post_save_change(request, obj)
        if isinstance(obj.save_result, NewSecret):
            return redirect_to_secret(request, obj.save_result, return_url=response.url)
        level = messages.INFO if obj.save_result == NO_CHANGES_MESSAGE else messages.SUCCESS
        messages.add_message(request, level, obj.save_result)
        return response

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **options: Any) -> HttpResponse:
        context |= {"show_save_and_continue": False, "show_save_and_add_another": False}
        return super().render_change_form(request, context, **options)

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        if db_field.is_relation:  # Omit the "add related" pop-up, which can't display the new row's secret.
            return self.formfield_for_foreignkey(db_field, request, **options)
        return super().formfield_for_dbfield(db_field, request, **options)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        """Require each word of `search_term` in one of `search_fields`, ignoring case for non-ASCII letters too."""
        for word in search_term.split():
            pattern = build_case_insensitive_pattern(word[:MAX_SEARCH_TERM_LENGTH])
            lookups = ((f"{field_name}__regex", pattern) for field_name in self.search_fields)
            queryset = queryset.filter(Q(*lookups, _connector=Q.OR))
        return queryset, False


class AccessReviewAdmin(AccessAdmin):
    """Base for the access review tabs. With `?export=FORMAT`, the change list returns its filtered rows as a file."""

    exporter: Exporter[Any]
    list_before_template = "portal/partials.html#access_review"

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponseBase:
        redact_query_keys(request)
        if request.GET.get("export") in EXPORT_CONTENT_TYPES and self.has_view_permission(request):
            return self._build_export_response(request)
        tab_titles = {"person": "People", "service": "Services", "key": "Keys"}
        tabs = [(title, reverse(f"admin:portal_{model_name}_changelist")) for model_name, title in tab_titles.items()]
        return super().changelist_view(request, {"tabs": tabs})

    def _build_export_response(self, request: Any) -> HttpResponseBase:
        export_format = request.GET.pop("export")[-1]  # The change list would treat it as a field lookup.
        try:
            rows = list(self.get_changelist_instance(request).queryset)
        except IncorrectLookupParameters:
            raise BadRequest from None
        file_name = f"{self.exporter.name} {clock.get_current_date()}"
        return self.exporter.build_response(
            export_format, [rows], file_name=file_name, filters=request.GET.dict(), actor=get_request_person(request)
        )


class KeyOwnerAdmin(AccessReviewAdmin):
    """Base for the models that own API keys. Annotates each row with its key counts and last key use."""

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        owners = super().get_queryset(request)
        return owners.annotate(
            unrevoked_key_count=Count("keys", filter=Q(keys__revoked_at=None)),
            live_key_count=Count("keys", filter=Q(keys__status__state="live")),
            key_last_used_at=Max("keys__last_used_at"),
        )

    @display(description="keys")
    def keys_link(self, owner: Any) -> str:
        url = reverse("admin:portal_key_changelist", query={f"{self.opts.model_name}__id__exact": owner.pk})
        return format_html('<a class="link" href="{}">{} not revoked</a>', url, owner.unrevoked_key_count)

    @display(description="key last used", ordering="key_last_used_at")
    def key_last_used_at_display(self, owner: Any) -> str | None:
        return _format_optional_timestamp(owner.key_last_used_at)


@admin.register(Person)
class PersonAdmin(KeyOwnerAdmin):
    form = PersonForm
    exporter = PERSON_EXPORTER
    ordering = ["username"]
    list_display = [
        "username",
        "roles_display",
        "is_active",
        "signs_in_with",
        "last_login_display",
        "keys_link",
        "key_last_used_at_display",
    ]
    list_filter = ["is_active"]
    search_fields = ["username"]

    def get_fields(self, request: HttpRequest, obj: Person | None = None) -> list[str]:
        if obj is None:
            return ["username", "roles"]
        if not self.has_change_permission(request):
            return self.list_display
        return ["username", "roles", "is_active", *(["new_password"] if settings.PASSWORD_LOGIN_ENABLED else [])]

    def get_readonly_fields(self, request: HttpRequest, obj: Person | None = None) -> list[str]:
        if not self.has_change_permission(request):
            return self.list_display
        return ["username"] if obj else []  # Audit events refer to a person by username.

    def perform_create(self, obj: Person, values: dict[str, Any], actor: Person) -> NewSecret | str:
        _, password = create_person(obj.username, obj.roles, actor=actor)
        return NewSecret(f"Password for {obj}", password) if settings.PASSWORD_LOGIN_ENABLED else f"Added {obj}."

    def perform_update(self, obj: Person, values: dict[str, Any], actor: Person) -> NewSecret | str:
        """Update `roles` and `is_active`, and reset the password if `values["new_password"]` is true."""
        if values["new_password"] and obj == actor:  # The reset would end the session that displays the password.
            raise ValidationError(
                {"new_password": "To change your own password, use Change password in the account menu."}
            )
        has_changed = update_person(
            obj, roles=obj.roles, is_active=obj.is_active, initial_values=values["initial_state"], actor=actor
        )
        if values["new_password"]:
            return NewSecret(f"New password for {obj}", reset_password(obj, actor=actor))
        return f"Saved your changes to {obj}." if has_changed else NO_CHANGES_MESSAGE

    @display(description="roles")
    def roles_display(self, person: Person) -> str:
        return ", ".join(person.roles)

    @display(description="last signed in", ordering="last_login")
    def last_login_display(self, person: Person) -> str | None:
        return _format_optional_timestamp(person.last_login)


@admin.register(Identity)
class IdentityAdmin(AccessAdmin):
    form = IdentityForm
    ordering = [F("person").asc(nulls_first=True)]
    list_display = ["__str__", "email", "state", "person_display", "created_at_display"]
    list_select_related = ["person"]
    search_fields = ["name", "email", "subject", "person__username"]
    readonly_fields = ["name", "email", "issuer", "subject", "roles", "created_at_display"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(settings.OIDC) and super().has_change_permission(request)

    def get_fields(self, request: HttpRequest, obj: Identity | None = None) -> list[str]:
        return [*self.readonly_fields, "person", *(["new_name"] if self.has_change_permission(request) else [])]

    def perform_update(self, obj: Identity, values: dict[str, Any], actor: Person) -> str:
        """Link the identity to the person named `values["new_name"]` if it is set, else to `values["person"]`."""
        expected_person_id = (values["initial_state"] or {}).get("person")
        person_or_name = values["new_name"] or values["person"]
        person = link_identity(obj, person_or_name, expected_person_id=expected_person_id, actor=actor)
        return f"{obj} can now sign in as {person}." if person else NO_CHANGES_MESSAGE

    @display(label={"linked": "success", "waiting": "warning"})
    def state(self, identity: Identity) -> str:
        """Return "linked" if `identity` has a person, else "waiting"."""
        return "linked" if identity.person else "waiting"

    @display(description="person")
    def person_display(self, identity: Identity) -> Person | None:
        return identity.person

    @display(description="first seen", ordering="created_at")
    def created_at_display(self, identity: Identity) -> str:
        return format_timestamp(identity.created_at)


@admin.register(Service)
class ServiceAdmin(KeyOwnerAdmin):
    exporter = SERVICE_EXPORTER
    ordering = ["name"]
    list_display = ["name", "owner", "description", "is_active", "keys_link", "key_last_used_at_display"]
    list_filter = ["is_active"]
    search_fields = ["name", "owner", "description"]
    fields = ["name", "owner", "description", "figures_per_minute", "is_active"]

    def get_readonly_fields(self, request: HttpRequest, obj: Service | None = None) -> list[str]:
        return ["name"] if obj else []

    def perform_create(self, obj: Service, values: dict[str, Any], actor: Person) -> NewSecret:
        """Create the service and its first API key, and return the secret of that key."""
        del values["initial_state"]
        service = create_service(actor=actor, **values)
        _, secret = issue_api_key(service, actor=actor)
        return NewSecret(f"API key for {service}", secret)

    def perform_update(self, obj: Service, values: dict[str, Any], actor: Person) -> str:
        initial_values = values.pop("initial_state")
        has_changed = update_service(obj, initial_values=initial_values, actor=actor, **values)
        return f"Saved your changes to {obj}." if has_changed else NO_CHANGES_MESSAGE


@admin.register(Key)
class KeyAdmin(AccessReviewAdmin):
    exporter = KEY_EXPORTER
    form = KeyForm
    list_display = [
        "__str__",
        "owner",
        "note",
        "state",
        "created_at_display",
        "expires_at_display",
        "last_used_at_display",
    ]
    list_filter = ["service", "person"]
    list_select_related = ["service", "person", "status"]
    search_fields = ["prefix", "note", "service__name", "person__username"]

    def get_fields(self, request: HttpRequest, obj: Key | None = None) -> list[str]:
        if obj is None:
            return ["service", "person", "note", "days"]
        can_revoke = self.has_change_permission(request) and not obj.revoked_at
        return [*self.get_readonly_fields(request, obj), *(["revoke"] if can_revoke else [])]

    def get_readonly_fields(self, request: HttpRequest, obj: Key | None = None) -> list[str]:
        if obj is None:
            return []
        return ["owner", "note", "state", "created_at_display", "expires_at_display", "last_used_at_display"]

    def perform_create(self, obj: Key, values: dict[str, Any], actor: Person) -> NewSecret:
        expires_at = values["days"] and clock.now() + timedelta(days=values["days"])
        _, secret = issue_api_key(obj.owner, actor=actor, note=obj.note, expires_at=expires_at)
        return NewSecret(f"New API key for {obj.owner}", secret)

    def perform_update(self, obj: Key, values: dict[str, Any], actor: Person) -> str:
        """Revoke the key if `values["revoke"]` is true. No other field is editable."""
        if not values["revoke"]:
            return NO_CHANGES_MESSAGE
        if revoke_api_key(obj, actor=actor):
            return f"The key {obj} of {obj.owner} is revoked."
        return f"The key {obj} of {obj.owner} was revoked already."

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **options: Any) -> HttpResponse:
        context["show_save"] = not (options["obj"] and options["obj"].revoked_at)
        return super().render_change_form(request, context, **options)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Key], search_term: str
    ) -> tuple[QuerySet[Key], bool]:
        """Also match by prefix if `search_term` contains an API key."""
        results, _ = super().get_search_results(request, queryset, search_term)
        if key := parse_key_prefix(search_term):
            results |= queryset.filter(prefix=key.prefix)
        return results, False

    @display(label=BADGE_STYLE_BY_KEY_STATE)
    def state(self, key: Key) -> str:
        return key.status.state

    @display(description="issued", ordering="created_at")
    def created_at_display(self, key: Key) -> Any:
        return format_timestamp(key.created_at)

    @display(description="expires", ordering="status__expires_at")
    def expires_at_display(self, key: Key) -> str:
        return _format_optional_timestamp(key.status.expires_at) or "never"

    @display(description="last used", ordering="last_used_at")
    def last_used_at_display(self, key: Key) -> str | None:
        return _format_optional_timestamp(key.last_used_at)
