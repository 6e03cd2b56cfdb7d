from django.db import migrations, models

from portal.db.sql import load_sql


class Migration(migrations.Migration):
    dependencies = [("portal", "0003_live_key")]

    operations = [
        migrations.RunSQL([load_sql("portal", "key_state.v1")]),
        migrations.CreateModel(
            name="KeyState",
            fields=[("state", models.TextField())],
            options={"db_table": "portal_key_state", "managed": False},
        ),
        migrations.AlterField(model_name="auditevent", name="action", field=models.TextField()),
    ]
