-- Moves a queue from format 1: its queued and running jobs at once, and others when asked for.
--
-- Format 1 kept no request or key, so such a job is in the pool "awaited" until a worker has read
-- its message. While any is, new jobs are too, or they could overtake an older one of their key.
--
-- Processes of format 1 may still be running. A job that is not stored belongs to whichever worker
-- reads its message, so its old hash is kept, and followed. Until `queue.overlap`, a stored job is
-- copied to that hash with the uuid MOVED, and an old worker takes its message for a spare copy.

local old = prefix:gsub('^headrace:jobs:v2:', 'headrace:jobs:v1:')
local MOVED, OVERLAP = 'moved to format 2', 3600000

local function valid_text(text) return ((text or ''):gsub('\237[\160-\191].', '?')) end

local function overlaps() return (queue.overlap or 0) > now end

local function read_format_1(id)
  local fields, was = call('HGETALL', old .. 'job:' .. id), {}
  for i = 1, #fields, 2 do was[fields[i]] = fields[i + 1] end
  if was.state and was.uuid ~= MOVED then queue.overlap = now + OVERLAP end
  return was.state and was
end

local function adopt(job, was)
  local expires_in = call('PTTL', old .. 'job:' .. job.id)
  job.state, job.attempts, job.started = was.state, tonumber(was.attempts), tonumber(was.started) or 0
  job.stage, job.error = valid_text(was.stage), valid_text(was.error)
  job.forget_at = expires_in >= 0 and now + expires_in or FINAL[job.state] and now + LONGEST_UNREAD or 0
  job.deadline = job.state == 'queued' and tonumber(was.deadline) or 0
  if was.sent or FINAL[job.state] then job.pool = 'awaited' end
  if FINAL[job.state] then end_turn(job, false)
  elseif was.sent and job.place == '' then take_turn(job) end
  new_results[job.id] = was.result
  save(job)
  return job
end

local function from_format_1(id)
  local was = read_format_1(id)
  return was and was.uuid ~= MOVED and adopt(new_job(id, tonumber(was.submitted)), was)
end

-- Takes over what old processes have done. Returns whether one has cancelled a job that is ours.
local function follow_format_1(job)
  local was = (job.pool == 'awaited' or overlaps()) and read_format_1(job.id)
  if not was or FINAL[job.state] then return false end
  if job.stored or was.uuid == MOVED then return was.state == 'cancelled' end
  if was.state ~= job.state or tonumber(was.attempts) ~= job.attempts
    or valid_text(was.stage) ~= job.stage or (was.sent and job.pool == '') then
    events.changes[adopt(job, was).id] = true
  end
end

-- Shows old processes what has been done here. It comes after `write_all`.
local function tell_format_1()
  if not overlaps() then return end
  if queue.paused == '' then call('HDEL', old .. 'meta', 'paused')
  else call('HSET', old .. 'meta', 'paused', queue.paused) end
  local told = {}
  for id, job in pairs(changed_jobs) do
    local key, is_ours = old .. 'job:' .. id, job.stored or job.since > now
    if (job.pool == 'awaited' and FINAL[job.state])
      or (is_ours and (FINAL[job.state] or call('HGET', key, 'state') ~= 'cancelled')) then
      call('HSET', key, 'state', job.state, 'attempts', job.attempts, 'stage', job.stage,
        'error', job.error, 'result', call('HGET', prefix .. 'job:' .. id, 'result') or '',
        'submitted', job.since, 'number', 0, 'deadline', '', 'sent', 1)
      told[id] = events.changes[id]
    end
    if is_ours then
      call('HSET', key, 'uuid', MOVED)
      call('PEXPIRE', key, OVERLAP)
    end
  end
  tell(old .. 'changes', told)
  tell(old .. 'interrupts', told)
end

-- Returns whether it is done.
local function leave_format_1()
  local in_use = call('EXISTS', old .. 'meta', old .. 'running', old .. 'queued') > 0
  if in_use or overlaps() then
    queue.paused = valid_text(call('HGET', old .. 'meta', 'paused') or overlaps() and '' or queue.paused)
  end
  if not in_use then return true end
  queue.overlap = now + OVERLAP
  local ids = call('SPOP', old .. 'running', MOST_AT_ONCE)
  local popped = call('ZPOPMIN', old .. 'queued', MOST_AT_ONCE)
  for i = 1, #popped, 2 do ids[#ids + 1] = popped[i] end
  for _, id in ipairs(ids) do
    local job = get(id)
    if job then follow_format_1(job) else from_format_1(id) end
  end
  if call('EXISTS', old .. 'running', old .. 'queued') > 0 then return false end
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
