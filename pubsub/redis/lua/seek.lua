#!lua flags=allow-oom
-- The steps of moving a group. ARGV: a step's name, and its arguments.
--#include _stream

local steps = {}

-- Returns the last entry up to an id, the group's place, and how many entries it has pending. An id
-- that is no entry's could lie ahead of entries yet to be added.
function steps.look(name, id)
  local group = groups()[name] or {}
  local target = redis.call('XREVRANGE', stream, id, '-', 'COUNT', 1)[1]
  return {target and target[1] or '0-0', group['last-delivered-id'] or '0-0', group.pending or 0}
end

-- Takes the bounds from which to go on down and up, and how many entries each way has passed.
-- Returns those four again; or at an end, how many entries were ever added up to the first bound.
function steps.rank(down, up, below, above)
  local info, bytes = stream_info(), 0
  for _ = 1, 32 do
    local older = redis.call('XREVRANGE', stream, down, '-', 'COUNT', 32)
    if #older < 32 then return info['entries-added'] - info.length + below + #older end
    local newer = redis.call('XRANGE', stream, up, '+', 'COUNT', 32)
    if #newer < 32 then return info['entries-added'] - above - #newer end
    down, up, below, above = '(' .. older[32][1], '(' .. newer[32][1], below + 32, above + 32
    bytes = bytes + 32 * (size_of(older[32]) + size_of(newer[32]))
    if bytes >= MAX_BYTES then break end
  end
  return {down, up, below, above}
end

-- Returns how many are pending in a page of a range, and the last of those.
function steps.pending(group, first, last)
  local page = redis.call('XPENDING', stream, group, first, last, 2000)
  return {#page, #page > 0 and page[#page][1] or ''}
end

-- Returns how many members are alive, and moves the group if none is. KEYS[2..]: `members`, and the
-- group's state. `lease`, in ms, is for a consumer that is not listed, such as another program's.
function steps.move(group, after, rank, lease)
  local members = KEYS[2]
  local alive = redis.call('ZCOUNT', members, now_ms(), '+inf')
  local exists = groups()[group]
  for _, fields in ipairs(exists and redis.call('XINFO', 'CONSUMERS', stream, group) or {}) do
    local consumer = as_table(fields)
    local name = string.gsub(consumer.name, ORDERED .. '$', '')
    local is_listed = name == NOBODY or redis.call('ZSCORE', members, name)
    if not is_listed and consumer.idle < tonumber(lease) then alive = alive + 1 end
  end
  if alive > 0 then return alive end
  if exists then redis.call('XGROUP', 'DESTROY', stream, group) end
  redis.call('XGROUP', 'CREATE', stream, group, after, 'MKSTREAM')
  redis.call('XGROUP', 'SETID', stream, group, after, 'ENTRIESREAD', rank)
  redis.call('UNLINK', unpack(KEYS, 2))
  return 0
end

return steps[ARGV[1]](unpack(ARGV, 2))
