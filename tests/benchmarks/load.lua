-- A wrk script that cycles through a file of bodies, one per line, and replaces each "@@" with a unique value.
-- Arguments: the file, the API key, a unique run id, and "retryable" to add an Idempotency-Key.
local bodies, request_count, head, run_id, is_idempotent = {}, 0, nil, nil, false

function init(arguments)
  for line in io.lines(arguments[1]) do
    local parts = {}
    for part in (line .. "@@"):gmatch("(.-)@@") do parts[#parts + 1] = part end
    parts.length = #table.concat(parts)
    bodies[#bodies + 1] = parts
  end
  head = "POST " .. wrk.path .. " HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    .. "Authorization: Bearer " .. arguments[2] .. "\r\n"
  run_id, is_idempotent = tonumber(arguments[3]), arguments[4] == "retryable"
  math.randomseed(run_id)
end

function request()
  request_count = request_count + 1
  local parts, suffix = bodies[request_count % #bodies + 1], string.format("%x%06x", run_id, request_count)
  local key_header = is_idempotent and string.format("Idempotency-Key: %08x-%s\r\n", math.random(2 ^ 30), suffix) or ""
  local length = parts.length + (#parts - 1) * #suffix
  local first_part = parts[1]
  parts[1] = head .. key_header .. "Content-Length: " .. length .. "\r\n\r\n" .. first_part
  local message = table.concat(parts, suffix)
  parts[1] = first_part
  return message
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "seconds": %f, "p99_ms": %f, "error_responses": %d, "socket_errors": %d}',
    summary.requests, summary.duration / 1e6, latency:percentile(99) / 1e3, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout))
end
