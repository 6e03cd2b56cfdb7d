-- Posting lists, and the rollups that count them.

-- The microsecond with which an id begins. See `portal.ids`.
CREATE FUNCTION figures_time(id uuid) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN 'epoch'::timestamptz
    + ('x' || left(id::text, 8) || substr(id::text, 10, 4))::bit(48)::bigint * interval '1 millisecond'
    + ('x' || substr(id::text, 16, 3))::bit(12)::int * interval '1 microsecond';

-- A list holds ids of one burst. So it lies within one hour, and a search knows how far past an id it can reach.
CREATE FUNCTION figures_burst(received_at timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN date_bin('5 seconds', received_at, 'epoch');

-- Some ids of one burst, in lists that are short enough to rewrite when one of them leaves.
CREATE FUNCTION figures_lists(unsorted uuid[]) RETURNS TABLE (first_id uuid, last_id uuid, ids uuid[])
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT ids[least(start + 63, cardinality(ids))], ids[start], ids[start : start + 63]
    FROM (SELECT ARRAY(SELECT unnest(unsorted) ORDER BY 1 DESC) AS ids OFFSET 0) sorted,
         generate_series(1, cardinality(ids), 64) start;
END;

-- The `most` newest ids from `low` up to `high`, of some runs. A run is the lists of one group and status.
--
-- Lists can overlap, but any list's last id is itself a match, unless `high` cuts that list. So `most` last ids
-- give a floor below which no list matters: first one from each run, and then more from the runs that are left.
CREATE FUNCTION figures_newest(group_ids uuid[], statuses text[], low uuid, high uuid, most integer) RETURNS uuid[]
LANGUAGE plpgsql STABLE
SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    milliseconds bigint := ('x' || left(replace(high::text, '-', ''), 12))::bit(48)::bigint;
    -- As far as a list that `high` cuts can go: the length of `figures_burst`.
    reach uuid := lpad(to_hex(least(milliseconds + 5000, (1::bigint << 48) - 1)), 12, '0') || repeat('f', 20);
BEGIN
    RETURN ARRAY(
        WITH run AS MATERIALIZED (
            SELECT *, (
                SELECT last_id FROM figures_postinglist
                WHERE (group_id, status) = (run.group_id, run.status)
                  AND last_id >= low AND last_id <= reach AND first_id < high
                ORDER BY last_id DESC LIMIT 1
            ) AS newest
            FROM unnest(group_ids, statuses) AS run (group_id, status)
        ), rough AS MATERIALIZED (
            SELECT coalesce(
                (SELECT newest FROM run WHERE newest < high ORDER BY 1 DESC OFFSET most - 1 LIMIT 1), low
            ) AS floor
        ), close AS MATERIALIZED (
            SELECT coalesce((
                SELECT last_id FROM run, LATERAL (
                    SELECT last_id FROM figures_postinglist
                    WHERE (group_id, status) = (run.group_id, run.status) AND last_id >= floor AND last_id < high
                    ORDER BY last_id DESC LIMIT most
                ) list
                WHERE newest >= floor ORDER BY 1 DESC OFFSET most - 1 LIMIT 1
            ), floor) AS floor
            FROM rough
        )
        SELECT id FROM close, run, LATERAL (
            SELECT unnest(ids) AS id FROM figures_postinglist
            WHERE (group_id, status) = (run.group_id, run.status)
              AND last_id >= floor AND last_id <= reach AND first_id < high AND newest >= floor
        ) posting
        WHERE id >= floor AND id < high ORDER BY id DESC LIMIT most
    );
END $$;

ALTER TABLE figures_postinglist ALTER ids SET STATISTICS 0;  -- They are slow to gather, and no plan needs them.

CREATE VIEW figures_posting AS SELECT id, group_id, status, first_id, last_id FROM figures_postinglist, unnest(ids) id;

-- The four rollup rows that count a group's submissions of one hour. See `Selection.fits_coarse_rollups`.
CREATE FUNCTION figures_grains(group_id uuid, hour timestamptz) RETURNS TABLE (grain text, start timestamptz, key uuid)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT grain, start, key
    FROM (
        SELECT (
            SELECT md5(ROW(service_id, revision_id, outcome, verdict, causes)::text)::uuid
            FROM figures_profile WHERE id = group_id
        ) AS shared OFFSET 0
    ) coarse,
    LATERAL (
        VALUES ('hour', hour, coalesce(shared, group_id)),
               ('day', date_bin('24 hours', hour, 'epoch'), coalesce(shared, group_id)),
               ('profile_day', date_bin('24 hours', hour, 'epoch'), group_id),
               ('profile', 'epoch', group_id)
    ) AS grains (grain, start, key);
END;

-- A list changes by a delete and an insert, so these two triggers see every change.
CREATE FUNCTION figures_count() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    INSERT INTO figures_rollup AS rollup (grain, start, key, status, profile_id, count, first_at, last_at)
    SELECT grain, start, key, status, (array_agg(group_id))[1],
           sum(count) * CASE TG_OP WHEN 'DELETE' THEN -1 ELSE 1 END, min(first_at), max(last_at)
    FROM (
        SELECT group_id, status, date_bin('1 hour', first_at, 'epoch') AS hour,
               sum(size) AS count, min(first_at) AS first_at, max(last_at) AS last_at
        FROM (
            SELECT group_id, status, cardinality(ids) AS size,
                   figures_time(first_id) AS first_at, figures_time(last_id) AS last_at
            FROM changed OFFSET 0
        ) lists
        GROUP BY 1, 2, 3
    ) hours, figures_grains(group_id, hour)
    GROUP BY 1, 2, 3, 4
    ON CONFLICT (grain, start, key, status) DO UPDATE SET
        count = rollup.count + excluded.count,
        first_at = least(rollup.first_at, excluded.first_at),
        last_at = greatest(rollup.last_at, excluded.last_at);
    RETURN NULL;
END $$;

CREATE TRIGGER count_added AFTER INSERT ON figures_postinglist REFERENCING NEW TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION figures_count();
CREATE TRIGGER count_removed AFTER DELETE ON figures_postinglist REFERENCING OLD TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION figures_count();

-- A busy rollup is updated in each pass. With room on its page, that touches no index.
ALTER TABLE figures_rollup SET (fillfactor = 70);
