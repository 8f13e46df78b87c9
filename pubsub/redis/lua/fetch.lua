#!lua flags=allow-oom
-- Says which of the entries that a member has read it may keep, and gives it those that are due.
-- Arguments: the most entries to give, the most of one lane, whether a claim goes uncounted, the
-- lease in ms if it is time to look for dead members, the ids that were read, their lanes, and by
-- lane the first of those ids that is past its share. Last are the group's position at the member's
-- previous look for trimmed entries, and the id up to which it has rebuilt a deleted state.
--#include _lanes

local room, share, uncounted, lease, ids, lanes, surplus, checked, rebuilt = unpack(args)
local reply = {refused = {}, entries = {}}
local bytes, MOST = 0, 1000

local function give(id, lane, deliveries, failure)
  local entry = claim(id, me, uncounted and deliveries > 0 and deliveries or deliveries + 1)
  if entry then
    table.insert(reply.entries, {id, entry[2], deliveries + 1, lane, failure or ''})
    room, bytes = room - 1, bytes + size_of(entry)
  end
  return entry
end

local function has_room() return room > 0 and bytes < MAX_BYTES end

-- A member that keeps order loses all or nothing, or it could go on past an entry that it lost.
local function take_over(member)
  local name, expired = member.name, {}
  if name ~= NOBODY then
    local its_lease = string.match(name, '%-(%d+)ms' .. (is_ordered(name) and ORDERED or '') .. '$')
    expired = redis.call('XPENDING', stream, group, 'IDLE', its_lease or lease, '-', '+', MOST,
      name)
  elseif member.pending > redis.call('ZCARD', waiting) then  -- The state has been deleted.
    expired = redis.call('XPENDING', stream, group, '(' .. rebuilt, '+', MOST, name)
    reply.rebuilt = #expired == MOST and expired[MOST][1] or nil
  end
  if #expired == 0 then return false end
  if name == me then reply.overdue = true; return false end
  reply.more = reply.more or #expired == MOST
  for _, pending in ipairs(is_ordered(name) and pending_of(name) or expired) do
    local id = pending[1]
    local lane = (is_ordered(me) or is_ordered(name) or name == NOBODY) and lane_of_key(id)
    set_aside(id, lane or place_of(id), pending[4])
  end
  return true
end

local function recover()
  local has_left = false
  for _, member in ipairs(consumers()) do
    if member.pending > 0 then
      has_left = take_over(member) or has_left
    elseif member.idle > lease and member.name ~= me then
      redis.call('XGROUP', 'DELCONSUMER', stream, group, member.name)
      has_left = true
    end
  end
  if has_left then set_aside_unasked({}) end
  schedule(0)
  -- Other programs take entries and remove consumers too, so a sample is checked in any case.
  free_abandoned(has_left and redis.call('HGETALL', owners)
    or redis.call('HRANDFIELD', owners, 64, 'WITHVALUES'))
end

-- Redis does not count trimmed entries as read. Correcting its count has each reported once.
-- The count also falls behind in a restart or a failover, so it is believed only if the stream has
-- lost something since `checked`.
local function count_skipped(state)
  local info, read = stream_info(), state['entries-read']
  local position = state['last-delivered-id']
  local unread = position == info['last-generated-id'] and 0 or info.length
  if read and info['entries-added'] - unread > read then
    local missed, first = info['entries-added'] - unread - read, info['first-entry']
    if not first or is_before(checked, first[1]) then
      reply.skipped = math.min(missed, info['entries-added'] - info.length)
    end
    redis.call('XGROUP', 'SETID', stream, group, position, 'ENTRIESREAD', read + missed)
  end
end

-- Entries are taken from a member oldest first, so the first that has a lane speaks for the rest.
local function lost_since_read()
  local first, lost = 1, {}
  while first < #ids and lanes[first] == '' do first = first + 1 end
  if #pending_of(me, ids[first], ids[first]) == 0 then
    for _, id in ipairs(ids) do lost[id] = #pending_of(me, id, id) == 0 end
  end
  return lost
end

local function admit()
  set_aside_unasked(ids)
  schedule(now)
  local lost, names, closed, given, count = lost_since_read(), {}, {}, {}, 0
  for i = 1, #ids do names[i] = lane_named(lanes[i], ids[i]) end
  local records = redis.call('HMGET', owners, unpack(names))
  local scores = redis.call('EXISTS', due) == 1 and redis.call('ZMSCORE', due, unpack(names)) or {}
  for i = 1, #ids do
    local id, lane, record = ids[i], names[i], records[i]
    if lost[id] then
      table.insert(reply.refused, id)
    elseif room == 0 or closed[lane] or scores[i] or surplus[lane] == id
      or (record and find(record, mine, 1, true) ~= 1) then
      closed[lane] = true
      set_aside(id, lane, 0)
      table.insert(reply.refused, id)
    else
      room = room - 1
      if lanes[i] ~= '' then
        given[count + 1], given[count + 2], count = lane, mine .. id, count + 2
      end
    end
  end
  if count > 0 then redis.call('HSET', owners, unpack(given)) end
  schedule(now)
end

-- One that has failed before comes alone, as it may well go back again.
local function give_run(lane, length, any_failed)
  local members = waiting_in(lane, length + 1)
  local taken, last, when = {}, nil, now
  for i = 1, math.min(#members, length) do
    local id = id_of(members[i])
    local failure = any_failed and redis.call('HGET', failures, id)
    when = failure and math.max(tonumber(string.match(failure, '^%d+')), now) or now
    if when > now or not has_room() then break end
    taken[i] = members[i]
    local pending = pending_of(NOBODY, id, id)[1]  -- Another program may have claimed it.
    if pending and give(id, lane, pending[4], failure) then
      last = id
      if failure then break end
    elseif failure then
      redis.call('HDEL', failures, id)
    end
  end
  if #taken > 0 then redis.call('ZREM', waiting, unpack(taken)) end
  if last then redis.call('HSET', owners, lane, mine .. last) end
  if #taken == #members then
    redis.call('ZREM', due, lane)
  else
    redis.call('ZADD', due, last and '+inf' or when, lane)
  end
end

-- Each member takes its part of the lanes that are due, so that a few keys are shared too.
local function give_due()
  local count = redis.call('ZCOUNT', due, '-inf', now)
  if count == 0 or room == 0 then return end
  local members = 0
  for _, member in ipairs(consumers()) do
    if is_ordered(member.name) then members = members + 1 end
  end
  count = math.min(math.ceil(count / math.max(members, 1)), room)
  local length = math.min(math.ceil(room / count), share)
  local any_failed = redis.call('EXISTS', failures) == 1
  for _, lane in ipairs(redis.call('ZRANGE', due, 0, count - 1)) do
    if has_room() then give_run(lane, length, any_failed) end
  end
end

if #ids == 0 then
  local state = groups()[group]
  if not state then return redis.error_reply('NOGROUP the group is gone') end
  reply.position = state['last-delivered-id']
  if lease then count_skipped(state) end
else
  admit()
end
if lease then recover() end
give_due()
finish()
local first = redis.call('ZRANGE', due, '-inf', '(+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
if first[2] then reply.due_in, reply.unfinished = first[2] - now, first[2] == '0' end
reply.wake = (redis.call('XRANGE', wake, '-', '+')[1] or {'0-0'})[1]
reply.deleted = deleted
return cmsgpack.pack(reply)
