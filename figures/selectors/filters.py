"""The submission filters: their declarations, and the queries that apply them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from enum import Enum, Flag, auto
from functools import cached_property
from typing import Annotated, Any, get_type_hints
from uuid import UUID

from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import F, Func, OuterRef, Q, QuerySet, Subquery, TextField, UUIDField, Value
from django.db.models.functions import Coalesce

from figures.indexing import STATUS_BY_RESOLUTION, STATUSES_BY_STANDING
from figures.models import ClaimAttempt, Erasure, Posting, Standing, SubmissionGroup, SubmissionStatus
from figures.selectors.exposure import build_violation_filter, get_added_requirements
from figures.validation.codes import RULE_DESCRIPTIONS, Code, ErrorCause, Outcome, Verdict
from portal.db.sql import AnyLookup
from portal.ids import MAX_UUID, MIN_UUID, get_min_id_at
from portal.models import Service

NO_RULE = 0  # The `rule` value for schema, guard and descriptor errors, which have no rule number.


class FilterType(Enum):
    TEXT = auto()
    CHOICE = auto()
    NUMBER = auto()  # a positive 32-bit integer
    BOOLEAN = auto()
    INSTANT = auto()


class Interface(Flag):
    """The endpoints and pages that accept a filter."""

    LIST_API = auto()  # GET /submissions
    SUMMARY_API = auto()  # GET /summary
    LIST_PAGES = auto()  # submissions, rejections, unresolved and bulk retraction
    SUMMARY_PAGES = auto()  # the dashboard and the period report

    LISTS = LIST_API | LIST_PAGES
    ALL = LISTS | SUMMARY_API | SUMMARY_PAGES


@dataclass(frozen=True)
class Filter:
    """The declaration from which a filter's serializer field and form field are built."""

    label: str  # on pages
    type: FilterType
    _: KW_ONLY
    interfaces: Interface = Interface.LISTS
    help_text: str | None = None  # in the OpenAPI schema
    # The valid values of a CHOICE filter.
    choices: Sequence[str | int] = ()
    # The same values as (value, label) pairs, if pages order or label them differently.
    page_choices: Sequence[tuple[str | int, str]] = ()
    # A TEXT filter's dropdown lists the result of `get_suggestions`, or the ids in `registry`, such as "methods".
    # Other values stay valid, because senders may claim any id.
    get_suggestions: Callable[[], Iterable[str]] | None = None
    registry: str | None = None
    # Pages show a hidden filter only when the URL sets it.
    is_hidden: bool = False


def get_service_names() -> Iterable[str]:
    return Service.objects.values_list("name", flat=True)


