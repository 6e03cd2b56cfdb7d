import django.contrib.postgres.fields
import django.db.models.deletion
from django.db import migrations, models

import portal.clock
import portal.ids


class Migration(migrations.Migration):
    dependencies = [
        ("portal", "0008_single_sign_on"),
    ]

    operations = [
        migrations.CreateModel(
            name="Subscription",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "channel",
                    models.TextField(
                        choices=[("webhook", "Webhook"), ("mail", "Mail"), ("slack", "Slack"), ("teams", "Teams")]
                    ),
                ),
                ("receiver", models.TextField(help_text="As much of its URL as can be shown.")),
                ("encrypted_url", models.TextField()),
                ("encrypted_secret", models.TextField()),
                (
                    "encrypted_old_secret",
                    models.TextField(blank=True, help_text="It signs too, for a day after `rotated_at`."),
                ),
                ("rotated_at", models.DateTimeField(blank=True, null=True)),
                (
                    "events",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(),
                        blank=True,
                        help_text="None means all, and any that are added later.",
                        size=None,
                    ),
                ),
                ("note", models.CharField(blank=True, help_text="Who or what receives it.", max_length=200)),
                (
                    "is_active",
                    models.BooleanField(
                        default=True,
                        help_text="Unticking drops what waits to be sent, and queues nothing more.",
                        verbose_name="active",
                    ),
                ),
                (
                    "portal_url",
                    models.TextField(
                        help_text="Where its maker found the portal. Links use it if there is no public URL."
                    ),
                ),
                (
                    "listening_since",
                    models.DateTimeField(default=portal.clock.now, help_text="It hears of nothing earlier."),
                ),
                ("failures", models.PositiveIntegerField(default=0, help_text="Attempts in a row.")),
                ("failure", models.TextField(blank=True, help_text="Why the last one failed.")),
                (
                    "service",
                    models.ForeignKey(
                        blank=True,
                        help_text="With one, it hears only what concerns that service.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="portal.service",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.UUIDField(default=portal.ids.generate_id, primary_key=True, serialize=False)),
                ("type", models.TextField()),
                (
                    "subject",
                    models.TextField(
                        blank=True, help_text="What tells apart the events of a type that are spaced out."
                    ),
                ),
                ("at", models.DateTimeField(help_text="When the event happened.")),
                ("data", models.JSONField()),
                ("sentence", models.TextField()),
                ("link", models.TextField()),
                (
                    "state",
                    models.TextField(
                        choices=[("pending", "Pending"), ("delivered", "Delivered"), ("failed", "Failed")],
                        default="pending",
                    ),
                ),
                ("queued_at", models.DateTimeField(help_text="Or queued again. Retries go on for a day from then.")),
                (
                    "due_at",
                    models.DateTimeField(
                        help_text="Of the next attempt. During one, its node keeps this in the future."
                    ),
                ),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("attempted_at", models.DateTimeField(null=True)),
                ("failure", models.TextField(blank=True)),
                (
                    "subscription",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="deliveries", to="portal.subscription"
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "deliveries",
                "indexes": [
                    models.Index(condition=models.Q(("state", "pending")), fields=["due_at"], name="deliveries_due"),
                    models.Index(fields=["type", "at"], name="deliveries_by_type"),
                ],
            },
        ),
    ]
