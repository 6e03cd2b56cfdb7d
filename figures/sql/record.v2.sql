-- Stores the figures of several requests in one statement. `figures.intake.writer` calls it.
-- It is a function because PostgreSQL then keeps its plan on the server's side of any connection pooler.
--
-- `keys_taken` has the first id of each request whose Idempotency-Key was new. It is NULL, and nothing is stored,
-- if a key, a rate limit, a group, the revision or the schedule may no longer be as the caller had it cached.
DROP FUNCTION figures_record;

-- It moves on whenever an erasure removes groups.
CREATE SEQUENCE figures_grouping;
SELECT nextval('figures_grouping');

CREATE FUNCTION figures_record(
    senders json, requests json, has_keys boolean, judged_under uuid, schedule text, new_groups json,
    witness uuid, known_grouping bigint, ids uuid[], group_ids uuid[], refs text[], payloads bytea[], decisions bytea[],
    OUT keys_taken text[], OUT current_grouping bigint
)
LANGUAGE plpgsql
SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    revision integer;
    wanted_groups uuid[];
BEGIN
    SELECT number INTO revision
    FROM (SELECT id, number FROM registry_revision ORDER BY number DESC LIMIT 1) newest
    WHERE id = judged_under
      AND schedule = (
          SELECT coalesce(string_agg(id || ':' || version, ',' ORDER BY id), '')
          FROM registry_change WHERE state = 'scheduled'
      )
      AND NOT EXISTS (
          SELECT FROM json_to_recordset(senders) AS sender (key_id bigint, figures_per_minute int)
          WHERE NOT EXISTS (
              SELECT FROM portal_live_key live
              WHERE live.id = sender.key_id AND live.figures_per_minute IS NOT DISTINCT FROM sender.figures_per_minute
              OFFSET 0  -- keeps this a lookup by index for each sender
          )
      );
    IF NOT FOUND THEN
        RETURN;
    END IF;

    PERFORM pg_advisory_xact_lock_shared(hashtext('figure-portal'), 15);  -- `GROUPING` in figures.erasure.regrouping
    -- The groups that the caller knows of were stored no later than its witness. So they are all here,
    -- unless an erasure has removed some, or a restore or a failover has gone back to before that submission.
    SELECT last_value INTO current_grouping FROM figures_grouping;
    IF witness IS NOT NULL AND NOT EXISTS (
        SELECT FROM figures_submission WHERE id = witness AND known_grouping = current_grouping
    ) THEN
        RETURN;
    END IF;
    IF new_groups IS NOT NULL THEN
        -- A retry stores no group, or it would bring back the words of a submission that was erased.
        wanted_groups := ARRAY(
            SELECT DISTINCT unnest(group_ids[start : start + size - 1])
            FROM json_to_recordset(requests) AS request (service_id bigint, key text, start int, size int)
            WHERE NOT EXISTS (
                SELECT FROM figures_attempt used WHERE used.service_id = request.service_id AND used.key = request.key
                OFFSET 0  -- keeps this a lookup by index for each request
            )
        );
        -- The columns are named, so that one which is added later gets its default.
        INSERT INTO figures_profile (
            id, service_id, revision_id, outcome, verdict, method, baseline, labels, shows_dollar, codes, causes, names, claim
        )
        SELECT id, service_id, revision_id, outcome, verdict, method, baseline, labels, shows_dollar, codes, causes, names, claim
        FROM json_populate_recordset(NULL::figures_profile, new_groups)
        WHERE id IN (SELECT unnest(wanted_groups))
        ORDER BY id  -- so that two workers can't deadlock
        ON CONFLICT DO NOTHING;
    END IF;

    -- An answer promises a durable record, whatever the server's default.
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;

    keys_taken := '{}';
    IF has_keys THEN
        WITH taken AS (
            INSERT INTO figures_attempt (service_id, key, fingerprint, first_id, size, status, request_id)
            SELECT service_id, key, decode(fingerprint, 'base64'), first_id, size, status, request_id
            FROM json_to_recordset(requests) AS request (
                service_id bigint, first_id uuid, size int, key text, fingerprint text, status int, request_id text
            )
            WHERE key IS NOT NULL
            ORDER BY service_id, key
            ON CONFLICT DO NOTHING
            RETURNING first_id
        )
        SELECT ARRAY(SELECT first_id::text FROM taken) INTO keys_taken;
    END IF;

    WITH fresh AS (
        SELECT * FROM json_to_recordset(requests)
            AS request (service_id bigint, received_at timestamptz, first_id text, start int, size int, key text)
        WHERE size > 0 AND (key IS NULL OR first_id = ANY (keys_taken))
    ), queued AS (
        INSERT INTO figures_unranked (size, first_ids, last_ids)
        SELECT sum(size), array_agg(ids[start]), array_agg(ids[start + size - 1]) FROM fresh HAVING count(*) > 0
    )
    INSERT INTO figures_submission (id, received_at, service_id, revision_id, profile_id, reference, payload, packed_decision)
    SELECT unnest(ids[start : start + size - 1]), received_at, service_id, revision,
           unnest(group_ids[start : start + size - 1]),
           unnest(refs[start : start + size - 1]),
           unnest(payloads[start : start + size - 1]),
           unnest(decisions[start : start + size - 1])
    FROM fresh;
END $$;
