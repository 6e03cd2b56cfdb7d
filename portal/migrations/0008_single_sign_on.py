import django.contrib.postgres.fields
import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import portal.clock
from portal.db.sql import load_sql


class Migration(migrations.Migration):
    dependencies = [
        ("portal", "0007_service_owner"),
    ]

    operations = [
        migrations.AddField(
            model_name="key",
            name="last_used_at",
            field=models.DateTimeField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="person",
            name="keys_expire_at",
            field=models.DateTimeField(editable=False, null=True),
        ),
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
                blank=True,
                size=None,
            ),
        ),
        migrations.CreateModel(
            name="Identity",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("issuer", models.TextField()),
                ("subject", models.TextField()),
                ("name", models.TextField()),
                ("email", models.TextField()),
                (
                    "roles",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.TextField(), size=None, verbose_name="roles from its groups"
                    ),
                ),
                ("created_at", models.DateTimeField(default=portal.clock.now, editable=False)),
                (
                    "person",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="identities",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "sign-on",
                "constraints": [
                    models.UniqueConstraint(fields=("issuer", "subject"), name="one_identity_for_a_subject")
                ],
            },
        ),
        migrations.RunSQL([load_sql("portal", "key_state.v2")]),
    ]
