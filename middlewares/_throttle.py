"""Keeping calls within a rate limit."""

from __future__ import annotations

import copy
import itertools
from bisect import insort
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

import anyio

from headrace import ArgumentTypeError, HandlerFunc, Message, Middleware
from headrace.lowlevel import (
    HandlerContext,
    Notifier,
    check_count,
    check_name,
    check_seconds,
    handler_context,
)
from headrace.middlewares._attempts import stop_if_withdrawn
from headrace.middlewares._budgets import LocalBudget, Pace, RedisBudget

if TYPE_CHECKING:
    from redis.asyncio import Redis


class Throttle:
    """Starts at most `count` calls in any `per` seconds, evenly spaced, over all its handlers.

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
        pace = Pace(check_count("count", count), check_seconds("per", per))
        name = f"{count}/{per:g}s" if name is None else check_name("name", name)
        shared = None if redis is None else RedisBudget(pace, redis, name)
        self._connection = nullcontext() if shared is None else shared.redis
        self._budget = shared or LocalBudget(pace)
        self._waiters: list[tuple[int, int, Notifier]] = []
        self._arrivals = itertools.count()
        self._priority = 0

    def priority(self, level: int) -> Middleware:
        """A middleware on the same budget. A higher level goes first; the throttle's own is 0."""
        if not isinstance(level, int) or isinstance(level, bool):
            raise ArgumentTypeError(f"a priority must be a whole number, not {level!r}")
        other = copy.copy(self)  # Shallow, so it shares the budget, the waiters and the connection.
        other._priority = level  # noqa: SLF001
        return other

    async def __aenter__(self) -> None:
        await self._connection.__aenter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connection.__aexit__(None, None, None)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        context = handler_context()

        async def throttle(message: Message) -> Sequence[Message]:
            with context.unless_stopping():
                await self._wait_for_turn(context)
            stop_if_withdrawn(message)
            return await handle(message)

        return throttle

    async def _wait_for_turn(self, context: HandlerContext) -> None:
        """Only the first waiter asks the budget, so a long queue costs nothing."""
        waiters, is_first = self._waiters, Notifier()
        insort(waiters, place := (-self._priority, next(self._arrivals), is_first))
        try:
            while True:
                await is_first.until(lambda: waiters[0] is place)
                if not (wait := await self._budget.take(self._priority, context)):
                    return
                await anyio.sleep(wait)
        finally:
            waiters.remove(place)
            if waiters:
                waiters[0][-1].notify()
