-- A space's records, in two keys that expire with the last record:
--
--   hash   a key -> its expiry time in ms as 16 digits, all 0 for never, and then its value.
--   index  sorted set of the keys, to read by prefix. Only a large space has it.
--
-- A record that has expired counts as absent, and each write deletes a sample of those.
--#include _stream _released_records

local STAMP, LARGE, SAMPLED = 16, 32, 4
local clock = now_ms()

local function value_of(stored)
  local expires = stored and tonumber(string.sub(stored, 1, STAMP))
  return stored and (expires == 0 or expires > clock) and string.sub(stored, STAMP + 1)
end

local function get(space, key)
  local stored = redis.call('HGET', space.hash, key)
  if stored then return value_of(stored) end
  return released_value(space, key)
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

local function sweep(space)
  local sample = redis.call('HRANDFIELD', space.hash, SAMPLED, 'WITHVALUES')
  for i = 1, #sample, 2 do
    if not value_of(sample[i + 1]) then delete(space, sample[i]) end
  end
end

local function keep_until(key, expires)
  if expires == 0 then return redis.call('PERSIST', key) end
  redis.call('PEXPIREAT', key, string.format('%.0f', expires))
end

-- `expires` is in ms, or 0 for never.
local function put(space, key, value, expires)
  local before = redis.call('PEXPIRETIME', space.hash)  -- -1 if never, -2 if it is missing
  redis.call('HSET', space.hash, key, string.format('%016.0f', expires) .. value)
  if redis.call('EXISTS', space.index) == 1 then
    redis.call('ZADD', space.index, 0, key)
    sweep(space)
  elseif redis.call('HLEN', space.hash) > LARGE then
    for _, each in ipairs(redis.call('HKEYS', space.hash)) do
      redis.call('ZADD', space.index, 0, each)
    end
  end
  expires = (before == -1 or expires == 0) and 0 or math.max(before, expires)
  keep_until(space.hash, expires)
  keep_until(space.index, expires)
end
