-- The first statements of a readiness probe's transaction. They fail on a full disk without creating dead rows:
-- the series exceeds `work_mem`, so it spills to a temporary file in the database's tablespace.
SET LOCAL lock_timeout = '2s';
SET LOCAL work_mem = '64kB';
SET LOCAL temp_tablespaces = '';
SELECT count(*) FROM generate_series(1, 5000);
