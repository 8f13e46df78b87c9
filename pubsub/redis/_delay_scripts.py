"""The steps on a topic's delayed messages, which wait beside its stream in three Redis keys.

    due      sorted set: a serial number and a uuid, by due time in ms. The number settles ties.
    entries  hash: a uuid -> its number, and the other values of its entry as MessagePack.
             Under '' is the last number.
    wake     stream: its one entry is replaced when the first due time becomes earlier.

They follow the stream in KEYS, in that order. Next is `absent`, which keeps the scripts out of a
slot's migration as it does a group's, and for a schedule's topic `number`.
"""

from headrace.pubsub.redis._scripts import ADD_ENTRY, COMMON, TRIM_BEFORE

# fmt: off

# Each function takes the index in KEYS of the topic's stream.
_DELAYS = COMMON + ADD_ENTRY + """
local DIGITS, MOST, MAX_BYTES = 16, 500, 4 * 1024 * 1024
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local function cancel(at, uuid)
  local due, entries = KEYS[at + 1], KEYS[at + 2]
  local stored = redis.call('HGET', entries, uuid)
  if not stored then return 0 end
  redis.call('HDEL', entries, uuid)
  redis.call('ZREM', due, string.sub(stored, 1, DIGITS) .. uuid)
  if redis.call('EXISTS', due) == 0 then redis.call('DEL', entries) end
  return 1
end

-- The wait is in ms: from now, or if `is_time` from 1970.
local function delay(at, uuid, metadata, payload, key, wait, is_time)
  local due, entries, wake = unpack(KEYS, at + 1, at + 3)
  -- A full Redis refuses only a script's first write, so that is one that needs memory.
  redis.call('HINCRBY', entries, '', 0)
  cancel(at, uuid)
  local when = is_time and wait or now + wait
  when = when <= now and math.floor(now) or math.ceil(when)
  local first = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
  local number = string.format('%016.0f', redis.call('HINCRBY', entries, '', 1))
  redis.call('HSET', entries, uuid, number .. cmsgpack.pack(metadata, payload, key))
  redis.call('ZADD', due, string.format('%.0f', when), number .. uuid)
  if not first or when < tonumber(first) then
    redis.call('DEL', wake)
    redis.call('XADD', wake, time[1] .. string.format('%06d', time[2]) .. '-0', '', '')
    redis.call('EXPIRE', wake, 60)
  end
end

-- Adds a batch of what is due to the stream.
local function move(at)
  local due, entries, bytes = KEYS[at + 1], KEYS[at + 2], 0
  local until_now = string.format('%.0f', math.floor(now))
  for _, member in ipairs(redis.call('ZRANGE', due, 0, until_now, 'BYSCORE', 'LIMIT', 0, MOST)) do
    local uuid = string.sub(member, DIGITS + 1)
    local stored = redis.call('HGET', entries, uuid)
    if stored then
      local reply = add_entry(KEYS[at], uuid, cmsgpack.unpack(string.sub(stored, DIGITS + 1)))
      if type(reply) == 'table' then error(reply) end
      bytes = bytes + #stored
    end
    if cancel(at, uuid) == 0 then redis.call('ZREM', due, member) end
    if bytes > MAX_BYTES then break end
  end
end

local function delay_all(packed)
  -- An empty stream lets the topic be listed, and a key of another type fails here.
  if redis.call('XLEN', stream) == 0 and redis.call('EXISTS', stream) == 0 then
    redis.call('XGROUP', 'CREATE', stream, '', '$', 'MKSTREAM')
    redis.call('XGROUP', 'DESTROY', stream, '')
  end
  for _, entry in ipairs(cmsgpack.unpack(packed)) do delay(1, unpack(entry)) end
  move(1)
end
"""

# ARGV: as MessagePack, the arguments of `delay` for each message.
DELAY = _DELAYS + "delay_all(ARGV[1])"

# ARGV: as for DELAY, and the number.
DELAY_NEXT = _DELAYS + TRIM_BEFORE + """
if tonumber(ARGV[2]) > tonumber(redis.call('GET', KEYS[6]) or -1) then
  delay_all(ARGV[1])
  redis.call('SET', KEYS[6], ARGV[2])
  trim_before(now)
end
"""

# ARGV: a uuid.
CANCEL = _DELAYS + "return cancel(1, ARGV[1])"

# Returns the id of the entry in `wake`, and if any is left, the microseconds until it is due.
MOVE = _DELAYS + """
move(1)
local first = redis.call('ZRANGE', KEYS[2], 0, 0, 'WITHSCORES')[2]
return {(redis.call('XRANGE', KEYS[4], '-', '+')[1] or {'0-0'})[1], first and (first - now) * 1000}
"""

# KEYS[2..]: the outputs' streams, each followed by its other keys if it has delayed outputs.
# ARGV: the group, and as MessagePack the indexes of those streams, and each input's id and outputs.
# An output is its stream's index, and the arguments of `add_entry` or of `delay`.
COMMIT_WITH = _DELAYS + """
local streams, inputs = unpack(cmsgpack.unpack(ARGV[2]))
-- A script that fails is not rolled back, so what can fail is found out before the first write.
for _, at in ipairs(streams) do redis.call('XLEN', KEYS[at]) end
for _, input in ipairs(inputs) do
  local id = input[1]
  -- A deleted entry drops off the pending list unacked, and then a repeat is better than a loss.
  if #redis.call('XPENDING', stream, ARGV[1], id, id, 1) > 0
    or #redis.call('XRANGE', stream, id, id) == 0 then
    for _, output in ipairs(input[2]) do
      if output[6] then
        delay(unpack(output))
      else
        local reply = add_entry(KEYS[output[1]], unpack(output, 2))
        if type(reply) == 'table' then return reply end
      end
    end
    redis.call('XACK', stream, ARGV[1], id)
  end
end
"""
