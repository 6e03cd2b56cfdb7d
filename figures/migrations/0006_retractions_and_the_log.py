import django.contrib.postgres.fields
import django.db.models.deletion
from django.db import migrations, models

import portal.clock
import portal.ids
from portal.db import triggers


class Migration(migrations.Migration):
    dependencies = [
        ("figures", "0005_wordings_and_unquoted_keys"),
        ("portal", "0004_key_state_and_open_actions"),
    ]

    operations = [
        migrations.CreateModel(
            name="Segment",
            fields=[
                (
                    "seal",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="figures.seal",
                    ),
                ),
                ("start", models.BigIntegerField()),
                ("stop", models.BigIntegerField(help_text="The index after its last entry.", unique=True)),
            ],
        ),
        migrations.CreateModel(
            name="Retraction",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                ("at", models.DateTimeField(default=portal.clock.now)),
                ("submission_ids", django.contrib.postgres.fields.ArrayField(base_field=models.UUIDField(), size=None)),
                ("by", models.TextField()),
                ("by_sender", models.BooleanField(help_text="A person and a service can have one name.")),
                ("reason", models.TextField()),
                (
                    "service",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="portal.service"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        triggers.build_append_only_trigger("figures_segment"),
        triggers.build_append_only_trigger("figures_retraction"),
        triggers.build_seal_queue_trigger("figures_retraction"),
    ]
