"""The steps of a group's member, and the state in which they keep each key in order.

A *lane* is a series of entries that go in order: those of one key, under a hash of it, or a single
entry, under its own place. Beside the stream, a group has six Redis keys, and none when idle:

    owners    hash: a lane -> the consumer that holds its first entries, and the last of those ids.
              Under '' is the id up to which every entry has been looked at for a key.
    waiting   sorted set: "<lane> <place>" of each entry that is set aside. Such an entry stays
              pending, under a consumer that is nobody, and so is safe from trimming.
    due       sorted set: each lane that has entries waiting, by when it may go on. That is never
              while it has an owner, and 0 if a member left it unfinished.
    failures  hash: an id -> the due time, attempt and error with which it was handed back.
    wake      stream: its one entry is replaced when a lane becomes due, which ends blocked reads.
    fences    hash: a consumer -> how many of its scripts have gone unanswered. One that was sent at
              a lower count may still arrive, and is refused. It expires soon after such a failure.

Entries are read with a plain XREADGROUP, so those with no key cost nothing here. A member then asks
`FETCH` which of the keyed ones it may keep. Another member may ask first, about later entries, so
each request begins by setting aside what others have read and not yet asked about.

One more key, `absent`, is declared and never made. While a slot is migrated, Redis refuses a script
that lacks one of its keys. Otherwise one that empties a key would fail halfway.

Each script takes the group, the consumer, its arguments as one MessagePack array, the count for
`fences`, and for how many ms to keep that. None works through more than the members' windows. With
the stream as their only key, which is all that an ACL may allow, they keep no order and set nothing
aside.
"""

from headrace.pubsub.redis._scripts import COMMON, SIZE

# fmt: off

STATE = ("owners", "waiting", "due", "failures", "wake", "fences", "absent")
NOBODY = "headrace:waiting"
ORDERED = ":ordered"  # ends the name of a consumer that keeps keys in order
ALONE = b"-"  # in place of a lane: the entry's own
MOST_ENTRIES = 1000  # in one script; Lua unpacks at most 7,999 values

