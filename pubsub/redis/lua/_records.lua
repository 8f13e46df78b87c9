-- A space's records, in two keys that expire with the last record:
--
--   hash   a key -> its expiry time in ms as 16 digits, all 0 for never, and then its value.
--   index  sorted set of the keys, to read by prefix. Only a large space has it.
--
-- A record that has expired counts as absent, and each write deletes a sample of those.
--#include _stream _released_records

local STAMP, LARGE, SAMPLED, ONE_SAMPLE = 16, 32, 4, 20
local AT_ONCE = 500  -- records in one command, since Lua's stack is small
local clock = now_ms()

local function value_of(stored)
  local expires = stored and tonumber(string.sub(stored, 1, STAMP))
  return stored and (expires == 0 or expires > clock) and string.sub(stored, STAMP + 1)
end

-- The value of each key, or false.
local function get(space, keys)
  local values = {}
  for first = 1, #keys, AT_ONCE do
    local last = math.min(first + AT_ONCE - 1, #keys)
    for i, stored in ipairs(redis.call('HMGET', space.hash, unpack(keys, first, last))) do
      local at = first + i - 1
      values[at] = value_of(stored) or not stored and released_value(space, keys[at])
    end
  end
  return values
end

local function keys_with(space, prefix)
  if redis.call('EXISTS', space.index) == 1 then
    local last = prefix .. string.rep('\255', 1001)
    return redis.call('ZRANGE', space.index, '[' .. prefix, '(' .. last, 'BYLEX')
  end
  local found = {}
  for _, key in ipairs(redis.call('HKEYS', space.hash)) do
    if string.sub(key, 1, #prefix) == prefix then found[#found + 1] = key end
  end
  return found
end

local function delete(space, key)
  redis.call('HDEL', space.hash, key)
  redis.call('ZREM', space.index, key)
end

-- Looks at up to `most` records, and stops early at a sample of which few have expired.
local function sweep(space, most)
  for left = most, 1, -ONE_SAMPLE do
    local sample = redis.call('HRANDFIELD', space.hash, math.min(left, ONE_SAMPLE), 'WITHVALUES')
    local expired = 0
    for i = 1, #sample, 2 do
      if not value_of(sample[i + 1]) then
        delete(space, sample[i])
        expired = expired + 1
      end
    end
    if expired * SAMPLED < ONE_SAMPLE then return end
  end
end

local function keep_until(key, expires)
  if expires == 0 then return redis.call('PERSIST', key) end
  redis.call('PEXPIREAT', key, string.format('%.0f', expires))
end

-- `expires` is in ms, or 0 for never.
local function put(space, keys, values, expires)
  if #keys == 0 then return end
  local before = redis.call('PEXPIRETIME', space.hash)  -- -1 if never, -2 if it is missing
  local stamp, is_large = string.format('%016.0f', expires), redis.call('EXISTS', space.index) == 1
  for first = 1, #keys, AT_ONCE do
    local fields, members, count = {}, {}, 0
    for i = first, math.min(first + AT_ONCE - 1, #keys) do
      count = count + 2
      fields[count - 1], fields[count] = keys[i], stamp .. values[i]
      members[count - 1], members[count] = '0', keys[i]
    end
    redis.call('HSET', space.hash, unpack(fields))
    if is_large then redis.call('ZADD', space.index, unpack(members)) end
  end
  if is_large then
    sweep(space, SAMPLED * #keys)
  elseif redis.call('HLEN', space.hash) > LARGE then
    for _, each in ipairs(redis.call('HKEYS', space.hash)) do
      redis.call('ZADD', space.index, 0, each)
    end
  end
  expires = (before == -1 or expires == 0) and 0 or math.max(before, expires)
  keep_until(space.hash, expires)
  keep_until(space.index, expires)
end
