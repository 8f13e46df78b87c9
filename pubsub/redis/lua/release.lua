#!lua flags=allow-oom
-- Lets go of a consumer's entries, with this delivery uncounted, except those that are to stay.
-- One that would stay behind an entry of its lane that goes, goes too.
-- Arguments: the lanes of the entries that stay, and the deliveries of some that go, both by id;
-- whether the member's order goes by their keys, or else each goes alone and so keeps its place;
-- and if the member is leaving, its name in `members`, which is the last of KEYS.
--#include _lanes

local staying, deliveries, by_key, leaver = unpack(args)
if leaver then redis.call('ZREM', KEYS[#KEYS], leaver) end
local owned, broken, lasts = pending_of(me), {}, {}
for _, pending in ipairs(owned) do
  local id, count = pending[1], (deliveries[pending[1]] or pending[4]) - 1
  local lane = staying[id] and lane_named(staying[id], id)
  if lane and not broken[lane] then
    lasts[lane] = id
  else
    lane = lane or (by_key and lane_of_key(id)) or place_of(id)
    broken[lane] = true
    set_aside(id, lane, count)
  end
end
for lane in pairs(broken) do
  if lasts[lane] and owner_in(redis.call('HGET', owners, lane)) == me then
    redis.call('HSET', owners, lane, mine .. lasts[lane])
  end
end
set_aside_unasked({})
schedule(0)
free_abandoned(redis.call('HGETALL', owners))
finish()
if #pending_of(me) == 0 and not next(staying) then
  redis.call('XGROUP', 'DELCONSUMER', stream, group, me)
end
return deleted
