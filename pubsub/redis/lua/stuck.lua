#!lua flags=allow-oom
-- The steps on entries that were handed back. Arguments: a step's name, and its argument.
--#include _lanes

local steps = {}

local function lane_of(id)
  local place = place_of(id)
  local is_alone = redis.call('ZSCORE', due, place) or redis.call('HEXISTS', owners, place) == 1
  return not is_alone and lane_of_key(id) or place
end

-- Returns the next cursor, and some ids.
function steps.scan(from)
  local cursor, page = unpack(redis.call('HSCAN', failures, from, 'COUNT', 1000))
  local ids = {}
  for i = 1, #page, 2 do ids[#ids + 1] = page[i] end
  return {cursor, ids}
end

-- Returns a lane's first id, if it has any.
function steps.first(lane)
  local _, held = owner_in(redis.call('HGET', owners, lane))
  local first = waiting_in(lane, 1)[1]
  return {held or (first and id_of(first))}
end

-- Returns the time, and for each entry its key, its failure and how many wait behind it.
function steps.describe(ids)
  local found = {}
  for _, id in ipairs(ids) do
    local failure, entry = redis.call('HGET', failures, id), redis.call('XRANGE', stream, id, id)[1]
    if failure and entry then
      local lane = lane_of(id)
      local behind = redis.call('ZLEXCOUNT', waiting, '(' .. lane .. ' ' .. place_of(id),
        '(' .. lane .. '!')
      found[#found + 1] = {id, as_table(entry[2]).key or '', failure, behind}
    end
  end
  return cmsgpack.pack({now, found})
end

-- Makes an entry due. Returns whether it was handed back.
function steps.retry(id)
  local failure = redis.call('HGET', failures, id)
  if not failure then return 0 end
  redis.call('HSET', failures, id, string.format('%.0f', now) .. string.match(failure, '^%d+(.*)$'))
  local lane = lane_of(id)
  if redis.call('HEXISTS', owners, lane) == 0 then
    made_due = redis.call('ZADD', due, 'XX', 'LT', 'CH', now, lane) > 0
    finish()
  end
  return 1
end

return steps[args[1]](args[2])
