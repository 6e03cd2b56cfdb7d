-- The one change that history allows: a submission becomes the outline that its erasure holds,
-- and its decision leaves its block.
DROP TRIGGER keep_history ON figures_submission;
CREATE TRIGGER keep_history BEFORE DELETE OR TRUNCATE ON figures_submission
FOR EACH STATEMENT EXECUTE FUNCTION portal_refuse();

CREATE FUNCTION figures_is_erasure(old jsonb, new jsonb) RETURNS boolean
LANGUAGE sql STABLE SET search_path FROM CURRENT
AS $$
    SELECT EXISTS (
        SELECT FROM figures_erasure
        WHERE submission_id = (old ->> 'id')::uuid
          AND new <> old
          AND new = old || jsonb_build_object('profile_id', group_id, 'reference', NULL, 'payload', ''::bytea, 'decision', outline)
    ) OR EXISTS (
        SELECT FROM figures_erasure
        WHERE block_digest = sha256(
              uuid_send((old ->> 'id')::uuid)
              || sha256((old ->> 'packed_decision')::bytea) || (new ->> 'packed_decision')::bytea
          )
          AND new - 'packed_decision' = old - 'packed_decision'
    )
$$;

CREATE TRIGGER keep_unless_erased BEFORE UPDATE ON figures_submission
FOR EACH ROW WHEN (NOT figures_is_erasure(to_jsonb(OLD), to_jsonb(NEW))) EXECUTE FUNCTION portal_refuse();

-- With it go the groups that it names, if nothing is in them.
DROP TRIGGER keep_history ON figures_profile;
CREATE TRIGGER keep_history BEFORE UPDATE OR TRUNCATE ON figures_profile
FOR EACH STATEMENT EXECUTE FUNCTION portal_refuse();

CREATE FUNCTION figures_is_erased_group(profile uuid) RETURNS boolean
LANGUAGE sql STABLE SET search_path FROM CURRENT
AS $$
    SELECT EXISTS (SELECT FROM figures_erasure WHERE sealed_as ? profile::text)
       AND NOT EXISTS (SELECT FROM figures_postinglist WHERE group_id = profile)
$$;

CREATE TRIGGER keep_unless_erased BEFORE DELETE ON figures_profile
FOR EACH ROW WHEN (NOT figures_is_erased_group(OLD.id)) EXECUTE FUNCTION portal_refuse();

-- A request's reason may quote the secret, and PostgreSQL's samples of it would outlive the request.
ALTER TABLE figures_erasurerequest ALTER reason SET STATISTICS 0;
