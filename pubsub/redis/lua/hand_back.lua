#!lua flags=allow-oom
-- Sets entries aside until they are due.
-- Arguments: for each lane its name, the wait in ms, what is to be stored with its first entry, and
-- for each entry its id, its deliveries, the lane that it was given in and that lane's new last id.
-- Returns how many entries were found deleted, whether any lane had passed to another member, and
-- the first ids of the lanes that must stay, since the member has the only copy of that entry.
--#include _lanes

local lost, staying = 0, {}
for _, item in ipairs(args) do
  local name, wait, failure, entries = unpack(item)
  local first = entries[1][1]
  if #redis.call('XRANGE', stream, first, first) == 0 then
    staying[#staying + 1] = first
  elseif #pending_of(me, first, first) == 0 then
    lost = 1
  else
    local lane, when = lane_named(name, first), string.format('%.0f', now + wait)
    if failure ~= '' then redis.call('HSET', failures, first, when .. ' ' .. failure) end
    for _, entry in ipairs(entries) do
      local id, deliveries, given_in, new_last = unpack(entry)
      if #pending_of(me, id, id) > 0 then set_aside(id, lane, deliveries - 1) end
      given_in = lane_named(given_in, id)
      if redis.call('HGET', owners, given_in) == mine .. id then
        if new_last == '' then free({given_in}, given_in == lane and when or now)
        else redis.call('HSET', owners, given_in, mine .. new_last) end
      end
    end
    schedule(when)
  end
end
finish()
return {deleted, lost, staying}
