"""An `AIOKafkaConsumer` on a thread of its own, which reads what it is asked for and no more.

aiokafka keeps up to one response for each partition, and fetches for the others meanwhile, so with
many partitions its memory has no bound. Here every partition is paused between two reads, and a
read waits for the broker only once it has used up what aiokafka holds.
"""

import random
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

import anyio
from aiokafka import AIOKafkaConsumer, TopicPartition, errors

from headrace import BrokerError
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._errors import translated
from headrace.pubsub.kafka._internals import set_fetch_wait
from headrace.pubsub.kafka._salvage import salvage
from headrace.pubsub.kafka._thread import LoopThread, wait_ended
from headrace.pubsub.kafka._wire import Page, decode

STOP_TIMEOUT = 1.2

_CORRUPT = (errors.CorruptRecordException, errors.RecordTooLargeError)
# A partition that comes to be wanted has to sit one poll out. So polls grow long only while they
# are for every partition, and bring nothing.
_POLL_MS, _LONGEST_POLL_MS = 100, 3200
_RESPONSE_BYTES = 8 * 1024 * 1024
# Sizes are not known before records are unpacked, so a page grows only while they are small.
_SMALLEST_PAGE, _LARGEST_PAGE, _PAGE_BYTES = 2, 128, 128 * 1024


class Want(NamedTuple):
    """Where to read a partition, and for about how many bytes there is room."""

    offset: int
    room: int


class OutOfRangeError(BrokerError):
    """These partitions do not have the offset that was wanted."""

    def __init__(self, topic: str, numbers: Iterable[int]) -> None:
        self.numbers = list(numbers)
        super().__init__(f"records of {topic!r} were deleted while they were being read")


