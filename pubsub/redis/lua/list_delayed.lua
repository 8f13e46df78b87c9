-- Lists a page of delayed messages, soonest first.
-- ARGV: the due time and the number to go on after, and a count.
-- Returns for each message its due time, its number, its timer or '', and its entry's values.
--#include _delays

local due, entries, after, after_number = KEYS[2], KEYS[3], ARGV[1], tonumber(ARGV[2])
local function number_in(member) return tonumber(string.sub(member, 1, DIGITS)) end

-- Any number may be due at one time, and the last one listed may be gone, so its rank is sought.
local low = redis.call('ZCOUNT', due, '-inf', '(' .. after)
local high = redis.call('ZCOUNT', due, '-inf', after)
while low < high do
  local middle = math.floor((low + high) / 2)
  local is_listed = number_in(redis.call('ZRANGE', due, middle, middle)[1]) <= after_number
  if is_listed then low = middle + 1 else high = middle end
end

local page, found, bytes = redis.call('ZRANGE', due, low, low + ARGV[3] - 1, 'WITHSCORES'), {}, 0
for i = 1, #page, 2 do
  local name = string.sub(page[i], DIGITS + 1)
  local stored = bytes < MAX_BYTES and redis.call('HGET', entries, name)
  if stored then
    local uuid, metadata, payload, key, has_timer = unpacked(name, stored)
    local timer = has_timer and string.sub(name, 2) or ''
    local when, number = tonumber(page[i + 1]), number_in(page[i])
    found[#found + 1] = {when, number, timer, uuid, metadata, payload, key}
    bytes = bytes + #stored
  end
end
return found
