"""Keeping calls within a rate limit."""

from __future__ import annotations

import copy
import itertools
import time
from bisect import insort
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import anyio

from headrace import ArgumentError, ArgumentTypeError, HandlerFunc, Message, Middleware
from headrace.lowlevel import (
    HandlerContext,
    Notifier,
    check_count,
    check_name,
    check_seconds,
    handler_context,
)
from headrace.middlewares._attempts import stop_if_withdrawn
from headrace.middlewares._budgets import LocalBudget, Pace, RedisBudget, Turn

if TYPE_CHECKING:
    from redis.asyncio import Redis


class Throttle:
    """Starts at most `count` calls in any `per` seconds, evenly spaced, over all its handlers.

    To limit one call inside a function, await `acquire`. `async with` limits nothing: it only
    checks the Redis, and closes the connections afterwards.

    Args:
        count: How many calls.
        per: In how many seconds.
        redis: A URL or a client, to share the budget between processes. While that Redis is
            down, messages wait.
        name: Tells budgets in one Redis apart. Throttles with no name and the same rate share one.
    """

    def __init__(
        self,
        count: int,
        per: float = 1.0,
        *,
        redis: str | Redis | None = None,
        name: str | None = None,
    ) -> None:
        self._count = check_count("count", count)
        pace = Pace(count, check_seconds("per", per))
        name = f"{count}/{per:g}s" if name is None else check_name("name", name)
        shared = None if redis is None else RedisBudget(pace, redis, name)
        self._connection = nullcontext() if shared is None else shared.redis
        self._budget = shared or LocalBudget(pace)
        self._waiters: list[tuple[int, int, Notifier]] = []
        self._arrivals = itertools.count()
        self._priority = 0

    def priority(self, level: int) -> Middleware:
        """A middleware on the same budget. A higher level goes first; the throttle's own is 0."""
        other = copy.copy(self)  # Shallow, so it shares the budget, the waiters and the connection.
        other._priority = _checked_priority(level)  # noqa: SLF001
        return other

    async def acquire(self, cost: int = 1, priority: int = 0) -> None:
        """Wait until the budget allows a call of this cost, and spend it.

        It works in any handler or none, from any thread or event loop, and shares the budget with
        the middleware. A close does not cut the wait short, and a cancelled wait spends nothing.

        Args:
            cost: How much of `count` the call uses, such as its tokens or recipients.
            priority: A higher one goes first. Equal ones go in order of arrival.
        """
        if check_count("cost", cost, minimum=0) > self._count:
            raise ArgumentError(
                f"a cost of {cost} can never fit a Throttle of {self._count}: split the call"
            )
        _checked_priority(priority)
        if cost:
            await self._wait_for_turn(cost, priority, handler_context())

    async def __aenter__(self) -> None:
        await self._connection.__aenter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connection.__aexit__(None, None, None)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        context = handler_context()

        async def throttle(message: Message) -> Sequence[Message]:
            with context.unless_stopping():
                await self._wait_for_turn(1, self._priority, context)
            stop_if_withdrawn(message)
            return await handle(message)

        return throttle

    async def _wait_for_turn(self, cost: int, priority: int, context: HandlerContext) -> None:
        """Only the first waiter asks the budget, so a long queue costs nothing."""
        waiters, is_first, turn = self._waiters, Notifier(), Turn(cost, priority, time.time())
        insort(waiters, place := (-priority, next(self._arrivals), is_first))
        try:
            while True:
                await is_first.until(lambda: waiters[0] is place)
                if not (wait := await self._budget.take(turn, context)):
                    return
                await anyio.sleep(wait)
        finally:
            waiters.remove(place)
            for *_, next_is_first in waiters[:1]:  # A slice, as another thread may empty the list.
                next_is_first.notify()


def _checked_priority(level: object) -> int:
    if not isinstance(level, int) or isinstance(level, bool):
        raise ArgumentTypeError(f"a priority must be a whole number, not {level!r}")
    return level
