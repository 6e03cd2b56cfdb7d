-- Select the log index of the sealed row `id`. It is nearly always in the first segment with last_id >= `id`.
SELECT start + (SELECT count(*) FROM unnest(row_ids) id WHERE id < %(id)s)
FROM (
    SELECT seal_id, start FROM figures_segment WHERE last_id >= %(id)s AND first_id <= %(id)s ORDER BY last_id
    OFFSET 0  -- An optimization fence: preserves this order, so that few seals are read.
) segment,
LATERAL (SELECT row_ids FROM figures_seal WHERE number = seal_id AND %(id)s = ANY (row_ids) OFFSET 0) seal
LIMIT 1
