"""What the two handlers that read from a queue's store have in common."""

import math
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, TypeVar

import anyio

from headrace import BrokerError, Message
from headrace.backend import Backlog, SharesKeys, Subscription, retry
from headrace.lowlevel import Log, Notifier

T = TypeVar("T")

_MESSAGES_AT_ONCE = 500
_PAUSE = 0.05
_PAUSE_AFTER_A_FAULT = 1.0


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


class Poller:
    """Asks the store for work when there is room for it, and there may be some.

    Attributes:
        name: No other has it.
        is_idle: Whether the store had less than was asked for, last time.
    """

    def __init__(self, log: Log) -> None:
        self.name = secrets.token_hex(6)
        self.is_idle = True
        self.changed = Notifier()
        self._log = log
        self._tickets = count()
        self._look_at = 0.0
        self._failure: Exception | None = None

    def ticket(self) -> str:
        """Names one request for work, so that a reply to an earlier one counts for nothing."""
        return f"{self.name}.{next(self._tickets)}"

    def look_now(self) -> None:
        """There may be work. Any thread may say so."""
        self._look_at = 0.0
        self.changed.notify()

    async def next_batch(
        self,
        room: Callable[[], int],
        take: Callable[[int], Awaitable[tuple[list[T], int]]],
        gather: Callable[[], Awaitable[None]] | None = None,
    ) -> list[T]:
        """`take` gives up to so many items, and the milliseconds until there may be more.

        `gather` is awaited before each request, and may wait for more room.
        """
        while True:
            await self.changed.until(lambda: self._failure or room() > 0)
            if self._failure is not None:
                raise self._failure
            if (wait := (look_at := self._look_at) - monotonic()) > 0:
                with anyio.move_on_after(wait):
                    await self.changed.until(lambda: self._look_at != look_at)
                continue
            if gather is not None:
                await gather()
            if (limit := room()) < 1:
                continue
            self._look_at = math.inf
            try:
                taken, milliseconds = await take(limit)
            except BaseException:
                self._look_at = 0.0
                raise
            self.is_idle = len(taken) < limit
            if not self.is_idle:
                self._look_at = 0.0
            elif milliseconds:
                self._look_at = min(self._look_at, monotonic() + milliseconds / 1000)
            if taken:
                return taken

    async def keep_running(self, loop: Callable[[], Awaitable[None]]) -> None:
        """Run a loop again after each error that may pass. `next_batch` raises any other."""
        while self._failure is None:
            try:
                await loop()
            except (BrokerError, anyio.EndOfStream) as error:
                self._failure = error
                self.look_now()
            except Exception as error:
                self._log.error("reading the queue failed; trying again", error)
                await anyio.sleep(_PAUSE_AFTER_A_FAULT)

    async def read_topic(
        self, subscription: Subscription, handle: Callable[[list[Message]], Awaitable[object]]
    ) -> None:
        """Give `handle` each batch of a real topic, and then commit what it has not handed back."""

        def failed(error: BrokerError, _failures: int) -> None:
            self._log.warning("cannot read the queue's topic; trying again", error=str(error))

        async def commit(messages: list[Message]) -> None:
            if ours := [message for message in messages if not message.withdrawn]:
                await subscription.commit(ours)

        async def read() -> None:
            while messages := await retry(partial(subscription.fetch, _MESSAGES_AT_ONCE), failed):
                await retry(partial(handle, list(messages)), failed)
                await retry(partial(commit, list(messages)), failed)
            await anyio.sleep(_PAUSE)

        if isinstance(subscription, SharesKeys):
            subscription.order_by(lambda message: message.key, lambda: _MESSAGES_AT_ONCE)
        await self.keep_running(read)
