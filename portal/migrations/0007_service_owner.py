from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("portal", "0006_reader_role")]

    operations = [
        migrations.AddField(
            model_name="service",
            name="owner",
            field=models.CharField(blank=True, help_text="The team or person to ask about it.", max_length=200),
        ),
    ]
