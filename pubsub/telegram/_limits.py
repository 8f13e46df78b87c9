"""Counting calls against Telegram's limits, in this process or in Redis.

A limit of n calls in s seconds is n slots. A call takes one for each message that it sends, and
they are free again s seconds after the call has *ended*. That keeps to the limit on the server's
clock whatever the network's delays, which counting starts, as `Throttle` does, cannot.

A call that sends more than n messages takes every slot, and keeps them longer in proportion.
"""

import math
from bisect import insort
from time import monotonic
from typing import Any, NamedTuple

from headrace import BrokerError
from headrace.lowlevel import Log

Limit = tuple[int, float]
"""So many calls in so many seconds."""

_MICROSECONDS = 1_000_000

# KEYS[1] holds `due`, the earliest start of the next evenly spaced call, and a claim for each call
# that is first in its process's queue. Lower ranks leave the free slots to it. Each further key is
# a limit's taken slots, scored by when they are free. The overall limit, if any, is the last.
_PRELUDE = """
local ticket, cost = ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local function text(number) return string.format('%.0f', number) end
local function limit(k) return tonumber(ARGV[2 + 2 * k]), tonumber(ARGV[3 + 2 * k]) end
local function keep(key, moment)
  local left = math.ceil((moment - now) / 1000)
  if redis.call('PTTL', key) < left then redis.call('PEXPIRE', key, text(left)) end
end
local function hold(from)
  for k = 2, #KEYS do
    local count, period = limit(k)
    local free_at = from + period * math.max(1, cost / count)
    for i = 1, math.min(cost, count) do redis.call('ZADD', KEYS[k], text(free_at), ticket .. i) end
    keep(KEYS[k], free_at)
  end
end
"""

_END = _PRELUDE + "hold(now)"

# Returns how long to wait: negative if that is for the chat's own limits, and 0 if it may start.
_TAKE = (
    _PRELUDE
    + """
local priority, lease, has_overall = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5] == '1'
local grace, poll = 3000000, 50000
local function wait_for(k)
  local count, period = limit(k)
  redis.call('ZREMRANGEBYSCORE', KEYS[k], '-inf', text(now))
  local excess = redis.call('ZCARD', KEYS[k]) + math.min(cost, count) - count
  if excess <= 0 then return 0 end
  local free_at = redis.call('ZRANGE', KEYS[k], excess - 1, excess - 1, 'WITHSCORES')[2]
  return math.min(tonumber(free_at) - now, period)  -- a call under way may end at any moment
end

redis.call('HDEL', KEYS[1], ticket)
for k = 2, has_overall and #KEYS - 1 or #KEYS do
  local wait = wait_for(k)
  if wait > 0 then return -wait end
end
if has_overall then
  local count, period = limit(#KEYS)
  -- An album outranks single messages, which could otherwise take each slot as it comes free.
  local interval, rank = period / count, priority + cost / (cost + 1)
  local wait, due, outranked = wait_for(#KEYS), 0, false
  local fields = redis.call('HGETALL', KEYS[1])
  for i = 1, #fields, 2 do
    local moment, claimed = string.match(fields[i + 1], '(%S+) ?(.*)')
    if fields[i] == 'due' then
      due = math.min(tonumber(moment), now + interval * cost + period)  -- if the clock was set back
    elseif tonumber(moment) <= now then
      redis.call('HDEL', KEYS[1], fields[i])
    elseif tonumber(claimed) > rank + 1e-6 then
      outranked = true
    end
  end
  if priority < 0 then wait = math.max(wait, due - now) end
  if outranked then wait = wait + math.min(interval, poll) end
  if wait > 0 then
    wait = math.min(math.ceil(wait), 1000000)  -- so that the claim of a call that has gone lapses
    redis.call('HSET', KEYS[1], ticket, text(now + wait + grace) .. ' ' .. rank)
    keep(KEYS[1], now + wait + grace)
    return wait
  end
  if priority < 0 then
    due = math.max(due, now - interval) + interval * cost
    redis.call('HSET', KEYS[1], 'due', text(due))
    keep(KEYS[1], due + grace)
  end
end
hold(now + lease)
return 0
"""
)


