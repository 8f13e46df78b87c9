-- Reading a stream's facts. In every script, KEYS[1] is the stream.
--
-- `unpack` is never used on a list of unbounded length, since Lua refuses more than 7,999 values.

local stream = KEYS[1]
local ALL = '9223372036854775807'
local MAX_BYTES = 8 * 1024 * 1024  -- of entries in one script, which stops the server while it runs
local NOBODY = 'headrace:waiting'  -- the consumer that has the entries which are set aside
local ORDERED = ':ordered'  -- ends the name of a consumer that keeps keys in order

local function as_table(pairs_list)
  local result = {}
  for i = 1, #pairs_list, 2 do result[pairs_list[i]] = pairs_list[i + 1] end
  return result
end

local function is_before(a, b)
  local a_ms, a_seq = string.match(a, '(%d+)-(%d+)')
  local b_ms, b_seq = string.match(b, '(%d+)-(%d+)')
  if a_ms ~= b_ms then return #a_ms < #b_ms or (#a_ms == #b_ms and a_ms < b_ms) end
  return #a_seq < #b_seq or (#a_seq == #b_seq and a_seq < b_seq)
end

local function groups()
  local result = {}
  if redis.call('EXISTS', stream) == 1 then
    for _, fields in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
      local group = as_table(fields)
      result[group.name] = group
    end
  end
  return result
end

local function stream_info()
  if redis.call('EXISTS', stream) == 0 then return {length = 0, ['entries-added'] = 0} end
  return as_table(redis.call('XINFO', 'STREAM', stream))
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function size_of(entry)
  local size, fields = 0, entry[2]
  for i = 1, #fields do size = size + #fields[i] end
  return size
end

-- Ends the blocked reads of a stream that exists only for that.
local function wake_readers(key)
  local time = redis.call('TIME')
  redis.call('DEL', key)
  redis.call('XADD', key, time[1] .. string.format('%06d', time[2]) .. '-0', '', '')
end
