-- Moves a queue from format 1, one way: its queued and running jobs at once, others when asked for.
--
-- Format 1 kept no request or key, so such a job is in the pool "awaited" until a worker has read
-- its message. While any is, new jobs with keys are too, or they could overtake an older one.

local old = prefix:gsub('^headrace:jobs:v2:', 'headrace:jobs:v1:')
local LONGEST_UNREAD = 30 * 86400000  -- After that, a job's message is taken to have been trimmed.

local function valid_text(text) return ((text or ''):gsub('\237[\160-\191].', '?')) end

local function from_format_1(id)
  local key, was = old .. 'job:' .. id, {}
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do was[fields[i]] = fields[i + 1] end
  if not was.state or was.uuid == 'moved to format 2' then return end
  local job, expires_in = new_job(id, tonumber(was.submitted)), call('PTTL', key)
  local has_ended = FINAL_STATES[was.state]
  job.state, job.attempts, job.started = was.state, tonumber(was.attempts), tonumber(was.started) or 0
  job.stage, job.error = valid_text(was.stage), valid_text(was.error)
  job.forget_at = expires_in >= 0 and now + expires_in or has_ended and now + LONGEST_UNREAD or 0
  job.deadline = job.state == 'queued' and tonumber(was.deadline) or 0
  if was.sent or has_ended then job.pool = 'awaited' end
  if was.sent and not has_ended then take_turn(job) end
  if was.result then set_part(id, 'result', was.result) end
  save(job)
  return job
end

local function forget_format_1(job) call('DEL', old .. 'job:' .. job.id) end

-- Lets the new jobs join that no awaited job is ahead of. Returns whether any is still awaited.
local function release_awaited()
  for _ = 1, MOST_AT_ONCE do
    local job = first('awaited', 1)[1]
    if not (job and job.stored) then return job ~= nil end
    join(job)
  end
  return true
end

-- Returns whether it is done.
local function leave_format_1()
  if call('EXISTS', old .. 'meta', old .. 'running', old .. 'queued') == 0 then return true end
  queue.paused = valid_text(call('HGET', old .. 'meta', 'paused') or queue.paused)
  local ids = call('SPOP', old .. 'running', MOST_AT_ONCE)
  local popped = call('ZPOPMIN', old .. 'queued', MOST_AT_ONCE)
  for i = 1, #popped, 2 do ids[#ids + 1] = popped[i] end
  for _, id in ipairs(ids) do
    if not get(id) then from_format_1(id) end
  end
  if call('EXISTS', old .. 'running', old .. 'queued') > 0 then return false end
  for age = 0, BUCKETS - 1 do
    local bucket = format('%d', math.floor(now / BUCKET) - age)
    local found = call('HGETALL', old .. 'tally:' .. bucket)
    for i = 1, #found, 2 do
      local sums = queue.tallies[bucket] or {}
      queue.tallies[bucket], sums[found[i]] = sums, (sums[found[i]] or 0) + found[i + 1]
    end
    call('DEL', old .. 'tally:' .. bucket)
  end
  call('DEL', old .. 'meta', old .. 'deadlines')
  return true
end

local has_left_format_1 = leave_format_1()
local any_awaited = release_awaited()
