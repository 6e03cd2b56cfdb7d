from django.db import migrations

from portal.db import triggers

FUNCTIONS = """
    CREATE FUNCTION portal_refuse() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        RAISE EXCEPTION '% on % is refused: history is kept as it is', TG_OP, TG_TABLE_NAME
            USING ERRCODE = 'restrict_violation';
    END $$;

    CREATE FUNCTION portal_queue_for_sealing() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO portal_unsealed ("table", ids, queued_at)
        SELECT TG_TABLE_NAME, array_agg(id), statement_timestamp() FROM added HAVING count(*) > 0;
        RETURN NULL;
    END $$;

    -- Ids don't compress, and the queue's dead rows must not outnumber its live ones for long.
    ALTER TABLE portal_unsealed ALTER ids SET STORAGE EXTERNAL,
        SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);
"""


class Migration(migrations.Migration):
    dependencies = [("portal", "0001_initial")]

    operations = [
        migrations.RunSQL([FUNCTIONS], "DROP FUNCTION portal_refuse, portal_queue_for_sealing"),
        triggers.build_no_delete_trigger("portal_person"),
        triggers.build_no_delete_trigger("portal_service"),
        triggers.build_no_delete_trigger("portal_key"),
        triggers.build_immutable_column_trigger("portal_person", "username"),
        triggers.build_immutable_column_trigger("portal_service", "name"),
        triggers.build_append_only_trigger("portal_auditevent"),
        triggers.build_seal_queue_trigger("portal_auditevent"),
    ]
