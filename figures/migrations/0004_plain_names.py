"""Models and fields get new names. Their tables and columns keep theirs, which seals record."""

from django.db import migrations, models


def group_field() -> models.ForeignKey:
    return models.ForeignKey(
        "figures.SubmissionGroup",
        models.DO_NOTHING,
        db_column="profile_id",
        db_constraint=False,
        db_index=False,
        related_name="+",
    )


RENAMES = [
    migrations.AlterModelTable("Profile", "figures_profile"),
    migrations.AlterModelTable("Attempt", "figures_attempt"),
    migrations.AlterModelTable("Tally", "figures_tally"),
    migrations.RenameModel("Profile", "SubmissionGroup"),
    migrations.RenameModel("Attempt", "IdempotencyRecord"),
    migrations.RenameModel("Tally", "LiveRollup"),
    migrations.RenameField("SubmissionGroup", "claim", "facts"),
    migrations.AlterField(
        "SubmissionGroup",
        "facts",
        models.JSONField(
            db_column="claim", null=True, help_text="Null if the shape was wrong, which no registry mends."
        ),
    ),
    migrations.RemoveIndex("Submission", "submission_by_profile"),
    migrations.RenameField("Submission", "profile", "group"),
    migrations.AlterField("Submission", "group", group_field()),
    migrations.AddIndex("Submission", models.Index(fields=["group", "id"], name="submission_by_profile")),
    migrations.RemoveIndex("Rollup", "rollup_by_profile"),
    migrations.RenameField("Rollup", "profile", "group"),
    migrations.AlterField("Rollup", "group", group_field()),
    migrations.AddIndex(
        "Rollup",
        models.Index(fields=["group", "start"], name="rollup_by_profile", condition=models.Q(grain="profile_day")),
    ),
    migrations.AlterField(
        "Rollup",
        "grain",
        models.TextField(
            choices=[("profile", "Group"), ("profile_day", "Group Day"), ("day", "Day"), ("hour", "Hour")],
            db_collation="C",
        ),
    ),
    migrations.AlterField(
        "Rollup", "key", models.UUIDField(help_text="The group's id, or a digest of what its groups share.")
    ),
]


class Migration(migrations.Migration):
    dependencies = [("figures", "0003_record"), ("portal", "0004_key_state_and_open_actions")]

    operations = [
        migrations.SeparateDatabaseAndState(state_operations=RENAMES),
    ]
