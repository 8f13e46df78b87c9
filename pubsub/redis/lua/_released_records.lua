-- What release 0.1 kept in keys of its own, read as records. _store.py names those keys.

local function released_window(spent, due, at)
  table.sort(spent, function(a, b) return a[2] < b[2] end)
  return (#spent > 0 or #due > 0) and cmsgpack.pack({at, spent, due, {}})
end

local RELEASED = {
  deduplicate = function(keys) return redis.call('GET', keys[1]) == 'done' and 'done' end,

  schedule = function(keys, key) return key == 'last' and redis.call('GET', keys[1]) end,

  spool = function(keys, key)
    return tonumber(redis.call('ZSCORE', keys[1], key) or 0) > now_ms() and ''
  end,

  throttle = function(keys)
    local spent, next_call = {}, redis.call('HGET', keys[1], 'next')
    for ends, amount in pairs(as_table(redis.call('HGETALL', keys[2]))) do
      spent[#spent + 1] = {tonumber(amount), ends / 1e6}
    end
    return released_window(spent, next_call and {{1, next_call / 1e6}} or {}, now_ms() / 1000)
  end,

  telegram = function(keys, key)
    local spent = {}
    for _, name in ipairs(keys) do
      if string.match(name, '}:(.*)') == key then
        local slots = redis.call('ZRANGE', name, 0, -1, 'WITHSCORES')
        for i = 2, #slots, 2 do spent[#spent + 1] = {1, slots[i] / 1e6} end
      end
    end
    return released_window(spent, {}, now_ms() / 1000)
  end,
}

local function released_value(space, key)
  if space.released == '' then return false end
  if space.has_released == nil then
    space.has_released = redis.call('EXISTS', unpack(space.released_keys)) > 0
  end
  return space.has_released and RELEASED[space.released](space.released_keys, key)
end
