#!lua flags=allow-oom
-- Acks entries, and frees the lanes that they finish.
-- Arguments: ids, their lanes, and those of the ids that have a stored failure.
-- Returns whether a lane became due, and whether an entry had passed to another member.
--#include _lanes

local ids, lanes, failed = unpack(args)
local acked, finished, lost = {}, {}, {}
for i = 1, #ids do lanes[i] = lane_named(lanes[i], ids[i]) end
for i, record in ipairs(redis.call('HMGET', owners, unpack(lanes))) do
  local id = ids[i]
  local last = record and find(record, mine, 1, true) == 1 and string.sub(record, #mine + 1)
  if last == id then
    acked[#acked + 1], finished[#finished + 1] = id, lanes[i]
  elseif (last and is_before(id, last)) or #pending_of(me, id, id) > 0 then
    acked[#acked + 1] = id
  elseif #redis.call('XPENDING', stream, group, id, id, 1) > 0 then
    lost[id] = true
  end
end
if #acked > 0 then redis.call('XACK', stream, group, unpack(acked)) end
for _, id in ipairs(failed) do
  if not lost[id] then redis.call('HDEL', failures, id) end
end
free(finished, now)
finish()
return {made_due and 1 or 0, next(lost) and 1 or 0}
