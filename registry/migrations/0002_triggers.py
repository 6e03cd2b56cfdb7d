from django.db import migrations

from portal.db import triggers

ENTRY_TABLES = [f"registry_{name}" for name in ("method", "baseline", "label", "guard", "descriptor")]


class Migration(migrations.Migration):
    dependencies = [("portal", "0002_triggers"), ("registry", "0001_initial")]

    operations = [
        *(triggers.build_no_delete_trigger(table) for table in ENTRY_TABLES),
        *(triggers.build_immutable_column_trigger(table, "id") for table in ENTRY_TABLES),
        triggers.build_immutable_column_trigger("registry_method", "answers"),
        triggers.build_no_delete_trigger("registry_change"),
        triggers.build_update_guard_trigger("registry_change", "closed", "OLD.state <> 'open'"),
        triggers.build_append_only_trigger("registry_revision"),
        triggers.build_append_only_trigger("registry_review"),
        triggers.build_seal_queue_trigger("registry_revision"),
        triggers.build_seal_queue_trigger("registry_review"),
    ]
