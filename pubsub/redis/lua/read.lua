-- Reads on for a private reader.
-- ARGV: the witness to read after, and a count.
-- Returns the entries as MessagePack: none, if the stream has gone back in time.
--#include _stream _witness

local after, count, entries, bytes = id_in(ARGV[1]), tonumber(ARGV[2]), {}, 0
if not is_intact(ARGV[1]) then return cmsgpack.pack(entries) end
repeat
  local page = redis.call('XRANGE', stream, '(' .. after, '+', 'COUNT', 32)
  for _, entry in ipairs(page) do
    if #entries == count or bytes >= MAX_BYTES then return cmsgpack.pack(entries) end
    entries[#entries + 1], after, bytes = entry, entry[1], bytes + size_of(entry)
  end
until #page < 32
return cmsgpack.pack(entries)
