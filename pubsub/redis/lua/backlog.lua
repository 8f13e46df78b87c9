-- Counts what a group has left to do.
-- ARGV: a group. Returns how many entries are unread, pending and set aside, the oldest id or '',
-- and the time in ms; or nothing.
--#include _stream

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
  if consumer[1] == NOBODY then set_aside = tonumber(consumer[2]) end
end
return {waiting, group.pending, set_aside, oldest and oldest[1] or '', now_ms()}
