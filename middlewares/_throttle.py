"""Keeping calls within a rate limit."""

from __future__ import annotations

import itertools
from bisect import insort
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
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
from headrace.middlewares._shared_redis import SharedRedis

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
        shared = None if redis is None else SharedRedis(redis, "Throttle")
        self._connection = shared or nullcontext()
        self._budget = LocalBudget(pace) if shared is None else RedisBudget(pace, shared, name)
        self._line: list[tuple[int, int, Notifier]] = []
        self._arrivals = itertools.count()

    def priority(self, level: int) -> Middleware:
        """A middleware on the same budget. A higher level goes first; the throttle's own is 0."""
        if not isinstance(level, int) or isinstance(level, bool):
            raise ArgumentTypeError(f"a priority must be a whole number, not {level!r}")
        return _Priority(partial(self._wrap, priority=level), self._connection)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        return self._wrap(handle, 0)

    async def __aenter__(self) -> None:
        await self._connection.__aenter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connection.__aexit__(None, None, None)

    def _wrap(self, handle: HandlerFunc, priority: int) -> HandlerFunc:
        context = handler_context()

        async def throttle(message: Message) -> Sequence[Message]:
            with context.unless_stopping():
                await self._wait_for_turn(priority, context)
            stop_if_withdrawn(message)
            return await handle(message)

        return throttle

    async def _wait_for_turn(self, priority: int, context: HandlerContext) -> None:
        """Only the head of the line asks the budget, so a long line costs nothing."""
        line, at_head = self._line, Notifier()
        insort(line, place := (-priority, next(self._arrivals), at_head))
        try:
            while True:
                await at_head.until(lambda: line[0] is place)
                if not (wait := await self._budget.take(priority, context)):
                    return
                await anyio.sleep(wait)
        finally:
            line.remove(place)
            if line:
                line[0][-1].notify()


@dataclass(eq=False)
class _Priority:
    wrap: Middleware
    connection: AbstractAsyncContextManager[None]

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        return self.wrap(handle)

    async def __aenter__(self) -> None:
        await self.connection.__aenter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.connection.__aexit__(None, None, None)
