"""Keeping a subscription's partitions supplied, ahead of the calls of `fetch`."""

import random
from collections.abc import Callable, Iterable

import anyio
from anyio.abc import TaskGroup

from headrace import BrokerError, Message
from headrace.lowlevel import Log, Notifier, task_group
from headrace.pubsub.kafka._arguments import Address
from headrace.pubsub.kafka._cluster import Leaders, MissingTopicError, leader_of
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._protocol import Code, RefusedError
from headrace.pubsub.kafka._topic import Topic
from headrace.pubsub.kafka._trouble import Trouble

_BUFFER_BYTES = 16 * 1024 * 1024  # for all partitions together
_LARGEST_SHARE, _SMALLEST_SHARE = 1024 * 1024, 16 * 1024
_LONG_POLL, _SHORT_POLL = 0.5, 0.02
_SURVEY_INTERVAL = 5.0


class Fetcher:
    """Reads from each leader in a task of its own, so that a broken one holds up no other.

    A partition whose buffer is full is left out of the requests. That is all the back-pressure
    there is: membership of a group does not depend on reading.

    Attributes:
        partitions: What to read, by number.
        changed: Rings when there may be something new to take or to report.
    """

    def __init__(self, topic: Topic, log: Log, on_survey: Callable[[Leaders], None]) -> None:
        self.partitions: dict[int, Partition] = {}
        self.changed = Notifier()
        self.trouble = Trouble(self.changed.notify)
        self._topic = topic
        self._log = log
        self._on_survey = on_survey
        self._leaders: Leaders = {}
        self._followed: set[Address] = set()
        self._survey_due = anyio.Event()
        self._appetite = Notifier()  # rings when a partition may have come to want more

    def assign(self, partitions: dict[int, Partition]) -> None:
        """Read these from now on."""
        self.partitions = partitions
        self.changed.notify()
        self._appetite.notify()

    def take(self, partition: Partition, limit: int) -> Iterable[Message]:
        """Up to `limit` of the partition's messages. More are fetched when its buffer runs low."""
        was_full = partition.buffered >= self._share
        try:
            return partition.take(limit)
        finally:
            if was_full and partition.buffered < self._share:
                self._appetite.notify()

    async def run(self) -> None:
        """Fetch until cancelled, following the leaders as they move."""
        async with task_group() as tasks:
            while True:
                self._survey_due = anyio.Event()
                try:
                    await self._survey(tasks)
                except BrokerError as error:
                    await self.trouble.back_off("survey", error)
                    continue
                self.trouble.clear("survey")
                with anyio.move_on_after(_SURVEY_INTERVAL):
                    await self._survey_due.wait()

    async def _survey(self, tasks: TaskGroup) -> None:
        cluster, name = self._topic.cluster, self._topic.name
        try:
            leaders = await cluster.leaders(name)
        except MissingTopicError:
            if self._leaders:
                self._log.warning("the topic was deleted; a new one will be read from its start")
            # The offsets reached so far would skip records of the next topic with this name.
            self._leaders = {}
            self._on_survey({})
            self.assign({})
            leaders = await cluster.provide(name)
        self._leaders = leaders
        self._on_survey(leaders)
        self.changed.notify()
        self._appetite.notify()
        for leader in set(filter(None, leaders.values())) - self._followed:
            self._followed.add(leader)
            tasks.start_soon(self._follow, leader)
        for number in leaders:
            leader_of(name, leaders, number)  # Raises if there is none, so that the wait shows.

    async def _follow(self, leader: Address) -> None:
        while leader in self._leaders.values():
            if not (hungry := self._hungry(leader)):
                self.trouble.clear(leader)
                await self._appetite.wait()
                continue
            # Those that come to want more during a long poll must not have to sit it out.
            polled = anyio.Event()
            async with task_group() as tasks:
                tasks.start_soon(self._serve_latecomers, leader, set(hungry), polled)
                await self._read(leader, hungry, _LONG_POLL)
                polled.set()
                self._appetite.notify()
        self.trouble.clear(leader)
        self._followed.remove(leader)

    async def _serve_latecomers(
        self, leader: Address, polling: set[Partition], polled: anyio.Event
    ) -> None:
        while not polled.is_set():
            if late := [p for p in self._hungry(leader) if p not in polling]:
                await self._read(leader, late, _SHORT_POLL)
            else:
                await self._appetite.wait()

    @property
    def _share(self) -> int:
        share = _BUFFER_BYTES // max(len(self.partitions), 1)
        return min(max(share, _SMALLEST_SHARE), _LARGEST_SHARE)

    def _hungry(self, leader: Address) -> list[Partition]:
        share, leaders = self._share, self._leaders
        return [
            partition
            for number, partition in self.partitions.items()
            if partition.buffered < share and leaders.get(number) == leader
        ]

    async def _read(self, leader: Address, partitions: list[Partition], wait: float) -> None:
        # Only the first partition that has any records is sure to get a batch over its share.
        random.shuffle(partitions)
        try:
            refusals = await self._topic.read(leader, partitions, size=self._share, wait=wait)
            self.changed.notify()
            for partition, code in refusals:
                if code != Code.OFFSET_OUT_OF_RANGE:
                    action = f"read partition {partition.number} of {self._topic.name!r}"
                    raise RefusedError(code, action)
                await self._start_over(partition)
        except BrokerError as error:
            self._survey_due.set()
            await self.trouble.back_off(leader, error)
        else:
            self.trouble.clear(leader)

    async def _start_over(self, partition: Partition) -> None:
        """Go to the oldest record, which may repeat some but cannot skip any."""
        number, wanted = partition.number, partition.wanted
        oldest = (await self._topic.starts([number]))[number]
        if self.partitions.get(number) is not partition:
            return
        if oldest > wanted:
            event = "records were deleted before they were read"
            partition.wanted = oldest
        elif wanted > (await self._topic.ends([number]))[number]:
            event = "the partition ends before this reader's offset; reading it from the start"
            if self.partitions.get(number) is partition:
                self.partitions[number] = Partition(self._topic.name, number, oldest)
        else:
            return
        self._log.warning(event, partition=number, offset=wanted, oldest=oldest)
