"""The entries that were handed back to wait for a time: those in a group's `failures`."""

import re

import msgpack

from headrace.backend import StuckKey
from headrace.pubsub.redis._group import Group, lane_of
from headrace.pubsub.redis._group_scripts import LANES
from headrace.pubsub.redis._wire import position_of, time_of

_MOST_SCANNED = 10_000  # A hash has no order, so the oldest are chosen among so many.
_PAGE = 100

# fmt: off

_LANE_OF = LANES + """
local function lane_of(id)
  local place = place_of(id)
  local is_alone = redis.call('ZSCORE', due, place) or redis.call('HEXISTS', owners, place) == 1
  return not is_alone and lane_of_key(id) or place
end
"""

# Arguments: a cursor. Returns the next one, and some ids.
_SCAN = LANES + """
local cursor, page = unpack(redis.call('HSCAN', failures, args[1], 'COUNT', 1000))
local ids = {}
for i = 1, #page, 2 do ids[#ids + 1] = page[i] end
return {cursor, ids}
"""

# Arguments: a lane. Returns its first id, if it has any.
_FIRST = LANES + """
local lane = args[1]
local _, held = owner_in(redis.call('HGET', owners, lane))
local first = redis.call('ZRANGE', waiting, '[' .. lane .. ' ', '(' .. lane .. '!', 'BYLEX',
  'LIMIT', 0, 1)[1]
return {held or (first and table.concat({string.match(first, ' %l(%d+)%l(%d+)')}, '-'))}
"""

# Arguments: ids. Returns the time, and for each its key, its failure and how many wait behind it.
_DESCRIBE = _LANE_OF + """
local found = {}
for _, id in ipairs(args) do
  local failure, entry = redis.call('HGET', failures, id), redis.call('XRANGE', stream, id, id)[1]
  if failure and entry then
    local lane = lane_of(id)
    local behind = redis.call('ZLEXCOUNT', waiting, '(' .. lane .. ' ' .. place_of(id),
      '(' .. lane .. '!')
    found[#found + 1] = {id, as_table(entry[2]).key or '', failure, behind}
  end
end
return cmsgpack.pack({now, found})
"""

# Arguments: an id. Returns whether it was handed back.
_RETRY = _LANE_OF + """
local id = args[1]
local failure = redis.call('HGET', failures, id)
if not failure then return 0 end
redis.call('HSET', failures, id, string.format('%.0f', now) .. string.match(failure, '^%d+(.*)$'))
local lane = lane_of(id)
if redis.call('HEXISTS', owners, lane) == 0 then
  made_due = redis.call('ZADD', due, 'XX', 'LT', 'CH', now, lane) > 0
  finish()
end
return 1
"""

# fmt: on


async def stuck(group: Group, key: str | None, limit: int) -> list[StuckKey]:
    """The oldest of them, or the one with that key."""
    ids = await (_oldest(group, limit) if key is None else group.run(_FIRST, [lane_of(key)]))
    keys = []
    for start in range(0, len(ids), _PAGE):
        reply = await group.run(_DESCRIBE, ids[start : start + _PAGE])
        now, found = msgpack.unpackb(reply, raw=True)
        for entry_id, stored_key, failure, behind in found:
            due, attempt, kind, text = failure.decode().split(" ", 3)
            each = StuckKey(
                key=stored_key.decode("utf-8", "surrogateescape") or None,
                position=entry_id.decode(),
                age=max(now / 1000 - time_of(entry_id), 0.0),
                due_in=max(int(due) - now, 0) / 1000,
                attempts=int(attempt) - 1,
                error=None if kind == "none" else text,
                behind=behind,
            )
            keys.append(each)
    return keys


async def retry_now(group: Group, position: str) -> bool:
    """Make one due, and wake the members."""
    return bool(re.fullmatch("[0-9]+-[0-9]+", position) and await group.run(_RETRY, [position]))


async def _oldest(group: Group, limit: int) -> list[bytes]:
    ids: set[bytes] = set()
    cursor = None
    while cursor != b"0" and len(ids) < max(limit, _MOST_SCANNED):
        cursor, page = await group.run(_SCAN, [cursor or b"0"])
        ids.update(page)
    return sorted(ids, key=position_of)[:limit]
