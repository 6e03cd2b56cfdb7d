"""Model admins for the five registries. Their forms propose changes, and never write a live entry."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.utils.html import format_html
from django.utils.text import Truncator
from unfold.decorators import display
from unfold.views import ChangeList

from portal.admin.options import PortalModelAdmin
from portal.admin.permissions import get_request_person
from portal.roles import REVIEWER_ROLES, STAFF_ROLES
from registry import impact
from registry.forms import EntryForm
from registry.links import get_entry_url, parse_entry_id
from registry.models import ENTRY_MODELS, Baseline, Descriptor, Entry, Guard, Label, Method
from registry.selectors import get_current_snapshot, get_entry_history, get_upcoming_changes
from registry.snapshot import format_entry_address, get_singular_name


class EntryChangeList(ChangeList):
    """A change list that links rows with `get_entry_url`, which escapes the ids `.` and `..`."""

    def url_for_result(self, result: Entry) -> str:
        return get_entry_url(self.model_admin.kind, result.id)


@admin.register(Label, Guard)
class EntryAdmin(PortalModelAdmin):
    read_roles = STAFF_ROLES
    write_roles = REVIEWER_ROLES
    list_display = ["id", "state_label", "description_excerpt", "submissions_link"]
    list_filter = ["state"]
    search_fields = ["id", "description"]

    @property
    def kind(self) -> str:
        """The registry's name in documents and snapshots, such as "methods"."""
        return next(kind for kind, model in ENTRY_MODELS.items() if model is self.model)

    @display(description="state", ordering="state", label={"active": "success", "deprecated": "warning"})
    def state_label(self, entry: Entry) -> str:
        return entry.state

    @display(description="description")
    def description_excerpt(self, entry: Entry) -> str:
        return Truncator(entry.description).chars(110)

    @display(description="used in")
    def submissions_link(self, entry: Entry) -> str:
        url = impact.traffic_provider.get_submission_list_url(entry=format_entry_address(self.kind, entry.id))
        return format_html('<a class="link" href="{}">Submissions</a>', url)

    def changeform_view(
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: Any = None,
    ) -> HttpResponse:
        """Show an entry with its history, and save a POST to a change instead of the row.

        The query parameter `change` selects one of the user's open or scheduled changes, whose edits the form shows.
        """
        author, entry_id = get_request_person(request), object_id and parse_entry_id(object_id)
        can_edit, is_post = self.has_change_permission(request), request.method == "POST"
        if not can_edit and (is_post or entry_id is None):
            raise PermissionDenied

        drafts_by_id = {str(change.pk): change for change in get_upcoming_changes().filter(author=author)}
        draft, current = drafts_by_id.get(request.GET.get("change", "")), get_current_snapshot()
        if not is_post:
            if entry_id and entry_id not in (draft.apply_to(current) if draft else current).get_entries(self.kind):
                raise Http404
            if draft and draft.merge_onto(current).conflicts:
                messages.warning(request, "Resolve this change's merge conflicts before you edit its entries.")
                return redirect(draft)

        data = request.POST if is_post else None
        form = EntryForm(data, kind=self.kind, entry_id=entry_id, author=author, draft=draft)
        if form.is_valid() and (change := form.save()):
            messages.success(request, f"Saved to {change}. Nothing is live until it is approved.")
            return redirect(change)

        kind_name = get_singular_name(self.kind)
        context = {
            "title": f"{kind_name.capitalize()} {entry_id}" if entry_id else f"New {kind_name}",
            "kind": self.kind,
            "form": form,
            "can_edit": can_edit,
            "draft": draft,
            "address": entry_id and format_entry_address(self.kind, entry_id),
            "history": get_entry_history([format_entry_address(self.kind, entry_id)]) if entry_id else [],
        }
        return TemplateResponse(request, "registry/entry.html", self.admin_site.each_context(request) | context)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return EntryChangeList


@admin.register(Method)
class MethodAdmin(EntryAdmin):
    list_display = [
        "id",
        "state_label",
        "answers",
        "proven_capable",
        "simulation",
        "mandatory_labels",
        "submissions_link",
    ]
    list_filter = ["state", "answers", "proven_capable", "simulation"]

    @display
    def mandatory_labels(self, method: Method) -> str:
        return ", ".join(method.labels)


@admin.register(Baseline)
class BaselineAdmin(EntryAdmin):
    list_display = ["id", "state_label", "sentence", "savings", "submissions_link"]
    list_filter = ["state", "savings"]
    search_fields = ["id", "description", "sentence"]


@admin.register(Descriptor)
class DescriptorAdmin(EntryAdmin):
    list_display = ["id", "state_label", "method", "declared_guards", "submissions_link"]
    list_select_related = ["method"]
    list_before_template = "registry/entry.html#descriptor_definition"

    @display
    def declared_guards(self, descriptor: Descriptor) -> str:
        return ", ".join(descriptor.guards)
