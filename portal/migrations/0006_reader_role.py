import django.contrib.postgres.fields
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("portal", "0005_sent_forms_and_waiting_secrets"),
    ]

    operations = [
        migrations.AlterField(
            model_name="person",
            name="roles",
            field=django.contrib.postgres.fields.ArrayField(
                base_field=models.CharField(
                    choices=[
                        ("maintainer", "Maintainer"),
                        ("auditor", "Auditor"),
                        ("admin", "Admin"),
                        ("reader", "Reader"),
                    ],
                    max_length=20,
                ),
                size=None,
            ),
        ),
    ]
