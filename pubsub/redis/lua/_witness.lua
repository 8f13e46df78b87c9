-- Telling whether the stream has gone back in time. See _trail.py.

local function witness_of(entry)
  local parts = {}
  for i, text in ipairs(entry[2]) do parts[i] = text:sub(1, 100) .. text:sub(-30) end
  return entry[1] .. ' ' .. redis.sha1hex(table.concat(parts))
end

local function id_in(witness) return string.match(witness, '^%S+') end

-- Whether no id up to the witness's has been given to another entry.
local function is_intact(witness)
  local id = id_in(witness)
  local newest = redis.call('XREVRANGE', stream, id, '-', 'COUNT', 1)[1]
  if not newest or witness_of(newest) == witness then return true end
  return newest[1] ~= id and not is_before(stream_info()['max-deleted-entry-id'], id)  -- by XDEL
end
