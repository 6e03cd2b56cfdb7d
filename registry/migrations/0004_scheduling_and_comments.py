import django.contrib.postgres.fields
import django.db.models.deletion
from django.db import migrations, models

from portal.db import triggers

WAS_FROZEN = triggers.build_update_guard_trigger("registry_change", "closed", "OLD.state <> 'open'")


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0003_first_revision"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="review",
            name="one_review_a_version",
        ),
        migrations.AddField(
            model_name="change",
            name="approvers",
            field=django.contrib.postgres.fields.ArrayField(
                base_field=models.TextField(),
                db_default=[],
                default=list,
                help_text="Whose approvals carried it.",
                size=None,
            ),
        ),
        migrations.AddField(
            model_name="change",
            name="effective_at",
            field=models.DateTimeField(help_text="Approved before this time, it waits for it.", null=True),
        ),
        migrations.AddField(
            model_name="change",
            name="revises",
            field=models.OneToOneField(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="revised_as", to="registry.change"
            ),
        ),
        migrations.AddField(
            model_name="review",
            name="impact",
            field=models.JSONField(help_text="Of an approval: the impact as it was then.", null=True),
        ),
        migrations.AlterField(
            model_name="change",
            name="state",
            field=models.CharField(
                choices=[
                    ("open", "Open"),
                    ("scheduled", "Scheduled"),
                    ("published", "Published"),
                    ("declined", "Declined"),
                    ("withdrawn", "Withdrawn"),
                ],
                db_index=True,
                default="open",
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="review",
            name="decision",
            field=models.CharField(
                choices=[
                    ("approved", "Approved"),
                    ("declined", "Declined"),
                    ("withdrawn", "Withdrawn"),
                    ("commented", "Commented"),
                ],
                max_length=20,
            ),
        ),
        migrations.AddConstraint(
            model_name="change",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("state", "scheduled"), _negated=True), ("effective_at__isnull", False), _connector="OR"
                ),
                name="a_scheduled_change_has_a_time",
            ),
        ),
        migrations.RunSQL("DROP TRIGGER keep_closed ON registry_change", WAS_FROZEN.sql),
        triggers.build_update_guard_trigger(
            "registry_change", "closed", "OLD.state <> 'open' AND OLD.state <> 'scheduled'"
        ),
    ]