@dataclass(frozen=True, kw_only=True)
class SubmissionFilter:
    """The values of the filters, in the order that pages show them. None means that a filter is not set.

    Each attribute is a query parameter, declared by its `Filter`. To add one, declare it here and put its condition in
    `group_lookups`. If the coarse rollups lack the column that it reads, also list it in `can_use_coarse_rollups`.
    """

    since: Annotated[
        datetime | None,
        Filter(
            "Received since",
            FilterType.INSTANT,
            interfaces=Interface.ALL,
            help_text="Inclusive lower bound on `received_at`: a timestamp or a date, in UTC unless it has an offset.",
            is_hidden=True,
        ),
    ] = None
    until: Annotated[
        datetime | None,
        Filter(
            "Received before",
            FilterType.INSTANT,
            interfaces=Interface.ALL,
            help_text="Exclusive upper bound on `received_at`.",
            is_hidden=True,
        ),
    ] = None
    service: Annotated[
        str | None, Filter("Service", FilterType.TEXT, interfaces=Interface.ALL, get_suggestions=get_service_names)
    ] = None
    outcome: Annotated[
        str | None, Filter("Outcome", FilterType.CHOICE, choices=[outcome.value for outcome in Outcome])
    ] = None
    standing: Annotated[str | None, Filter("Standing", FilterType.CHOICE, choices=list(STATUSES_BY_STANDING))] = None
    rule: Annotated[
        int | None,
        Filter(
            "Rule",
            FilterType.CHOICE,
            choices=[NO_RULE, *RULE_DESCRIPTIONS],
            page_choices=[*((number, f"Rule {number}") for number in RULE_DESCRIPTIONS), (NO_RULE, "No numbered rule")],
        ),
    ] = None
    code: Annotated[
        str | None,
        Filter(
            "Code",
            FilterType.CHOICE,
            choices=[code.value for code in Code],
            page_choices=[(code.value, code.value) for code in sorted(Code)],
        ),
    ] = None
    verdict: Annotated[
        str | None,
        Filter(
            "Verdict",
            FilterType.TEXT,
            help_text="Matches the claimed value, even if it is unregistered, as do `method` and `baseline`.",
            get_suggestions=lambda: [verdict.value for verdict in Verdict],
        ),
    ] = None
    method: Annotated[str | None, Filter("Method", FilterType.TEXT, registry="methods")] = None
    baseline: Annotated[str | None, Filter("Baseline", FilterType.TEXT, registry="baselines")] = None
    revision: Annotated[int | None, Filter("Revision", FilterType.NUMBER)] = None
    exposed: Annotated[bool | None, Filter("Exposed", FilterType.BOOLEAN)] = None
    resolution: Annotated[
        str | None,
        Filter(
            "Resolution",
            FilterType.CHOICE,
            help_text="Matches only rejections, by how they were resolved.",
            choices=list(STATUS_BY_RESOLUTION),
            is_hidden=True,
        ),
    ] = None
    reference: Annotated[str | None, Filter("Reference", FilterType.TEXT, is_hidden=True)] = None
    # Narrows `code` to the errors at one JSON pointer.
    field: Annotated[
        str | None,
        Filter("Field", FilterType.TEXT, interfaces=Interface.LIST_PAGES, is_hidden=True),
    ] = None
    # The address of a registry entry, such as labels/fixed_usage.
    entry: Annotated[
        str | None,
        Filter("Registry entry", FilterType.TEXT, interfaces=Interface.LIST_PAGES, is_hidden=True),
    ] = None

    @property
    def group_lookups(self) -> dict[str, Any]:
        """The field lookups on `SubmissionGroup` for every filter except `exposed`.

        If `exposed` is true, `code`, `rule` and `revision` apply to the cause of the exposure, so they are omitted.
        """
        lookups: dict[str, Any] = {
            "outcome": self.outcome,
            "outcome__exact": self.resolution and Outcome.REJECTED.value,
            "service__name": self.service,
            "verdict": self.verdict,
            "method": self.method,
            "baseline": self.baseline,
            "names__contains": self.entry and [self.entry],
        }
        if not self.exposed:
            lookups |= {
                "revision": self.revision,
                "codes__contains": self.code and [self.code],
                "codes__overlap": self.rule is not None and [code.value for code in Code if self._matches_rule(code)],
                "causes__contains": self.code and self.field and [f"{self.code} {self.field}"],
            }
        return {lookup: value for lookup, value in lookups.items() if value}

    @cached_property
    def groups(self) -> QuerySet[SubmissionGroup] | None:
        """The matching groups, or None if no filter applies to groups."""
        condition = Q(**self.group_lookups)
        if self.exposed:
            condition &= self._build_exposure_filter()
        elif self.exposed is not None:
            condition &= ~build_violation_filter(get_added_requirements())
        return SubmissionGroup.objects.filter(condition) if condition else None

    def _build_exposure_filter(self) -> Q:
        """Return the condition for groups that are exposed by a cause which matches `code` and `rule`.

        `revision` matches either the revision that added the requirement or the one that validated the figure.
        """
        revision_numbers = get_added_requirements()
        requirements = [
            requirement
            for requirement in revision_numbers
            if self.code in (None, requirement.error_code) and self._matches_rule(requirement.error_code)
        ]
        if self.revision is None:
            return build_violation_filter(requirements)
        exposed_by_revision = build_violation_filter(
            requirement for requirement in requirements if revision_numbers[requirement] == self.revision
        )
        return exposed_by_revision | (Q(revision=self.revision) & build_violation_filter(requirements))

    @property
    def statuses(self) -> list[SubmissionStatus] | None:
        """The statuses that match `standing` and `resolution`, or None if neither is set."""
        if not (self.standing or self.resolution):
            return None
        statuses = STATUSES_BY_STANDING[self.standing] if self.standing else list(SubmissionStatus)
        return [status for status in statuses if not self.resolution or status == STATUS_BY_RESOLUTION[self.resolution]]

    @property
    def can_use_coarse_rollups(self) -> bool:
        """Whether the DAY and HOUR rollups suffice: they have service, revision, outcome, verdict, causes, status."""
        return not (self.method or self.baseline or self.entry) and self.exposed is None

    def matches_cause(self, cause: ErrorCause) -> bool:
        """Return whether `cause` passes the `code`, `field` and `rule` filters."""
        return self.code in (None, cause.code) and self.field in (None, cause.field) and self._matches_rule(cause.code)

    def _matches_rule(self, code: Code) -> bool:
        return self.rule in (None, code.rule or NO_RULE)

    def get_id_bounds(self, before: UUID | None = None) -> tuple[UUID, UUID]:
        """Return the period as a half-open range of submission ids, ending no later than the cursor `before`."""
        high = min(before or MAX_UUID, get_min_id_at(self.until) if self.until else MAX_UUID)
        return get_min_id_at(self.since) if self.since else MIN_UUID, high

    def build_period_filter(self, before: UUID | None = None) -> Q:
        """Return the condition on `id` for `get_id_bounds`."""
        low, high = self.get_id_bounds(before)
        return (Q() if low == MIN_UUID else Q(id__gte=low)) & (Q() if high == MAX_UUID else Q(id__lt=high))

    def get_matching_rows(self) -> QuerySet[Any]:
        """Return an unordered queryset with the `id`, `group` and `status` of every matching submission."""
        rows: QuerySet[Any]
        if self.reference:
            claims = ArraySubquery(Service.objects.order_by().values_list(self.build_claim_expression("id")))
            # An erasure deletes the reference but keeps its claim digest, so exclude erased submissions.
            rows = ClaimAttempt.objects.filter(AnyLookup(F("claim"), claims)).exclude(
                id__in=Erasure.objects.values("submission_id")
            )
        else:
            low, high = self.get_id_bounds()
            rows = Posting.objects.filter(last_id__gte=low, first_id__lt=high)
        rows = rows.filter(self.build_period_filter(), status__in=get_statuses_or_all(self.statuses))
        return rows if self.groups is None else rows.filter(group__in=self.groups)

    def build_claim_expression(self, service_id: Any) -> Func:
        """Return the SQL expression for the claim digest of `reference` and the expression `service_id`."""
        return Func(service_id, Value(self.reference), function="figures_claim_of", output_field=UUIDField())


FILTERS: dict[str, Filter] = {
    name: annotation.__metadata__[0]
    for name, annotation in get_type_hints(SubmissionFilter, include_extras=True).items()
}


def get_filters(interface: Interface) -> dict[str, Filter]:
    """Return the filters that `interface` accepts, by parameter name."""
    return {name: declaration for name, declaration in FILTERS.items() if interface in declaration.interfaces}


def get_statuses_or_all(statuses: list[SubmissionStatus] | None) -> list[SubmissionStatus]:
    return list(SubmissionStatus) if statuses is None else statuses


def build_status_expression() -> Coalesce:
    """Return the SQL expression for the status of a `Submission` row, which is CURRENT if it has no `Standing`."""
    stored_status = Standing.objects.filter(id=OuterRef("id")).values("status")
    return Coalesce(Subquery(stored_status), Value(SubmissionStatus.CURRENT.value), output_field=TextField())
