"""The steps that must be atomic, or that would cost a round trip each.

In all of them KEYS[1] is the stream. `unpack` is never used on a list of unbounded length, since
Lua refuses more than 7,999 values.
"""

# fmt: off

_COMMON = """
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
_SIZE = """
local MAX_BYTES = 8 * 1024 * 1024

local function size_of(entry)
  local size, fields = 0, entry[2]
  for i = 1, #fields do size = size + #fields[i] end
  return size
end
"""

_ADD_ENTRY = """
local function add_entry(stream, i)
  if ARGV[i + 3] == '' then
    return redis.pcall('XADD', stream, '*', '_watermill_message_uuid', ARGV[i],
      'metadata', ARGV[i + 1], 'payload', ARGV[i + 2])
  end
  return redis.pcall('XADD', stream, '*', '_watermill_message_uuid', ARGV[i],
    'metadata', ARGV[i + 1], 'payload', ARGV[i + 2], 'key', ARGV[i + 3])
end
"""

# ARGV: four values for each entry. Returns how many were stored, and the error that ended it.
PUBLISH = _ADD_ENTRY + """
for i = 1, #ARGV, 4 do
  local reply = add_entry(KEYS[1], i)
  if type(reply) == 'table' then return {(i - 1) / 4, reply.err} end
end
return {#ARGV / 4, ''}
"""

# KEYS[2..]: the outputs' streams. ARGV: group, then for each input its id and its number of
# outputs, and for each of those an index into KEYS and the entry's four values.
COMMIT_WITH = _ADD_ENTRY + """
-- A script that fails is not rolled back, so what can fail is found out before the first write.
for i = 2, #KEYS do redis.call('XLEN', KEYS[i]) end
local i = 2
while i <= #ARGV do
  local id, after = ARGV[i], i + 2 + 5 * ARGV[i + 1]
  -- A deleted entry drops off the pending list unacked, and then a repeat is better than a loss.
  if #redis.call('XPENDING', KEYS[1], ARGV[1], id, id, 1) > 0
    or #redis.call('XRANGE', KEYS[1], id, id) == 0 then
    for output = i + 2, after - 1, 5 do
      local reply = add_entry(KEYS[tonumber(ARGV[output])], output + 1)
      if type(reply) == 'table' then return reply end
    end
    redis.call('XACK', KEYS[1], ARGV[1], id)
  end
  i = after
end
"""

LAST_ID = _COMMON + "return last_id()"

WRITTEN = """
if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
local info = redis.call('XINFO', 'STREAM', KEYS[1])
for i = 1, #info, 2 do
  if info[i] == 'entries-added' then return info[i + 1] end
end
"""

GROUP_NAMES = _COMMON + """
local names = {}
for name in pairs(groups()) do names[#names + 1] = name end
return names
"""

# ARGV: group, the id to start after. Returns whether it is new, its place, and the stream's length.
JOIN = _COMMON + """
local group, after = ARGV[1], ARGV[2]
local is_new = groups()[group] == nil
if is_new then
  -- A stream that was deleted and made again may have begun with lower ids.
  if after ~= '$' and is_before(last_id(), after) then after = '0-0' end
  redis.call('XGROUP', 'CREATE', stream, group, after, 'MKSTREAM')
end
return {is_new and 1 or 0, groups()[group]['last-delivered-id'], redis.call('XLEN', stream)}
"""

# ARGV: group, consumer, lease in ms, count, whether the claim goes uncounted.
# Returns whether there may be more; {id, fields, deliveries} for each entry, oldest first; and how
# many were found deleted.
CLAIM = _COMMON + _SIZE + """
local group, consumer, lease, count = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local expired = redis.call('XPENDING', stream, group, 'IDLE', lease, '-', '+', count)
local claimed, deleted, bytes = {}, 0, 0
for _, pending in ipairs(expired) do
  if bytes >= MAX_BYTES then break end
  local id, deliveries = pending[1], pending[4] + 1
  local counted = ARGV[5] == '1' and deliveries - 1 or deliveries
  local entry = redis.call('XCLAIM', stream, group, consumer, 0, id, 'RETRYCOUNT', counted)[1]
  if entry then
    claimed[#claimed + 1], bytes = {id, entry[2], deliveries}, bytes + size_of(entry)
  else
    redis.call('XACK', stream, group, id)
    deleted = deleted + 1
  end
end
for _, fields in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local member = as_table(fields)
  -- Deleting a consumer discards its pending entries for good.
  if member.pending == 0 and member.idle > tonumber(lease) and member.name ~= consumer then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, member.name)
  end
end
return {(#expired == count or bytes >= MAX_BYTES) and 1 or 0, claimed, deleted}
"""

# ARGV: the id to read after, and a count. Returns the entries as MessagePack.
READ = _SIZE + """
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

_OWNED = """
local group, consumer = ARGV[1], ARGV[2]
local owned = redis.call('XPENDING', stream, group, '-', '+', ALL, consumer)
"""

# ARGV: group, consumer, ids. Returns those that have passed to another consumer.
# XCLAIM checks no owner, so without the list a renewal would steal entries back.
RENEW = _COMMON + _OWNED + """
local ours, lost = {}, {}
for _, pending in ipairs(owned) do ours[pending[1]] = true end
for i = 3, #ARGV do
  local id = ARGV[i]
  if ours[id] then
    redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID')
  elseif #redis.call('XRANGE', stream, id, id) > 0 then
    lost[#lost + 1] = id
  end  -- Otherwise it was deleted, and we hold the only copy.
end
return lost
"""

# ARGV: group, consumer, then pairs of an id and its delivery count; -1 keeps the entry.
# Every other entry of the consumer is made claimable at once, with this delivery uncounted.
RELEASE = _COMMON + _OWNED + """
local counts = {}
for i = 3, #ARGV, 2 do counts[ARGV[i]] = tonumber(ARGV[i + 1]) end
for _, pending in ipairs(owned) do
  local id, idle = pending[1], pending[3]
  local count = counts[id] or pending[4]
  -- One that has been idle since 1970 was released before.
  if count >= 0 and idle < now_ms() / 2 then
    redis.call('XCLAIM', stream, group, consumer, 0, id,
      'TIME', 1, 'RETRYCOUNT', math.max(count - 1, 0), 'JUSTID')
  end
end
if #owned == 0 and #ARGV == 2 then redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer) end
"""

# ARGV: group, consumer, then pairs of an id and the delivery count to give it.
RECOUNT = """
for i = 3, #ARGV, 2 do
  local id = ARGV[i]
  if #redis.call('XPENDING', KEYS[1], ARGV[1], id, id, 1, ARGV[2]) > 0 then
    redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, id, 'RETRYCOUNT', ARGV[i + 1], 'JUSTID')
  end
end
"""

# ARGV: retention in ms. Drops older entries, but none that a group has yet to read or ack.
TRIM = _COMMON + """
local keep_from = string.format('%.0f-0', math.max(now_ms() - ARGV[1], 0))
for name, group in pairs(groups()) do
  local needed = redis.call('XPENDING', stream, name, '-', '+', 1)[1]
    or redis.call('XRANGE', stream, '(' .. group['last-delivered-id'], '+', 'COUNT', 1)[1]
  if needed and is_before(needed[1], keep_from) then keep_from = needed[1] end
end
return redis.call('XTRIM', stream, 'MINID', keep_from)
"""

# ARGV: group. Returns waiting, pending, the oldest id or '', and the time in ms; or nothing.
BACKLOG = _COMMON + """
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
return {waiting, group.pending, oldest and oldest[1] or '', now_ms()}
"""