class Slots:
    """One limit, counted in this process. No I/O."""

    def __init__(self, limit: Limit) -> None:
        self.count, self.seconds = limit
        self._busy = 0
        self._free_at: list[float] = []
        self._due = -math.inf

    def wait(self, cost: int, *, evenly: bool = False) -> float:
        """0 if a call may start, or else the seconds after which to ask again."""
        now = monotonic()
        while self._free_at and self._free_at[0] <= now:
            del self._free_at[0]
        excess = self._busy + len(self._free_at) + min(cost, self.count) - self.count
        if excess > len(self._free_at):
            return self.seconds
        wait = min(self._free_at[excess - 1] - now, self.seconds) if excess > 0 else 0.0
        return max(wait, self._due - now) if evenly else wait

    def take(self, cost: int, *, evenly: bool = False) -> None:
        """A call starts."""
        self._busy += min(cost, self.count)
        if evenly:
            interval = self.seconds / self.count
            self._due = max(self._due, monotonic() - interval) + interval * cost

    def end(self, cost: int) -> None:
        """A call has ended."""
        free_at = monotonic() + self.seconds * max(1, cost / self.count)
        for _ in range(min(cost, self.count)):
            self._busy -= 1
            insort(self._free_at, free_at)
        self.wait(0)  # which drops the slots that are free

    @property
    def idle(self) -> bool:
        """Whether every slot is free."""
        return not self.wait(self.count)


class Ticket(NamedTuple):
    """One request, as Redis knows it. `limits` are by name, with the overall one last, as "all"."""

    id: str
    cost: int
    priority: int
    limits: dict[str, Limit]


class SharedSlots:
    """A bot's limits, counted in Redis for all its processes and timed by Redis's clock.

    Args:
        timeout: Seconds to wait for Redis, and after which a call counts as ended in case its
            process has died.
    """

    _PAUSE = 5.0

    def __init__(self, url_or_client: Any, bot_id: int, timeout: float) -> None:
        from headrace.pubsub.redis import RedisPubSub  # only now, since it needs its extra

        self.redis = RedisPubSub(url_or_client, timeout=timeout)
        self._prefix = f"headrace:telegram-limits:v1:{{{bot_id}}}"
        self._lease = math.ceil(timeout * _MICROSECONDS)
        self._log = Log(bot=bot_id)
        self._ask_again_at = -math.inf

    async def check(self) -> None:
        """Raise `BrokerError` unless Redis runs scripts on this bot's keys."""
        await self.redis.run_script("return 0", [self._prefix])

    async def take(self, ticket: Ticket) -> float | None:
        """0 if the call may start, or else the seconds to wait, negated if it is for its chat.

        None means that Redis is down.
        """
        wait = await self._run(_TAKE, ticket)
        return None if wait is None else wait / _MICROSECONDS

    async def end(self, ticket: Ticket) -> None:
        """A call that `take` let start has ended."""
        await self._run(_END, ticket)

    async def _run(self, script: str, ticket: Ticket) -> int | None:
        if (asked_at := monotonic()) < self._ask_again_at:
            return None
        keys = [self._prefix, *(f"{self._prefix}:{name}" for name in ticket.limits)]
        values = [ticket.cost, ticket.priority, self._lease, int("all" in ticket.limits)]
        for count, seconds in ticket.limits.values():
            values += count, math.ceil(seconds * _MICROSECONDS)
        try:
            return int(await self.redis.run_script(script, keys, ticket.id, *values) or 0)
        except BrokerError as error:
            # A bot that cannot speak is worse than one that meets a 429 and waits.
            # Asking a Redis that hangs holds up every call, so that is done less often.
            self._ask_again_at = monotonic() + max(self._PAUSE, 3 * (monotonic() - asked_at))
            self._log.warning(
                "Redis is down: send limits count this process only", error=str(error)
            )
            return None
