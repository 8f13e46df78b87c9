"""A subscription: a member of a group, or a private reader.

It has a connection to itself. That is its lease: when the connection ends, RabbitMQ puts back all
that the member held, and the member withdraws it. An ack names a delivery on one channel, so it
cannot reach a message of a queue that has been made again.

A member that keeps keys in order reads only while it has the group's one token. The token has a
queue to itself, so that a handler can change its `order_by` and keep its messages.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from time import monotonic
from typing import Self

import anyio
from aiormq import Channel
from aiormq.abc import ConsumerCallback, DeliveredMessage

from headrace import BrokerError, Message
from headrace.backend import release
from headrace.lowlevel import Notifier
from headrace.pubsub._deliveries import Deliveries
from headrace.pubsub._link import Link
from headrace.pubsub._linked_subscription import LinkedSubscription
from headrace.pubsub.amqp import _wire
from headrace.pubsub.amqp._connection import Connection, why_lost
from headrace.pubsub.amqp._queues import Queues, inspect

_MOST_PREFETCH = 65_535
_ROOM_FOR_LATE = 2000  # messages: a full batch from each of four publishers
_POLL = 0.05
# The client takes so many passes of the event loop to read a few more messages of a batch.
_PASSES = 3
# An ack costs as much as several messages, here and on the server. With work at hand, they gather.
_AMPLE, _ACK_PAUSE = 100, 0.01


class Member(LinkedSubscription[Connection]):
    """Takes what RabbitMQ pushes into a buffer, from which `fetch` gives it out."""

    def __init__(
        self, queues: Queues, lease: float, from_start: bool, link: Link[Connection]
    ) -> None:
        deliveries = Deliveries(link.run, queues.read_notes, queues.write_notes)
        super().__init__(link, lease, None if queues.is_private else deliveries, queues.log)
        self.queues = queues
        self._declare = partial(queues.declare, lease, from_start)
        self._hungry = Notifier()
        self._sources: list[str] = []
        self._channel: Channel | None = None
        self._window, self._wanted = 1000, 0
        link.on_drop.add(self._dropped)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        try:
            async with super().opened():
                yield self
        finally:
            await release(self._link.aclose)

    def share_window(self, free: Callable[[], int]) -> None:
        self._window = free()

    def report_stalls(self, stalled: Callable[[bool], None]) -> None:
        """A queue is one source, so it is stuck only when the window is full."""

    async def commit(self, messages: Sequence[Message]) -> None:
        if self._channel is not None:
            await self._link.run(partial(self._ack, messages))
        if len(messages) < _AMPLE < len(self.lease.held):
            await anyio.sleep(_ACK_PAUSE)

    async def _wait_for_more(self, limit: int) -> None:
        self._wanted = limit
        self._hungry.notify()
        await super()._wait_for_more(limit)

    async def _take(self, limit: int) -> list[Message]:
        gathered = 0
        while gathered < (gathered := len(self._buffer)) < limit:
            for _ in range(_PASSES):
                await asyncio.sleep(0)
        return await super()._take(limit)

    async def _ack(self, messages: Sequence[Message], _: Connection) -> None:
        held = self.lease.held
        tags = sorted(m.receipt.tag for m in messages if held.get(m.receipt.tag) is m)
        if not tags or (channel := self._channel) is None:
            return
        for tag in tags:
            del held[tag]
        oldest_held = next(iter(held), math.inf)
        if run := [tag for tag in tags if tag < oldest_held]:
            await channel.basic_ack(run[-1], multiple=True, wait=False)
        for tag in tags[len(run) :]:
            await channel.basic_ack(tag, wait=False)

    async def _join(self) -> None:
        self._sources = await self._link.run(self._declare)
        self.lease.renewed(monotonic())  # All that it will hold is asked for after this.

    def _renewing(self) -> AbstractAsyncContextManager[object]:
        return self.lease.kept(partial(self._link.run, self.queues.bind))

    async def _leave(self) -> None:
        if self._filling is not None:
            self._filling.cancel()
            self._filling = None
        if self.queues.is_private and self._link.current:
            await self._link.run(self.queues.delete)
        elif (channel := self._channel) is not None:
            await self._excuse_held()
            self._channel = None
            await self._link.run(lambda _: channel.close())  # Its acks get through first.
            if self._takes_turns:
                await self._wait_for_no_consumer()

    async def _fill(self, wanted: int, connection: Connection) -> None:
        """Keep RabbitMQ supplied with credit, for as long as the connection lasts."""
        try:
            if not self._sources:
                await self._join()
            if self._takes_turns:
                await self._wait_for_turn()
            self._channel = channel = await self._link.run(self._watched_channel)
            for queue in self._sources:
                await self._consume(connection, channel, queue)
        except BrokerError as error:
            self._link.drop(connection, str(error))

    async def _consume(self, connection: Connection, channel: Channel, queue: str) -> None:
        """Start consumers on the queue. For the unread queue, return once that is empty."""

        async def receive(delivery: DeliveredMessage) -> None:
            if connection is self._link.current:
                message = _wire.decode(delivery)
                held[message.receipt.tag] = message
                self._buffer.append(message)
                self._wanted = 0
                self._changed.notify()

        run, held, credit = self._link.run, self.lease.held, 0
        is_in_order = self._takes_turns or self.queues.is_private
        while True:
            # A consumer's prefetch is fixed. Order needs one consumer, with the whole window.
            # Others are added as the work demands, which leaves a backlog to idle replicas.
            if not credit or (not is_in_order and self._wanted and len(held) >= credit):
                more = self._window if is_in_order else max(self._wanted, credit // 4, 1)
                credit += more
                await run(partial(_add_consumer, channel, queue, more, receive))
            elif queue == self.queues.own:
                await self._hungry.wait()
            elif (now := await run(partial(inspect, queue))).waiting or not now.consumers:
                await anyio.sleep(_POLL)
            else:
                break
        # A publisher may still bring a batch that came back before the group began. If that had to
        # wait for credit, the publisher's next batch would pass it, through the group's own queue.
        if is_in_order:
            await run(partial(_add_consumer, channel, queue, _ROOM_FOR_LATE, receive))

    async def _wait_for_turn(self) -> None:
        run, tokens = self._link.run, asyncio.Queue[DeliveredMessage]()
        await run(self.queues.offer_turn)
        channel = await run(self._watched_channel)
        await run(partial(_add_consumer, channel, self.queues.turn, 1, tokens.put))
        await tokens.get()
        # The token can arrive before RabbitMQ has put back what its last holder had.
        with anyio.move_on_after(self.lease.seconds):
            await self._wait_for_no_consumer()
            return
        self._log.warning("keys may lose their order: another consumer takes no turns")

    async def _wait_for_no_consumer(self) -> None:
        for queue in self._sources:
            while (await self._link.run(partial(inspect, queue))).consumers:
                await anyio.sleep(_POLL)

    async def _watched_channel(self, connection: Connection) -> Channel:
        def lost(reason: str) -> None:
            if self._filling is not None:  # Otherwise it is leaving, and has caused this itself.
                self._link.drop(connection, reason)

        channel = await connection.new_channel()
        channel.closing.add_done_callback(
            lambda closing: None if closing.cancelled() else lost(why_lost(closing.exception()))
        )
        channel.on_consumer_cancel_callbacks.add(lambda _: lost("a queue or its node is gone"))
        return channel

    def _gave_up(self, messages: dict[int, Message]) -> None:
        self._link.drop(self._link.current, "the lease ran out")

    def _dropped(self, reason: str) -> None:
        self.lease.withdraw(self.lease.held, cancel=self._takes_turns)
        self._buffer.clear()
        self._sources, self._channel = [], None


async def _add_consumer(
    channel: Channel, queue: str, prefetch: int, receive: ConsumerCallback, _: Connection
) -> None:
    await channel.basic_qos(prefetch_count=min(prefetch, _MOST_PREFETCH))
    await channel.basic_consume(queue, receive)
