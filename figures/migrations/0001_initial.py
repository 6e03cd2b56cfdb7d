import django.contrib.postgres.fields
import django.contrib.postgres.indexes
import django.db.models.deletion
from django.db import migrations, models

import portal.ids


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("portal", "0003_live_key"),
        ("registry", "0003_first_revision"),
    ]

    operations = [
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "grain", "start", "key", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "grain",
                    models.TextField(
                        choices=[
                            ("profile", "Profile"),
                            ("profile_day", "Profile Day"),
                            ("day", "Day"),
                            ("hour", "Hour"),
                        ],
                        db_collation="C",
                    ),
                ),
                ("start", models.DateTimeField()),
                ("key", models.UUIDField(help_text="The profile's id, or a digest of the broad kind.")),
                ("count", models.BigIntegerField()),
                ("first_at", models.DateTimeField()),
                ("last_at", models.DateTimeField()),
            ],
            options={
                "managed": False,
            },
        ),
        migrations.CreateModel(
            name="Allowance",
            fields=[
                (
                    "service",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="portal.service",
                    ),
                ),
                ("minute", models.BigIntegerField(default=0)),
                ("granted", models.BigIntegerField(default=0)),
                ("refused", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Seal",
            fields=[
                ("number", models.BigIntegerField(primary_key=True, serialize=False)),
                ("sealed_at", models.DateTimeField()),
                ("table", models.TextField()),
                (
                    "columns",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(),
                        help_text="Those that existed, so that a later one breaks nothing.",
                        size=None,
                    ),
                ),
                ("row_ids", django.contrib.postgres.fields.ArrayField(base_field=models.UUIDField(), size=None)),
                ("row_count", models.PositiveIntegerField()),
                ("rows_digest", models.TextField()),
                ("key_id", models.TextField(help_text="Tells one seal key from another, and gives neither away.")),
                ("digest", models.TextField(unique=True)),
            ],
            options={
                "ordering": ["-number"],
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "service", "key", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("key", models.TextField(db_collation="C")),
                ("fingerprint", models.BinaryField(help_text="A digest of the path and the body.")),
                ("first_id", models.UUIDField(help_text="Its submissions have `size` consecutive ids from this one.")),
                ("size", models.PositiveSmallIntegerField()),
                ("status", models.PositiveSmallIntegerField()),
                ("request_id", models.TextField()),
                (
                    "service",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="portal.service",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Profile",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                (
                    "outcome",
                    models.TextField(
                        choices=[("accepted", "accepted"), ("blocked", "blocked"), ("rejected", "rejected")]
                    ),
                ),
                ("verdict", models.TextField(blank=True)),
                ("method", models.TextField(blank=True)),
                ("baseline", models.TextField(blank=True)),
                (
                    "labels",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(), help_text="Those of the accepted figure.", size=None
                    ),
                ),
                ("shows_dollar", models.BooleanField()),
                ("codes", django.contrib.postgres.fields.ArrayField(base_field=models.TextField(), size=None)),
                (
                    "causes",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(),
                        help_text="Each error's code and field, with a space between.",
                        size=None,
                    ),
                ),
                (
                    "names",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(),
                        help_text="The addresses of the entries that it names.",
                        size=None,
                    ),
                ),
                (
                    "claim",
                    models.JSONField(help_text="Null if the shape was wrong, which no registry mends.", null=True),
                ),
                (
                    "revision",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="registry.revision",
                        to_field="number",
                    ),
                ),
                (
                    "service",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="portal.service"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Rollup",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "grain", "start", "key", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "grain",
                    models.TextField(
                        choices=[
                            ("profile", "Profile"),
                            ("profile_day", "Profile Day"),
                            ("day", "Day"),
                            ("hour", "Hour"),
                        ],
                        db_collation="C",
                    ),
                ),
                ("start", models.DateTimeField()),
                ("key", models.UUIDField(help_text="The profile's id, or a digest of the broad kind.")),
                ("count", models.BigIntegerField()),
                ("first_at", models.DateTimeField()),
                ("last_at", models.DateTimeField()),
                (
                    "profile",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="figures.profile",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Submission",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                ("received_at", models.DateTimeField()),
                ("reference", models.TextField(db_collation="C", null=True)),
                (
                    "payload",
                    models.BinaryField(help_text="The bytes as sent. Only an auditor's download gives them out."),
                ),
                ("decision", models.TextField(help_text="The JSON as it was answered.")),
                (
                    "profile",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="figures.profile",
                    ),
                ),
                (
                    "revision",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="registry.revision",
                        to_field="number",
                    ),
                ),
                (
                    "service",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="portal.service",
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="profile",
            index=django.contrib.postgres.indexes.GinIndex(fields=["names"], name="profile_by_name"),
        ),
        migrations.AddIndex(
            model_name="rollup",
            index=models.Index(
                condition=models.Q(("grain", "profile_day")), fields=["profile", "start"], name="rollup_by_profile"
            ),
        ),
        migrations.AddIndex(
            model_name="submission",
            index=models.Index(fields=["profile", "id"], name="submission_by_profile"),
        ),
        migrations.AddIndex(
            model_name="submission",
            index=models.Index(
                condition=models.Q(("reference__isnull", False)),
                fields=["reference", "id"],
                name="submission_by_reference",
            ),
        ),
    ]
