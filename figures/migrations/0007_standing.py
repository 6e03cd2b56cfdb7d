"""The rollups gain a status, so they start empty. Background work fills them again as it ranks the history."""

from typing import Any

from django.contrib.postgres.fields import ArrayField
from django.db import migrations, models

from portal.db.sql import load_sql

UNCHECKED: dict[str, Any] = {"db_constraint": False, "db_index": False, "related_name": "+"}
GRAINS = [("profile", "Group"), ("profile_day", "Group Day"), ("day", "Day"), ("hour", "Hour")]
STATUSES = [
    ("current", "Current"),
    ("superseded", "Superseded"),
    ("rejected_again", "Rejected Again"),
    ("retracted_by_person", "Retracted By Person"),
    ("retracted_by_sender", "Retracted By Sender"),
]


def key(*names: str) -> models.CompositePrimaryKey:
    return models.CompositePrimaryKey(*names, blank=True, editable=False, primary_key=True, serialize=False)


def view(name: str, table: str) -> migrations.CreateModel:
    fields: Any = [("id", models.UUIDField(primary_key=True, serialize=False))]
    return migrations.CreateModel(name, fields, options={"db_table": table, "managed": False})


class Migration(migrations.Migration):
    dependencies = [("figures", "0006_retractions_and_the_log")]

    operations = [
        migrations.RunSQL("DROP VIEW figures_tally"),
        migrations.DeleteModel("LiveRollup"),
        migrations.DeleteModel("Rollup"),
        migrations.CreateModel(
            name="Rollup",
            fields=[
                ("pk", key("grain", "start", "key", "status")),
                ("grain", models.TextField(choices=GRAINS, db_collation="C")),
                ("start", models.DateTimeField()),
                ("key", models.UUIDField(help_text="The group's id, or a digest of what its groups share.")),
                ("status", models.TextField(choices=STATUSES, db_collation="C")),
                (
                    "group",
                    models.ForeignKey(
                        "figures.SubmissionGroup", models.DO_NOTHING, db_column="profile_id", **UNCHECKED
                    ),
                ),
                ("count", models.BigIntegerField()),
                ("first_at", models.DateTimeField(help_text="Of all that it ever counted. So is `last_at`.")),
                ("last_at", models.DateTimeField()),
            ],
            options={
                "indexes": [
                    models.Index(
                        fields=["group", "start"], name="rollup_by_profile", condition=models.Q(grain="profile_day")
                    )
                ]
            },
        ),
        migrations.CreateModel(
            name="Claim",
            fields=[
                (
                    "digest",
                    models.UUIDField(help_text="Of its service and reference.", primary_key=True, serialize=False),
                ),
                ("latest", models.UUIDField()),
                (
                    "passed",
                    models.UUIDField(null=True, help_text="If the latest was rejected, the latest that was not."),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Standing",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("group", models.ForeignKey("figures.SubmissionGroup", models.DO_NOTHING, **UNCHECKED)),
                ("received_at", models.DateTimeField()),
                ("claim", models.UUIDField(null=True, help_text="The digest of its `Claim`.")),
                (
                    "cause",
                    models.UUIDField(help_text="The id of the attempt that superseded it, or of its retraction."),
                ),
                ("status", models.TextField(choices=STATUSES, db_collation="C")),
            ],
            options={"indexes": [models.Index(fields=["claim", "id"], name="standing_by_claim")]},
        ),
        migrations.CreateModel(
            name="PostingList",
            fields=[
                ("pk", key("group", "status", "last_id", "first_id")),
                ("group", models.ForeignKey("figures.SubmissionGroup", models.DO_NOTHING, **UNCHECKED)),
                ("first_id", models.UUIDField()),
                ("last_id", models.UUIDField()),
                ("status", models.TextField(choices=STATUSES, db_collation="C")),
                ("ids", ArrayField(models.UUIDField(), help_text="Newest first.")),
            ],
        ),
        view("ClaimAttempt", "figures_claimattempt"),
        view("Posting", "figures_posting"),
        migrations.CreateModel(
            name="Unranked",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("size", models.IntegerField()),
                ("first_ids", ArrayField(models.UUIDField(), null=True, help_text="Of each run of consecutive ids.")),
                ("last_ids", ArrayField(models.UUIDField(), null=True)),
                ("seal", models.BigIntegerField(null=True)),
            ],
        ),
        migrations.RemoveIndex("Submission", "submission_by_profile"),
        migrations.RemoveIndex("Submission", "submission_by_reference"),
        migrations.RunSQL([load_sql("figures", "posting_lists.v1"), load_sql("figures", "standing.v1")]),
    ]
