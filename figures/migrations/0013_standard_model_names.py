"""Renames models. Their tables keep their names, which SQL functions and triggers use."""

from django.db import migrations

RENAMES = [
    migrations.AlterModelTable("Allowance", "figures_allowance"),
    migrations.RenameModel("Allowance", "RateLimitWindow"),
    migrations.AlterModelTable("Wording", "figures_wording"),
    migrations.RenameModel("Wording", "RejectionSignature"),
    migrations.AlterModelTable("Unranked", "figures_unranked"),
    migrations.RenameModel("Unranked", "IndexQueueItem"),
    migrations.AlterModelTable("Segment", "figures_segment"),
    migrations.RenameModel("Segment", "LogSegment"),
]


class Migration(migrations.Migration):
    dependencies = [("figures", "0012_values_set_on_insert")]

    operations = [migrations.SeparateDatabaseAndState(state_operations=RENAMES)]
