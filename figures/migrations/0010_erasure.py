from django.conf import settings
from django.db import migrations, models

import portal.clock
import portal.ids
from portal.db import triggers
from portal.db.sql import load_sql

SEALED_AS = "The digests of the rows that it changed or removed, by id and then by seal."


class Migration(migrations.Migration):
    dependencies = [("figures", "0009_the_tree")]

    operations = [
        migrations.CreateModel(
            name="Erasure",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                ("at", models.DateTimeField(default=portal.clock.now)),
                ("service", models.ForeignKey("portal.Service", models.PROTECT, related_name="+")),
                ("submission_id", models.UUIDField(unique=True)),
                ("index", models.BigIntegerField(help_text="The submission's, in the log.", unique=True)),
                ("requested_by", models.TextField()),
                ("by", models.TextField()),
                ("reason", models.TextField()),
                ("outline", models.TextField(help_text="The JSON that now stands in the decision's place.")),
                ("group_id", models.UUIDField(help_text="The group that the submission moved to.")),
                ("claim", models.UUIDField(help_text="As in its `Standing`, since the reference is gone.", null=True)),
                ("sealed_as", models.JSONField(help_text=SEALED_AS)),
                (
                    "block_digest",
                    models.BinaryField(help_text="Of the one rewrite of a block that it allows.", null=True),
                ),
                ("digest", models.TextField(help_text="Keyed, so that the database alone can't excuse a removal.")),
            ],
            options={"abstract": False},
        ),
        migrations.CreateModel(
            name="ErasureRequest",
            fields=[
                (
                    "submission",
                    models.OneToOneField(
                        "figures.Submission",
                        models.DO_NOTHING,
                        db_constraint=False,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                    ),
                ),
                ("at", models.DateTimeField()),
                ("by", models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")),
                ("reason", models.TextField()),
            ],
        ),
        migrations.AlterField(
            "Submission",
            "decision",
            models.TextField(
                null=True, help_text="The JSON as it was answered, in a row of format 1. Once erased, its outline."
            ),
        ),
        triggers.build_append_only_trigger("figures_erasure"),
        triggers.build_seal_queue_trigger("figures_erasure"),
        migrations.RunSQL([load_sql("figures", "erasure.v1")]),
    ]
