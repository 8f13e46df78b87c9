-- Moves a queue from format 1: its queued and running jobs at once, and others when asked for.
--
-- Format 1 kept no request or key, so such a job is in the pool "awaited" until a worker has read
-- its message. While any is, new jobs are too, or they could overtake an older one of their key.

local old = prefix:gsub('^headrace:jobs:v2:', 'headrace:jobs:v1:')

local function valid_text(text) return ((text or ''):gsub('\237[\160-\191].', '?')) end

local function from_format_1(id)
  local key, was = old .. 'job:' .. id, {}
  local fields = call('HGETALL', key)
  if #fields == 0 then return false end
  for i = 1, #fields, 2 do was[fields[i]] = fields[i + 1] end
  local job, expires_in = new_job(id, tonumber(was.submitted)), call('PTTL', key)
  job.state, job.attempts, job.started = was.state, tonumber(was.attempts), tonumber(was.started) or 0
  job.stage, job.error = valid_text(was.stage), valid_text(was.error)
  job.forget_at = expires_in >= 0 and now + expires_in or 0
  if job.state == 'queued' then job.deadline = tonumber(was.deadline) or 0 end
  if was.sent or FINAL[job.state] then job.pool = 'awaited' end
  if was.sent and not FINAL[job.state] then take_turn(job) end
  if was.result then call('HSET', prefix .. 'job:' .. id, 'result', was.result) end
  call('DEL', key)
  save(job)
  return job
end

-- Returns whether it is done.
local function leave_format_1()
  if call('EXISTS', old .. 'meta', old .. 'running', old .. 'queued') == 0 then return true end
  local ids = call('SPOP', old .. 'running', MOST_AT_ONCE)
  local popped = call('ZPOPMIN', old .. 'queued', MOST_AT_ONCE)
  for i = 1, #popped, 2 do ids[#ids + 1] = popped[i] end
  for _, id in ipairs(ids) do
    if not get(id) then from_format_1(id) end
  end
  if call('EXISTS', old .. 'running', old .. 'queued') > 0 then return false end
  queue.paused = valid_text(call('HGET', old .. 'meta', 'paused') or queue.paused)
  for age = 0, BUCKETS - 1 do
    local bucket = format('%d', math.floor(now / BUCKET) - age)
    local sums = call('HGETALL', old .. 'tally:' .. bucket)
    for i = 1, #sums, 2 do
      local tally = queue.tallies[bucket] or {}
      queue.tallies[bucket], tally[sums[i]] = tally, (tally[sums[i]] or 0) + sums[i + 1]
    end
    call('DEL', old .. 'tally:' .. bucket)
  end
  call('DEL', old .. 'meta', old .. 'deadlines')
  return true
end
