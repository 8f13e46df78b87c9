-- `_life.py` in Lua.

local grain = math.max(math.min(math.floor(keep_for / 100), FORGET_GRAIN), 1)
local forget_at, budget, sums = math.ceil((now + keep_for) / grain) * grain, MOST_AT_ONCE, nil

local function recent()
  local kept, oldest = {}, math.floor(now / BUCKET) - BUCKETS
  for bucket, each in pairs(queue.tallies) do
    if tonumber(bucket) > oldest then kept[bucket] = each end
  end
  return kept
end

local function count(name, amount)
  if not sums then
    local bucket = format('%d', math.floor(now / BUCKET))
    sums, queue.tallies = queue.tallies[bucket] or {}, recent()
    queue.tallies[bucket] = sums
  end
  sums[name] = (sums[name] or 0) + amount
end

local function changed(job)
  events.changes[job.id] = true
  if job.notifier_lease ~= '' then job.stale = true
  elseif job.stored then
    local at = (FINAL_STATES[job.state] or job.quiet_until < now) and now or job.quiet_until
    if job.notify_at == 0 or at < job.notify_at then job.notify_at = at end
  end
end

local function end_as(job, state, ticket)
  if job.started > 0 and (state == 'done' or state == 'failed') then
    count('ended', 1)
    count('attempts', job.attempts)
    count('failed', state == 'failed' and 1 or 0)
    count('ran', now - job.started)
    count('busy', now - math.max(job.started, queue.last_end))
    queue.last_end = now
  end
  end_turn(job, false)
  job.state, job.ended, job.due, job.deadline = state, now, 0, 0
  job.awaits, job.follow_up = '', job.pins > 0 or job.inputs > 0
  if job.pool == 'awaited' and not job.stored then job.forget_at = now + LONGEST_UNREAD end
  changed(job)
  if ticket == job.ticket then return move(job, 'announcing') end
  events.work.ended = true
  move(job, job.stored and job.pool ~= 'held' and 'ended' or job.pool)
end

local function is_kept(job)
  if job.deadline > 0 and job.deadline <= now then end_as(job, 'expired') end
  if job.forget_at > 0 and job.forget_at <= now then
    if job.pins == 0 and not job.follow_up then
      forget(job)
      if job.submitted == 0 then forget_format_1(job) end
      return false
    end
    job.forget_at = forget_at
    save(job)
  end
  return true
end

local function find(id)
  local job = get(id) or from_format_1(id)
  return job and is_kept(job) and job
end

local function enter(job)
  changed(job)
  if job.since > now then
    job.due = job.since
    move(job, 'delayed')
  elseif any_awaited and job.key ~= '' and job.pool ~= 'awaited' then
    job.due = 0
    take_turn(job)
    move(job, 'awaited')
  else join(job) end
end

local function start(job, run)
  local waited = job.started == 0 and now - job.since
  if waited then
    count('started', 1)
    count('waited', waited)
  end
  if job.state == 'running' then job.stage = '' end
  job.state, job.run, job.started, job.deadline = 'running', run, now, 0
  job.attempts, job.worker = job.attempts + 1, job.holder
  changed(job)
  return waited
end

local function requeue(job, refund, stage)
  job.state, job.stage, job.attempts = 'queued', stage or '', job.attempts - (refund and 1 or 0)
  changed(job)
end

local function let_go(job, wait, pool, crashed)
  job.holder, job.ticket, job.crashes = '', '', job.crashes + (crashed and 1 or 0)
  if FINAL_STATES[job.state] then return move(job, 'ended') end
  if job.state == 'running' and job.run ~= '' and not crashed then requeue(job, true) end
  job.run, job.due = '', wait > 0 and now + wait or 0
  changed(job)
  move(job, wait > 0 and pool or 'ready')
end

local function lines_of(text, from)
  local lines, seen = {}, 0
  for line in text:gmatch('[^\n]+') do
    seen = seen + 1
    if seen > from then lines[seen - from] = line end
  end
  return lines
end

local function wake(job)
  if is_kept(job) and job.due > 0 and job.due <= now then
    if job.pool == 'delayed' then enter(job)
    else
      job.due = 0
      changed(job)
      move(job, 'ready')
    end
  end
  return 1
end

local function wait_for(job, ids)
  for seen, id in ipairs(ids) do
    local other = get(id)
    local state = other and other.state or 'unknown'
    if state == 'queued' or state == 'running' then
      job.awaits, job.follow_up = id, false
      save(job)
      return seen
    elseif state ~= 'done' then
      job.error = 'it was to run after job ' .. id .. ', whose state is ' .. state
      end_as(job, 'failed')
      return seen
    end
    job.cursor = job.cursor + 1
  end
  if job.cursor == 2 * job.inputs then
    job.follow_up, job.since = false, math.max(job.since, now)
    enter(job)
  else save(job) end
  return #ids
end

local function follow_up(job)
  local has_ended, inputs = FINAL_STATES[job.state], job.inputs
  local waiting = has_ended and job.pins > 0 and first('after:' .. job.id, PAGE) or NONE
  for _, other in ipairs(waiting) do
    other.awaits, other.follow_up = '', true
    save(other)
  end
  if #waiting > 0 then return #waiting end
  if has_ended and inputs <= job.cursor and job.cursor < 2 * inputs then job.cursor = 2 * inputs end
  if job.cursor == 3 * inputs then
    job.follow_up = false
    save(job)
    return 1
  end
  local lap, index = math.floor(job.cursor / inputs), job.cursor % inputs
  local ids = lines_of(part(job.id, 'after' .. math.floor(index / PAGE)), index % PAGE)
  if lap == 1 then return wait_for(job, ids) end
  for _, id in ipairs(ids) do
    local other = get(id)
    if other then
      other.pins = math.max(other.pins + 1 - lap, 0)
      save(other)
    end
  end
  job.cursor = job.cursor + #ids
  save(job)
  return #ids
end

local function sweep()
  while queue.next_check > 0 and queue.next_check <= now do
    if budget <= 0 then
      events.work.ready = true
      return
    end
    for _, job in ipairs((first('checks', budget, format('%014d', now + 1)))) do
      if budget <= 0 then break end
      budget = budget - (job.follow_up and follow_up(job) or wake(job))
    end
    budget = budget - ROUND_COST
    local job = first('checks', 1)[1]
    queue.next_check = job and check_at(job) or 0
  end
end
