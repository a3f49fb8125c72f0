-- For wrk: posts BODY_BYTES bytes, or sends PROXIED percent of its requests under /proxied.
-- The last line of output is requests a second and the mean latency, or with PERCENTILES the median and the 99th
-- percentile. Any error fails the run.

local bytes, proxied = tonumber(os.getenv("BODY_BYTES")), tonumber(os.getenv("PROXIED"))

if bytes then
  wrk.method, wrk.body = "POST", string.rep("x", bytes)
end

if proxied then
  local direct, indirect
  local owed = 0

  function init()
    direct, indirect = wrk.format(), wrk.format(nil, "/proxied" .. wrk.path)
  end

  function request()
    owed = owed % 100 + proxied
    return owed >= 100 and indirect or direct
  end
end

function done(summary, latency)
  for kind, count in pairs(summary.errors) do
    if count > 0 then
      io.stderr:write(("wrk had %d %s errors\n"):format(count, kind))
      os.exit(1)
    end
  end
  if summary.requests == 0 then
    io.stderr:write("wrk got no reply\n")
    os.exit(1)
  end
  local rate = summary.requests / summary.duration * 1e6
  if os.getenv("PERCENTILES") then
    print(rate, latency:percentile(50), latency:percentile(99))
  else
    print(rate, latency.mean)
  end
end
