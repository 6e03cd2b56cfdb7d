-- The one definition of a key's state, for authentication, intake's insert and the admin.
CREATE OR REPLACE VIEW portal_key_state AS
SELECT key.id, key.digest, key.service_id, key.person_id, service.figures_per_minute,
       coalesce(service.name, person.username) AS name,
       coalesce(person.roles, '{service}') AS roles,
       CASE
           WHEN key.revoked_at IS NOT NULL THEN 'revoked'
           WHEN key.expires_at <= statement_timestamp() THEN 'expired'
           WHEN NOT coalesce(service.is_active, person.is_active) THEN 'owner deactivated'
           WHEN person.keys_expire_at <= statement_timestamp() THEN 'sign-in overdue'
           ELSE 'live'
       END AS state,
       least(key.expires_at, person.keys_expire_at) AS expires_at
FROM portal_key key
LEFT JOIN portal_service service ON service.id = key.service_id
LEFT JOIN portal_person person ON person.id = key.person_id;
