-- The state in which a group's members keep each key in order.
--
-- A lane is a series of entries that go in order: those of one key, under a hash of it, or a single
-- entry, under its own place. These keys follow the stream in KEYS, and an idle group has none:
--
--   owners    hash: a lane -> the consumer that holds its first entries, and the last of those ids.
--             Under '' is the id up to which every entry has been looked at for a key.
--   waiting   sorted set: "<lane> <place>" of each entry that is set aside. Such an entry stays
--             pending, under NOBODY, and so is safe from trimming.
--   due       sorted set: each lane that has entries waiting, by when it may go on. That is never
--             while it has an owner, and 0 if a member left it unfinished.
--   failures  hash: an id -> the due time, attempt and error with which it was handed back.
--   wake      stream: its one entry is replaced when a lane becomes due, which ends blocked reads.
--   fences    hash: a consumer -> how many of its scripts have gone unanswered (ARGV[5]). One sent
--             at a lower count may still arrive, and is refused. It expires after ARGV[6] ms.
--   absent    never made. While a slot is migrated, Redis refuses a script that lacks one of its
--             keys. Otherwise a script that empties a key would fail halfway.
--
-- Entries are read with a plain XREADGROUP, so those with no key cost nothing here. A member then
-- asks fetch.lua which keyed ones it may keep. Another member may ask first, about later entries,
-- so each request begins by setting aside what others have read and not yet asked about.
--
-- No script works through more than the members' windows. All may run while Redis is full.
--#include _member

local owners, waiting, due, failures, wake, fences = unpack(KEYS, 2)
local now, deleted, made_due, newly_waiting = now_ms(), 0, false, {}
local find = string.find
local mine = me .. ' '  -- begins the record of a lane that is ours

local ahead = ARGV[5] - (redis.call('HGET', fences, me) or 0)
if ahead < 0 then return redis.error_reply('STALE it was sent before another that failed') end
if ahead > 0 and ARGV[6] ~= '0' then
  redis.call('HSET', fences, me, ARGV[5])
  redis.call('PEXPIRE', fences, ARGV[6])
end

-- An id in a form that sorts as text.
local function place_of(id)
  local ms, sequence = string.match(id, '(%d+)-(%d+)')
  return string.char(96 + #ms) .. ms .. string.char(96 + #sequence) .. sequence
end

local function id_of(member) return table.concat({string.match(member, ' %l(%d+)%l(%d+)')}, '-') end

-- The first of a lane's members in `waiting`.
local function waiting_in(lane, count)
  return redis.call('ZRANGE', waiting, '[' .. lane .. ' ', '(' .. lane .. '!', 'BYLEX',
    'LIMIT', 0, count)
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

local function consumers()
  if redis.call('EXISTS', stream) == 0 then error({err = 'NOGROUP the stream is gone'}) end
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
    redis.call('HDEL', failures, id)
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

-- Wakes the members if there is news for them, and removes the state if nothing is left in it.
local function finish()
  if redis.call('EXISTS', due) == 1 then
    if made_due and redis.call('ZCOUNT', due, '-inf', '(+inf') > 0 then wake_readers(wake) end
    return
  end
  -- Deleting a consumer discards its pending entries for good.
  if #redis.call('XPENDING', stream, group, '-', '+', 1, NOBODY) > 0 then return end
  redis.call('XGROUP', 'DELCONSUMER', stream, group, NOBODY)
  if redis.call('HLEN', owners) == redis.call('HEXISTS', owners, '') then
    redis.call('UNLINK', owners, waiting, failures, wake)
  end
end
