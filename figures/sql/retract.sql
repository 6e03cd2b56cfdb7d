-- Set `status` and `cause` on those of `ids` that are not yet retracted, and return their ids.
INSERT INTO figures_standing AS standing (id, group_id, received_at, claim, cause, status)
SELECT id, profile_id, received_at, figures_claim_of(service_id, reference), %(cause)s, %(status)s
FROM figures_submission WHERE id = ANY (%(ids)s::uuid[])
ON CONFLICT (id) DO UPDATE SET cause = excluded.cause, status = excluded.status
WHERE standing.status = ANY (%(unretracted)s)
RETURNING id
