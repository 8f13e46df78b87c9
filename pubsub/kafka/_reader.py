"""Handing out what was fetched. On its own, this is a private reader."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Self

import anyio
import anyio.lowlevel

from headrace import BrokerError, Message
from headrace._log import SparingLog
from headrace._tasks import background
from headrace.backend import Start
from headrace.pubsub.kafka._cluster import Leaders
from headrace.pubsub.kafka._fetcher import Fetcher
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._topic import Topic


class Reader:
    """The `fetch` that both kinds of subscription share."""

    def __init__(self, topic: Topic, log: SparingLog) -> None:
        self._topic = topic
        self._log = log
        self._fetcher = Fetcher(topic, log, self._surveyed)
        self._failed = self._ended = False
        self._turn = 0

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Wait for messages. After a failure it may return none, to show that Kafka is back."""
        while not self._ended:
            if messages := self._take(limit):
                self._failed = False
                return messages
            if error := self._fetcher.trouble.error:
                self._failed = True
                raise error
            if self._failed:
                self._failed = False
                return []
            if self._ready():  # All that was taken had been finished before.
                await anyio.lowlevel.checkpoint()
            else:
                await self._fetcher.changed.wait()
        raise anyio.EndOfStream

    def end(self) -> None:
        """Make `fetch` raise `EndOfStream`."""
        self._ended = True
        self._fetcher.changed.ring()

    def _surveyed(self, leaders: Leaders) -> None:
        raise NotImplementedError

    def _ready(self) -> list[Partition]:
        return [partition for partition in self._fetcher.partitions.values() if partition.ready]

    def _take(self, limit: int) -> list[Message]:
        """An even share from each partition, beginning with those that hold the least."""
        messages: list[Message] = []
        if not (ready := self._ready()):
            return messages
        self._turn += 1
        first = self._turn % len(ready)
        ready = sorted(ready[first:] + ready[:first], key=lambda p: len(p.watermark.unfinished))
        self._fetcher.changed.ring()
        unreadable = None
        while ready and (room := limit - len(messages)):
            try:
                messages += ready[0].take(-(-room // len(ready)))
            except BrokerError as error:
                unreadable = error
            del ready[0]
        if unreadable and not messages:
            self._failed = True
            raise unreadable
        if unreadable:
            self._log.error("a batch cannot be read", error=str(unreadable))
        return messages


class PrivateReader(Reader):
    """Reads every partition, and leaves no trace in Kafka."""

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        topic = self._topic
        numbers = await topic.cluster.provide(topic.name)
        offsets = await (topic.starts if start == "earliest" else topic.ends)(numbers)
        self._fetcher.assign({n: Partition(topic.name, n, offsets[n]) for n in numbers})
        async with background(self._fetcher.run):
            yield self

    async def commit(self, messages: Sequence[Message]) -> None:
        """There is nothing to record."""

    def _surveyed(self, leaders: Leaders) -> None:
        for number in leaders.keys() - self._fetcher.partitions:
            self._fetcher.partitions[number] = Partition(self._topic.name, number, 0)

    def _take(self, limit: int) -> list[Message]:
        messages = super()._take(limit)
        for partition in self._fetcher.partitions.values():
            partition.watermark.finish(partition.watermark.unfinished.copy())
        return messages
