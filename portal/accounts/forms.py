"""Account forms. They only collect input: the service functions enforce the rules and write the changes."""

from typing import Any

from django import forms
from unfold import widgets
from unfold.forms import AdminOwnPasswordChangeForm

from portal.accounts.services import change_password
from portal.admin.forms import AtomicSaveForm, MergingModelForm
from portal.models import Person
from portal.roles import PERSON_ROLE_CHOICES


class PersonForm(MergingModelForm):
    roles = forms.MultipleChoiceField(
        choices=PERSON_ROLE_CHOICES,
        widget=widgets.UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="Maintainers propose and review changes. Auditors download payloads. "
        "Admins review changes, and manage people, services and keys. "
        "Readers can't sign in: their keys read the registries, submissions, the feed and metrics.",
    )
    new_password = forms.BooleanField(
        required=False,
        widget=widgets.UnfoldBooleanSwitchWidget,
        help_text="Generate a new password, and end this person's sessions.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `keys_expire_at` is set only for a person who uses SSO.
        if self.instance.keys_expire_at and (roles_field := self.fields.get("roles")):
            roles_field.required = False
            roles_field.help_text = (
                "The next sign-in overwrites these roles from the identity provider's groups. "
                "To block access, clear Active."
            )


class IdentityForm(MergingModelForm):
    new_name = forms.CharField(
        label="Or a name for a new person",
        required=False,
        widget=widgets.UnfoldAdminTextInputWidget,
        help_text="Only for a user with no account. A user with two accounts could approve their own changes.",
    )

    class Meta:
        help_texts = {
            "person": "Verify that both belong to the same user: this sign-on will authenticate as this person. "
            "Their password and sessions are invalidated, and the sign-on's groups determine their roles."
        }

    def clean(self) -> None:
        super().clean()
        person, new_name = self.cleaned_data.get("person"), self.cleaned_data.get("new_name")
        if (person and new_name and person != self.instance.person) or not (person or new_name):
            raise forms.ValidationError("Either select a person or enter a name for a new person, but not both.")


class KeyForm(AtomicSaveForm):
    days = forms.IntegerField(
        label="Days until it expires",
        required=False,
        min_value=1,
        max_value=3650,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
        help_text="Leave blank for no expiry. With single sign-on, a key is also suspended when a sign-in is overdue.",
    )
    revoke = forms.BooleanField(
        required=False, widget=widgets.UnfoldBooleanSwitchWidget, help_text="Revocation is immediate and permanent."
    )


class OwnPasswordChangeForm(AdminOwnPasswordChangeForm):
    def save(self, commit: bool = True) -> Person:
        change_password(self.user, self.cleaned_data["new_password1"], actor=self.user)
        return self.user