class Consumer:
    """Reads any partitions of a topic, with no group. Its private coroutines run on its thread.

    A reader that jumps about should pass small `fetch_bytes`, and have room for all of a fetch:
    what aiokafka drops of one stays in memory until the garbage collector comes.
    """

    def __init__(self, client: Client, topic: str, fetch_bytes: int = 1024 * 1024) -> None:
        self._fetch_bytes = fetch_bytes
        self._client = client
        self._topic = topic
        self._consumer: Any = None
        self._positions: dict[int, int | None] = {}  # of the partitions that are assigned
        self._page = _SMALLEST_PAGE
        self._poll_ms = _POLL_MS

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Run during the block. Leaving it takes at most 1.5 s, even if cancelled."""
        self._thread = LoopThread()
        try:
            await self._thread.call(self._start)
            yield self
        finally:
            self._thread.end(self._stop, self._time_to_stop())
            self._client.await_at_close(self._thread)
            with anyio.CancelScope(shield=True):
                await wait_ended([self._thread], 1.5)

    async def read(self, wants: dict[int, Want], room: int) -> dict[int, list[Page]]:
        """The next pages, of about `room` bytes in all. It waits a few seconds at most."""
        try:
            return await self._thread.call(self._read, wants, room)
        except _UnreadableError:
            return await self._salvage(wants, room)

    def _settings(self) -> dict[str, object]:
        return {
            "enable_auto_commit": False,
            "auto_offset_reset": "none",
            "consumer_timeout_ms": 2 * _LONGEST_POLL_MS,
            "fetch_max_bytes": _RESPONSE_BYTES,
            "max_partition_fetch_bytes": self._fetch_bytes,
            "request_timeout_ms": int(self._client.options.timeout * 1000) + _LONGEST_POLL_MS,
        }

    def _time_to_stop(self) -> float:
        return STOP_TIMEOUT

    async def _start(self) -> None:
        self._consumer = self._client.cluster.client(AIOKafkaConsumer, **self._settings())
        async with translated("start a consumer"):
            await self._consumer.start()

    async def _stop(self) -> None:
        if self._consumer is not None:
            await self._consumer.stop()

    def _assign(self, numbers: Iterable[int]) -> None:
        """Make sure that these partitions can be read."""
        if not (wanted := set(numbers)) <= self._positions.keys():
            self._consumer.assign(self._partitions(wanted))
            self._hold(wanted)

    def _hold(self, numbers: Iterable[int]) -> None:
        """Keep aiokafka from looking for its own place in newly assigned partitions."""
        self._positions, self._poll_ms = dict.fromkeys(numbers), _POLL_MS
        for partition in self._partitions(self._positions):
            self._consumer.seek(partition, 0)
            self._consumer.pause(partition)

    def _partitions(self, numbers: Iterable[int]) -> list[TopicPartition]:
        return [TopicPartition(self._topic, number) for number in numbers]

    async def _read(self, wants: dict[int, Want], room: int) -> dict[int, list[Page]]:
        self._assign(wants)
        consumer, positions = self._consumer, self._positions
        for number, want in wants.items():
            if positions[number] != want.offset:
                consumer.seek(TopicPartition(self._topic, number), want.offset)
            positions[number] = None  # until the read has ended well
        rooms = {TopicPartition(self._topic, n): w.room for n, w in wants.items() if w.room > 0}
        if len(rooms) < len(positions):
            self._poll_ms = _POLL_MS
        if "fetch_max_wait_ms" not in self._client.options.passed:
            set_fetch_wait(consumer, self._poll_ms)
        consumer.resume(*(resumed := list(rooms)))
        try:
            async with translated(f"read {self._topic!r}"):
                pages = await self._unpack(rooms, room)
        finally:
            if positions is self._positions:
                consumer.pause(*resumed)
        if positions is not self._positions:  # The group has rebalanced meanwhile.
            return {}
        self._poll_ms = _POLL_MS if pages else min(2 * self._poll_ms, _LONGEST_POLL_MS)
        for number, want in wants.items():
            positions[number] = pages[number][-1].end if number in pages else want.offset
        for partition in resumed:
            # A transaction's marker and its aborted records move the position, and yield nothing.
            if (end := await consumer.position(partition)) != positions[partition.partition]:
                pages.setdefault(partition.partition, []).append(Page([], end, 0))
                positions[partition.partition] = end
        return pages

    async def _unpack(self, rooms: dict[TopicPartition, int], room: int) -> dict[int, list[Page]]:
        pages: dict[int, list[Page]] = {}
        wait_ms = self._poll_ms
        while rooms and room > 0 and (taken := await self._poll(rooms, wait_ms)):
            unpacked = wait_ms = 0
            for partition, records in taken.items():
                page = decode(self._topic, partition.partition, records, records[-1].offset + 1)
                pages.setdefault(partition.partition, []).append(page)
                unpacked += page.size
                rooms[partition] -= page.size
                if rooms[partition] <= 0:
                    del rooms[partition]
            room -= unpacked
            fitting = self._page * _PAGE_BYTES // unpacked
            self._page = max(min(fitting, 2 * self._page, _LARGEST_PAGE), _SMALLEST_PAGE)
        return pages

    async def _poll(self, partitions: Iterable[TopicPartition], wait_ms: int) -> Any:
        try:
            return await self._consumer.getmany(
                *partitions, timeout_ms=wait_ms, max_records=self._page
            )
        except errors.OffsetOutOfRangeError as error:
            raise OutOfRangeError(self._topic, (p.partition for p in error.args[0])) from None
        except Exception as error:
            if isinstance(error, errors.KafkaError) and not isinstance(error, _CORRUPT):
                raise
            raise _UnreadableError from None

    async def _salvage(self, wants: dict[int, Want], room: int) -> dict[int, list[Page]]:
        """Read on without aiokafka's consumer, which does not say what partition it failed in."""
        client, topic = self._client, self._topic
        ends = await client.call(client.cluster.ends, topic, list(wants))
        behind = [n for n, want in wants.items() if want.room > 0 and want.offset < ends[n]]
        pages, failure = {}, None
        for number in random.sample(behind, len(behind)):
            try:
                offset = wants[number].offset
                pages[number] = await client.call(salvage, client.cluster, topic, number, offset)
            except BrokerError as error:
                failure = error
                continue
            if (room := room - sum(page.size for page in pages[number])) <= 0:
                break
        if failure and not pages:
            raise failure
        return pages


class _UnreadableError(Exception):
    """aiokafka could not parse what it had fetched."""
