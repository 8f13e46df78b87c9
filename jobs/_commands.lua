-- `_commands.py` in Lua. ARGV is keep_for, and then a MessagePack list of calls.

local commands, inbox = {}, prefix .. 'inbox'
local unadmitted = call('LLEN', inbox)

local function time_until(at) return at > 0 and math.max(at - now, 1) or 0 end

local function progress_of(job, waited) return {job.state, job.attempts, job.error, waited or false} end

local function view(job, most_bytes)
  local shown, is_followed_up = shown_of(job), job.pool == 'dependent' and queue.next_check == 1
  shown.result = job.state == 'done' and part(job.id, 'result') or ''
  shown.traceback = job.error ~= '' and part(job.id, 'traceback') or ''
  shown.request = job.size <= most_bytes and part(job.id, 'request') or ''
  shown.position = job.state == 'queued' and not NOT_DUE[job.pool] and position(job) or -1
  shown.now, shown.check_in = now, is_followed_up and 1 or time_until(check_at(job))
  return shown
end

local function is_whole(job) return job and (job.pool ~= '' or job.state ~= 'queued') end

local function store(job, key, request)
  set_part(job.id, 'request', request)
  job.key, job.stored, job.forget_at, job.size = key, true, 0, #request
end

local function cancel(job)
  local unfinished = is_kept(job) and not FINAL_STATES[job.state]
  if unfinished then end_as(job, 'cancelled') end
  return unfinished
end

