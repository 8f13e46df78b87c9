"""Batches that form by themselves.

While one call is on its way, the next batch gathers. So batches grow with the load, and a lone item
waits for no timer.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import Context
from typing import Any, Generic, TypeVar

from headrace._errors import BrokerError

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[K, T]):
    """Has one `send` at a time for each key, in a task that `start` makes."""

    def __init__(
        self, send: Callable[[K, list[T]], Awaitable[None]], start: Callable[..., object]
    ) -> None:
        self._send = send
        self._start = start
        self._gathering: dict[K, list[T]] = {}

    def add(self, key: K, item: T) -> None:
        """Put an item in the key's next batch."""
        if (batch := self._gathering.get(key)) is not None:
            batch.append(item)
        else:
            self._gathering[key] = [item]
            self._start(self._send_all, key)

    def take(self, key: K) -> list[T]:
        """Remove what has gathered since the key's present `send` began."""
        batch, self._gathering[key] = self._gathering[key], []
        return batch

    async def _send_all(self, key: K) -> None:
        try:
            while batch := self.take(key):
                await self._send(key, batch)
        finally:
            del self._gathering[key]


class Merger(Generic[T, R]):
    """Lets concurrent callers share round trips, in any number of asyncio loops.

    Items go in order, also those whose callers have been cancelled. When `send` fails, so do the
    items that wait behind it, or each batch would add a timeout to their wait.

    Args:
        send: Takes a key and a batch of its items, and returns a result for each.
        share: How much of a batch an item fills, from 0 to 1.
    """

    def __init__(
        self, send: Callable[[str, list[T]], Awaitable[Sequence[R]]], share: Callable[[T], float]
    ) -> None:
        self._send = send
        self._share = share
        self._batcher = Batcher(self._answer, self._start)
        self._tasks: set[asyncio.Task[None]] = set()

    def call(self, key: str, item: T) -> Awaitable[R]:
        """The item's result."""
        loop = asyncio.get_running_loop()
        self._batcher.add((key, loop), (item, future := loop.create_future()))
        return future

    async def wait_idle(self) -> None:
        """Wait for what is being sent from this event loop."""
        if self._tasks:
            loop = asyncio.get_running_loop()
            if tasks := [task for task in list(self._tasks) if task.get_loop() is loop]:
                await asyncio.wait(tasks)

    def _start(self, function: Callable[..., Any], key: object) -> None:
        # In a task of its own, so that cancelling one caller does not fail the others.
        self._tasks.add(task := asyncio.create_task(function(key), context=Context()))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, key: Any, calls: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            for batch in in_chunks(calls, lambda call: self._share(call[0])):
                results = await self._send(key[0], [item for item, _ in batch])
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)
            await asyncio.sleep(0)  # Lets those just answered join the next batch.
        except BaseException as error:
            failure = error if isinstance(error, BrokerError) else BrokerError(repr(error))
            for _, future in (*calls, *self._batcher.take(key)):
                if not future.done():  # One each, since a traceback grows with every raise.
                    future.set_exception(BrokerError(str(failure), permanent=failure.permanent))
            if not isinstance(error, Exception):
                raise


def in_chunks(items: Iterable[T], share: Callable[[T], float]) -> Iterator[list[T]]:
    """The items in order, in lists whose shares add up to at most 1, or else of one item."""
    chunk: list[T] = []
    filled = 0.0
    for item in items:
        if (filled := filled + (part := share(item))) > 1 and chunk:
            yield chunk
            chunk, filled = [], part
        chunk.append(item)
    if chunk:
        yield chunk
