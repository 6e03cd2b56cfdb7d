import django.contrib.postgres.fields
import django.db.models.constraints
import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import portal.clock
import portal.ids


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Revision",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                ("number", models.PositiveIntegerField(unique=True)),
                ("document", models.JSONField()),
                (
                    "touched",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(),
                        help_text="The addresses of the entries that it added or changed.",
                        size=None,
                    ),
                ),
                ("published_at", models.DateTimeField(default=portal.clock.now)),
                ("author", models.TextField()),
                ("approvers", django.contrib.postgres.fields.ArrayField(base_field=models.TextField(), size=None)),
                ("reason", models.TextField()),
                ("unreviewed", models.BooleanField(default=False)),
            ],
            options={
                "ordering": ["-number"],
                "get_latest_by": "number",
            },
        ),
        migrations.CreateModel(
            name="Change",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("reason", models.TextField(max_length=2000)),
                ("proposal", models.JSONField(help_text="Only the fields in which it differs from its base.")),
                ("version", models.PositiveIntegerField(default=1)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("published", "Published"),
                            ("declined", "Declined"),
                            ("withdrawn", "Withdrawn"),
                        ],
                        db_index=True,
                        default="open",
                        max_length=20,
                    ),
                ),
                ("created_at", models.DateTimeField(default=portal.clock.now)),
                (
                    "author",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="changes", to=settings.AUTH_USER_MODEL
                    ),
                ),
                (
                    "base",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.revision",
                        to_field="number",
                    ),
                ),
                (
                    "published_revision",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="change",
                        to="registry.revision",
                        to_field="number",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
            },
        ),
        migrations.CreateModel(
            name="Method",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="What senders write: a-z, 0-9, - _ and . It never changes.",
                        max_length=80,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, help_text="What it means, for those who read a figure.", max_length=2000
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("active", "Active"), ("deprecated", "Deprecated"), ("retired", "Retired")],
                        default="active",
                        help_text="A figure that names a deprecated entry gets a note. One that names a retired entry is rejected.",
                        max_length=20,
                    ),
                ),
                (
                    "answers",
                    models.CharField(
                        choices=[("dollars", "Dollars"), ("safety", "Safety")],
                        help_text="How many dollars, or whether a change is safe. It never changes once published.",
                        max_length=20,
                    ),
                ),
                (
                    "proven_capable",
                    models.BooleanField(
                        default=False,
                        help_text="Its figures may say PROVEN. Never for a safety method.",
                        verbose_name="proven-capable",
                    ),
                ),
                (
                    "simulation",
                    models.BooleanField(
                        default=False, help_text="It models something, so its figures must carry at least one label."
                    ),
                ),
                (
                    "labels",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.CharField(max_length=80),
                        blank=True,
                        help_text="A sender may add labels, but can't drop these.",
                        size=None,
                        verbose_name="mandatory labels",
                    ),
                ),
                (
                    "replaced_by",
                    models.ForeignKey(
                        blank=True,
                        help_text="What to send instead. The note or error quotes it.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.method",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Descriptor",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="What senders write: a-z, 0-9, - _ and . It never changes.",
                        max_length=80,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, help_text="What it means, for those who read a figure.", max_length=2000
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("active", "Active"), ("deprecated", "Deprecated"), ("retired", "Retired")],
                        default="active",
                        help_text="A figure that names a deprecated entry gets a note. One that names a retired entry is rejected.",
                        max_length=20,
                    ),
                ),
                (
                    "guards",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.CharField(max_length=80),
                        blank=True,
                        help_text="A figure with this descriptor must carry a result for each of these.",
                        size=None,
                    ),
                ),
                (
                    "replaced_by",
                    models.ForeignKey(
                        blank=True,
                        help_text="What to send instead. The note or error quotes it.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.descriptor",
                    ),
                ),
                (
                    "method",
                    models.ForeignKey(
                        help_text="What licenses its quality. It is not compared with a figure's method.",
                        on_delete=django.db.models.deletion.PROTECT,
                        to="registry.method",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Review",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                ("version", models.PositiveIntegerField()),
                ("reviewer", models.TextField()),
                (
                    "decision",
                    models.CharField(
                        choices=[("approved", "Approved"), ("declined", "Declined"), ("withdrawn", "Withdrawn")],
                        max_length=20,
                    ),
                ),
                ("comment", models.TextField(blank=True)),
                ("at", models.DateTimeField(default=portal.clock.now)),
                (
                    "change",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="reviews", to="registry.change"
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="Baseline",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="What senders write: a-z, 0-9, - _ and . It never changes.",
                        max_length=80,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, help_text="What it means, for those who read a figure.", max_length=2000
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("active", "Active"), ("deprecated", "Deprecated"), ("retired", "Retired")],
                        default="active",
                        help_text="A figure that names a deprecated entry gets a note. One that names a retired entry is rejected.",
                        max_length=20,
                    ),
                ),
                (
                    "sentence",
                    models.CharField(
                        help_text="Stands beside the dollar. Senders must match it exactly.", max_length=500
                    ),
                ),
                (
                    "former_sentences",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.CharField(max_length=500),
                        blank=True,
                        help_text="Still accepted, with a note.",
                        size=None,
                    ),
                ),
                (
                    "savings",
                    models.BooleanField(default=True, help_text="Its dollars are savings, not forecasts of spend."),
                ),
                (
                    "replaced_by",
                    models.ForeignKey(
                        blank=True,
                        help_text="What to send instead. The note or error quotes it.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.baseline",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "abstract": False,
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("id__regex", "^[a-z0-9_.-]{1,80}$")), name="baseline_id_is_plain"
                    ),
                    models.CheckConstraint(
                        condition=models.Q(("state__in", ["active", "deprecated", "retired"])),
                        name="baseline_state_is_known",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(("sentence__regex", "\\S")), name="sentence_is_not_blank"
                    ),
                    models.UniqueConstraint(
                        deferrable=django.db.models.constraints.Deferrable["DEFERRED"],
                        fields=("sentence",),
                        name="sentence_is_not_shared",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Guard",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="What senders write: a-z, 0-9, - _ and . It never changes.",
                        max_length=80,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, help_text="What it means, for those who read a figure.", max_length=2000
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("active", "Active"), ("deprecated", "Deprecated"), ("retired", "Retired")],
                        default="active",
                        help_text="A figure that names a deprecated entry gets a note. One that names a retired entry is rejected.",
                        max_length=20,
                    ),
                ),
                (
                    "replaced_by",
                    models.ForeignKey(
                        blank=True,
                        help_text="What to send instead. The note or error quotes it.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.guard",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "abstract": False,
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("id__regex", "^[a-z0-9_.-]{1,80}$")), name="guard_id_is_plain"
                    ),
                    models.CheckConstraint(
                        condition=models.Q(("state__in", ["active", "deprecated", "retired"])),
                        name="guard_state_is_known",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Label",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="What senders write: a-z, 0-9, - _ and . It never changes.",
                        max_length=80,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, help_text="What it means, for those who read a figure.", max_length=2000
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("active", "Active"), ("deprecated", "Deprecated"), ("retired", "Retired")],
                        default="active",
                        help_text="A figure that names a deprecated entry gets a note. One that names a retired entry is rejected.",
                        max_length=20,
                    ),
                ),
                (
                    "replaced_by",
                    models.ForeignKey(
                        blank=True,
                        help_text="What to send instead. The note or error quotes it.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.label",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "abstract": False,
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("id__regex", "^[a-z0-9_.-]{1,80}$")), name="label_id_is_plain"
                    ),
                    models.CheckConstraint(
                        condition=models.Q(("state__in", ["active", "deprecated", "retired"])),
                        name="label_state_is_known",
                    ),
                ],
            },
        ),
        migrations.AddConstraint(
            model_name="method",
            constraint=models.CheckConstraint(
                condition=models.Q(("id__regex", "^[a-z0-9_.-]{1,80}$")), name="method_id_is_plain"
            ),
        ),
        migrations.AddConstraint(
            model_name="method",
            constraint=models.CheckConstraint(
                condition=models.Q(("state__in", ["active", "deprecated", "retired"])), name="method_state_is_known"
            ),
        ),
        migrations.AddConstraint(
            model_name="method",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("answers", "dollars"), models.Q(("answers", "safety"), ("proven_capable", False)), _connector="OR"
                ),
                name="safety_method_is_not_proven_capable",
            ),
        ),
        migrations.AddConstraint(
            model_name="method",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("labels__len__gt", 0), ("simulation", True)),
                    models.Q(("labels__len", 0), ("simulation", False)),
                    _connector="OR",
                ),
                name="only_a_simulation_has_labels",
            ),
        ),
        migrations.AddConstraint(
            model_name="descriptor",
            constraint=models.CheckConstraint(
                condition=models.Q(("id__regex", "^[a-z0-9_.-]{1,80}$")), name="descriptor_id_is_plain"
            ),
        ),
        migrations.AddConstraint(
            model_name="descriptor",
            constraint=models.CheckConstraint(
                condition=models.Q(("state__in", ["active", "deprecated", "retired"])), name="descriptor_state_is_known"
            ),
        ),
        migrations.AddConstraint(
            model_name="review",
            constraint=models.UniqueConstraint(
                fields=("change", "version", "reviewer", "decision"), name="one_review_a_version"
            ),
        ),
        migrations.AddConstraint(
            model_name="change",
            constraint=models.CheckConstraint(
                condition=models.Q(("state", "published"), ("published_revision__isnull", True), _connector="XOR"),
                name="only_a_published_change_has_a_revision",
            ),
        ),
    ]
