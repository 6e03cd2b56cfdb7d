"""A session stores the dotted path of its authentication backend, and that backend has moved."""

from typing import Any

from django.contrib.sessions.backends.db import SessionStore
from django.db import migrations

OLD_PATH = "portal.access.backends.PasswordlessBackend"
NEW_PATH = "portal.accounts.auth.PasswordlessBackend"


def update_backend_paths(apps: Any, schema_editor: Any) -> None:
    for session in apps.get_model("sessions", "Session").objects.all():
        data = SessionStore().decode(session.session_data)
        if data.get("_auth_user_backend") == OLD_PATH:
            session.session_data = SessionStore().encode(data | {"_auth_user_backend": NEW_PATH})
            session.save()


class Migration(migrations.Migration):
    dependencies = [("portal", "0010_values_set_on_insert"), ("sessions", "0001_initial")]

    operations = [migrations.RunPython(update_backend_paths, migrations.RunPython.noop)]
