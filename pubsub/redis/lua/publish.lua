-- Adds entries to the stream.
-- ARGV: the entries, as MessagePack; and if they are large, their payloads, which saves a copy.
-- Returns how many were stored, and the error that ended it.
-- If none was, the script fails with that error, so that a READONLY is seen for what it is.
--#include _add_entry

local entries = cmsgpack.unpack(ARGV[1])
for i, entry in ipairs(entries) do
  local reply = add_entry(KEYS[1], entry[1], entry[2], ARGV[i + 1] or entry[3], entry[4])
  if type(reply) == 'table' then return i == 1 and reply or {i - 1, reply.err} end
end
return {#entries, ''}
