-- Select the count, lowest id and highest id of the submissions whose standing, claim or posting list differs from a
-- replay of the history. Submissions that are still in the index queue must have none of those.
WITH queued AS MATERIALIZED (
    SELECT submission.id
    FROM figures_unranked LEFT JOIN figures_seal ON number = seal,
         unnest(coalesce(first_ids, row_ids), coalesce(last_ids, row_ids)) AS run (first_id, last_id),
         LATERAL (SELECT id FROM figures_submission WHERE id BETWEEN first_id AND last_id OFFSET 0) submission
), indexed AS (
    SELECT submission.id, profile_id AS group_id, received_at, outcome = 'rejected' AS is_rejected,
           coalesce(figures_claim_of(submission.service_id, reference), erasure.claim) AS claim, erasure.id AS erasure
    FROM figures_submission submission
    LEFT JOIN figures_profile ON figures_profile.id = profile_id
    LEFT JOIN figures_erasure erasure ON submission_id = submission.id
    WHERE NOT EXISTS (SELECT FROM queued WHERE queued.id = submission.id)
), replay AS (
    SELECT *,
           claim IS NOT NULL AND CASE WHEN is_rejected THEN count(*) OVER later > 0
                                      ELSE count(*) FILTER (WHERE NOT is_rejected) OVER later > 0 END AS is_superseded
    FROM indexed
    WINDOW later AS (PARTITION BY claim ORDER BY id DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), heads AS (
    SELECT id, digest FROM (SELECT unnest(ARRAY[latest, passed]) AS id, digest FROM figures_claim) slots
    WHERE id IS NOT NULL
), lists AS MATERIALIZED (
    SELECT *, (ids[1], ids[cardinality(ids)]) = (last_id, first_id) AND ids = ARRAY(SELECT unnest(ids) ORDER BY 1 DESC)
              AND figures_burst(figures_time(first_id)) = figures_burst(figures_time(last_id)) AS is_valid
    FROM figures_postinglist
), postings AS (
    SELECT coalesce(id, last_id) AS id, group_id, status, is_valid AND count(id) OVER (PARTITION BY id) = 1 AS is_valid
    FROM lists LEFT JOIN unnest(ids) id ON true
), retracted AS (
    SELECT unnest(submission_ids) AS id, id AS retraction, by_sender FROM figures_retraction
)
SELECT count(DISTINCT id), min(id::text), max(id::text)
FROM replay
FULL JOIN postings USING (id) FULL JOIN heads USING (id) FULL JOIN figures_standing standing USING (id)
LEFT JOIN retracted USING (id)
WHERE replay.group_id IS NULL OR is_valid IS NOT TRUE
   OR (postings.group_id, postings.status) IS DISTINCT FROM (replay.group_id, coalesce(standing.status, 'current'))
   OR digest IS DISTINCT FROM CASE WHEN NOT is_superseded THEN replay.claim END
   OR standing.id IS NOT NULL AND (standing.group_id, standing.received_at, standing.claim)
        IS DISTINCT FROM (replay.group_id, replay.received_at, replay.claim)
   OR CASE WHEN by_sender THEN (standing.status, cause) = ('retracted_by_sender', retraction)
           WHEN NOT by_sender THEN (standing.status, cause) = ('retracted_by_person', retraction)
           WHEN erasure IS NOT NULL THEN (standing.status, cause) = ('retracted_by_person', erasure)
           WHEN is_superseded THEN standing.status IN ('superseded', 'rejected_again')
           ELSE standing.id IS NULL
      END IS NOT TRUE
