-- `_line.py` in Lua, with a shelf of Redis keys. Writes are gathered, so that many steps share a
-- few commands. `_redis_store.py` puts constants and the entry's codec before this file.

local call, format, unpack = redis.call, string.format, unpack
local prefix, keep_for = KEYS[1], tonumber(ARGV[1])
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local FINAL = {done = true, failed = true, cancelled = true, expired = true}
local HOLDS_KEY = {behind = true, ready = true, parked = true, held = true, waiting = true}

local saved_queue = call('GET', prefix .. 'queue')
local queue = saved_queue and cmsgpack.unpack(saved_queue)
  or {number = 0, next_check = 0, last_end = 0, paused = '', members = {}, tallies = {}}
local events, readied = {changes = {}, work = {}}, 0
local jobs, changed_jobs, numbers, changed_numbers, changed_sets = {}, {}, {}, {}, {}
local requests, new_results = {}, {}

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

local function read_ahead(names)
  for from = 1, #names, 2000 do
    local to = math.min(from + 1999, #names)
    for i, value in ipairs(call('HMGET', prefix .. 'numbers', unpack(names, from, to))) do
      local name = names[from + i - 1]
      numbers[name] = numbers[name] or tonumber(value) or 0
    end
  end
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

local function place_in_line(job)
  return job.pool == 'held' and '0' .. job.place:sub(2) or job.place
end

local function check_at(job)
  local at = job.due
  if job.deadline > 0 and (at == 0 or job.deadline < at) then at = job.deadline end
  if job.forget_at > 0 and (at == 0 or job.forget_at < at) then at = job.forget_at end
  return at
end

-- A set's member is the text that it sorts by, a space, and the job's id. With `age` and `listed` a
-- job has 32 fields. One more would make Lua rebuild the table of each job that it reads.
local function listings(job)
  local pool, sets, age = job.pool, {}, job.age
  if not age then
    age = format('%013d%012d ', job.since, job.number) .. job.id
    job.age = age
  end
  local tail = age:sub(14)
  if pool ~= '' then
    local state = pool == 'delayed' and pool or job.state
    sets['state:' .. state] = age
    if job.owner ~= '' then sets['owner:' .. state .. ':' .. job.owner] = age end
  end
  if HOLDS_KEY[pool] then
    if job.key ~= '' then sets['key:' .. job.key] = format('%012d ', job.entered) .. job.id end
    if pool == 'ready' then sets.ready = job.place .. ' ' .. job.id
    elseif pool ~= 'waiting' and job.state == 'queued' then
      sets.blocked = place_in_line(job) .. ' ' .. job.id
    end
    if job.owner ~= '' and (pool == 'parked' or pool == 'held') then
      sets[pool .. ':' .. job.owner] = job.place .. ' ' .. job.id
    end
  elseif pool == 'ended' then sets.ended = tail
  elseif pool == 'awaited' and not FINAL[job.state] then
    sets.awaited = tail
    if job.state == 'queued' then sets.blocked = job.place .. ' ' .. job.id end
  end
  if job.holder ~= '' then sets['member:' .. job.holder] = tail end
  local at = check_at(job)
  if at > 0 then sets.checks = format('%014d', at) .. tail end
  if job.news_at > 0 then sets.news = format('%014d', job.news_at) .. tail end
  return sets, at
end

local function change_set(name, member, is_in)
  local changes = changed_sets[name]
  if changes then changes[member] = is_in else changed_sets[name] = {[member] = is_in} end
end

local function relist(job, after)
  local before = job.listed
  for name, member in pairs(before) do
    if after[name] ~= member then change_set(name, member, false) end
  end
  for name, member in pairs(after) do
    if before[name] ~= member then change_set(name, member, true) end
  end
  job.listed = after
end

local function get(id, with_request)
  local job, entry = jobs[id], nil
  if job == nil then
    if with_request then
      entry, requests[id] = unpack(call('HMGET', prefix .. 'job:' .. id, 'entry', 'request'))
    else entry = call('HGET', prefix .. 'job:' .. id, 'entry') end
    job = entry and decoded(entry)
    if job then job.listed = listings(job) end
    jobs[id] = job
  end
  return job
end

local function first(name, count, reverse)
  local found = call(reverse and 'ZREVRANGE' or 'ZRANGE', write_set(name), 0, count - 1)
  local list = {}
  for _, member in ipairs(found) do
    local job = get(member:sub(member:find(' ', 1, true) + 1), name == 'ready')
    if job then list[#list + 1] = job
    else call('ZREM', prefix .. name, member) end  -- Its key was evicted, or deleted by hand.
  end
  return list
end

local function save(job)
  local sets, at = listings(job)
  relist(job, sets)
  jobs[job.id], changed_jobs[job.id] = job, job
  if at > 0 and (queue.next_check == 0 or at < queue.next_check) then queue.next_check = at end
end

local function forget(job)
  relist(job, {})
  jobs[job.id], changed_jobs[job.id], requests[job.id], new_results[job.id] = false, nil, nil, nil
  call('DEL', prefix .. 'job:' .. job.id)
  set_number('message:' .. job.id, 0)
end

local function next_number()
  queue.number = queue.number + 1
  return queue.number
end

local function new_job(id, since)
  local job = with_defaults(id, next_number(), since)
  job.listed = {}
  return job
end

local function move(job, pool)
  local left = job.pool
  job.pool = pool
  save(job)
  if pool == 'ready' or pool == 'delayed' or pool == 'waiting' then
    readied, events.work.ready = readied + 1, true
  end
  if job.key ~= '' and HOLDS_KEY[left] and not HOLDS_KEY[pool] then
    local each = first('key:' .. job.key, 1)[1]
    if each and each.pool == 'behind' then move(each, 'ready') end
  end
  if job.owner ~= '' and (left == 'ready' or left == 'held') and pool ~= left
    and pool ~= 'parked' then
    local each = first('parked:' .. job.owner, 1)[1]
    if each then move(each, 'ready') end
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
  local ahead = job.key ~= '' and first('key:' .. job.key, 1, true)[1]
  if ahead and ahead.round > 0 and ahead.place > job.place then
    job.place = ahead.place:sub(1, 20) .. format('%012d', job.entered)
  end
  move(job, ahead and 'behind' or 'ready')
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
  local place = job.place == '' and '~' or place_in_line(job)
  return rank('ready', place) + rank('blocked', place)
end

local function tell(stream, told)
  local ids = {}
  for id in pairs(told) do ids[#ids + 1] = id end
  if #ids > 0 then
    call('XADD', stream, 'MAXLEN', '~', EVENTS_KEPT, '*', 'ids', cjson.encode(ids))
    call('PEXPIRE', stream, BUCKET * BUCKETS)
  end
end

local function write_all()
  for id, job in pairs(changed_jobs) do
    local key, result = prefix .. 'job:' .. id, new_results[id]
    if result then call('HSET', key, 'entry', encoded(job), 'result', result)
    else call('HSET', key, 'entry', encoded(job)) end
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
    or next(queue.tallies) or queue.overlap then
    if packed ~= saved_queue then call('SET', prefix .. 'queue', packed) end
  end
  for channel, told in pairs(events) do tell(prefix .. channel, told) end
end
