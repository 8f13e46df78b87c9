"""A subscription: reading ahead, and sharing the window among partitions.

All of its state belongs to the subscriber's event loop, and only a `Consumer` has a thread. That
reports no outage, so a probe asks Kafka about the topic every few seconds.
"""

import math
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from time import monotonic, time
from typing import Self

import anyio

from headrace import BrokerError, Message
from headrace.lowlevel import Log, Notifier, background
from headrace.pubsub.kafka import _inventory, _rewinds
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._cluster import NO_LEADER, RETRY, Layout
from headrace.pubsub.kafka._consumer import Consumer, OutOfRangeError, Want
from headrace.pubsub.kafka._errors import MissingTopicError
from headrace.pubsub.kafka._notes import Note, Origin
from headrace.pubsub.kafka._partition import Limits, Partition
from headrace.pubsub.kafka._wire import Page

_BUFFER_BYTES, _PARTITION_BYTES = 16 * 1024 * 1024, 2 * 1024 * 1024
_PROBE_INTERVAL = 3.0
_LAYOUT_MAX_AGE = 0.05  # No topic is deleted, made again and refilled that fast.
_STALL_AFTER = 1.0
_REFILL_WAIT = 0.1
_HINT = "a message keeps failing or its call hangs: see PoisonQueue and Timeout"


