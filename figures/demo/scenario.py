"""The demo's timeline: accounts, traffic, incidents and registry changes."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from math import sin
from random import Random
from typing import Any
from uuid import UUID

from figures.demo.traffic import (
    DEMO_SERVICES,
    DemoService,
    FigureDict,
    add_random_error,
    drop_first_label,
    generate_priced_figure,
    generate_valid_figure,
)
from figures.indexing import process_index_queue
from figures.intake.pipeline import BATCH_ROUTE, IntakePipeline
from figures.integrity.seals import seal_pending_rows
from figures.selectors.filters import SubmissionFilter
from figures.services.erasures import erase_submission
from figures.services.retractions import retract_submissions
from portal import clock
from portal.accounts import api_keys
from portal.accounts.services import create_person, create_service
from portal.audit.services import OPERATOR_ACTOR
from portal.http.messages import RawRequest, get_or_generate_request_id
from portal.models import Person, Service
from portal.notifications.services import create_subscription
from portal.roles import Role
from portal.utils import exactjson
from registry.impact import compute_live_impact
from registry.models import Change
from registry.selectors import get_current_snapshot
from registry.services import approve_change, propose_change

DEMO_DURATION_DAYS = 30
ROUNDS_PER_DAY = 8
BAD_DEPLOY_DAYS = (17, 18)
AWAITING_REVIEW_DAY = 28
MAX_RESUBMISSIONS_PER_ROUND = 15
ERROR_PROBABILITY = 0.04
RESUBMISSION_PROBABILITY = 0.8

REGISTRY_CHANGES_BY_DAY: dict[int, dict[str, Any]] = {
    2: {
        "reason": "Say which guards each kind of recommendation must run.",
        "descriptors": [
            {
                "id": "tier-downshift",
                "method": "shadow-grade-wilson-v1",
                "guards": ["retry-inflation", "cache-trajectory"],
                "description": "Move a slice to a cheaper tier.",
            },
            {
                "id": "output-cap",
                "method": "quality-calibrated-delta-v1",
                "guards": ["truncation-rate"],
                "description": "Limit the length of answers.",
            },
        ],
    },
    9: {
        "reason": "Would-hit rows are matched by fingerprint, and the figure should say so.",
        "methods": [{"id": "cache-shadow-would-hit-v1", "labels": ["fixed_usage", "fingerprint_approximated"]}],
    },
    22: {
        "reason": "Every slice now has enough history for the seasonal forecast.",
        "methods": [{"id": "linear-burn-v1", "state": "deprecated", "replaced_by": "seasonal-quantile-v1"}],
    },
    AWAITING_REVIEW_DAY: {
        "reason": "Retire the straight-line forecast, and say plainly what a projection is.",
        "methods": [{"id": "linear-burn-v1", "state": "retired"}],
        "baselines": [
            {
                "id": "projected-spend",
                "sentence": "projected from your recorded traffic; a forecast, not a savings claim",
                "former_sentences": ["projected from your recorded traffic patterns; not a savings claim"],
            }
        ],
    },
}


class DemoScenario:
    """Populates an empty database with `DEMO_DURATION_DAYS` days of history that ends now."""

    def __init__(self, *, portal_url: str, webhook_url: str) -> None:
        self.portal_url, self.webhook_url = portal_url, webhook_url
        self.random = Random(41)
        self.pipeline = IntakePipeline(BATCH_ROUTE)
        self.start_time = clock.now() - timedelta(DEMO_DURATION_DAYS - 1)
        self.people: dict[Role, Person] = {}
        self.passwords: dict[Person, str] = {}
        self.api_keys: dict[str, str] = {}
        self.figures_to_resubmit: dict[str, list[FigureDict]] = {service.name: [] for service in DEMO_SERVICES}

    def run(self) -> None:
        """Create, index and seal all data. The credentials are then in `passwords` and `api_keys`."""
        rounds = list(self._iter_rounds())
        with clock.freeze_time(rounds[0][1] - timedelta(hours=1)):
            self._create_accounts()
        pending_changes = dict(REGISTRY_CHANGES_BY_DAY)
        for day, round_time in rounds:
            if day in pending_changes:
                self._propose_registry_change(day, pending_changes.pop(day), round_time - timedelta(minutes=50))
            for service in DEMO_SERVICES:
                with clock.freeze_time(round_time - timedelta(seconds=self.random.uniform(0, 600))):
                    self._submit_batch(service, self._generate_figures(service, day))
        self._create_corrections()
        self._create_erasures()
        self._subscribe_webhook()
        self._schedule_change()
        process_index_queue(unbounded=True)
        seal_pending_rows()

    def _iter_rounds(self) -> Iterator[tuple[int, datetime]]:
        """Yield the day index and time of each round of traffic, up to the current time."""
        now = clock.now()
        for index in range(DEMO_DURATION_DAYS * ROUNDS_PER_DAY):
            round_time = clock.get_day_start(self.start_time.date()) + timedelta(days=index / ROUNDS_PER_DAY, hours=1)
            yield index // ROUNDS_PER_DAY, min(round_time, now)
            if round_time >= now:
                return

    def _create_accounts(self) -> None:
        for role in (Role.ADMIN, Role.MAINTAINER, Role.AUDITOR):
            person, password = create_person(role.value, [role], actor=OPERATOR_ACTOR)
            self.people[role], self.passwords[person] = person, password
        admin = self.people[Role.ADMIN]
        for service in DEMO_SERVICES:
            account = create_service(service.name, description=service.description, owner=service.owner, actor=admin)
            _, self.api_keys[service.name] = api_keys.issue_api_key(account, actor=admin)

    def _propose_registry_change(self, day: int, document: dict[str, Any], proposed_at: datetime) -> None:
        """Propose `document`, and approve it unless `day` is `AWAITING_REVIEW_DAY`."""
        proposal = {kind: entries for kind, entries in document.items() if kind != "reason"}
        author = self.people[Role.ADMIN]
        with clock.freeze_time(proposed_at):
            revision = get_current_snapshot().revision
            change = propose_change(proposal, revision=revision, reason=document["reason"], actor=author)
        if day != AWAITING_REVIEW_DAY:
            with clock.freeze_time(proposed_at + timedelta(minutes=25)):
                self._approve_change(change, "The senders are ready.")

    def _create_corrections(self) -> None:
        """Supersede an incorrect amount, retract a duplicate, and retract old rejections as a maintainer."""
        router, now = DEMO_SERVICES[0], clock.now()
        figure = generate_priced_figure(router, now.date(), get_current_snapshot(), self.random)
        with clock.freeze_time(now - timedelta(minutes=9)):
            _, duplicate_id = self._submit_batch(
                router, [figure | {"reference": "rec-17", "usd": 41070}, figure | {"reference": "rec-18"}]
            )
        with clock.freeze_time(now - timedelta(minutes=4)):
            self._submit_batch(router, [figure | {"reference": "rec-17", "usd": Decimal("41.07")}])
            retract_submissions(
                [duplicate_id], reason="This slice was counted twice.", actor=Service.objects.get(name=router.name)
            )
            old_rejections = SubmissionFilter(service="forecaster", resolution="unresolved", until=now - timedelta(14))
            rejection_ids = list(old_rejections.get_matching_rows().values_list("id", flat=True))
            reason = "These forecasts are of a month that has ended."
            retract_submissions(rejection_ids, reason=reason, actor=self.people[Role.MAINTAINER])

    def _create_erasures(self) -> None:
        """Submit a password twice. Erase one submission, and leave the other's erasure awaiting confirmation."""
        router, now = DEMO_SERVICES[0], clock.now()
        figure = generate_priced_figure(router, now.date(), get_current_snapshot(), self.random)
        figure["basis"]["evidence_ref"] = "https://router:not-a-real-password@runs.example.com/7"
        with clock.freeze_time(now - timedelta(minutes=2)):
            erased_id, pending_id = self._submit_batch(router, [figure, figure | {"reference": "rec-19"}])
        for submission_id, role in ((erased_id, Role.ADMIN), (erased_id, Role.AUDITOR), (pending_id, Role.ADMIN)):
            erase_submission(submission_id, reason="Its evidence link holds a password.", actor=self.people[role])

    def _subscribe_webhook(self) -> None:
        note, admin = "The terminal that the demo runs in.", self.people[Role.ADMIN]
        create_subscription(self.webhook_url, note=note, portal_url=self.portal_url, actor=admin)

    def _schedule_change(self) -> None:
        """Schedule a change for next week, and submit figures that get its `will_be_rejected` note."""
        change = propose_change(
            {"descriptors": [{"id": "output-cap", "guards": ["truncation-rate", "retry-inflation"]}]},
            revision=get_current_snapshot().revision,
            reason="A cap makes clients retry, so each one must show that it has checked for that.",
            effective_at=clock.get_day_start(clock.get_current_date() + timedelta(7)) + timedelta(hours=9),
            actor=self.people[Role.ADMIN],
        )
        self._approve_change(change, "Its team has a week.")
        self._submit_batch(DEMO_SERVICES[2], self._generate_figures(DEMO_SERVICES[2], DEMO_DURATION_DAYS))

    def _approve_change(self, change: Change, comment: str) -> None:
        rejected_count = compute_live_impact(change).newly_rejected
        approve_change(change, version=1, comment=comment, rejects=rejected_count, actor=self.people[Role.MAINTAINER])

    def _generate_figures(self, service: DemoService, day: int) -> list[FigureDict]:
        """Return one round of figures: corrections of earlier errors, then new figures, some of them invalid."""
        random, today, registry = self.random, clock.get_current_date(), get_current_snapshot()
        load_factor = (0.55 if today.weekday() >= 5 else 1) * (1 + day / 100 + sin(day) / 10)
        is_bad_deploy = service.name == "router" and day in BAD_DEPLOY_DAYS
        resubmission_queue, figures = self.figures_to_resubmit[service.name], []
        if not is_bad_deploy:
            figures = resubmission_queue[:MAX_RESUBMISSIONS_PER_ROUND]
            del resubmission_queue[:MAX_RESUBMISSIONS_PER_ROUND]
        for _ in range(round(service.figures_per_day / ROUNDS_PER_DAY * load_factor * random.uniform(0.7, 1.3))):
            figure = generate_valid_figure(service, today, registry, random)
            if is_bad_deploy or random.random() < ERROR_PROBABILITY:
                if random.random() < RESUBMISSION_PROBABILITY:
                    resubmission_queue.append(figure)
                figure = drop_first_label(figure) if is_bad_deploy else add_random_error(figure, random)
            figures.append(figure)
        return figures

    def _submit_batch(self, service: DemoService, figures: list[FigureDict]) -> list[UUID]:
        """Submit `figures` as one batch, and return their submission ids."""
        headers = {"authorization": f"Bearer {self.api_keys[service.name]}"}
        request = RawRequest(get_or_generate_request_id(None), headers, exactjson.encode(figures))
        [response] = self.pipeline.process_requests([request])
        return [UUID(decision["id"]) for decision in exactjson.decode(response.body)["results"]]
