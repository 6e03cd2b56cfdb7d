-- Select the oldest queue items, up to about `max_rows` history rows. For each table: the items' ids and row count.
-- A row that commits late is queued late, so sealing does not depend on the order of history ids.
SELECT "table", array_agg(id)::text, sum(size) FROM (
    SELECT *, sum(size) OVER (ORDER BY id) - size AS preceding_rows
    FROM (SELECT id, "table", cardinality(ids) AS size FROM portal_unsealed ORDER BY id LIMIT %(max_rows)s) head
) queue
WHERE preceding_rows < %(max_rows)s GROUP BY 1 ORDER BY 1
