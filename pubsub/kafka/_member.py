"""A subscription that is a member of a consumer group.

join -> read, commit, heartbeat -> a rebalance begins -> hand over -> join ...
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Self

import anyio

from headrace import BrokerError, Message
from headrace.backend import Start
from headrace.lowlevel import Log, background
from headrace.pubsub.kafka._cluster import Leaders
from headrace.pubsub.kafka._group import Group, Marks, Membership, ends_generation
from headrace.pubsub.kafka._partition import MAX_HELD_BACK, Partition
from headrace.pubsub.kafka._protocol import Code, RefusedError
from headrace.pubsub.kafka._reader import Reader
from headrace.pubsub.kafka._topic import Topic

_LONGEST_BEAT = 1.0  # A rebalance lasts until every member has heard of it, by a heartbeat.
_LEAVE_TIMEOUT = 1.5
_HAND_OVER_POLL = 0.01


class GroupMember(Reader):
    """Reads the partitions that the group gives it, for one generation after another."""

    def __init__(
        self, topic: Topic, log: Log, group: Group, *, session_timeout: float, grace: float
    ) -> None:
        super().__init__(topic, log)
        self._group = group
        self._membership = Membership(
            group,
            topic.name,
            session_timeout=session_timeout,
            rebalance_timeout=session_timeout + grace,
        )
        self._session_timeout = session_timeout
        self._beat = min(session_timeout / 10, _LONGEST_BEAT)
        self._grace = grace
        self._trouble = self._fetcher.trouble
        self._partition_count = 0
        self._first_offsets: dict[int, int] = {}
        self._has_joined = self._reading = False
        self._generation_over = anyio.Event()
        self._session_ends_at = 0.0
        self._committed: Marks = {}
        self._committing = anyio.Lock(fast_acquire=True)
        self._writes_notes = True

    @property
    def pending(self) -> int:
        """How many messages are handed out and unfinished."""
        return sum(len(p.watermark.unfinished) for p in self._fetcher.partitions.values())

    @asynccontextmanager
    async def opened(self, start: Start | None) -> AsyncIterator[Self]:
        await self._prepare(start)
        try:
            async with background(self._fetcher.run, self._take_part):
                await self._wait_until_joined()
                yield self
        finally:
            await self._leave()

    async def commit(self, messages: Sequence[Message]) -> None:
        """Commit each partition up to its lowest unfinished offset. Late acks are ignored."""
        finished: defaultdict[int, dict[int, Message]] = defaultdict(dict)
        for message in messages:
            position = message.receipt
            finished[position.partition][position.offset] = message
        for number, items in finished.items():
            if (partition := self._fetcher.partitions.get(number)) is not None:
                partition.watermark.finish(items)
        self._fetcher.changed.notify()
        await self._group.cluster.patiently(self._store_marks)

    def withdraw_expired(self) -> None:
        """Start nothing more if the group may have given up on this member."""
        if self._reading and monotonic() > self._session_ends_at:
            self._log.warning(
                "no heartbeat got through for a whole session; joining the group again",
                hint="Kafka was out of reach, or the event loop was blocked",
            )
            self._end_generation()

    def _ready(self) -> list[Partition]:
        self.withdraw_expired()
        return super()._ready() if self._reading else []

    def _surveyed(self, leaders: Leaders) -> None:
        if len(leaders) != self._partition_count:
            self._partition_count = len(leaders)
            self._end_generation()
        if not leaders:
            self._first_offsets = {}
            self._withdraw(unless_started=False)

    def _held(self, partition: Partition) -> int:
        return len(partition.watermark.unfinished)

    async def _prepare(self, start: Start | None) -> None:
        topic = self._topic
        numbers = await topic.cluster.provide(topic.name)
        self._partition_count = len(numbers)
        if topic.name in await self._group.marks():
            return
        ends = await topic.ends(numbers)
        if start == "latest":
            self._first_offsets = ends
        elif history := sum(ends.values()) - sum((await topic.starts(numbers)).values()):
            self._log.info("a new group reads its topic's history", messages=history)

    async def _wait_until_joined(self) -> None:
        with anyio.move_on_after(self._group.cluster.brokers.timeout):
            await self._fetcher.changed.until(lambda: self._has_joined or self._trouble.error)
        if self._has_joined:
            return
        if error := self._trouble.error:
            raise error
        self._log.info(
            "waiting for the group to rebalance",
            hint="a member that died keeps its partitions until its session_timeout has passed",
        )

    async def _take_part(self) -> None:
        while True:
            try:
                await self._serve_generation()
            except BrokerError as error:
                if ends_generation(error):
                    await anyio.sleep(_HAND_OVER_POLL)
                else:
                    await self._trouble.back_off("group", error)

    async def _serve_generation(self) -> None:
        self._generation_over = over = anyio.Event()
        numbers = await self._membership.join(self._partition_count)
        self._session_ends_at = monotonic() + self._session_timeout
        async with background(self._keep_beating) as tasks:
            await self._take_over(numbers)
            self._trouble.clear("group")
            self._has_joined, self._reading = True, not over.is_set()
            self._fetcher.changed.notify()
            tasks.start_soon(self._tend_partitions)
            await over.wait()
            await self._hand_over()
        self._trouble.clear("heartbeat")
        self._trouble.clear("commit")

    async def _take_over(self, numbers: list[int]) -> None:
        name = self._topic.name
        self._committed = (await self._group.marks()).get(name, {})
        marks = {n: (offset, "") for n, offset in self._first_offsets.items()} | self._committed
        unmarked = [number for number in numbers if number not in marks]
        marks |= {n: (offset, "") for n, offset in (await self._topic.starts(unmarked)).items()}
        self._fetcher.assign({n: Partition(name, n, *marks[n]) for n in numbers})
        try:
            # At once, so that a new group keeps its place even if it never gets a message.
            await self._group.cluster.patiently(self._store_marks)
        except BrokerError:
            self._fetcher.assign({})
            raise
        self._log.info("partitions assigned", partitions=numbers)

    async def _hand_over(self) -> None:
        """Give running calls a bounded time, and commit what is finished by then."""
        with anyio.move_on_after(self._grace):
            # Over and over, because a call that fails now must not be retried here.
            while self._withdraw(unless_started=True):
                await anyio.sleep(_HAND_OVER_POLL)
        if overdue := self._withdraw(unless_started=True):
            self._log.warning(
                "calls outlasted a rebalance; their messages will be handled again",
                calls=overdue,
                hint="if calls take this long, raise rebalance_grace",
            )
        self._withdraw(unless_started=False)
        while not await self._try_to_store_marks():
            pass
        self._fetcher.assign({})

    def _end_generation(self) -> None:
        # In one step with the withdrawal, or a message could start ahead of an earlier one.
        self._reading = False
        self._withdraw(unless_started=True)
        self._generation_over.set()

    def _withdraw(self, *, unless_started: bool) -> int:
        """Withdraw the unfinished messages, and count those that were spared."""
        return sum(
            not message.withdraw(unless_started=unless_started)
            for partition in self._fetcher.partitions.values()
            for message in partition.watermark.unfinished.values()
        )

    async def _keep_beating(self) -> None:
        while True:
            await anyio.sleep(self._beat)
            self.withdraw_expired()
            sent_at = monotonic()
            try:
                await self._membership.heartbeat()
            except BrokerError as error:
                if not ends_generation(error):
                    await self._trouble.back_off("heartbeat", error)
                    continue
                self._end_generation()
            self._session_ends_at = sent_at + self._session_timeout
            self._trouble.clear("heartbeat")

    async def _tend_partitions(self) -> None:
        """Commit progress that no ack brought, as over a transaction's marker; report pauses."""
        stuck: set[tuple[int, int]] = set()
        while True:
            await anyio.sleep(self._beat)
            await self._try_to_store_marks()
            partitions = self._fetcher.partitions.values()
            stuck, before = {(p.number, p.watermark.offset) for p in partitions if p.paused}, stuck
            for number, offset in stuck & before:
                self._log.warning(
                    f"partition paused: {MAX_HELD_BACK:,} acks wait behind an unfinished record",
                    partition=number,
                    offset=offset,
                    hint="a message keeps failing or its call hangs: see PoisonQueue and Timeout",
                )

    async def _try_to_store_marks(self) -> bool:
        try:
            await self._store_marks()
        except BrokerError as error:
            await self._trouble.back_off("commit", error)
            return False
        self._trouble.clear("commit")
        return True

    async def _store_marks(self) -> None:
        async with self._committing:  # or an older commit could land after a newer one
            while news := self._uncommitted_marks():
                try:
                    await self._membership.commit(news)
                except RefusedError as error:
                    if error.code == Code.OFFSET_METADATA_TOO_LARGE and self._writes_notes:
                        self._writes_notes = False
                        continue
                    if not ends_generation(error):
                        raise
                    self._lose_partitions(error)
                else:
                    self._committed |= news
                return

    def _uncommitted_marks(self) -> Marks:
        marks = {
            number: (p.watermark.offset, p.watermark.note() if self._writes_notes else "")
            for number, p in self._fetcher.partitions.items()
        }
        return {n: mark for n, mark in marks.items() if mark != self._committed.get(n)}

    def _lose_partitions(self, error: BrokerError) -> None:
        self._log.warning(
            "the group has moved on; some messages will be repeated", error=str(error)
        )
        self._end_generation()
        self._withdraw(unless_started=False)
        self._fetcher.assign({})

    async def _leave(self) -> None:
        self._reading = False
        problem = "it took too long"
        with anyio.move_on_after(_LEAVE_TIMEOUT, shield=True):
            try:
                await self._store_marks()
                self._fetcher.assign({})
                return await self._membership.leave()
            except BrokerError as error:
                problem = str(error)
        self._log.warning("could not leave the group; the session must run out", error=problem)
        return None
