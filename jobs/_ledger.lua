-- `_ledger.py` in Lua. ARGV is keep_for, and then a MessagePack list of steps.

local steps, sums = {}, nil

local function recent()
  local kept, oldest = {}, math.floor(now / BUCKET) - BUCKETS
  for bucket, tally in pairs(queue.tallies) do
    if tonumber(bucket) > oldest then kept[bucket] = tally end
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
  if job.teller ~= '' then job.stale = true
  elseif job.stored then
    local at = FINAL[job.state] and now or math.max(now, job.quiet_until)
    if job.news_at == 0 or at < job.news_at then job.news_at = at end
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
  if ticket ~= job.ticket then events.work.ended = true end
  end_turn(job, false)
  job.state, job.due, job.deadline = state, 0, 0
  if job.pool == 'awaited' then job.forget_at = now + LONGEST_UNREAD end  -- unless it is admitted
  changed(job)
  move(job, job.stored and job.pool ~= 'held' and 'ended' or job.pool)
end

local function is_kept(job)
  if follow_format_1(job) then end_as(job, 'cancelled') end
  if job.deadline > 0 and job.deadline <= now then end_as(job, 'expired') end
  if job.forget_at > 0 and job.forget_at <= now then
    if number('message:' .. job.id) == 0 or job.since + LONGEST_UNREAD < now then
      forget(job)
      if queue.overlap then call('DEL', old .. 'job:' .. job.id) end
      return false
    end
    job.forget_at = now + keep_for
    save(job)
  end
  return true
end

local function find(id)
  local job = get(id) or from_format_1(id)
  return job and is_kept(job) and job
end

local function stored(job, field) return call('HGET', prefix .. 'job:' .. job.id, field) or '' end

local function has_room(job, per_owner)
  if job.owner ~= '' and per_owner > 0 and rank('held:' .. job.owner, '~') >= per_owner then
    move(job, 'parked')
  end
  return job.pool == 'ready'
end

local function hold(job, pool, member, ticket, starts, waited)
  job.holder, job.ticket = member, ticket
  move(job, pool)
  return {job.id, requests[job.id] or stored(job, 'request'), job.since, job.attempts, job.crashes, job.handed_back,
    starts, waited}
end

local function start(job, run)
  local waited = job.started == 0 and now - job.since
  if waited then
    count('started', 1)
    count('waited', waited)
  end
  job.state, job.run, job.started, job.stage, job.deadline = 'running', run, now, '', 0
  job.attempts = job.attempts + 1
  changed(job)
  return waited
end

local function requeue(job, refund)
  job.state, job.stage, job.attempts = 'queued', '', job.attempts - (refund and 1 or 0)
  changed(job)
end

local function let_go(job, wait, crashed)
  job.holder, job.ticket, job.crashes = '', '', job.crashes + (crashed and 1 or 0)
  if FINAL[job.state] then return move(job, 'ended') end
  if job.state == 'running' and job.run ~= '' and not crashed then requeue(job, true) end
  job.run, job.due = '', wait > 0 and now + wait or 0
  move(job, wait > 0 and 'waiting' or 'ready')
end

local function time_until(at) return at > 0 and math.max(at - now, 1) or 0 end

local function view(job)
  return {id = job.id, number = job.number, since = job.since, state = job.state, stage = job.stage,
    attempts = job.attempts, error = job.error, owner = job.owner, priority = job.priority,
    position = job.state == 'queued' and job.pool ~= 'delayed' and position(job) or -1,
    result = job.state == 'done' and (new_results[job.id] or stored(job, 'result')) or '',
    ran_for = job.started > 0 and now - job.started or 0,
    due_in = time_until(job.due), check_in = job.pool == 'awaited' and 1000 or time_until(check_at(job))}
end

local function sweep()
  if queue.next_check == 0 or queue.next_check > now then return end
  local due = math.min(rank('checks', format('%014d', now + 1)), MOST_AT_ONCE)
  for _, job in ipairs(due > 0 and first('checks', due) or {}) do
    if is_kept(job) and job.due > 0 and job.due <= now then
      if job.pool == 'delayed' then
        changed(job)
        join(job)
      else
        job.due = 0
        move(job, 'ready')
      end
    end
  end
  local job = first('checks', 1)[1]
  queue.next_check = job and check_at(job) or 0
