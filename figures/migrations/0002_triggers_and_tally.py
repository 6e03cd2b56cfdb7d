from django.db import migrations

from portal.db import triggers

# OFFSET 0 keeps each lookup on the index, whatever the planner believes of the queue's size.
TALLY = """
    CREATE VIEW figures_tally AS
    SELECT grain, start, key, profile_id, count, first_at, last_at FROM figures_rollup
    UNION ALL
    SELECT grain, coalesce(date_bin(length, received_at, 'epoch'), 'epoch'), profile_id, profile_id,
           1::bigint, received_at, received_at
    FROM (
        VALUES ('profile' COLLATE "C", NULL::interval), ('profile_day', '24 hours'), ('day', '24 hours'), ('hour', '1 hour')
    ) AS grains (grain, length),
         portal_unsealed, unnest(ids) AS queued (id),
         LATERAL (SELECT received_at, profile_id FROM figures_submission WHERE id = queued.id OFFSET 0) found
    WHERE "table" = 'figures_submission'
"""


class Migration(migrations.Migration):
    dependencies = [("portal", "0002_triggers"), ("figures", "0001_initial")]

    operations = [
        triggers.build_append_only_trigger("figures_submission"),
        triggers.build_append_only_trigger("figures_profile"),
        triggers.build_append_only_trigger("figures_attempt"),
        triggers.build_append_only_trigger("figures_seal"),
        triggers.build_seal_queue_trigger("figures_submission"),
        triggers.build_seal_queue_trigger("figures_profile"),
        migrations.RunSQL(TALLY, "DROP VIEW figures_tally"),
        # Compressing a row that fits its page would cost intake more time than it saves room.
        migrations.RunSQL("ALTER TABLE figures_submission SET (toast_tuple_target = 8160)", migrations.RunSQL.noop),
        migrations.RunSQL("ALTER TABLE figures_seal ALTER row_ids SET STORAGE EXTERNAL", migrations.RunSQL.noop),
    ]