# A Redis that is out of memory must still be drained.
LANES = "#!lua flags=allow-oom\n" + COMMON + f"""
local NOBODY, ORDERED, MOST = '{NOBODY}', '{ORDERED}', {MOST_ENTRIES}
""" + """
local owners, waiting, due, failures, wake, fences = unpack(KEYS, 2)
local group, me, args = ARGV[1], ARGV[2], cmsgpack.unpack(ARGV[3])
local now, deleted, made_due, newly_waiting = now_ms(), 0, false, {}
local has_state = due ~= nil  -- or else an ACL forbids it
local find = string.find
local mine = me .. ' '  -- begins the record of a lane that is ours

if has_state then
  local ahead = ARGV[4] - (redis.call('HGET', fences, me) or 0)
  if ahead < 0 then return redis.error_reply('STALE it was sent before another that failed') end
  if ahead > 0 and ARGV[5] ~= '0' then
    redis.call('HSET', fences, me, ARGV[4])
    redis.call('PEXPIRE', fences, ARGV[5])
  end
end

-- An id in a form that sorts as text.
local function place_of(id)
  local ms, sequence = string.match(id, '(%d+)-(%d+)')
  return string.char(96 + #ms) .. ms .. string.char(96 + #sequence) .. sequence
end

local function lane_named(lane, id)
  return (lane == '-' or lane == '') and place_of(id) or lane
end

local function lane_of_key(id)
  local entry, lane = redis.call('XRANGE', stream, id, id)[1], nil
  for i = 1, entry and #entry[2] or 0, 2 do
    local name, value = entry[2][i], entry[2][i + 1]
    if name == 'key' then lane = value ~= '' and string.sub(redis.sha1hex(value), 1, 16) or nil end
  end
  return lane
end

local function is_ordered(consumer) return string.sub(consumer, -#ORDERED) == ORDERED end

local function pending_of(consumer, first, last)
  return redis.call('XPENDING', stream, group, first or '-', last or '+', ALL, consumer)
end

local function consumers()
  local result = {}
  for i, fields in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    result[i] = as_table(fields)
  end
  return result
end

local function owner_in(record) return string.match(record or '', '^(.*) (.*)$') end

local function claim(id, consumer, deliveries, ...)
  local entry = redis.call('XCLAIM', stream, group, consumer, 0, id,
    'RETRYCOUNT', math.max(deliveries, 0), ...)[1]
  if not entry then
    redis.call('XACK', stream, group, id)
    if has_state then redis.call('HDEL', failures, id) end
    deleted = deleted + 1
  end
  return entry
end

-- Follow it with `schedule`, once the lane's owner is settled.
local function set_aside(id, lane, deliveries)
  if claim(id, NOBODY, deliveries, 'JUSTID') then
    redis.call('ZADD', waiting, 0, lane .. ' ' .. place_of(id))
    newly_waiting[lane] = true
  end
end

local function schedule(when)
  for lane in pairs(newly_waiting) do
    local is_owned = redis.call('HEXISTS', owners, lane) == 1
    local added = redis.call('ZADD', due, 'NX', is_owned and '+inf' or when, lane)
    made_due = made_due or (added == 1 and not is_owned)
  end
  newly_waiting = {}
end

local function free(lanes, when)
  if #lanes == 0 then return end
  redis.call('HDEL', owners, unpack(lanes))
  if redis.call('EXISTS', due) == 0 then return end
  local scores = {}
  for i, lane in ipairs(lanes) do scores[2 * i - 1], scores[2 * i] = when, lane end
  made_due = redis.call('ZADD', due, 'XX', 'CH', unpack(scores)) > 0 or made_due
end

-- Frees the lanes whose last entry is no longer with their owner.
local function free_abandoned(records)
  for i = 1, #records, 2 do
    local owner, last = owner_in(records[i + 1])
    if owner and #pending_of(owner, last, last) == 0 then free({records[i]}, 0) end
  end
end

local function is_given(id, lane, consumer)
  local owner, last = owner_in(redis.call('HGET', owners, lane))
  return owner == consumer and not is_before(last, id)
end

-- Sets aside the keyed entries that were read and not asked about: all, or those up to the last of
-- `asked`. Some may be our own. A read that was given up on can still arrive, even between the
-- pages of another, and nobody sees its reply.
local function set_aside_unasked(asked)
  local seen, last, is_asked = redis.call('HGET', owners, '') or '0-0', asked[#asked], {}
  if last and not is_before(seen, last) then return end
  for _, id in ipairs(asked) do is_asked[id] = true end
  for _, member in ipairs(consumers()) do
    if member.pending > 0 and is_ordered(member.name) then
      for _, pending in ipairs(pending_of(member.name, '(' .. seen, last)) do
        local id = pending[1]
        local lane = not (is_asked[id] and member.name == me) and lane_of_key(id)
        if lane and not is_given(id, lane, member.name)
          and not is_given(id, place_of(id), member.name) then
          set_aside(id, lane, pending[4] - 1)
        end
      end
    end
  end
  if last then redis.call('HSET', owners, '', last) end
end

local function wake_members()
  local time = redis.call('TIME')
  redis.call('DEL', wake)
  redis.call('XADD', wake, time[1] .. string.format('%06d', time[2]) .. '-0', '', '')
end

-- Wakes the members if there is news for them, and removes the state if nothing is left in it.
local function finish()
  if not has_state then return end
  if redis.call('EXISTS', due) == 1 then
    if made_due and redis.call('ZCOUNT', due, '-inf', '(+inf') > 0 then wake_members() end
    return
  end
  -- Deleting a consumer discards its pending entries for good.
  if #redis.call('XPENDING', stream, group, '-', '+', 1, NOBODY) > 0 then return end
  redis.call('XGROUP', 'DELCONSUMER', stream, group, NOBODY)
  if redis.call('HLEN', owners) == redis.call('HEXISTS', owners, '') then
    redis.call('UNLINK', owners, waiting, failures, wake)
  end
end
"""

