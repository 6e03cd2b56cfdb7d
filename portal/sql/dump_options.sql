-- Returns the pg_dump options that restrict a dump to the portal's schema and the extensions in it.
-- This role may lack the privileges to read or restore the other objects in the database.
WITH portal AS (SELECT relnamespace AS schema FROM pg_class WHERE oid = 'django_migrations'::regclass)
SELECT '--schema=' || schema::regnamespace FROM portal
UNION ALL
SELECT '--extension=' || quote_ident(extname) FROM pg_extension JOIN portal ON extnamespace = schema
