-- The readiness check: take the locks and use the privileges that intake needs, without storing a row.
LOCK figures_allowance, figures_profile, figures_attempt, figures_wording IN ROW EXCLUSIVE MODE;
SELECT FROM portal_live_key, registry_change LIMIT 0;
INSERT INTO figures_submission (id) SELECT NULL::uuid WHERE false;  -- Fires the statement triggers that queue new ids.

-- A row lock is written to the WAL, so this commit waits for the disk and any synchronous standby, as intake's does.
SELECT FROM registry_revision ORDER BY number LIMIT 1 FOR KEY SHARE;
