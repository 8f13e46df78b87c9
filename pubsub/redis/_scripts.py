"""The steps that must be atomic, or that would cost a round trip each, other than a member's.

In all of them KEYS[1] is the stream. `unpack` is never used on a list of unbounded length, since
Lua refuses more than 7,999 values.
"""

# fmt: off

COMMON = """
local stream = KEYS[1]
local ALL = '9223372036854775807'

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

local function last_id()
  if redis.call('EXISTS', stream) == 0 then return '0-0' end
  return as_table(redis.call('XINFO', 'STREAM', stream))['last-generated-id']
end

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
"""

# One fetch stops at this many bytes, since they count toward its handler's window only afterwards.
SIZE = """
local MAX_BYTES = 8 * 1024 * 1024

local function size_of(entry)
  local size, fields = 0, entry[2]
  for i = 1, #fields do size = size + #fields[i] end
  return size
end
"""

ADD_ENTRY = """
local function add_entry(stream, uuid, metadata, payload, key)
  if key == '' then
    return redis.pcall('XADD', stream, '*', '_watermill_message_uuid', uuid,
      'metadata', metadata, 'payload', payload)
  end
  return redis.pcall('XADD', stream, '*', '_watermill_message_uuid', uuid,
    'metadata', metadata, 'payload', payload, 'key', key)
end
"""

# ARGV: the entries, as MessagePack. Returns how many were stored, and the error that ended it.
# If none was, the script fails with that error, so that a READONLY is seen for what it is.
PUBLISH = ADD_ENTRY + """
local entries = cmsgpack.unpack(ARGV[1])
for i, entry in ipairs(entries) do
  local reply = add_entry(KEYS[1], entry[1], entry[2], entry[3], entry[4])
  if type(reply) == 'table' then return i == 1 and reply or {i - 1, reply.err} end
end
return {#entries, ''}
"""

LAST_ID = COMMON + "return last_id()"

WRITTEN = """
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
local info = redis.call('XINFO', 'STREAM', KEYS[1])
for i = 1, #info, 2 do
  if info[i] == 'entries-added' then return info[i + 1] end
end
"""

GROUP_NAMES = COMMON + """
local names = {}
for name in pairs(groups()) do names[#names + 1] = name end
return names
"""

# ARGV: the id to read after, and a count. Returns the entries as MessagePack.
READ = SIZE + """
local after, count, entries, bytes = ARGV[1], tonumber(ARGV[2]), {}, 0
repeat
  local page = redis.call('XRANGE', KEYS[1], '(' .. after, '+', 'COUNT', 32)
  for _, entry in ipairs(page) do
    if #entries == count or bytes >= MAX_BYTES then return cmsgpack.pack(entries) end
    entries[#entries + 1], after, bytes = entry, entry[1], bytes + size_of(entry)
  end
until #page < 32
return cmsgpack.pack(entries)
"""

# Drops the entries before a time in ms, but none that a group has yet to read or ack.
TRIM_BEFORE = """
local function trim_before(time)
  local keep_from = string.format('%.0f-0', math.max(time, 0))
  for name, group in pairs(groups()) do
    local needed = redis.call('XPENDING', stream, name, '-', '+', 1)[1]
      or redis.call('XRANGE', stream, '(' .. group['last-delivered-id'], '+', 'COUNT', 1)[1]
    if needed and is_before(needed[1], keep_from) then keep_from = needed[1] end
  end
  return redis.call('XTRIM', stream, 'MINID', keep_from)
end
"""

# ARGV: retention in ms.
TRIM = COMMON + TRIM_BEFORE + "return trim_before(now_ms() - ARGV[1])"

# ARGV: group, and the consumer that has what is set aside. Returns how many entries are unread,
# pending and set aside, the oldest id or '', and the time in ms; or nothing.
BACKLOG = COMMON + """
local group = groups()[ARGV[1]]
if not group then return {} end
local length, after = redis.call('XLEN', stream), '(' .. group['last-delivered-id']
local unread = redis.call('XRANGE', stream, after, '+', 'COUNT', 1)[1]
-- Redis's own figure is missing after an XDEL or a start in mid-stream, and counts trimmed entries.
local waiting = unread and group.lag and math.min(group.lag, length) or 0
if unread and not group.lag then
  repeat
    local page = redis.call('XRANGE', stream, after, '+', 'COUNT', 100)
    waiting = waiting + #page
    if #page > 0 then after = '(' .. page[#page][1] end
  until #page < 100 or waiting >= 10000
  if waiting >= 10000 then waiting = length - group.pending end
end
local oldest = redis.call('XPENDING', stream, ARGV[1], '-', '+', 1)[1] or unread
local set_aside = 0
for _, consumer in ipairs(redis.call('XPENDING', stream, ARGV[1])[4] or {}) do
  if consumer[1] == ARGV[2] then set_aside = tonumber(consumer[2]) end
end
return {waiting, group.pending, set_aside, oldest and oldest[1] or '', now_ms()}
"""
