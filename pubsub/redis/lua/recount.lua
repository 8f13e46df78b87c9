-- Sets the delivery counts of entries that the member holds.
-- Arguments: by id, the delivery count to give it.
--#include _member

local ours = my_ids()
for id, count in pairs(args) do
  if ours[id] then redis.call('XCLAIM', stream, group, me, 0, id, 'RETRYCOUNT', count, 'JUSTID') end
end
