-- Stores each input's outputs and acks it, unless it is acked already.
-- KEYS[2..]: the outputs' streams, each followed by its other keys if it has delayed outputs.
-- Arguments: the indexes of those streams, and each input's id and outputs. An output is its
-- stream's index and its entry. An input that the stream has lost has the id ''.
--#include _member _delays

local streams, inputs = unpack(args)
-- A script that fails is not rolled back, so what can fail is found out before the first write.
for _, at in ipairs(streams) do redis.call('XLEN', KEYS[at]) end
for _, input in ipairs(inputs) do
  local id = input[1]
  -- A deleted entry drops off the pending list unacked, and then a repeat is better than a loss.
  if id == '' or #redis.call('XPENDING', stream, group, id, id, 1) > 0
    or #redis.call('XRANGE', stream, id, id) == 0 then
    for _, output in ipairs(input[2]) do store(unpack(output)) end
    if id ~= '' then redis.call('XACK', stream, group, id) end
  end
end
