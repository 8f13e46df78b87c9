"""Handing out what was fetched. On its own, this is a private reader."""

import math
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Self

import anyio
import anyio.lowlevel

from headrace import BrokerError, Message
from headrace.backend import Start
from headrace.lowlevel import Log, background
from headrace.pubsub.kafka._cluster import Leaders
from headrace.pubsub.kafka._fetcher import Fetcher
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._topic import Topic

_CROWDED_AFTER = 1.0


class Reader:
    """The `fetch` that both kinds of subscription share."""

    def __init__(self, topic: Topic, log: Log) -> None:
        self._topic = topic
        self._log = log
        self._fetcher = Fetcher(topic, log, self._surveyed)
        self._failed = self._ended = False
        self._turn = 0
        self._free: Callable[[], int] = lambda: sys.maxsize
        self._crowded_since: dict[int, float] = {}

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

    def share_window(self, free: Callable[[], int]) -> None:
        """Let no partition fill the window, which has `free()` places left."""
        self._free = free

    def end(self) -> None:
        """Make `fetch` raise `EndOfStream`."""
        self._ended = True
        self._fetcher.changed.notify()

    def _surveyed(self, leaders: Leaders) -> None:
        raise NotImplementedError

    def _held(self, partition: Partition) -> int:
        """How many of the partition's messages are handed out and not committed."""
        raise NotImplementedError

    def _allowance(self, partition: Partition, free: int) -> int:
        """How many more it may hand out, so that it holds at most twice what then stays free.

        Places are kept even while the others are quiet: those that a stuck key has taken would
        not come back when they are needed.
        """
        if len(self._fetcher.partitions) == 1:
            return sys.maxsize
        return (2 * free - self._held(partition) + 2) // 3

    def _ready(self) -> list[Partition]:
        """The partitions that have records, and may hand them out."""
        ready, free = [], self._free()
        for partition in self._fetcher.partitions.values():
            if partition.ready and self._allowance(partition, free) <= 0:
                self._report_crowded(partition)
                continue
            self._crowded_since.pop(partition.number, None)
            if partition.ready:
                ready.append(partition)
        return ready

    def _report_crowded(self, partition: Partition) -> None:
        now = monotonic()
        if now - self._crowded_since.setdefault(partition.number, now) > _CROWDED_AFTER:
            self._log.warning(
                "partition stalled: its share of the window is full",
                partition=partition.number,
                held=self._held(partition),
                hint="a message keeps failing or its call hangs: see PoisonQueue and Timeout",
            )

    def _take(self, limit: int) -> list[Message]:
        """An even share from each partition, beginning with those that hold the least."""
        messages: list[Message] = []
        if not (ready := self._ready()):
            return messages
        self._turn += 1
        first = self._turn % len(ready)
        ready = sorted(ready[first:] + ready[:first], key=self._held)
        unreadable, free = None, self._free()
        for index, partition in enumerate(ready):
            even_share = math.ceil((limit - len(messages)) / (len(ready) - index))
            if (count := min(even_share, self._allowance(partition, free - len(messages)))) > 0:
                try:
                    messages += self._fetcher.take(partition, count)
                except BrokerError as error:
                    unreadable = error
        if unreadable and not messages:
            self._failed = True
            raise unreadable
        if unreadable:
            self._log.error("a batch cannot be read", error=str(unreadable))
        return messages


class PrivateReader(Reader):
    """Reads every partition, and leaves no trace in Kafka."""

    def __init__(self, topic: Topic, log: Log) -> None:
        super().__init__(topic, log)
        self._unacked: Counter[int] = Counter()  # by partition

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        topic = self._topic
        numbers = await topic.cluster.provide(topic.name)
        offsets = await (topic.starts if start == "earliest" else topic.ends)(numbers)
        self._fetcher.assign({n: Partition(topic.name, n, offsets[n]) for n in numbers})
        async with background(self._fetcher.run):
            yield self

    async def commit(self, messages: Sequence[Message]) -> None:
        """Nothing is recorded, but the partitions get their places in the window back."""
        self._unacked -= _count_by_partition(messages)
        self._fetcher.changed.notify()

    def _held(self, partition: Partition) -> int:
        return self._unacked[partition.number]

    def _surveyed(self, leaders: Leaders) -> None:
        for number in leaders.keys() - self._fetcher.partitions:
            self._fetcher.partitions[number] = Partition(self._topic.name, number, 0)

    def _take(self, limit: int) -> list[Message]:
        messages = super()._take(limit)
        taken = _count_by_partition(messages)
        self._unacked.update(taken)
        for number in taken:  # With no offset to commit, nothing need wait for an earlier record.
            self._fetcher.partitions[number].watermark.finish_all()
        return messages


def _count_by_partition(messages: Sequence[Message]) -> Counter[int]:
    return Counter([message.receipt.partition for message in messages])
