-- The one definition of a key's state, for authentication, intake's insert and the admin.
CREATE VIEW portal_key_state AS
SELECT key.id, key.digest, key.service_id, key.person_id, service.figures_per_minute,
       coalesce(service.name, person.username) AS name,
       coalesce(person.roles, '{service}') AS roles,
       CASE
           WHEN key.revoked_at IS NOT NULL THEN 'revoked'
           WHEN key.expires_at <= statement_timestamp() THEN 'expired'
           WHEN coalesce(service.is_active, person.is_active) THEN 'live'
           ELSE 'owner deactivated'
       END AS state
FROM portal_key key
LEFT JOIN portal_service service ON service.id = key.service_id
LEFT JOIN portal_person person ON person.id = key.person_id;

CREATE OR REPLACE VIEW portal_live_key AS
SELECT id, digest, service_id, person_id, figures_per_minute, name, roles
FROM portal_key_state
WHERE state = 'live';
