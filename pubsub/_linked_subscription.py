"""Joining, fetching and leaving, for a backend whose connections are `Link`s.

A task of the subscription's own fills a buffer, so a cancelled fetch loses nothing.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from itertools import islice
from typing import Any, Generic, Self, TypeVar

import anyio

from headrace import Message
from headrace.backend import HandBack, Lease, release
from headrace.lowlevel import Log, Notifier
from headrace.pubsub._deliveries import Deliveries
from headrace.pubsub._link import Connection, Link

C = TypeVar("C", bound=Connection)


class LinkedSubscription(ABC, Generic[C]):
    """A member of a group or, without `deliveries`, a private reader."""

    def __init__(
        self, link: Link[C], lease: float, deliveries: Deliveries | None, log: Log
    ) -> None:
        self.lease: Lease[int] = Lease(lease, self._gave_up, lambda _: self._takes_turns)
        self.withdraw_expired = self.lease.withdraw_expired
        self._link, self._deliveries, self._log = link, deliveries, log
        self._buffer: deque[Message] = deque()
        self._changed = Notifier()
        self._filling: asyncio.Task[Any] | None = None
        self._takes_turns = self._has_ended = self._has_failed = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Join, and at the end of the block leave."""
        try:
            await self._join()
            async with self._renewing():
                yield self
        finally:
            if error := await release(self._leave):
                self._log.warning("could not leave in good order", error=str(error))

    def end(self) -> None:
        """Have `fetch` raise `EndOfStream`. It may be called from any thread."""
        self._has_ended = True
        self._changed.notify()

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        self._takes_turns = True

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """The broker has no room for a key that waits, so each stays in the window."""

    async def blame(self, message: Message | None) -> None:
        if self._deliveries:
            await self._deliveries.blame(message)

    async def fetch(self, limit: int) -> Sequence[Message]:
        while not self._has_ended:
            if self._has_failed:
                await self._join()
                self._has_failed = False
                return []  # This tells the handler that the outage is over.
            if (filling := self._filling) and filling.done():
                self._filling, self._has_failed = None, True
                self._link.result_of(filling)
                self._has_failed = False
            if not self._is_ready():
                await self._wait_for_more(limit)
            elif batch := await self._take(limit):
                return batch
        raise anyio.EndOfStream

    @abstractmethod
    async def commit(self, messages: Sequence[Message]) -> None: ...

    def _is_ready(self) -> bool:
        return bool(self._buffer)

    async def _wait_for_more(self, limit: int) -> None:
        if (filling := self._filling) is None:
            filling = self._filling = self._link.start(partial(self._fill, limit))
            filling.add_done_callback(lambda _: self._changed.notify())
        await self._changed.until(lambda: self._is_ready() or self._has_ended or filling.done())

    async def _take(self, limit: int) -> list[Message]:
        """The next messages, or none if they were withdrawn while their counts were corrected."""
        batch = list(islice(self._buffer, limit))
        if self._deliveries:
            await self._deliveries.correct(batch)
        is_still_next = self._is_ready() and batch == list(islice(self._buffer, len(batch)))
        return [self._buffer.popleft() for _ in batch] if is_still_next else []

    async def _excuse_held(self) -> None:
        if self._deliveries:
            await self._deliveries.excuse(self.lease.held.values())

    def _gave_up(self, messages: dict[int, Message]) -> None:
        self._buffer = deque(message for message in self._buffer if not message.withdrawn)

    @abstractmethod
    async def _join(self) -> None:
        """Make what it needs on the broker. It is called again after `_fill` has failed."""

    @abstractmethod
    def _renewing(self) -> AbstractAsyncContextManager[object]:
        """Keep the lease during the block."""

    @abstractmethod
    async def _fill(self, wanted: int, connection: C) -> None:
        """Add to the buffer, and notify. A step with no time limit, run while a fetch waits."""

    @abstractmethod
    async def _leave(self) -> None:
        """Hand back what is held. It is called even if `_join` has failed."""
