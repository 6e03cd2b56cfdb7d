"""Renames models. Their tables keep their names, which SQL functions and triggers use."""

from django.db import migrations

RENAMES = [
    migrations.AlterModelTable("SentForm", "portal_sentform"),
    migrations.RenameModel("SentForm", "SubmittedForm"),
    migrations.AlterModelTable("WaitingSecret", "portal_waitingsecret"),
    migrations.RenameModel("WaitingSecret", "PendingSecret"),
    migrations.AlterModelTable("Unsealed", "portal_unsealed"),
    migrations.RenameModel("Unsealed", "SealQueueItem"),
]


class Migration(migrations.Migration):
    dependencies = [("portal", "0011_session_backend_path")]

    operations = [migrations.SeparateDatabaseAndState(state_operations=RENAMES)]
