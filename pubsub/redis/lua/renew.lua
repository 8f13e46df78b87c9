#!lua flags=allow-oom
-- Renews a member's lease. KEYS[2] is `members`.
-- Arguments: its name there, the lease in ms, and ids. Returns those that are no longer its own.
--#include _member

local name, lease, ids = unpack(args)
be_listed(KEYS[2], name, lease)
-- XCLAIM checks no owner, so without the list a renewal would steal entries back.
local ours, lost = #ids > 0 and my_ids(), {}
for _, id in ipairs(ids) do
  if ours[id] then
    redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID')
  elseif #redis.call('XRANGE', stream, id, id) > 0 then
    lost[#lost + 1] = id
  end  -- Otherwise it was deleted, and we hold the only copy.
end
return lost
