-- Drops old entries, but none that a group has yet to read or ack.
-- ARGV: their least age in ms; a time in ms before which poison entries may go too, or ''; and
-- whether it needs that time in any case.
-- Returns 'done'; 'more' if it should be run again; or 'ask', with the time that it would trim to.
--#include _stream

local POISONED, MOST = 'topic_poisoned', 2000
local keep_from = string.format('%.0f-0', math.max(tonumber(ARGV[2]) or now_ms() - ARGV[1], 0))
for name, group in pairs(groups()) do
  local needed = redis.call('XPENDING', stream, name, '-', '+', 1)[1]
    or redis.call('XRANGE', stream, '(' .. group['last-delivered-id'], '+', 'COUNT', 1)[1]
  if needed and is_before(needed[1], keep_from) then keep_from = needed[1] end
end

local function may_be_poison(fields)
  for i = 1, #fields, 2 do
    if fields[i] == 'metadata' and fields[i + 1]:find(POISONED, 1, true) then return true end
  end
  return ARGV[3] == '1'
end

-- Returns what to answer, and the first id to keep.
local function look()
  local from, count, bytes = '-', 0, 0
  repeat
    local page = redis.call('XRANGE', stream, from, '(' .. keep_from, 'COUNT', 32)
    for _, entry in ipairs(page) do
      if may_be_poison(entry[2]) then return 'ask', entry[1] end
      if count == MOST or bytes >= MAX_BYTES then return 'more', entry[1] end
      count, bytes = count + 1, bytes + size_of(entry)
    end
    if #page > 0 then from = '(' .. page[#page][1] end
  until #page < 32
  return 'done', keep_from
end

local answer, first_kept = 'done', keep_from
if ARGV[2] == '' and keep_from ~= '0-0' then answer, first_kept = look() end
redis.call('XTRIM', stream, 'MINID', first_kept)
return {answer, string.match(keep_from, '^%d+')}
