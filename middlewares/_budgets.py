"""A throttle's budget: when the next call may start, kept here or in Redis.

After a call of cost n, the next waits n intervals. That alone keeps calls of cost 1 within the
limit. A dearer call could still overfill the period that ends with it, so the budget also adds up
what was spent in each hundredth of the last period, and such a call waits until it fits.
"""

import math
from time import monotonic
from typing import NamedTuple

from headrace.lowlevel import HandlerContext, fork_safe_lock
from headrace.middlewares._shared_redis import SharedRedis

_MOST_SLACK = 0.01
_SLICES = 100
_MICROSECONDS = 1_000_000

_lock = fork_safe_lock()

# KEYS[1] holds `next`, when the next call may start, and for each priority that is waiting, when
# its claim lapses. A claim outlasts the wait by a grace, in which its process wakes and comes back.
# A call that costs more than 1 claims under its rank, which is its priority plus a fraction that is
# larger the earlier it came. Otherwise cheaper calls elsewhere could use up its room for ever.
# KEYS[2] holds the cost spent in each slice of time, by when that stops counting.
_TAKE = """
local interval, slack, per = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local slice, count, cost = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local rank, claim = tonumber(ARGV[8]), cost > 1 and ARGV[8] or ARGV[7]
local grace, poll = 250000, 50000
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local function text(moment) return string.format('%.0f', moment) end

local function recent()
  local fields, slices = redis.call('HGETALL', KEYS[2]), {}
  for i = 1, #fields, 2 do
    local ends = tonumber(fields[i])
    if ends <= now or ends > now + per + slice then  -- the latter if the clock was set back
      redis.call('HDEL', KEYS[2], fields[i])
    else
      slices[#slices + 1] = {ends, tonumber(fields[i + 1])}
    end
  end
  return slices
end

local due, latest, outranked_until = 0, 0, nil
local fields = redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local field, moment = fields[i], tonumber(fields[i + 1])
  if field == 'next' then
    due = math.min(moment, now + interval * count)  -- in case the clock was set back
  elseif moment <= now then
    redis.call('HDEL', KEYS[1], field)
  else
    latest = math.max(latest, moment)
    if tonumber(field) > rank then
      outranked_until = math.max(outranked_until or 0, moment - grace)
    end
  end
end

local start = math.max(due, now)
if cost > 1 then
  local slices, total = recent(), cost
  table.sort(slices, function(a, b) return a[1] > b[1] end)
  for _, each in ipairs(slices) do
    total = total + each[2]
    if total > count then start = math.max(start, each[1]) break end
  end
end
if outranked_until then start = math.max(start, outranked_until) + math.min(interval, poll) end

if start > now then
  start = math.min(start, now + 1000000)  -- so that the claim of a waiter that has gone soon lapses
  redis.call('HSET', KEYS[1], claim, text(start + grace))
else
  due = math.max(due, now - slack) + interval * cost
  redis.call('HDEL', KEYS[1], claim)
  local ends = text((math.floor(now / slice) + 1) * slice + per)
  if redis.call('HINCRBY', KEYS[2], ends, ARGV[6]) == cost then
    recent()
    redis.call('PEXPIRE', KEYS[2], text(math.ceil((per + slice) / 1000)))
  end
end
redis.call('HSET', KEYS[1], 'next', text(due))
redis.call('PEXPIRE', KEYS[1], text((math.max(due, start, latest) - now + poll + grace) / 1000))
return start - now
"""


class Turn(NamedTuple):
    """What a caller is waiting for, and since when, in epoch seconds."""

    cost: int
    priority: int
    asked_at: float


class Pace:
    """Evenly spaced turns, of which no period of `per` seconds holds more than `count`.

    Timers fire late, so a turn may be made up within `slack`. The interval is longer by as much.
    """

    def __init__(self, count: int, per: float) -> None:
        self.count, self.per = count, per
        self.slack = min(per / 100, _MOST_SLACK)
        self.interval = (per + self.slack) / count
        self.slice = per / _SLICES


class LocalBudget:
    """A budget for this process, which any thread may use."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._due = -math.inf
        self._spent: dict[float, int] = {}  # by when it stops counting, oldest first

    async def take(self, turn: Turn, context: HandlerContext) -> float:
        """Take the turn and return 0, or return the seconds after which to ask again."""
        pace, cost = self._pace, turn.cost
        with _lock:
            now = monotonic()
            if (start := max(self._due, self._room_for(cost))) > now:
                return start - now
            self._due = max(self._due, now - pace.slack) + pace.interval * cost
            if (ends := (now // pace.slice + 1) * pace.slice + pace.per) not in self._spent:
                self._spent = {end: n for end, n in self._spent.items() if end > now} | {ends: 0}
            self._spent[ends] += cost
            return 0.0

    def _room_for(self, cost: int) -> float:
        if (total := cost) > 1:
            for ends, spent in reversed(self._spent.items()):
                if (total := total + spent) > self._pace.count:
                    return ends
        return -math.inf


class RedisBudget:
    """A budget for every process that uses the same name, timed by Redis's clock."""

    def __init__(self, pace: Pace, url_or_client: object, name: str) -> None:
        key = f"headrace:throttle:v1:{name}"
        # In a cluster both must be in one slot, which the part in braces decides.
        self._keys = [
            key,
            f"{key}:spent" if "}" in key else f"headrace:throttle:v1:{{{key}}}:spent",
        ]
        self.redis = SharedRedis(url_or_client, "Throttle", *self._keys)
        times = pace.interval, pace.slack, pace.per, pace.slice
        self._pace = *(math.ceil(seconds * _MICROSECONDS) for seconds in times), pace.count

    async def take(self, turn: Turn, context: HandlerContext) -> float:
        """As `LocalBudget.take`, but giving way to a higher priority that waits anywhere."""
        rank = repr(turn.priority + 1e9 / (1e9 + turn.asked_at))
        values: list[str | int] = [*self._pace, turn.cost, turn.priority, rank]
        wait = await self.redis.run(context, _TAKE, self._keys, *values)
        return wait / _MICROSECONDS
