#!lua flags=allow-oom
-- Makes a group where another is.
-- ARGV: a group, and a new one that is to have all that the first has yet to ack.
-- A consumer gets the unacked entries as if it had died in 1970, so the first member sorts them by
-- key, as it does any dead member's.
--#include _stream

local known, new = groups(), ARGV[2]
local source = known[ARGV[1]]
if not source or known[new] then return end
redis.call('XGROUP', 'CREATE', stream, new, source['last-delivered-id'],
  'ENTRIESREAD', source['entries-read'] or -1)
for _, pending in ipairs(redis.call('XPENDING', stream, ARGV[1], '-', '+', ALL)) do
  redis.call('XCLAIM', stream, new, 'headrace:copied' .. ORDERED, 0, pending[1],
    'TIME', 1, 'RETRYCOUNT', 0, 'FORCE', 'JUSTID')
end