local function supersede(key)
  local found, kept, size = first('key:' .. key, EVERY), {}, 0
  for _, job in ipairs((first('later:' .. key, EVERY))) do found[#found + 1] = job end
  table.sort(found, function(job, other) return job.number > other.number end)
  for _, job in ipairs(found) do
    if cancel(job) and #kept < MOST_SUPERSEDED and size <= LARGEST_REQUEST then
      local lines = job.superseded and lines_of(part(job.id, 'superseded'), 0) or {}
      lines[#lines + 1] = part(job.id, 'request')
      for i = #lines, 1, -1 do
        size = size + #lines[i]
        if #kept == 0 or (#kept < MOST_SUPERSEDED and size <= LARGEST_REQUEST) then
          table.insert(kept, 1, lines[i])
        end
      end
      set_part(job.id, 'superseded', '')
      job.superseded = false
      save(job)
    end
  end
  return table.concat(kept, '\n')
end

local function admit(submission, submitted)
  local options, rows = unpack(cjson.decode(submission))
  local fresh, owner, priority, delay, ttl, supersedes, superseded, inputs, after = unpack(options)
  for _, row in ipairs(rows) do
    local id, key = row[1], row[2]
    local job = not fresh and find(id)
    if not is_whole(job) then
      if job then forget(job) end
      job = new_job(id, submitted + delay)
      job.owner, job.priority, job.submitted = owner, priority, submitted
      job.deadline = ttl > 0 and job.since + ttl or 0
      store(job, key, row[3])
      local replaced = supersedes and supersede(key) or superseded
      job.superseded = replaced ~= ''
      if job.superseded then set_part(id, 'superseded', replaced) end
      for i, page in ipairs(after) do set_part(id, 'after' .. (i - 1), page) end
      if inputs > 0 then
        job.inputs, job.follow_up = inputs, true
        changed(job)
        move(job, 'dependent')
      else enter(job) end
    end
  end
  return #rows
end

-- Many jobs wait in the inbox, and so does whatever comes after them.
function commands.submit(submission, job_count)
  if queue.paused ~= '' then return queue.paused end
  if job_count > PAGE or unadmitted > 0 then
    unadmitted = call('RPUSH', inbox, format('%013d', now) .. submission)
    events.work.ready, events.changes[''] = true, true
  else admit(submission, now) end
  return ''
end

function commands.receive(id, request, key)
  if number('message:' .. id) > 0 then return set_number('message:' .. id, 0) end
  local job = find(id) or new_job(id, now)
  if job.stored then return end
  store(job, key, request)
  if not FINAL_STATES[job.state] then return enter(job) end
  changed(job)
  events.work.ended = true
  move(job, 'ended')
end

function commands.unknown(ids)
  for _, id in ipairs(ids) do
    if not is_whole(find(id)) then return id end
  end
end

function commands.cancel(id)
  local job = find(id)
  return job and {cancel(job)}
end

function commands.cancel_page(name, before, owner)
  local cancelled, found, rest = 0, first(name, MOST_AT_ONCE, before, true)
  for _, job in ipairs(found) do
    if (owner == '' or owner == job.owner) and cancel(job) then cancelled = cancelled + 1 end
  end
  return {cancelled, rest}
end

function commands.pause(reason) queue.paused = reason end

local function fits(job, per_owner)
  if job.owner ~= '' and per_owner > 0 and rank('held:' .. job.owner, '~') >= per_owner then
    move(job, 'parked')
  end
  return job.pool == 'ready'
end

function commands.take(member, lease, ticket, limit, per_owner, max_attempts)
  queue.members[member], reads_requests = now + lease, per_owner == 0
  local taken, skipped = {}, 0
  while #taken < limit do
    local before, ready = readied, first('ready', limit - #taken + skipped)
    if #ready == 0 then break end
    if skipped >= MOST_AT_ONCE then return {taken, 1} end
    for _, job in ipairs(ready) do
      if #taken == limit or before ~= readied then break end
      if is_kept(job) and job.pool == 'ready' and fits(job, per_owner) then
        end_turn(job, true)
        job.holder, job.ticket = member, ticket
        local started = job.attempts < max_attempts and {start(job, ticket)}
        move(job, 'held')
        taken[#taken + 1] = {job.id, part(job.id, 'request'), job.since, job.attempts, job.crashes,
          job.handed_back, job.owner ~= '', job.inputs, job.superseded, started}
      else skipped = skipped + 1 end
    end
  end
  return {taken, time_until(queue.next_check)}
end

function commands.take_ended(member, lease, ticket)
  queue.members[member] = now + lease
  local taken, size = {}, 0
  for i, job in ipairs((first('ended', MOST_AT_ONCE / 5))) do
    if size >= TEXT_PER_CALL then break end
    job.holder, job.ticket, size = member, ticket, size + job.size
    move(job, 'announcing')
    taken[i] = {job.id, part(job.id, 'request'), progress_of(job)}
  end
  return taken
end

local function held(id, ticket)
  local job = find(id)
  return job and job.ticket == ticket and job
end

function commands.claim(id, ticket, run, max_attempts)
  local job, waited = held(id, ticket), false
  if job and not FINAL_STATES[job.state] and job.run ~= run then
    if job.attempts >= max_attempts then
      job.error = job.state == 'running' and WORKER_DIED or job.error ~= '' and job.error or NEVER_RAN
      end_as(job, 'failed', ticket)
    else
      waited = start(job, run)
      save(job)
    end
  end
  return job and progress_of(job, waited)
end

function commands.progress(id, run, stage)
  local job = find(id)
  if job and job.state == 'running' and job.run == run then
    job.stage = stage
    changed(job)
    save(job)
  end
end

function commands.finish(id, result, ticket)
  local job = find(id)
  if job and not FINAL_STATES[job.state] then
    set_part(id, 'result', result)
    if job.error ~= '' then set_part(id, 'traceback', '') end
    job.error = ''
    end_as(job, 'done', ticket)
  end
  return job and job.ticket == ticket and progress_of(job)
end

function commands.fail(id, traceback, ticket, run, reason, is_last)
  local job = held(id, ticket)
  if job and job.state == 'running' and job.run == run then
    job.error = reason
    set_part(id, 'traceback', traceback)
    if is_last then end_as(job, 'failed', ticket)
    else
      requeue(job, false)
      save(job)
    end
  end
  return job and progress_of(job)
end

function commands.postpone(id, ticket, wait)
  local job = held(id, ticket)
  if not job then return end
  if job.state == 'running' then
    job.since = now + wait
    requeue(job, true, job.stage)
  end
  let_go(job, wait, 'postponed')
end

function commands.hand_back(id, ticket, wait, note)
  local job = held(id, ticket)
  if not job then return end
  if note ~= '' then job.handed_back = note end
  let_go(job, wait, 'waiting')
end

function commands.release(id, ticket)
  local job = held(id, ticket)
  if not job then return end
  job.holder, job.ticket, job.forget_at = '', '', forget_at
  move(job, 'done')
end

function commands.leave(member, crashed)
  for _, job in ipairs((first('member:' .. member, EVERY))) do let_go(job, 0, 'ready', crashed) end
  queue.members[member] = nil
end

function commands.renew(member, lease, evict)
  queue.members[member] = now + lease
  for name, ends in pairs(queue.members) do
    if evict and ends <= now then commands.leave(name, true) end
  end
  local rows = first('member:' .. member, EVERY)
  for i, job in ipairs(rows) do rows[i] = {job.id, job.ticket, job.state} end
  return rows
end

function commands.read(id, most_bytes)
  local job = find(id)
  return job and view(job, most_bytes)
end

commands.part = part

function commands.newest(name, limit, before, most_bytes)
  local views = first(name, limit, before, true)
  for i, job in ipairs(views) do views[i] = view(job, most_bytes) end
  return views
end

function commands.count(name) return rank(name, '~') end

function commands.totals()
  local total = {}
  for _, each in pairs(recent()) do
    for name, amount in pairs(each) do
      if amount > 0 then total[name] = (total[name] or 0) + amount end
    end
  end
  return total
end

function commands.overview()
  local job = first('state:queued', 1)[1]
  return {queued = rank('state:queued', '~'), running = rank('state:running', '~'),
    delayed = rank('state:delayed', '~'), oldest = job and now - job.since or 0,
    paused = queue.paused, unannounced = rank('ended', '~') > 0}
end

function commands.take_changed(ticket, lease, limit)
  local taken, next_look = first('news', limit, format('%014d', now + 1)), queue.next_check
  for i, job in ipairs(taken) do
    job.notifier_lease, job.stale, job.notify_at = ticket, false, now + lease
    save(job)
    taken[i] = {view(job, EVERY), job.notified}
  end
  local job = first('news', 1)[1]
  if job and (next_look == 0 or job.notify_at < next_look) then next_look = job.notify_at end
  return {taken, time_until(next_look)}
end

function commands.keep_notifying(id, ticket, lease)
  local job = find(id)
  if not job or job.notifier_lease ~= ticket then return end
  job.notify_at = now + lease
  save(job)
  return true
end

function commands.notified(id, ticket, note, quiet, again)
  local job = find(id)
  if job and job.notifier_lease == ticket then
    job.notifier_lease, job.notified, job.quiet_until = '', note, now + quiet
    job.notify_at = again > 0 and now + again or 0
    if job.stale then changed(job) end
    save(job)
  end
end

function commands.last_notified(id, forgets)
  local job = find(id)
  if job and forgets then
    job.notified, job.quiet_until = '', 0
    changed(job)
    save(job)
  end
  return job and job.notified or ''
end

local replies, admitted = has_left_format_1 and {}, 0
if replies then
  sweep()
  local job_count, size = 0, 0
  while ADMITS and admitted < unadmitted and job_count < MOST_AT_ONCE and size < TEXT_PER_CALL do
    local item = call('LINDEX', inbox, admitted)
    job_count = job_count + admit(item:sub(14), tonumber(item:sub(1, 13)))
    admitted, size = admitted + 1, size + #item
    sweep()
  end
  unadmitted = unadmitted - admitted
  for i, each in ipairs((cmsgpack.unpack(ARGV[2]))) do
    replies[i] = each[1] and unadmitted > 0 and unadmitted or {}
    for j, command in ipairs(each[1] and unadmitted > 0 and NONE or each[2]) do
      replies[i][j] = commands[command[1]](unpack(command, 2)) or false
      sweep()
    end
  end
  any_awaited = any_awaited and release_awaited()
end
write_all()
if admitted > 0 then call('LTRIM', inbox, admitted, -1) end
return replies and cmsgpack.pack(replies)
