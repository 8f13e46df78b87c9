-- How each script of a group's member begins.
-- ARGV: the group, the consumer, and as MessagePack the script's arguments and the witnesses of the
-- entries that it names. Then come two for `fences`: see _lanes.lua.
--#include _stream _witness

local group, me, args = ARGV[1], ARGV[2], cmsgpack.unpack(ARGV[3])
for _, witness in ipairs(cmsgpack.unpack(ARGV[4])) do
  if not is_intact(witness) then return redis.error_reply('REWOUND it has gone back in time') end
end

local function pending_of(consumer, first, last)
  return redis.call('XPENDING', stream, group, first or '-', last or '+', ALL, consumer)
end

local function my_ids()
  local ids = {}
  for _, pending in ipairs(pending_of(me)) do ids[pending[1]] = true end
  return ids
end

-- Redis lists no consumer that is idle, and knows no lease, so `members` has the end of each one's.
-- One that has ended stays for an hour, since a consumer that is not listed is judged by idle time.
local function be_listed(members, name, lease)
  local now, HOUR = now_ms(), 3600000
  redis.call('ZADD', members, now + lease, name)
  redis.call('ZREMRANGEBYSCORE', members, '-inf', now - HOUR)
  local keep_for = lease + HOUR
  if redis.call('PTTL', members) < keep_for then redis.call('PEXPIRE', members, keep_for) end
end
