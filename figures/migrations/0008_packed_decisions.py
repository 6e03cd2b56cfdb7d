from django.db import migrations, models

# No plan needs statistics of these columns. They are slow to gather, and would keep samples of what may be erased.
# Setting a column to the type that it has drops those gathered so far, and rewrites nothing.
COLUMNS = """
    ALTER TABLE figures_submission
        ALTER reference TYPE text COLLATE "C", ALTER payload TYPE bytea, ALTER decision TYPE text;
    ALTER TABLE figures_submission
        ALTER reference SET STATISTICS 0, ALTER payload SET STATISTICS 0, ALTER decision SET STATISTICS 0,
        ALTER packed_decision SET STATISTICS 0, ALTER packed_decision SET STORAGE EXTERNAL
"""


class Migration(migrations.Migration):
    dependencies = [("figures", "0007_standing"), ("registry", "0004_scheduling_and_comments")]

    operations = [
        migrations.AlterField(
            "Submission",
            "decision",
            models.TextField(null=True, help_text="The JSON as it was answered, in a row of format 1."),
        ),
        migrations.AddField(
            "Submission",
            "packed_decision",
            models.BinaryField(null=True, help_text="A block of decisions: see `packing`."),
        ),
        migrations.RunSQL(COLUMNS),
    ]
