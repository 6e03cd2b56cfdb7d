-- Create the segments (log index ranges) of the next `max_seals` seals of `tables`.
-- Seals of other tables, such as figures_profile, contain no log entries.
WITH log_end AS (
    SELECT coalesce(max(seal_id), 0) AS seal, coalesce(max(stop), 0) AS stop FROM figures_segment
), new_seals AS (
    SELECT number, row_count, row_ids FROM figures_seal
    WHERE number > (SELECT seal FROM log_end) AND "table" = ANY (%(tables)s)
    ORDER BY number LIMIT %(max_seals)s
)
INSERT INTO figures_segment (seal_id, start, stop, first_id, last_id)
SELECT number, stop + sum(row_count) OVER running_total - row_count, stop + sum(row_count) OVER running_total,
       -- The row_ids of an altered seal can be empty, and these columns are NOT NULL.
       coalesce(ids[1], gen_random_uuid()), coalesce(ids[cardinality(ids)], gen_random_uuid())
FROM new_seals, log_end, LATERAL (SELECT ARRAY(SELECT unnest(row_ids) ORDER BY 1) AS ids OFFSET 0) sorted
WINDOW running_total AS (ORDER BY number)