# Arguments: the most entries to give, the most of one lane, whether a claim goes uncounted, the
# lease in ms if it is time to look for dead members, the ids that were read, their lanes, and by
# lane the first of those ids that is past its share. Last are the group's position at this member's
# previous look for trimmed entries, the id up to which it has rebuilt a deleted state, and for
# lanes that it holds, how many of their waiting entries it wants now.
FETCH = LANES + SIZE + """
local room, share, uncounted, lease, ids, lanes, surplus, checked, rebuilt, more = unpack(args)
local reply = {refused = {}, entries = {}}
local bytes = 0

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
  if name ~= NOBODY or not has_state then
    expired = redis.call('XPENDING', stream, group, 'IDLE', lease, '-', '+', MOST, name)
  elseif member.pending > redis.call('ZCARD', waiting) then  -- The state has been deleted.
    expired = redis.call('XPENDING', stream, group, '(' .. rebuilt, '+', MOST, name)
    reply.rebuilt = #expired == MOST and expired[MOST][1] or nil
  end
  if #expired == 0 then return false end
  if has_state and name == me then reply.overdue = true; return false end
  reply.more = reply.more or #expired == MOST
  for _, pending in ipairs(is_ordered(name) and has_state and pending_of(name) or expired) do
    local id = pending[1]
    if has_state then
      local lane = (is_ordered(me) or is_ordered(name) or name == NOBODY) and lane_of_key(id)
      set_aside(id, lane or place_of(id), pending[4])
    elseif has_room() then
      give(id, '', pending[4])
    else
      reply.more = true
    end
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
  if not has_state then return end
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
  local info, read = as_table(redis.call('XINFO', 'STREAM', stream)), state['entries-read']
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
  local members = redis.call('ZRANGE', waiting, '[' .. lane .. ' ', '(' .. lane .. '!', 'BYLEX',
    'LIMIT', 0, length + 1)
  local taken, last, when = {}, nil, now
  for i = 1, math.min(#members, length) do
    local id = table.concat({string.match(members[i], ' %l(%d+)%l(%d+)')}, '-')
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
  if not state then return redis.error_reply('NOGROUP') end
  reply.position = state['last-delivered-id']
  if lease then count_skipped(state) end
else
  admit()
end
if lease then recover() end
if has_state then
  for lane, count in pairs(more or {}) do
    if owner_in(redis.call('HGET', owners, lane)) == me then
      give_run(lane, count, true)
      redis.call('ZADD', due, 'XX', '+inf', lane)
    end
  end
  give_due()
  finish()
  local first = redis.call('ZRANGE', due, '-inf', '(+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
  if first[2] then reply.due_in, reply.unfinished = first[2] - now, first[2] == '0' end
  reply.wake = (redis.call('XRANGE', wake, '-', '+')[1] or {'0-0'})[1]
end
reply.deleted = deleted
return cmsgpack.pack(reply)
"""

# Argument: a lane. Ends the members' blocked reads if it has entries waiting.
WAKE_FOR = LANES + """
if redis.call('ZSCORE', due, args[1]) then wake_members() end
return 0
"""

# Arguments: ids, their lanes, and those of the ids that have a stored failure.
# Returns whether a lane became due, and whether an entry had passed to another member.
ACK = LANES + """
local ids, lanes, failed = unpack(args)
local acked, finished, lost = {}, {}, {}
for i = 1, #ids do lanes[i] = lane_named(lanes[i], ids[i]) end
for i, record in ipairs(redis.call('HMGET', owners, unpack(lanes))) do
  local id = ids[i]
  local last = record and find(record, mine, 1, true) == 1 and string.sub(record, #mine + 1)
  if last == id then
    acked[#acked + 1], finished[#finished + 1] = id, lanes[i]
  elseif (last and is_before(id, last)) or #pending_of(me, id, id) > 0 then
    acked[#acked + 1] = id
  elseif #redis.call('XPENDING', stream, group, id, id, 1) > 0 then
    lost[id] = true
  end
end
if #acked > 0 then redis.call('XACK', stream, group, unpack(acked)) end
for _, id in ipairs(failed) do
  if not lost[id] then redis.call('HDEL', failures, id) end
end
free(finished, now)
finish()
return {made_due and 1 or 0, next(lost) and 1 or 0}
"""

# Arguments: for each lane its name, the wait in ms, what is to be stored with its first entry, and
# for each entry its id, its deliveries, the lane that it was given in and that lane's new last id.
# Returns how many entries were found deleted, whether any lane had passed to another member, and
# the first ids of the lanes that must stay, since the member has the only copy of that entry.
HAND_BACK = LANES + """
local lost, staying = 0, {}
for _, item in ipairs(args) do
  local name, wait, failure, entries = unpack(item)
  local first = entries[1][1]
  if #redis.call('XRANGE', stream, first, first) == 0 then
    staying[#staying + 1] = first
  elseif #pending_of(me, first, first) == 0 then
    lost = 1
  else
    local lane, when = lane_named(name, first), string.format('%.0f', now + wait)
    if failure ~= '' then redis.call('HSET', failures, first, when .. ' ' .. failure) end
    for _, entry in ipairs(entries) do
      local id, deliveries, given_in, new_last = unpack(entry)
      if #pending_of(me, id, id) > 0 then set_aside(id, lane, deliveries - 1) end
      given_in = lane_named(given_in, id)
      if redis.call('HGET', owners, given_in) == mine .. id then
        if new_last == '' then free({given_in}, given_in == lane and when or now)
        else redis.call('HSET', owners, given_in, mine .. new_last) end
      end
    end
    schedule(when)
  end
end
finish()
return {deleted, lost, staying}
"""

