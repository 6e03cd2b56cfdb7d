-- Returns the wait type of each of this role's statements that may have been sent the given number of seconds ago:
-- 'lock', 'standby', or NULL if it is making progress.
-- Statements are matched by start time, because a pooler hides which backend runs a client's statement.
SELECT CASE WHEN wait_event_type = 'Lock' THEN 'lock' WHEN wait_event = 'SyncRep' THEN 'standby' END
FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user
  AND (
      state = 'active' AND query_start BETWEEN now() - make_interval(secs => %s + 1) AND now() - interval '1 second'
      OR state = 'disabled'  -- With track_activities off the state is unknown, so assume progress.
  )
