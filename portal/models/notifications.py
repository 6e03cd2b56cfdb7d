"""Notification subscriptions and their delivery queue."""

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q
from django.urls import reverse

from portal.models.accounts import Service
from portal.models.fields import InsertTimeField, TimeOrderedIdField

FAILURE_COUNT_THRESHOLD = 3  # consecutive failed attempts at which a subscription is reported as failing


class Channel(models.TextChoices):
    WEBHOOK = "webhook"
    MAIL = "mail"
    SLACK = "slack"
    TEAMS = "teams"


class SubscriptionQuerySet(models.QuerySet["Subscription"]):
    def filter_failing(self) -> SubscriptionQuerySet:
        return self.filter(is_active=True, failures__gte=FAILURE_COUNT_THRESHOLD)


class Subscription(models.Model):
    """A receiver URL, and the event types that are delivered to it."""

    channel = models.TextField(choices=Channel)
    receiver = models.TextField(help_text="The destination for display, without credentials or tokens.")
    encrypted_url = models.TextField()
    encrypted_secret = models.TextField()
    encrypted_old_secret = models.TextField(
        blank=True, help_text="The previous secret, which also signs webhooks for a day after `rotated_at`."
    )
    rotated_at = models.DateTimeField(null=True, blank=True)
    events = ArrayField(
        models.TextField(), blank=True, help_text="Event type names. Empty means all types, including future ones."
    )
    service = models.ForeignKey(
        Service,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        help_text="If set, only events about this service are delivered.",
    )
    note = models.CharField(max_length=200, blank=True, help_text="A description of the receiver.")
    is_active = models.BooleanField(
        "active", default=True, help_text="Deactivating cancels pending deliveries and stops queueing new ones."
    )
    portal_url = models.TextField(help_text="The base URL of links if FIGURE_PORTAL_PUBLIC_URL is not set.")
    listening_since = InsertTimeField(editable=False, help_text="Events before this time are not delivered.")
    failures = models.PositiveIntegerField(default=0, help_text="The number of consecutive failed attempts.")
    failure = models.TextField(blank=True, help_text="The error message of the last attempt, if it failed.")

    objects = SubscriptionQuerySet.as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"subscription {self.pk}"

    @property
    def deliveries_url(self) -> str:
        return reverse("deliveries", args=[self.pk])

    @property
    def scope(self) -> str:
        """The subscribed event types and service, as text."""
        return (", ".join(self.events) or "all events") + (f" of {self.service}" if self.service else "")

    @property
    def state(self) -> str:
        """One of "paused" (`is_active` is false), "failing" or "active"."""
        if not self.is_active:
            return "paused"
        return "failing" if self.failures >= FAILURE_COUNT_THRESHOLD else "active"


class DeliveryState(models.TextChoices):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Delivery(models.Model):
    """One event queued for one subscription. Its id is the `webhook-id` of every attempt."""

    id = TimeOrderedIdField(primary_key=True, editable=False)
    subscription = models.ForeignKey(Subscription, models.PROTECT, related_name="deliveries")
    type = models.TextField()
    subject = models.TextField(blank=True, help_text="The deduplication key within the event type.")
    at = models.DateTimeField(help_text="When the event happened.")
    data = models.JSONField()
    sentence = models.TextField()
    link = models.TextField()
    state = models.TextField(choices=DeliveryState, default=DeliveryState.PENDING)
    queued_at = models.DateTimeField(help_text="When it was last queued. Retries continue for a day from this time.")
    due_at = models.DateTimeField(help_text="The time of the next attempt or, during an attempt, the lease's expiry.")
    attempts = models.PositiveIntegerField(default=0)
    attempted_at = models.DateTimeField(null=True)
    failure = models.TextField(blank=True)

    class Meta:
        verbose_name_plural = "deliveries"
        indexes = [
            models.Index(fields=["due_at"], name="deliveries_due", condition=Q(state="pending")),
            models.Index(fields=["type", "at"], name="deliveries_by_type"),
        ]

    def __str__(self) -> str:
        return f"msg_{self.id.hex}"