class Reader:
    """Reads every partition, and leaves no trace in Kafka. A `Member` builds on it."""

    def __init__(self, client: Client, topic: str, log: Log) -> None:
        self._client = client
        self._cluster = client.cluster
        self._topic = topic
        self._log = log
        self._limits = Limits()
        self._partitions: dict[int, Partition] = {}
        self._layout = Layout(0, {}, {})
        self._errors: dict[Hashable, BrokerError] = {}
        self._changed = Notifier()  # There may be something to take or to report.
        self._taken = Notifier()  # There may be room to read.
        self._failed = self._ended = False
        self._free: Callable[[], int] = lambda: sys.maxsize
        self._on_stall: Callable[[bool], None] = lambda _: None
        self._stuck_since: dict[int, float] = {}
        self._unserved_since: float | None = None
        self._turn = 0

    @asynccontextmanager
    async def opened(self, since: float) -> AsyncIterator[Self]:
        """Subscribe for the length of the block. A new reader begins at that epoch time."""
        self._layout = await self._client.call(self._cluster.provide, self._topic)
        await self._prepare(since)
        async with background(self._keep_serving):
            await self._wait_until_ready()
            yield self

    async def fetch(self, limit: int) -> Sequence[Message]:
        """Wait for messages. After a failure it may return none, to show that Kafka is back."""
        while not self._ended:
            messages = self._take(limit, now := time())
            self._taken.notify()
            if messages:
                self._failed = False
                return messages
            if error := self._error():
                self._failed = True
                raise error
            if self._failed:
                self._failed = False
                return []
            dues = [p.next_due(now) - now for p in self._partitions.values() if p.has_records]
            with anyio.move_on_after(min([*dues, self._watch_for_stalls()])):
                await self._changed.wait()
        raise anyio.EndOfStream

    async def commit(self, messages: Sequence[Message]) -> None:
        """Nothing is recorded, but the partitions get their places in the window back."""
        self._finish(messages)

    def share_window(self, free: Callable[[], int]) -> None:
        """Let no partition fill the window, which has `free()` places left."""
        self._free = free

    def report_stalls(self, stalled: Callable[[bool], None]) -> None:
        """Call `stalled` while a partition is stuck, with whether they all are."""
        self._on_stall = stalled

    def end(self) -> None:
        """Make `fetch` raise `EndOfStream`."""
        self._ended = True
        self._changed.notify()

    async def _prepare(self, since: float) -> None:
        stored = await _inventory.spans(self._client, self._topic)
        offsets = await _inventory.offsets_at(self._client, self._topic, stored, since)
        self._partitions = {n: self._partition(n, Note(at)) for n, at in offsets.items()}

    def _partition(self, number: int, note: Note) -> Partition:
        """Offsets of unknown origin are taken to belong to the topic that was last seen."""
        if not note.origin.topic_id:
            note = note._replace(origin=note.origin._replace(topic_id=self._layout.topic_id))
        return Partition(number, self._limits, note)

    async def _wait_until_ready(self) -> None:
        pass

    async def _serve(self) -> None:
        """Read with one consumer, until it fails."""
        async with Consumer(self._client, self._topic).opened() as consumer:
            self._recovered("consumer")
            async with background(lambda: self._read_ahead(consumer)):
                await self._keep_probing()

    async def _on_new_partitions(self) -> None:
        for number in self._layout.leaders.keys() - self._partitions.keys():
            self._partitions[number] = self._partition(number, Note(0))

    def _on_deleted(self) -> None:
        self._partitions = {}

    def _withdraw_all_of(self, partition: Partition) -> None:
        """Its log is gone. No other reader will get what it holds, so that may still finish."""

    def _giving(self) -> Iterable[Partition]:
        """The partitions from which messages may start."""
        return self._partitions.values()

    def _take(self, limit: int, now: float) -> list[Message]:
        """An even share from each partition, beginning with those that hold the least."""
        messages: list[Message] = []
        ready, free = [p for p in self._giving() if p.has_records], self._free()
        self._turn += 1
        first = self._turn % (len(ready) or 1)
        ready = sorted(ready[first:] + ready[:first], key=lambda partition: len(partition.held))
        for index, partition in enumerate(ready):
            even_share = math.ceil((limit - len(messages)) / (len(ready) - index))
            if (count := min(even_share, self._allowance(partition, free - len(messages)))) > 0:
                messages += partition.take(count, now)
        return messages

    def _finish(self, messages: Sequence[Message]) -> Iterable[int]:
        """Returns the partitions that they were in."""
        finished: defaultdict[int, list[Message]] = defaultdict(list)
        for message in messages:
            finished[message.receipt.partition].append(message)
        for number, share in finished.items():
            if (partition := self._partitions.get(number)) is not None:
                partition.finish(share)
                self._stuck_since.pop(number, None)
        self._changed.notify()
        return finished

    def _allowance(self, partition: Partition, free: int) -> int:
        """How many more it may give out, so that it holds at most twice what then stays free.

        Places are kept even while the others are quiet: those that a stuck key has taken would
        not come back when they are needed.
        """
        if len(self._partitions) == 1:
            return sys.maxsize
        return (2 * free - len(partition.held) + 2) // 3

    def _is_stuck(self, partition: Partition) -> bool:
        """Whether it can give out no new record before one that it holds is finished."""
        return partition.blocked_until == math.inf or self._allowance(partition, self._free()) <= 0

    def _watch_for_stalls(self) -> float:
        """Called when there is nothing to give out. Returns how soon to call it again."""
        partitions, now = self._partitions.values(), monotonic()
        stuck = [partition for partition in partitions if self._is_stuck(partition)]
        self._stuck_since = {p.number: self._stuck_since.get(p.number, now) for p in stuck}
        if 2 * sum(partition.buffered for partition in stuck) > _BUFFER_BYTES:
            for partition in stuck:
                partition.shrink()
        stalled = [p for p in stuck if now - self._stuck_since[p.number] >= _STALL_AFTER]
        if stalled:
            self._on_stall(len(stalled) == len(partitions))
        for partition in (partition for partition in stalled if partition.has_records):
            event = "partition stalled: its share of the window is full"
            if partition.blocked_until == math.inf:
                event = "partition paused: a commit cannot record any more unfinished messages"
            self._log.warning(
                event, partition=partition.number, held=len(partition.held), hint=_HINT
            )
        return _STALL_AFTER / 2 if stuck else math.inf

    async def _keep_serving(self) -> None:
        for failures in count(1):
            try:
                self._layout = await self._client.call(self._cluster.provide, self._topic)
                await self._on_new_partitions()
                await self._serve()
            except* BrokerError as failure:
                self._errors = {}
                self._failing("consumer", failure.exceptions[0])
            if self._errors["consumer"].permanent:
                return
            await anyio.sleep(RETRY.delay(failures))

    async def _read_ahead(self, consumer: Consumer) -> None:
        while True:
            wants, room = await self._taken.until(self._wants)
            read = await self._read(consumer, wants, room, "read")
            for partition, pages in read.items():
                if partition.wanted == wants[partition.number].offset:
                    partition.receive(pages)
            if read:
                self._unserved_since = None
                self._changed.notify()
                # A poll for quiet partitions alone would keep these from their next fetch.
                with anyio.move_on_after(_REFILL_WAIT):
                    await self._taken.until(lambda read=read: any(map(self._room_in, read)))  # type: ignore[misc]

    def _room_in(self, partition: Partition) -> int:
        if partition.buffered and (
            2 * partition.buffered > _PARTITION_BYTES or partition.number in self._stuck_since
        ):
            return 0
        return _PARTITION_BYTES - partition.buffered

    def _wants(self) -> tuple[dict[int, Want], int] | None:
        partitions = self._partitions.values()
        moving = [p for p in partitions if p.number not in self._stuck_since]
        room = _BUFFER_BYTES - sum(partition.buffered for partition in moving)
        if 2 * room < _BUFFER_BYTES or not any(map(self._room_in, partitions)):
            return None
        return {p.number: Want(p.wanted, self._room_in(p)) for p in partitions}, room

    async def _read(
        self, consumer: Consumer, wants: dict[int, Want], room: int, activity: str
    ) -> dict[Partition, list[Page]]:
        """Pages for those partitions that are still ours. After a failure, none."""
        partitions = {number: self._partitions[number] for number in wants}
        try:
            try:
                read = await consumer.read(wants, room)
            except OutOfRangeError as error:
                read = {n: await self._relocate(partitions[n], wants[n][0]) for n in error.numbers}
            if read:
                await self._check_logs({partitions[n]: pages for n, pages in read.items()})
        except BrokerError as error:
            self._failing(activity, error)
            await anyio.sleep(RETRY.maximum)
            return {}
        self._recovered(activity)
        ours = [p for n, p in partitions.items() if read.get(n) and self._partitions.get(n) is p]
        return {partition: read[partition.number] for partition in ours}

    async def _relocate(self, partition: Partition, offset: int) -> list[Page]:
        """Go from an offset that is gone to the oldest record, which cannot skip any."""
        number, call = partition.number, self._client.call
        oldest = (await call(self._cluster.starts, self._topic, [number]))[number]
        if oldest > offset:
            fields = {"partition": number, "offset": offset, "oldest": oldest}
            self._log.warning("records were deleted before they were read", **fields)
            return [Page([], oldest, 0)]
        if offset > (await call(self._cluster.ends, self._topic, [number]))[number]:
            await self._start_over(partition, await self._recent_layout())
        return []

    async def _recent_layout(self, max_age: float = 0.0) -> Layout:
        known = self._cluster.known_layout(self._topic, max_age)
        return known if known else await self._client.call(self._cluster.layout, self._topic)

    async def _check_logs(self, read: dict[Partition, list[Page]]) -> None:
        """Start over in each partition whose log is no longer the one that was being read."""
        call, cluster, topic = self._client.call, self._cluster, self._topic
        layout = await self._recent_layout(_LAYOUT_MAX_AGE)
        for partition, pages in read.items():
            number, origin = partition.number, partition.origin
            if number not in layout.leaders:
                raise MissingTopicError(f"the topic {topic!r} was deleted and made again")
            if _rewinds.is_in_doubt(origin, layout, number):
                same = await call(_rewinds.confirmed, cluster, topic, number, origin, layout)
                if same is None:
                    await self._start_over(partition, layout)
                elif partition.origin is origin:
                    partition.origin = same
            if pages and self._partitions.get(number) is partition:
                partition.origin = _rewinds.advanced(partition.origin, layout, number, pages)

    async def _start_over(self, partition: Partition, layout: Layout) -> None:
        number = partition.number
        oldest = (await self._client.call(self._cluster.starts, self._topic, [number]))[number]
        if self._partitions.get(number) is partition:
            self._log.warning(
                "the partition was made again or truncated; reading it from the start",
                partition=number,
                offset=partition.wanted,
            )
            self._withdraw_all_of(partition)
            note = Note(oldest, Origin(layout.topic_id))
            self._partitions[number] = Partition(number, self._limits, note)
            self._taken.notify()

    async def _keep_probing(self) -> None:
        """Show outages, and follow the topic. Raises `BrokerError` if a new consumer is needed."""
        self._unserved_since, timeout = None, self._client.options.timeout
        while True:
            await anyio.sleep(RETRY.maximum if self._errors else min(timeout / 3, _PROBE_INTERVAL))
            try:
                await self._probe()
            except MissingTopicError:
                self._log.warning("the topic was deleted; a new one will be read from its start")
                self._on_deleted()
                raise
            except BrokerError as error:
                self._unserved_since = None
                self._failing("probe", error)
                for partition in self._partitions.values():  # A backup has no new leader epoch.
                    partition.origin = partition.origin._replace(epoch=-1)
            else:
                self._recovered("probe")
            if monotonic() - (self._unserved_since or math.inf) > 3 * timeout:
                raise BrokerError(f"Kafka has new records in {self._topic!r}, but sends none")

    async def _probe(self) -> None:
        call, topic = self._client.call, self._topic
        known = len(self._layout.leaders)
        self._layout = await self._recent_layout()
        if len(leaders := self._layout.leaders) < known:
            raise MissingTopicError(f"the topic {topic!r} was deleted and made again")
        if len(leaders) > known:
            await self._on_new_partitions()
            self._taken.notify()
        offsets = {partition: partition.wanted for partition in self._partitions.values()}
        if leaderless := [p.number for p in offsets if leaders.get(p.number) == NO_LEADER]:
            raise BrokerError(f"partition {leaderless[0]} of {topic!r} has no leader")
        await self._check_logs({partition: [] for partition in offsets})
        ends = await call(self._cluster.ends, topic, [partition.number for partition in offsets])
        # Nothing is read during a hand-over, and that is no fault of the consumer's.
        reading = offsets.keys() & self._giving()
        if self._wants() and any(offsets[p] < ends[p.number] and self._room_in(p) for p in reading):
            self._unserved_since = self._unserved_since or monotonic()
        else:
            self._unserved_since = None

    def _error(self) -> BrokerError | None:
        if not self._errors:
            return None
        worst = max(self._errors.values(), key=lambda error: error.permanent)
        # A new one each time, since an exception's traceback grows with every raise.
        return BrokerError(str(worst), permanent=worst.permanent)

    def _failing(self, activity: str, error: Exception) -> None:
        assert isinstance(error, BrokerError)
        self._errors[activity] = error
        self._changed.notify()

    def _recovered(self, activity: str) -> None:
        if self._errors.pop(activity, None):
            self._changed.notify()
