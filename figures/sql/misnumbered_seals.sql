-- Select the first seal whose segment is missing, does not match the cumulative row_count, or does not bound its ids.
SELECT coalesce(number, seal_id)
FROM (
    SELECT number, row_count, row_ids, sum(row_count) OVER (ORDER BY number) AS expected_stop
    FROM figures_seal
    WHERE "table" = ANY (%(tables)s) AND number <= (SELECT max(seal_id) FROM figures_segment)
) seal
FULL JOIN figures_segment ON seal_id = number
WHERE (start, stop) IS DISTINCT FROM (expected_stop - row_count, expected_stop)
   OR NOT (first_id <= ALL (row_ids) AND last_id >= ALL (row_ids))
ORDER BY 1
LIMIT 1
