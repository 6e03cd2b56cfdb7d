-- Select the first index and the exclusive last index of the entries with `min_id` <= id < `max_id`.
WITH overlapping AS (
    SELECT * FROM figures_segment WHERE last_id >= %(min_id)s AND first_id < %(max_id)s
), index_ranges AS (
    -- row_ids is read only for the few segments that cross `min_id` or `max_id`.
    SELECT start, stop FROM overlapping WHERE first_id >= %(min_id)s AND last_id < %(max_id)s
    UNION ALL
    SELECT start + count(*) FILTER (WHERE id < %(min_id)s), start + count(*) FILTER (WHERE id < %(max_id)s)
    FROM overlapping JOIN figures_seal ON number = seal_id, unnest(row_ids) id
    WHERE first_id < %(min_id)s OR last_id >= %(max_id)s
    GROUP BY start
)
SELECT min(start), max(stop) FROM index_ranges WHERE start < stop
