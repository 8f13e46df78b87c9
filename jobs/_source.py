"""What the handlers that read from a queue's store have in common."""

import math
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from itertools import count
from time import monotonic
from typing import Any

import anyio

from headrace.backend import Backlog, Subscription
from headrace.lowlevel import Notifier


class Source:
    """Stands in for the bus as a handler's subscriber, and goes by its name."""

    def __init__(
        self,
        bus: Any,
        opened: Callable[[], AbstractAsyncContextManager[Subscription]],
        backlog: Callable[[], Awaitable[Backlog]] | None = None,
    ) -> None:
        self.__wrapped__ = bus
        self._opened = opened
        self._backlog = backlog

    def subscribe(self, topic: str, **_options: Any) -> AbstractAsyncContextManager[Subscription]:
        return self._opened()

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        return None if self._backlog is None else await self._backlog()

    async def aclose(self) -> None:
        pass

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class Taker:
    """Asks the store for work when there is room for it, and there may be some.

    Attributes:
        name: No other has it.
        found_none: Whether the store had less than was asked for, last time.
    """

    def __init__(self) -> None:
        self.name = secrets.token_hex(6)
        self.found_none = False
        self.changed = Notifier()
        self._tickets = count()
        self._look_at = 0.0

    def ticket(self) -> str:
        return f"{self.name}.{next(self._tickets)}"

    def look_now(self) -> None:
        """There may be work. Any thread may say so."""
        self._look_at = 0.0
        self.changed.notify()

    async def next_batch(
        self, room: Callable[[], int], take: Callable[[int], Awaitable[tuple[list[Any], int]]]
    ) -> list[Any]:
        """`take` gives up to so many items, and the milliseconds until there may be more."""
        while True:
            await self.changed.until(lambda: room() > 0)
            if (wait := (look_at := self._look_at) - monotonic()) > 0:
                with anyio.move_on_after(wait):
                    await self.changed.until(lambda: self._look_at != look_at)
                continue
            self._look_at, limit = math.inf, room()
            try:
                taken, milliseconds = await take(limit)
            except BaseException:
                self._look_at = 0.0
                raise
            self.found_none = len(taken) < limit
            if not self.found_none:
                self._look_at = 0.0
            elif milliseconds:
                self._look_at = min(self._look_at, monotonic() + milliseconds / 1000)
            if taken:
                return taken
