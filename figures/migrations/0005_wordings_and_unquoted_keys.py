from django.db import migrations, models

from portal.db.sql import load_sql


class Migration(migrations.Migration):
    dependencies = [("figures", "0004_plain_names")]

    operations = [
        migrations.CreateModel(
            name="Wording",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "service", "digest", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "service",
                    models.ForeignKey(
                        "portal.Service", models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
                    ),
                ),
                ("digest", models.BinaryField()),
                ("day", models.DateField(help_text="When it was first sent.")),
            ],
        ),
        migrations.RunSQL([load_sql("figures", "unquote_keys.v1")]),
    ]