# Arguments: the lanes of the entries that stay, the deliveries of some that go, both by id, and
# whether the member's order goes by their keys. If not, each goes alone, and so keeps its place.
# Every other entry of the consumer goes too, with this delivery uncounted. So does any that stays
# behind one of its lane that goes.
RELEASE = LANES + """
local staying, deliveries, by_key = unpack(args)
local owned, broken, lasts = pending_of(me), {}, {}
for _, pending in ipairs(owned) do
  local id, count = pending[1], (deliveries[pending[1]] or pending[4]) - 1
  local lane = staying[id] and lane_named(staying[id], id)
  if lane and not broken[lane] then
    lasts[lane] = id
  elseif has_state then
    lane = lane or (by_key and lane_of_key(id)) or place_of(id)
    broken[lane] = true
    set_aside(id, lane, count)
  elseif pending[3] < now / 2 then  -- One that has been idle since 1970 was released before.
    claim(id, me, count, 'TIME', 1, 'JUSTID')
  end
end
if has_state then
  for lane in pairs(broken) do
    if lasts[lane] and owner_in(redis.call('HGET', owners, lane)) == me then
      redis.call('HSET', owners, lane, mine .. lasts[lane])
    end
  end
  set_aside_unasked({})
  schedule(0)
  free_abandoned(redis.call('HGETALL', owners))
  finish()
end
if #pending_of(me) == 0 and not next(staying) then
  redis.call('XGROUP', 'DELCONSUMER', stream, group, me)
end
return deleted
"""

_OWNED = """
local stream, group, me, args = KEYS[1], ARGV[1], ARGV[2], cmsgpack.unpack(ARGV[3])
local ours = {}
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', 2 ^ 31, me)) do
  ours[pending[1]] = true
end
"""

# Arguments: ids. Returns those that have passed to another consumer.
# XCLAIM checks no owner, so without the list a renewal would steal entries back.
RENEW = _OWNED + """
local lost = {}
for _, id in ipairs(args) do
  if ours[id] then
    redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID')
  elseif #redis.call('XRANGE', stream, id, id) > 0 then
    lost[#lost + 1] = id
  end  -- Otherwise it was deleted, and we hold the only copy.
end
return lost
"""

# Arguments: by id, the delivery count to give it.
RECOUNT = _OWNED + """
for id, count in pairs(args) do
  if ours[id] then redis.call('XCLAIM', stream, group, me, 0, id, 'RETRYCOUNT', count, 'JUSTID') end
end
"""

# Arguments: the id to start after. Returns whether the group is new, its place, and the stream's
# length. It tries what later steps need, so that a Redis that lacks it is refused at once.
JOIN = COMMON + """
if not redis.REDIS_VERSION_NUM then return redis.error_reply('UNFIT it is older than Redis 7') end
if redis.pcall('TIME').err then return redis.error_reply('UNFIT this user may not run TIME') end
for _, command in ipairs(KEYS[2] and {'HSET', 'HMGET', 'ZADD', 'ZRANGE', 'UNLINK'} or {}) do
  if not redis.acl_check_cmd(command, KEYS[2], KEYS[2], KEYS[2]) then
    return redis.error_reply('NOPERM no permission to run ' .. command .. ' on the keys of a group')
  end
end
local group, after = ARGV[1], cmsgpack.unpack(ARGV[3])[1]
local is_new = groups()[group] == nil
if is_new then
  -- A stream that was deleted and made again may have begun with lower ids.
  if after ~= '$' and is_before(last_id(), after) then after = '0-0' end
  redis.call('XGROUP', 'CREATE', stream, group, after, 'MKSTREAM')
  if after == '$' or after == '0-0' then
    local info = as_table(redis.call('XINFO', 'STREAM', stream))
    local read = info['entries-added'] - (after == '$' and 0 or info.length)
    redis.call('XGROUP', 'SETID', stream, group, after, 'ENTRIESREAD', read)
  end
  if #KEYS > 1 then redis.call('UNLINK', unpack(KEYS, 2)) end
end
return {is_new and 1 or 0, groups()[group]['last-delivered-id'], redis.call('XLEN', stream)}
"""
