-- Select the index, table and row id of up to `limit` entries of `tables` with `start` <= index < `stop`.
-- Unless `service` is NULL, skip the decisions of other services.
WITH entry AS (
    SELECT segment.start + skip_count + ordinal - 1 AS index, "table", id
    FROM figures_segment segment
    JOIN figures_seal seal ON seal.number = segment.seal_id
    CROSS JOIN LATERAL (SELECT greatest(%(start)s - segment.start, 0)::int AS skip_count) before_start
    CROSS JOIN LATERAL unnest(
        (ARRAY(SELECT unnest(row_ids) ORDER BY 1))[skip_count + 1 : (least(%(stop)s, segment.stop) - segment.start)::int]
    ) WITH ORDINALITY AS sorted (id, ordinal)
    WHERE segment.stop > %(start)s
      AND segment.stop <= (SELECT min(stop) FROM figures_segment WHERE stop >= %(stop)s)
      AND "table" = ANY (%(tables)s)
    ORDER BY 1
)
SELECT index, "table", uuid_send(id) FROM entry
WHERE %(service)s::bigint IS NULL OR "table" <> 'figures_submission'
   OR %(service)s = (SELECT service_id FROM figures_submission WHERE id = entry.id)
ORDER BY index
LIMIT %(limit)s
