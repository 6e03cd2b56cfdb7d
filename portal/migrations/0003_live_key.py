from django.db import migrations

# A view, so that authentication and intake's insert agree on what a live key is.
LIVE_KEY = """
    CREATE VIEW portal_live_key AS
    SELECT key.id, key.digest, key.service_id, key.person_id, service.figures_per_minute,
           coalesce(service.name, person.username) AS name, coalesce(person.roles, '{service}') AS roles
    FROM portal_key key
    LEFT JOIN portal_service service ON service.id = key.service_id
    LEFT JOIN portal_person person ON person.id = key.person_id
    WHERE key.revoked_at IS NULL
      AND (key.expires_at IS NULL OR key.expires_at > statement_timestamp())
      AND coalesce(service.is_active, person.is_active)
"""


class Migration(migrations.Migration):
    dependencies = [("portal", "0002_triggers")]

    operations = [migrations.RunSQL(LIVE_KEY, "DROP VIEW portal_live_key")]
