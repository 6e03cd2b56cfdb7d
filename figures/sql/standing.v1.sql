-- Standing. Intake only queues its ids, so it updates no shared row.

CREATE FUNCTION figures_claim_of(service_id bigint, reference text) RETURNS uuid
LANGUAGE sql IMMUTABLE
RETURN md5(service_id::text || ' ' || reference)::uuid;

-- A queue's dead rows must not outnumber its live ones for long.
ALTER TABLE figures_unranked
    SET (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

-- Takes submissions out of any lists that they were in, and puts them in those of their new standing.
CREATE FUNCTION figures_repost() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    leaving uuid[];
    old_groups uuid[];
    old_statuses text[];
BEGIN
    IF TG_OP = 'UPDATE' THEN
        SELECT array_agg(id), array_agg(group_id), array_agg(status) INTO leaving, old_groups, old_statuses FROM before;
    ELSE
        SELECT array_agg(id), array_agg(group_id), array_agg('current'::text)
        INTO leaving, old_groups, old_statuses FROM after;
    END IF;
    IF leaving IS NULL THEN
        RETURN NULL;
    END IF;

    WITH taken AS (
        DELETE FROM figures_postinglist
        WHERE ctid = ANY (ARRAY(
            SELECT (
                SELECT ctid FROM figures_postinglist
                WHERE (group_id, status) = (was.group_id, was.status)
                  AND last_id >= id AND first_id <= id AND id = ANY (ids)
                ORDER BY last_id LIMIT 1
            )
            FROM unnest(leaving, old_groups, old_statuses) AS was (id, group_id, status)
        ))
        RETURNING *
    ), bursts AS (
        SELECT group_id, status, ARRAY(SELECT id FROM unnest(ids) id WHERE id NOT IN (SELECT unnest(leaving))) AS posted
        FROM taken
        UNION ALL
        SELECT group_id, status, array_agg(id) FROM after GROUP BY 1, 2, figures_burst(received_at)
    )
    INSERT INTO figures_postinglist (group_id, status, first_id, last_id, ids)
    SELECT group_id, status, first_id, last_id, ids FROM bursts, figures_lists(posted);
    RETURN NULL;
END $$;

CREATE TRIGGER repost_added AFTER INSERT ON figures_standing REFERENCING NEW TABLE AS after
FOR EACH STATEMENT EXECUTE FUNCTION figures_repost();
CREATE TRIGGER repost_changed AFTER UPDATE ON figures_standing REFERENCING OLD TABLE AS before NEW TABLE AS after
FOR EACH STATEMENT EXECUTE FUNCTION figures_repost();

-- Ranks new attempts at claims that have an attempt already, against those claims' heads alone.
-- Ids decide which is later, so which of them stand does not depend on the order in which they commit.
-- It posts those that stand. The trigger on their standing posts the others.
CREATE FUNCTION figures_contest(claims uuid[], ids uuid[], group_ids uuid[], times timestamptz[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    WITH attempts AS MATERIALIZED (
        SELECT *, true AS is_new FROM unnest(claims, ids, group_ids, times) AS added (claim, id, group_id, received_at)
        UNION ALL
        SELECT digest, head.id, profile_id, received_at, false
        FROM figures_claim, unnest(ARRAY[latest, passed]) AS head (id), LATERAL (
            SELECT profile_id, received_at FROM figures_submission WHERE id = head.id
            OFFSET 0  -- keeps this a lookup by index
        ) submission
        WHERE digest = ANY (claims)
    ), rivals AS (
        SELECT *, group_id IN (
            SELECT id FROM figures_profile WHERE id = ANY (ARRAY(SELECT group_id FROM attempts)) AND outcome = 'rejected'
        ) AS is_rejected
        FROM attempts
    ), ranked AS MATERIALIZED (
        SELECT *,
               CASE WHEN is_rejected THEN lag(id) OVER later
                    ELSE (min(id::text COLLATE "C") FILTER (WHERE NOT is_rejected) OVER later)::uuid
               END AS successor,
               is_rejected AND lag(is_rejected) OVER later AS is_rejected_again
        FROM rivals
        WINDOW later AS (PARTITION BY claim ORDER BY id DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ), posted AS (
        INSERT INTO figures_postinglist (group_id, status, first_id, last_id, ids)
        SELECT group_id, 'current', list.*
        FROM (
            SELECT group_id, array_agg(id) AS posted FROM ranked WHERE is_new AND successor IS NULL
            GROUP BY 1, figures_burst(received_at)
        ) bursts, figures_lists(posted) list
    ), superseded AS (
        INSERT INTO figures_standing (id, group_id, received_at, claim, cause, status)
        SELECT id, group_id, received_at, claim, successor,
               CASE WHEN is_rejected_again THEN 'rejected_again' ELSE 'superseded' END
        FROM ranked WHERE successor IS NOT NULL
        ON CONFLICT DO NOTHING  -- One that was retracted stays so.
    )
    INSERT INTO figures_claim (digest, latest, passed)
    SELECT claim, (array_agg(id ORDER BY id DESC))[1], (array_agg(id ORDER BY id DESC))[2]
    FROM ranked WHERE successor IS NULL GROUP BY claim
    ON CONFLICT (digest) DO UPDATE SET latest = excluded.latest, passed = excluded.passed;
END;

-- Gives about `most` queued submissions their standing, and says whether any up to `last_queued` still waits.
--
-- The first attempt at a claim is only posted as current, and noted as its head.
-- It is one call, so that no client holds the lock between statements.
CREATE FUNCTION figures_rank(last_queued bigint, most integer) RETURNS boolean
LANGUAGE plpgsql
SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off
SET enable_bitmapscan = off SET enable_memoize = off SET work_mem = '64MB'
AS $$
DECLARE
    contested record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('figure-portal'), 6);  -- `RANKING` in figures.history.standing

    WITH taken AS (
        DELETE FROM figures_unranked
        WHERE id = ANY (ARRAY(
            SELECT id FROM (
                SELECT id, sum(size) OVER (ORDER BY id) - size AS ahead
                FROM (SELECT id, size FROM figures_unranked WHERE id <= last_queued ORDER BY id LIMIT most) oldest
            ) queue
            WHERE ahead < most
        ))
        RETURNING first_ids, last_ids, (SELECT row_ids FROM figures_seal WHERE number = seal) AS sealed
    ), added AS (
        SELECT submission.*
        FROM taken, unnest(coalesce(first_ids, sealed), coalesce(last_ids, sealed)) AS run (first_id, last_id), LATERAL (
            SELECT id, profile_id AS group_id, received_at, figures_claim_of(service_id, reference) AS claim
            FROM figures_submission WHERE id BETWEEN first_id AND last_id
            OFFSET 0  -- keeps this a lookup by index
        ) submission
    ), attempts AS MATERIALIZED (
        -- In the index's own order. This is quicker than ON CONFLICT, and the lock keeps other writers out.
        SELECT *, claim IS NOT NULL AND (
            claim IS NOT DISTINCT FROM lag(claim) OVER (ORDER BY claim)
            OR EXISTS (SELECT FROM figures_claim WHERE digest = claim OFFSET 0)
        ) AS has_rival
        FROM added
    ), posted AS (
        INSERT INTO figures_postinglist (group_id, status, first_id, last_id, ids)
        SELECT group_id, 'current', list.*
        FROM (
            SELECT group_id, array_agg(id) AS posted FROM attempts WHERE NOT has_rival
            GROUP BY 1, figures_burst(received_at)
        ) bursts, figures_lists(posted) list
    ), opened AS (
        INSERT INTO figures_claim (digest, latest) SELECT claim, id FROM attempts WHERE claim IS NOT NULL AND NOT has_rival
    )
    SELECT array_agg(claim) AS claims, array_agg(id) AS ids, array_agg(group_id) AS groups, array_agg(received_at) AS times
    INTO contested FROM attempts WHERE has_rival;

    IF contested.ids IS NOT NULL THEN
        PERFORM figures_contest(contested.claims, contested.ids, contested.groups, contested.times);
    END IF;

    RETURN EXISTS (SELECT FROM figures_unranked WHERE id <= last_queued);
END $$;

CREATE VIEW figures_claimattempt AS
SELECT id, group_id, received_at, claim, status, false AS is_current FROM figures_standing
UNION ALL
SELECT head.id, profile_id, received_at, digest, 'current' COLLATE "C", true
FROM figures_claim, unnest(ARRAY[latest, passed]) AS head (id), LATERAL (
    SELECT profile_id, received_at FROM figures_submission
    WHERE id = head.id AND NOT EXISTS (SELECT FROM figures_standing WHERE id = head.id OFFSET 0)
    OFFSET 0  -- keeps these lookups by index
) submission;

-- History from before this version is ranked, and counted anew, by the same work. Dropping its indexes locked out intake.
INSERT INTO figures_unranked (size, seal)
SELECT row_count, number FROM figures_seal WHERE "table" = 'figures_submission' ORDER BY number;
INSERT INTO figures_unranked (size, first_ids, last_ids)
SELECT cardinality(ids), ids, ids FROM portal_unsealed WHERE "table" = 'figures_submission' ORDER BY id;
