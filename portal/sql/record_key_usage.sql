-- Set a key's last_used_at. This runs during a request, so it must not block: it skips a locked row, and commits
-- asynchronously, without waiting for the WAL flush or a standby.
UPDATE portal_key
SET last_used_at = statement_timestamp()
FROM set_config('synchronous_commit', 'off', true)
WHERE id = (SELECT id FROM portal_key WHERE id = %s FOR NO KEY UPDATE SKIP LOCKED)
