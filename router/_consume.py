"""Reading a topic in a loop of your own."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from time import monotonic

import anyio
import anyio.lowlevel

from headrace._backoff import Backoff
from headrace._errors import CloseTimeoutError
from headrace._flow import Flow
from headrace._log import SparingLog, default_logger
from headrace._message import Message
from headrace._pipeline import CLEAN_UP_GRACE
from headrace._source import DEFAULT_REDELIVERY, OrderBy, Source, by_key
from headrace._tasks import Bell, Deadline, supervised
from headrace.backend import Start, Subscriber


def consume(
    subscriber: Subscriber,
    topic: str,
    *,
    group: str | None = None,
    start: Start | None = None,
    order_by: OrderBy | None = by_key,
    prefetch: int | None = None,
    redelivery: Backoff = DEFAULT_REDELIVERY,
) -> AbstractAsyncContextManager[AsyncIterator[Message]]:
    """Subscribe for the length of a block, and iterate over the messages.

    Ack or nack each one: the next of its key waits for that. Leaving the block commits what was
    acked and hands back the rest. The options are those of `Router.add_handler`.
    """
    source = Source(
        subscriber=subscriber,
        topic=topic,
        group=group,
        start=start,
        concurrency=1,
        order_by=order_by,
        prefetch=prefetch,
        redelivery=redelivery,
    )
    return _Messages(source).opened()


class _Messages:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._flow: Flow | None = None
        self._changed = Bell()
        self._leaving = Deadline()
        self._ended = False
        self._handed_over_at: float | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[AsyncIterator[Message]]:
        def leave() -> None:
            self._leaving.set(0)

        async with supervised(self._serve, stop=leave, force=leave):
            await self._changed.until(lambda: self._flow)
            yield self

    def __aiter__(self) -> AsyncIterator[Message]:
        return self

    async def __anext__(self) -> Message:
        flow = self._flow
        assert flow is not None
        if self._handed_over_at is not None:
            flow.window.record_calls(1, monotonic() - self._handed_over_at)
            self._handed_over_at = None
        await anyio.lowlevel.checkpoint()
        while not self._ended:
            if (message := flow.take(now := monotonic())) is not None:
                self._handed_over_at = now
                flow.changed.ring()
                return message
            await self._changed.wait()
        raise StopAsyncIteration

    async def _serve(self) -> None:
        source = self._source
        with self._leaving.scope() as subscribing:
            async with source.subscribe() as subscription:
                self._leaving.spare(subscribing)
                log = SparingLog(default_logger(), topic=source.topic, group=source.group)
                await self._run(Flow(source, subscription, log, settles_nacks=True))

    async def _run(self, flow: Flow) -> None:
        flow.hooks.runnable = self._changed.ring
        with self._leaving.scope(CLEAN_UP_GRACE):
            async with flow.running():
                self._flow = flow
                self._changed.ring()
                with self._leaving.scope():
                    await flow.fill()
                self._ended = True
                self._changed.ring()
        if flow.window.uncommitted:
            raise CloseTimeoutError(
                f"{flow.window.uncommitted} ack(s) on {self._source.topic!r} could not be "
                "committed in time; those messages will come back"
            )
