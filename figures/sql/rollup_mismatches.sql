-- Select the days whose rollups differ from a recount of the posting lists. NULL denotes the all-time totals.
WITH recount AS (
    SELECT grain, start, key, status, sum(count) AS count, min(first_at) AS first_at, max(last_at) AS last_at
    FROM (
        SELECT group_id, status, date_bin('1 hour', figures_time(first_id), 'epoch') AS hour,
               sum(cardinality(ids)) AS count,
               min(figures_time(first_id)) AS first_at, max(figures_time(last_id)) AS last_at
        FROM figures_postinglist GROUP BY 1, 2, 3
    ) hours, figures_grains(group_id, hour)
    GROUP BY 1, 2, 3, 4
)
SELECT DISTINCT CASE WHEN grain <> 'profile' THEN (start AT TIME ZONE 'UTC')::date END
FROM recount FULL JOIN figures_rollup rollup USING (grain, start, key, status)
GROUP BY grain, start, key
HAVING bool_or(coalesce(recount.count, 0) <> coalesce(rollup.count, 0))
    OR (min(recount.first_at), max(recount.last_at)) IS DISTINCT FROM (min(rollup.first_at), max(rollup.last_at))
ORDER BY 1
