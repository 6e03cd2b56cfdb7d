"""Background work adds the history to the tree, so nothing here reads it."""

from uuid import UUID

from django.db import migrations, models

from portal.db import triggers

LEVEL = "A hash on this level covers 256 of the one below. Leaves are on 0."
FIRST_ID = "The least of its rows' ids. Those of two segments can overlap."


class Migration(migrations.Migration):
    dependencies = [("figures", "0008_packed_decisions")]

    operations = [
        migrations.AddField(
            "Segment", "first_id", models.UUIDField(default=UUID(int=0), help_text=FIRST_ID), preserve_default=False
        ),
        migrations.AddField(
            "Segment", "last_id", models.UUIDField(default=UUID(int=2**128 - 1), db_index=True), preserve_default=False
        ),
        migrations.CreateModel(
            name="TileRun",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "level", "start", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("level", models.SmallIntegerField(help_text=LEVEL)),
                ("start", models.BigIntegerField()),
                ("hashes", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="TreeHead",
            fields=[
                ("size", models.BigIntegerField(primary_key=True, serialize=False)),
                ("root", models.BinaryField()),
                ("digest", models.TextField(help_text="Keyed, like a seal's.")),
            ],
        ),
        migrations.RunSQL("ALTER TABLE figures_tilerun ALTER hashes SET STORAGE EXTERNAL"),  # They don't compress.
        triggers.build_append_only_trigger("figures_tilerun"),
        triggers.build_append_only_trigger("figures_treehead"),
    ]