end

function steps.create(id, owner, priority, delay, ttl)
  local job = find(id)
  if not job then
    if queue.paused ~= '' then return queue.paused end
    job = new_job(id, now + delay)
    job.owner, job.priority, job.deadline = owner, priority, ttl > 0 and job.since + ttl or 0
    job.forget_at = now + keep_for
    save(job)
  end
  return job.pool == '' and job.state == 'queued'
end

local any_awaited

function steps.admit(id, request, key, from_topic)
  local job = find(id) or new_job(id, now)
  if job.stored or (job.pool == 'awaited' and not from_topic) then return end
  job.forget_at = 0
  if any_awaited == nil then any_awaited = rank('awaited', '~') > 0 end
  if any_awaited and not from_topic and job.since <= now and job.state == 'queued'
    and call('HGET', old .. 'job:' .. id, 'uuid') ~= MOVED then
    take_turn(job)
    return move(job, 'awaited')
  end
  call('HSET', prefix .. 'job:' .. id, 'request', request)
  job.key, job.stored = key, true
  set_number('message:' .. id, job.since > now and ACK or HOLD)
  changed(job)
  if FINAL[job.state] then
    events.work.ended = true
    move(job, 'ended')
  elseif job.since > now then
    job.due = job.since
    move(job, 'delayed')
  else join(job) end
end

function steps.check_messages(ids, hurry)
  local verdicts, names = {}, {}
  for i, id in ipairs(ids) do names[i] = 'message:' .. id end
  read_ahead(names)
  for i, id in ipairs(ids) do
    local name = names[i]
    local verdict = number(name)
    if verdict == 0 then
      local job = find(id)
      verdict = job and job.stored and ACK or ADMIT
    elseif hurry or verdict == ACK then
      set_number(name, 0)
      verdict = ACK
    end
    verdicts[i] = verdict
  end
  return verdicts
end

function steps.cancel(id)
  local job = find(id)
  if not job then return end
  local unfinished = not FINAL[job.state]
  if unfinished then end_as(job, 'cancelled') end
  return {unfinished}
end

function steps.pause(reason) queue.paused = reason end

