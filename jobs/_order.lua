-- `_order.py` in Lua, on Redis keys. Writes are gathered, so that many jobs share a few calls to Redis.
--
-- `_redis_store.py` puts constants before this file. An entry stays the array that it is stored as:
-- each field of a variable named job or other is replaced by its index before the script is sent.

local call, format, unpack = redis.call, string.format, unpack
local prefix, keep_for = KEYS[1], tonumber(ARGV[1])
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local saved_queue = call('GET', prefix .. 'queue')
local queue = saved_queue and cmsgpack.unpack(saved_queue)
  or {number = 0, next_check = 0, last_end = 0, paused = '', members = {}, tallies = {}}
if (queue.version or 2) > VERSION then return redis.error_reply('ERR ' .. TOO_NEW) end
queue.version = VERSION
local events, readied, reads_requests = {changes = {}, work = {}}, 0, false
local jobs, changed_jobs, numbers, changed_numbers, changed_sets = {}, {}, {}, {}, {}
local listed, requests, changed_parts, NONE = {}, {}, {}, {}

-- Lua's stack holds only so many arguments.
local function call_in_parts(command, key, arguments)
  for i = 1, #arguments, 2000 do
    call(command, key, unpack(arguments, i, math.min(i + 1999, #arguments)))
  end
end

local function number(name)
  local value = numbers[name]
  if not value then
    value = tonumber(call('HGET', prefix .. 'numbers', name)) or 0
    numbers[name] = value
  end
  return value
end

local function set_number(name, value) numbers[name], changed_numbers[name] = value, true end

local function write_set(name)
  local changes = changed_sets[name]
  if changes then
    local added, removed, a, r = {}, {}, 0, 0
    for member, is_in in pairs(changes) do
      if is_in then added[a + 1], added[a + 2], a = '0', member, a + 2
      else removed[r + 1], r = member, r + 1 end
    end
    call_in_parts('ZREM', prefix .. name, removed)
    call_in_parts('ZADD', prefix .. name, added)
    changed_sets[name] = nil
  end
  return prefix .. name
end

local function rank(name, sort) return call('ZLEXCOUNT', write_set(name), '-', '(' .. sort) end

local function place_in_queue(pool, place) return pool == 'held' and '0' .. place:sub(2) or place end

local function check_at(job)
  local at = job.follow_up and 1 or job.due
  if job.deadline > 0 and (at == 0 or job.deadline < at) then at = job.deadline end
  if job.forget_at > 0 and (at == 0 or job.forget_at < at) then at = job.forget_at end
  return at
end

local function change_set(name, member, is_in)
  local changes = changed_sets[name]
  if changes then changes[member] = is_in else changed_sets[name] = {[member] = is_in} end
end

-- A set's member is the text that it sorts by, a space, and the job's id.
local function list_by_age(job, state, member, is_in)
  change_set('state:' .. state, member, is_in)
  if job.owner ~= '' then change_set('owner:' .. state .. ':' .. job.owner, member, is_in) end
end

local function list_by_pool(job, pool, state, place, tail, is_in)
  if HOLDS_KEY[pool] then
    if job.key ~= '' then change_set('key:' .. job.key, format('%012d ', job.entered) .. job.id, is_in) end
    if pool == 'ready' then change_set('ready', place .. ' ' .. job.id, is_in)
    elseif state == 'queued' and pool ~= 'waiting' and pool ~= 'postponed' then
      change_set('blocked', place_in_queue(pool, place) .. ' ' .. job.id, is_in)
    end
    if job.owner ~= '' and (pool == 'parked' or pool == 'held') then
      change_set(pool .. ':' .. job.owner, place .. ' ' .. job.id, is_in)
    end
  elseif pool == 'ended' then change_set('ended', tail, is_in)
  elseif NOT_DUE[pool] and job.key ~= '' then change_set('later:' .. job.key, tail, is_in)
  elseif pool == 'awaited' and not FINAL_STATES[state] then
    change_set('awaited', tail, is_in)
    if state == 'queued' then change_set('blocked', place .. ' ' .. job.id, is_in) end
  end
end

local function relist_by_name(kind, before, after, tail)
  if before ~= '' then change_set(kind .. before, tail, false) end
  if after ~= '' then change_set(kind .. after, tail, true) end
end

local function relist_by_time(name, before, after, tail)
  if before > 0 then change_set(name, format('%014d', before) .. tail, false) end
  if after > 0 then change_set(name, format('%014d', after) .. tail, true) end
end

-- The fields that say which sets a job is in. `relist` adds its number and id, as members end.
local function listing(job, at)
  return {job.pool, job.state, job.place, job.since, job.holder, job.awaits, at, job.notify_at, false}
end

-- `JobEntry.listings`, but only for what has changed.
local function relist(job, at)
  local was = listed[job]
  local pool, state, place, since, holder, awaits, checked, notify_at, tail = unpack(was)
  tail = tail or format('%012d ', job.number) .. job.id
  local before = pool ~= '' and (NOT_DUE[pool] and 'delayed' or state)
  local after = job.pool ~= '' and (NOT_DUE[job.pool] and 'delayed' or job.state)
  if before ~= after or since ~= job.since then
    local age = format('%013d', since) .. tail
    if before then list_by_age(job, before, age, false) end
    if since ~= job.since then age = format('%013d', job.since) .. tail end
    if after then list_by_age(job, after, age, true) end
  end
  if pool ~= job.pool or state ~= job.state or place ~= job.place then
    list_by_pool(job, pool, state, place, tail, false)
    list_by_pool(job, job.pool, job.state, job.place, tail, true)
  end
  if holder ~= job.holder then relist_by_name('member:', holder, job.holder, tail) end
  if awaits ~= job.awaits then relist_by_name('after:', awaits, job.awaits, tail) end
  if checked ~= at then relist_by_time('checks', checked, at, tail) end
  if notify_at ~= job.notify_at then relist_by_time('news', notify_at, job.notify_at, tail) end
  was[1], was[2], was[3], was[4], was[5] = job.pool, job.state, job.place, job.since, job.holder
  was[6], was[7], was[8], was[9] = job.awaits, at, job.notify_at, tail
end

local function part(id, name)
  local changed = changed_parts[id] or NONE
  for i = #changed - 1, 1, -2 do
    if changed[i] == name then return changed[i + 1] end
  end
  return name == 'request' and requests[id] or call('HGET', prefix .. 'job:' .. id, name) or ''
end

local function set_part(id, name, text)
  local changed = changed_parts[id]
  if changed then changed[#changed + 1], changed[#changed + 2] = name, text
  else changed_parts[id] = {name, text} end
end

local function get(id, with_request)
  local job, entry = jobs[id], nil
  if job == nil then
    if with_request then
      local found = call('HMGET', prefix .. 'job:' .. id, 'entry', 'request')
      entry, requests[id] = found[1], found[2]
    else entry = call('HGET', prefix .. 'job:' .. id, 'entry') end
    -- Without its header the array comes as separate values, and so fills a table of the right size.
    job = entry and {cmsgpack.unpack(entry:sub(4))}
    if job then
      for i = #job + 1, #DEFAULTS do job[i] = DEFAULTS[i] end
      listed[job] = listing(job, check_at(job))
    end
    jobs[id] = job
  end
  return job
end

-- Also gives the text that the last one sorts by.
local function first(name, count, before, reverse)
  local key, last, list = write_set(name), '(' .. (before or '~'), {}
  local found = reverse and call('ZREVRANGEBYLEX', key, last, '-', 'LIMIT', 0, count)
    or call('ZRANGEBYLEX', key, '-', last, 'LIMIT', 0, count)
  for _, member in ipairs(found) do
    local job = get(member:sub(member:find(' ', 1, true) + 1), name == 'ready' and reads_requests)
    if job then list[#list + 1] = job
    else call('ZREM', key, member) end  -- Its key was evicted, or deleted by hand.
  end
  return list, #found == count and found[count]:match('^%d*')
end

local function save(job)
  local at = check_at(job)
  relist(job, at)
  jobs[job.id], changed_jobs[job.id] = job, job
  if at > 0 and (queue.next_check == 0 or at < queue.next_check) then queue.next_check = at end
end

local function forget(job)
  local id = job.id
  job.pool, job.holder, job.awaits, job.notify_at = '', '', '', 0
  relist(job, 0)
  jobs[id], changed_jobs[id], requests[id], changed_parts[id] = false, nil, nil, nil
  call('DEL', prefix .. 'job:' .. id)
end

local function next_number()
  queue.number = queue.number + 1
  return queue.number
end

local function new_job(id, since)
  local job = {unpack(DEFAULTS)}
  job.id, job.number, job.since = id, next_number(), since
  listed[job] = listing(job, 0)
  return job
end

local function move(job, pool)
  local left = job.pool
  job.pool = pool
  save(job)
  if pool == 'ready' or pool == 'delayed' or pool == 'waiting' or pool == 'postponed' then
    readied, events.work.ready = readied + 1, true
  end
  if job.key ~= '' and HOLDS_KEY[left] and not HOLDS_KEY[pool] then
    local other = first('key:' .. job.key, 1)[1]
    if other and other.pool == 'behind' then move(other, 'ready') end
  end
  if job.owner ~= '' and (left == 'ready' or left == 'held') and pool ~= left
    and pool ~= 'parked' then
    local other = first('parked:' .. job.owner, 1)[1]
    if other then move(other, 'ready') end
  end
end

local function count_waiting(name, change)
  local waiting = number('waiting:' .. name) + change
  set_number('waiting:' .. name, waiting)
  if waiting == 0 then set_number('round:' .. name, 0) end
end

local function take_turn(job)
  local level = format('%d', job.priority)
  local owner = level .. ':' .. job.owner
  local current = number('round:' .. level)
  job.round = math.max(current, number('round:' .. owner) + 1)
  job.late = job.round == current
  set_number('round:' .. owner, job.round)
  count_waiting(level, 1)
  count_waiting(owner, 1)
  job.place = format('1%07d%012d%012d', TOP_PRIORITY - job.priority, job.round, next_number())
end

local function join(job)
  -- A job that was awaited has its place already.
  if job.place == '' then take_turn(job) else next_number() end
  job.due, job.entered = 0, queue.number
  local other = job.key ~= '' and first('key:' .. job.key, 1, '~', true)[1]
  if other and other.round > 0 and other.place > job.place then
    job.place = other.place:sub(1, 20) .. format('%012d', job.entered)
  end
  move(job, other and 'behind' or 'ready')
end

local function end_turn(job, served)
  if job.round == 0 then return end
  local level = format('%d', job.priority)
  if served then
    local name = 'round:' .. level
    set_number(name, math.max(number(name), job.round + (job.late and 1 or 0)))
    job.place = job.place:sub(1, 8) .. '000000000000' .. job.place:sub(21)
  end
  job.round = 0
  count_waiting(level, -1)
  count_waiting(level .. ':' .. job.owner, -1)
end

local function position(job)
  local place = job.place == '' and '~' or place_in_queue(job.pool, job.place)
  return rank('ready', place) + rank('blocked', place)
end

local function add_event(stream, set)
  local ids = {}
  for id in pairs(set) do ids[#ids + 1] = id end
  if #ids > 0 then
    call('XADD', stream, 'MAXLEN', '~', EVENTS_KEPT, '*', 'ids', cjson.encode(ids))
    call('PEXPIRE', stream, BUCKET * BUCKETS)
  end
end

local function write_all()
  for id, job in pairs(changed_jobs) do
    call('HSET', prefix .. 'job:' .. id, 'entry', cmsgpack.pack(job), unpack(changed_parts[id] or NONE))
  end
  for name in pairs(changed_sets) do write_set(name) end
  local kept, gone = {}, {}
  for name in pairs(changed_numbers) do
    if numbers[name] == 0 then gone[#gone + 1] = name
    else kept[#kept + 1], kept[#kept + 2] = name, format('%d', numbers[name]) end
  end
  call_in_parts('HSET', prefix .. 'numbers', kept)
  call_in_parts('HDEL', prefix .. 'numbers', gone)
  local packed = cmsgpack.pack(queue)
  if queue.number > 0 or saved_queue or queue.paused ~= '' or next(queue.members)
    or next(queue.tallies) then
    if packed ~= saved_queue then call('SET', prefix .. 'queue', packed) end
  end
  for channel, set in pairs(events) do add_event(prefix .. channel, set) end
end
