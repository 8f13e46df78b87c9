-- Finds a reader's place: at its start, or again after the stream has gone back in time.
-- ARGV: the id to read after; and as MessagePack the reader's witnesses, that of the entry which
-- was the stream's first, and the ms since the reader last knew its place to be right.
-- Returns the witness of the first entry, and those of the last entries up to the place.
--#include _stream _witness

local place, witnesses, first_before, elapsed = ARGV[1], unpack(cmsgpack.unpack(ARGV[2]))
local info = stream_info()
local first = info['first-entry'] and witness_of(info['first-entry']) or ''

local function where_histories_part()
  for i = #witnesses, 1, -1 do
    local id = id_in(witnesses[i])
    local entry = redis.call('XRANGE', stream, id, id)[1]
    if entry and witness_of(entry) == witnesses[i] then return id end
  end
  if first ~= first_before and info['entries-added'] == info.length then return '0-0' end
  -- The stream is older than the reader. What is new has an id no earlier than Redis's clock then.
  -- A second more covers this request's own journey: a repeat is better than a loss.
  local since = string.format('%.0f-0', math.max(now_ms() - elapsed - 1000, 0))
  return is_before(since, place) and since or place
end

if #witnesses > 0 and not is_intact(witnesses[#witnesses]) then place = where_histories_part() end
local last, bytes = {}, 0
while #last < 32 and bytes < MAX_BYTES do
  local entry = redis.call('XREVRANGE', stream, place, '-', 'COUNT', 1)[1]
  if not entry then break end
  table.insert(last, 1, witness_of(entry))
  place, bytes = '(' .. entry[1], bytes + size_of(entry)
end
return {first, last}
