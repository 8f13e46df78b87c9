"""A throttle's budget: when the next call may start, kept here or in Redis."""

import math
from time import monotonic

from headrace.lowlevel import HandlerContext
from headrace.middlewares._shared_redis import SharedRedis

_MOST_SLACK = 0.01
_MICROSECONDS = 1_000_000

# The hash holds `next`, when the next call may start, and for each priority that is waiting, when
# its claim lapses. A claim outlasts `next` by a grace, in which its process wakes and comes back.
_TAKE = """
local interval, slack, priority = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3]
local grace, poll = 250000, 50000
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local due, outranked = 0, false
local fields = redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local field, moment = fields[i], tonumber(fields[i + 1])
  if field == 'next' then
    due = math.min(moment, now + interval)  -- in case the clock was set back
  elseif moment <= now then
    redis.call('HDEL', KEYS[1], field)
  elseif tonumber(field) > tonumber(priority) then
    outranked = true
  end
end
local wait = math.max(due - now, 0)
if outranked then wait = wait + math.min(interval, poll) end
if wait > 0 then
  redis.call('HSET', KEYS[1], priority, string.format('%.0f', now + wait + grace))
else
  due = math.max(due, now - slack) + interval
  redis.call('HDEL', KEYS[1], priority)
end
redis.call('HSET', KEYS[1], 'next', string.format('%.0f', due))
redis.call('PEXPIRE', KEYS[1], math.ceil((interval + poll + grace) / 1000))
return wait
"""


class Pace:
    """Evenly spaced turns, of which no period of `per` seconds holds more than `count`.

    Timers fire late, so a turn may be made up within `slack`. The interval is longer by as much.
    """

    def __init__(self, count: int, per: float) -> None:
        self.slack = min(per / 100, _MOST_SLACK)
        self.interval = (per + self.slack) / count


class LocalBudget:
    """A budget for this process."""

    def __init__(self, pace: Pace) -> None:
        self._interval, self._slack = pace.interval, pace.slack
        self._due = -math.inf

    async def take(self, priority: int, context: HandlerContext) -> float:
        """Take a turn and return 0, or return the seconds after which to ask again."""
        now = monotonic()
        if now < self._due:
            return self._due - now
        self._due = max(self._due, now - self._slack) + self._interval
        return 0.0


class RedisBudget:
    """A budget for every process that uses the same name, timed by Redis's clock."""

    def __init__(self, pace: Pace, url_or_client: object, name: str) -> None:
        self._key = f"headrace:throttle:v1:{name}"
        self.redis = SharedRedis(url_or_client, "Throttle", self._key)
        self._pace = math.ceil(pace.interval * _MICROSECONDS), int(pace.slack * _MICROSECONDS)

    async def take(self, priority: int, context: HandlerContext) -> float:
        """As `LocalBudget.take`, but giving way to a higher priority that waits anywhere."""
        wait = await self.redis.run(context, _TAKE, self._key, *self._pace, priority)
        return wait / _MICROSECONDS
