-- A topic's delayed messages, which wait beside its stream. Each has a name: its uuid, or a zero
-- byte and its timer. These keys follow the stream in KEYS:
--
--   due      sorted set: a serial number and a name, by due time in ms. The number settles ties.
--   entries  hash: a name -> its number, and as MessagePack its metadata, payload and key, and for
--            a timer its uuid. Under '' is the last number.
--   wake     stream: its one entry is replaced when the first due time becomes earlier.
--   timers   sorted set: the uuid and the name of each that has a timer, to find it by its uuid.
--   absent   never made. It keeps the scripts out of a slot's migration, as in _lanes.lua.
--
-- A function's `at` is the index in KEYS of the topic's stream.
--#include _stream _add_entry

local DIGITS, MOST_MOVED = 16, 500
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local function by_uuid(uuid) return #uuid .. ':' .. uuid end

-- Returns the uuid, metadata, payload and key, and whether it has a timer.
local function unpacked(name, stored)
  local metadata, payload, key, uuid = cmsgpack.unpack(string.sub(stored, DIGITS + 1))
  return uuid or name, metadata, payload, key, uuid ~= nil
end

local function cancel(at, name)
  local due, entries, _, timers = unpack(KEYS, at + 1, at + 4)
  local stored = redis.call('HGET', entries, name)
  if not stored then return 0 end
  redis.call('HDEL', entries, name)
  redis.call('ZREM', due, string.sub(stored, 1, DIGITS) .. name)
  if string.byte(name) == 0 then
    redis.call('ZREM', timers, by_uuid(unpacked(name, stored)) .. name)
  end
  if redis.call('EXISTS', due) == 0 then redis.call('DEL', entries) end
  return 1
end

-- The wait is in ms: from now, or if `is_time` from 1970.
local function delay(at, uuid, metadata, payload, key, wait, is_time, timer)
  local due, entries, wake, timers = unpack(KEYS, at + 1, at + 4)
  local name, packed = uuid, cmsgpack.pack(metadata, payload, key)
  if timer ~= '' then name, packed = '\0' .. timer, packed .. cmsgpack.pack(uuid) end
  -- A full Redis refuses only a script's first write, so that is one that needs memory.
  redis.call('HINCRBY', entries, '', 0)
  cancel(at, name)
  local when = is_time and wait or now + wait
  when = when <= now and math.floor(now) or math.ceil(when)
  local first = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
  local number = string.format('%016.0f', redis.call('HINCRBY', entries, '', 1))
  redis.call('HSET', entries, name, number .. packed)
  redis.call('ZADD', due, string.format('%.0f', when), number .. name)
  if timer ~= '' then redis.call('ZADD', timers, 0, by_uuid(uuid) .. name) end
  if not first or when < tonumber(first) then
    wake_readers(wake)
    redis.call('EXPIRE', wake, 60)
  end
end

-- Stores an entry as _writer.py gives it, plain or delayed.
local function store(at, entry)
  if entry[5] then return delay(at, unpack(entry)) end
  local reply = add_entry(KEYS[at], unpack(entry))
  if type(reply) == 'table' then error(reply) end
end

-- Adds a batch of what is due to the stream.
local function move()
  local due, entries, absent, bytes = KEYS[2], KEYS[3], KEYS[6], 0
  local until_now = string.format('%.0f', math.floor(now))
  local members = redis.call('ZRANGE', due, 0, until_now, 'BYSCORE', 'LIMIT', 0, MOST_MOVED)
  -- A move needs no more memory, so a full Redis goes on: its first write is one that needs none.
  if #members > 0 then redis.call('DEL', absent) end
  for _, member in ipairs(members) do
    local name = string.sub(member, DIGITS + 1)
    local stored = redis.call('HGET', entries, name)
    if stored then
      local uuid, metadata, payload, key = unpacked(name, stored)
      store(1, {uuid, metadata, payload, key})
      bytes = bytes + #stored
    end
    if cancel(1, name) == 0 then redis.call('ZREM', due, member) end
    if bytes > MAX_BYTES / 2 then break end
  end
end

local function store_all(entries)
  if #entries == 0 then return end
  -- An empty stream lets the topic be listed, and a key of another type fails here.
  if redis.call('XLEN', stream) == 0 and redis.call('EXISTS', stream) == 0 then
    redis.call('XGROUP', 'CREATE', stream, '', '$', 'MKSTREAM')
    redis.call('XGROUP', 'DESTROY', stream, '')
  end
  for _, entry in ipairs(entries) do store(1, entry) end
  move()
end
