from django.db import migrations

from portal.db.sql import load_sql


class Migration(migrations.Migration):
    dependencies = [("figures", "0010_erasure")]

    operations = [migrations.RunSQL([load_sql("figures", "record.v2")])]
