"""Exposure: accepted amounts that violate a method requirement which a later revision added."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import compress
from typing import NamedTuple
from uuid import UUID

from django.contrib.postgres.fields import ArrayField
from django.db.models import BooleanField, Func, Q

from figures.models import SubmissionGroup
from figures.validation.codes import Code, Verdict
from figures.validation.decisions import Exposure, ExposureCause
from registry.models import Revision
from registry.selectors import get_current_snapshot, get_revision
from registry.snapshot import MethodEntry, Snapshot, format_entry_address


class MethodRequirement(NamedTuple):
    """A requirement of `method`: a figure with an amount must carry `label` or, if that is None, not be PROVEN."""

    method: str
    label: str | None = None

    @property
    def violation_filter(self) -> Q:
        """The condition on `SubmissionGroup` that matches the groups which violate this requirement."""
        violation = ~Q(labels__contains=[self.label]) if self.label else Q(verdict=Verdict.PROVEN.value)
        return Q(method=self.method, shows_dollar=True) & violation

    @property
    def error_code(self) -> Code:
        return Code.LABEL_DROPPED if self.label else Code.METHOD_NOT_PROVEN_CAPABLE

    @property
    def issue(self) -> str:
        if self.label:
            return f"It lacks the label “{self.label}”, which “{self.method}” has since made mandatory."
        return f"It is PROVEN, and “{self.method}” is no longer proven-capable."


def get_method_requirements(method: MethodEntry) -> list[MethodRequirement]:
    label_requirements = [MethodRequirement(method.id, label) for label in method.labels]
    return label_requirements if method.proven_capable else [MethodRequirement(method.id), *label_requirements]


def build_violation_filter(requirements: Iterable[MethodRequirement]) -> Q:
    """Return the condition for groups that violate any of `requirements`. With none, it matches no group."""
    return Q(*(requirement.violation_filter for requirement in requirements), Q(id__in=[]), _connector=Q.OR)


def get_added_requirements() -> dict[MethodRequirement, int]:
    """Map each current requirement that was added to an existing method to the revision that last added it.

    The result is ordered by revision. It is cached, so callers must not modify it.
    """
    return _find_added_requirements(get_current_snapshot())


@lru_cache(maxsize=2)
def _find_added_requirements(snapshot: Snapshot) -> dict[MethodRequirement, int]:
    revision_numbers: dict[MethodRequirement, int] = {}
    for revision in Revision.objects.filter(number__range=(2, snapshot.revision)).order_by("number"):
        if not any(address.startswith(format_entry_address("methods", "")) for address in revision.touched):
            continue
        previous_methods = get_revision(revision.number - 1).snapshot.methods
        for method in revision.snapshot.methods.values():
            if method != previous_methods.get(method.id, method):
                revision_numbers |= {
                    requirement: revision.number
                    for requirement in get_method_requirements(method)
                    if requirement not in get_method_requirements(previous_methods[method.id])
                }
    current_requirements = {
        requirement: number
        for requirement, number in revision_numbers.items()
        if requirement in get_method_requirements(snapshot.methods[requirement.method])
    }
    return dict(sorted(current_requirements.items(), key=lambda item: item[1]))


def get_group_exposures(group_ids: Collection[UUID]) -> dict[UUID, Exposure]:
    """Return the `exposed` member for the decisions of each group, by group id. Unexposed groups are omitted."""
    requirements = get_added_requirements()
    violation_flags = Func(
        *(requirement.violation_filter for requirement in requirements),
        template="ARRAY[%(expressions)s]",
        output_field=ArrayField(BooleanField()),
    )
    exposed_groups = SubmissionGroup.objects.filter(build_violation_filter(requirements), id__in=set(group_ids))
    exposures: dict[UUID, Exposure] = {}
    for group_id, flags in exposed_groups.values_list("id", violation_flags):
        causes = [
            ExposureCause(cause=requirement.error_code, revision=requirements[requirement], issue=requirement.issue)
            for requirement in compress(requirements, flags)
        ]
        exposures[group_id] = {**causes[0], "issue": " ".join(cause["issue"] for cause in causes), "causes": causes}
    return exposures
