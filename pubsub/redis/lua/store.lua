-- A batch of the store's calls. Returns a reply for each.
--
-- ARGV: as MessagePack, for each call its method, the first and last index in KEYS of its space's
-- keys, its kind in _released_records.lua or '', and the method's arguments.
-- A batch that publishes has one space, and its topic's keys come first in KEYS.
--#include _delays _records _reserve

local METHODS = {reserve = reserve}

function METHODS.read(space, keys, prefix)
  local time = redis.call('TIME')
  local reply = {time[1], time[2]}
  keys = keys or keys_with(space, prefix)
  for i, value in ipairs(get(space, keys)) do
    if value then
      table.insert(reply, keys[i])
      table.insert(reply, value)
    end
  end
  return reply
end

function METHODS.write(space, checked, expected, keys, values, ttl, deleted, entries)
  for i, value in ipairs(get(space, checked)) do
    if value ~= expected[i] then return 0 end
  end
  -- A script is not rolled back, so the publish, which Redis may refuse, comes first.
  store_all(entries)
  put(space, keys, values, ttl and clock + ttl or 0)
  for _, key in ipairs(deleted) do delete(space, key) end
  return 1
end

local calls, replies = cmsgpack.unpack(ARGV[1]), {}
-- A full Redis refuses only a script's first write. Handlers need records to drain a backlog, so
-- unless the batch publishes, that write is one which changes nothing.
if calls[1][2] == 1 then redis.call('EXPIRE', KEYS[1], 0, 'GT') end
for i, call in ipairs(calls) do
  local first, last, released = call[2], call[3], call[4]
  local space = {hash = KEYS[first], index = KEYS[first + 1], released = released}
  space.released_keys = {unpack(KEYS, first + 2, last)}
  replies[i] = METHODS[call[1]](space, unpack(call, 5))
end
return replies
