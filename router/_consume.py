"""Reading a topic in a loop of your own."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from time import monotonic

import anyio
import anyio.lowlevel

from headrace._backoff import DEFAULT_REDELIVERY, Backoff
from headrace._context import Context, OrderBy, by_key
from headrace._engine.flow import Flow
from headrace._errors import CloseTimeoutError
from headrace._handler import CLEAN_UP_GRACE
from headrace._log import Log
from headrace._loops import Notifier
from headrace._message import Message
from headrace._tasks import supervised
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
    context = Context(
        subscriber=subscriber,
        topic=topic,
        group=group,
        start=start,
        order_by=order_by,
        prefetch=prefetch,
        redelivery=redelivery,
        log=Log(topic=topic, group=group),
    )
    context.check()
    return _Messages(context).opened()


class _Messages:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._flow: Flow | None = None
        self._changed = Notifier()
        self._ended = False
        self._handed_over_at: float | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[AsyncIterator[Message]]:
        async with supervised(self._serve, lambda _: self._context.closing.set(0)):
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
                flow.recheck()
                return message
            await self._changed.wait()
        raise StopAsyncIteration

    async def _serve(self) -> None:
        context, changed = self._context, self._changed.notify
        with context.closing.scope() as subscribing:
            async with context.subscribe() as subscription:
                context.closing.exempt(subscribing)
                await self._run(
                    Flow(context, subscription, on_runnable=changed, settles_nacks=True)
                )

    async def _run(self, flow: Flow) -> None:
        with self._context.closing.scope(CLEAN_UP_GRACE):
            async with flow.running():
                self._flow = flow
                self._changed.notify()
                with self._context.closing.scope():
                    await flow.fill()
                self._ended = True
                self._changed.notify()
        if flow.window.uncommitted:
            raise CloseTimeoutError(
                f"{flow.window.uncommitted} ack(s) on {self._context.topic!r} could not be "
                "committed in time; those messages will come back"
            )
