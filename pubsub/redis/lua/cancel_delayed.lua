-- Drops a message that is still delayed.
-- ARGV: a uuid and a timer, one of which is ''. Returns how many messages it dropped.
--#include _delays

local uuid, timer, timers = ARGV[1], ARGV[2], KEYS[5]
if timer ~= '' then return cancel(1, '\0' .. timer) end
local count, prefix = cancel(1, uuid), by_uuid(uuid)
local members = redis.call('ZRANGE', timers, '[' .. prefix, '(' .. prefix .. '\1', 'BYLEX')
for _, member in ipairs(members) do
  count = count + cancel(1, string.sub(member, #prefix + 1))
end
return count
