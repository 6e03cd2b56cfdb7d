-- Format 1 stored an Idempotency-Key with its quotes. Each such key gets a twin without them, which is what a retry looks for.
INSERT INTO figures_attempt (service_id, key, fingerprint, first_id, size, status, request_id)
SELECT service_id, regexp_replace(substr(key, 2, length(key) - 2), '\\(.)', '\1', 'g'),
       fingerprint, first_id, size, status, request_id
FROM figures_attempt
WHERE key LIKE '"%"' AND key ~ '^"([^"\\]|\\["\\])+"$'
ON CONFLICT DO NOTHING;