function steps.take(member, lease, ticket, limit, per_owner, max_attempts)
  queue.members[member] = now + lease
  local taken, skipped = {}, 0
  while #taken < limit do
    local ready, before = first('ready', limit - #taken + skipped), readied
    if #ready == 0 then break end
    if skipped >= MOST_AT_ONCE then return {taken, 1} end
    for _, job in ipairs(ready) do
      if #taken == limit or before ~= readied then break end
      if is_kept(job) and job.pool == 'ready' and has_room(job, per_owner) then
        end_turn(job, true)
        local starts = job.attempts < max_attempts
        local waited = starts and start(job, ticket)
        taken[#taken + 1] = hold(job, 'held', member, ticket, starts, waited)
      else skipped = skipped + 1 end
    end
  end
  return {taken, time_until(queue.next_check)}
end

function steps.take_ended(member, lease, ticket)
  queue.members[member] = now + lease
  local taken = {}
  for i, job in ipairs(first('ended', MOST_AT_ONCE / 10)) do
    taken[i] = hold(job, 'announcing', member, ticket, false, false)
  end
  return taken
end

function steps.claim(id, ticket, run, max_attempts)
  local job, waited = find(id), false
  if not job or job.ticket ~= ticket then return end
  if not FINAL[job.state] and job.run ~= run then
    if job.attempts >= max_attempts then
      job.error = job.state == 'running' and WORKER_DIED or job.error ~= '' and job.error or NEVER_RAN
      end_as(job, 'failed', ticket)
    else
      waited = start(job, run)
      save(job)
    end
  end
  return {job.state, job.attempts, job.error, waited}
end

function steps.progress(id, run, stage)
  local job = find(id)
  if job and job.state == 'running' and job.run == run then
    job.stage = stage
    changed(job)
    save(job)
  end
end

function steps.finish(id, detail, outcome, ticket, run)
  local job = find(id)
  if not job then return end
  if outcome == 'done' and not FINAL[job.state] then
    new_results[id], job.error = detail, ''
    end_as(job, 'done', ticket)
  elseif job.state == 'running' and job.run == run and job.ticket == ticket then
    if detail ~= '' then job.error = detail end
    if outcome == 'failed' then end_as(job, 'failed', ticket)
    else
      requeue(job, outcome == 'refund')
      save(job)
    end
  end
  return job.ticket == ticket and {job.state, job.attempts, job.error, false}
end

function steps.release(id, ticket)
  local job = find(id)
  if job and job.ticket == ticket then
    job.holder, job.ticket, job.forget_at = '', '', now + keep_for
    move(job, 'done')
    if number('message:' .. id) > 0 then set_number('message:' .. id, ACK) end
  end
end

function steps.hand_back(id, ticket, wait, note)
  local job = find(id)
  if job and job.ticket == ticket then
    if note ~= '' then job.handed_back = note end
    let_go(job, wait, false)
  end
end

function steps.leave(member, crashed)
  for _, job in ipairs(first('member:' .. member, EVERY)) do let_go(job, 0, crashed) end
  queue.members[member] = nil
end

function steps.renew(member, lease, evict)
  queue.members[member] = now + lease
  for other, ends in pairs(queue.members) do
    if evict and ends <= now then steps.leave(other, true) end
  end
  local held = {}
  for i, job in ipairs(first('member:' .. member, EVERY)) do
    is_kept(job)
    held[i] = {job.id, job.ticket, FINAL[job.state] or false}
  end
  return held
end

function steps.read(id)
  local job = find(id)
  return job and view(job)
end

function steps.request(id) return call('HGET', prefix .. 'job:' .. id, 'request') end

function steps.newest(name, limit)
  local views = {}
  for i, job in ipairs(first(name, limit, true)) do views[i] = view(job) end
  return views
end

function steps.tally()
  local total = {}
  for _, tally in pairs(recent()) do
    for name, amount in pairs(tally) do
      if amount > 0 then total[name] = (total[name] or 0) + amount end
    end
  end
  return total
end

function steps.overview()
  if queue.overlap then
    for _, job in ipairs(first('awaited', MOST_AT_ONCE)) do is_kept(job) end
  end
  local oldest = first('state:queued', 1)[1]
  return {queued = rank('state:queued', '~'), running = rank('state:running', '~'),
    delayed = rank('state:delayed', '~'), oldest = oldest and now - oldest.since or 0,
    paused = queue.paused, unannounced = rank('ended', '~') > 0, awaited = rank('awaited', '~') > 0}
end

function steps.take_news(ticket, lease, limit)
  local taken, next_look = {}, queue.next_check
  for i, job in ipairs(first('news', limit)) do
    if job.news_at > now then
      if next_look == 0 or job.news_at < next_look then next_look = job.news_at end
      break
    end
    job.teller, job.stale, job.news_at = ticket, false, now + lease
    save(job)
    taken[i] = {view(job), stored(job, 'request'), job.shown}
  end
  return {taken, time_until(next_look)}
end

function steps.keep_news(id, ticket, lease)
  local job = find(id)
  if not job or job.teller ~= ticket then return end
  job.news_at = now + lease
  save(job)
  return true
end

function steps.told(id, ticket, shown, quiet, again)
  local job = find(id)
  if job and job.teller == ticket then
    job.teller, job.shown, job.quiet_until = '', shown, now + quiet
    job.news_at = again > 0 and now + again or 0
    if job.stale then changed(job) end
    save(job)
  end
end

local replies = leave_format_1() and {}
if replies then
  sweep()
  local asked, names = cmsgpack.unpack(ARGV[2]), {}
  for _, step in ipairs(asked) do
    if step[1] == 'release' then names[#names + 1] = 'message:' .. step[2] end
  end
  read_ahead(names)
  for i, step in ipairs(asked) do replies[i] = steps[step[1]](unpack(step, 2)) or false end
end
write_all()
tell_format_1()
return replies and cmsgpack.pack(replies)
