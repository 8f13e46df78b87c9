"""Appending to one partition through aiokafka's idempotent producer, one batch at a time.

A batch that the producer has taken cannot be called back, and is retried until it is settled. So
records wait here until their turn, and those whose caller has given up by then are never sent.
"""

import asyncio
from collections import Counter, deque
from contextvars import Context
from typing import Any

import msgspec
from aiokafka import AIOKafkaProducer, errors

from headrace import BrokerError, Message
from headrace.lowlevel import describe
from headrace.pubsub.kafka._cluster import NO_LEADER, RETRY, Cluster
from headrace.pubsub.kafka._errors import ClientError, LoginError, MissingTopicError, translated
from headrace.pubsub.kafka._internals import refresh_metadata
from headrace.pubsub.kafka._wire import Headers

LAYOUT_MAX_AGE = 30.0  # how long a publisher may overlook a new partition

_TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)
# aiokafka reports INVALID_RECORD as unknown. A compacted topic says that of a record with no key,
# and any topic after a producer's 2**31 records, when aiokafka's sequence number turns negative.
_INVALID = (errors.UnknownError, errors.CorruptRecordException)
# A refused batch leaves a gap in the sequence numbers, which only a new producer gets past.
_NEEDS_NEW_PRODUCER = (
    *_INVALID,
    *(errors.OutOfOrderSequenceNumber, errors.UnknownProducerId, errors.ProducerFenced),
)


class Call:
    """One call of `publish`.

    Attributes:
        problem: The latest reason why one of its records is not stored.
        ended: Set when all its records are settled, or the caller has stopped waiting.
    """

    __slots__ = ("unsettled", "problem", "ended", "is_overdue", "watcher")

    def __init__(self, records: int) -> None:
        self.unsettled = records
        self.problem = ""
        self.ended = asyncio.Event()
        self.is_overdue = False
        self.watcher: asyncio.Task[None] | None = None

    def retrying(self, error: BrokerError, _failures: int) -> None:
        """Note an error that may well pass within seconds, and raise any other."""
        if not _is_worth_retrying(error):
            raise error
        self.problem = str(error)


class Record(msgspec.Struct, gc=False):
    """A message on its way. It is `unfit` if the broker will never take it."""

    message: Message
    call: Call
    key: bytes | None
    value: bytes | None
    headers: Headers
    size: int
    stored: bool = False
    unfit: bool = False


class Producers:
    """The producer in use, and those that it has replaced, until their last batches are settled."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._current: Any = None
        self._batches: Counter[Any] = Counter()
        self._starting = asyncio.Lock()

    async def send(self, topic: str, number: int, records: list[Record]) -> None:
        """Store the records as one batch. In an outage it waits without a deadline."""
        producer = self._current or await self._started()
        self._batches[producer] += 1
        try:
            if number not in await producer.partitions_for(topic):
                await refresh_metadata(producer)
                raise errors.StaleMetadata
            batch = producer.create_batch()
            for r in records:
                batch.append(timestamp=None, key=r.key, value=r.value, headers=[*r.headers])
            await (await producer.send_batch(batch, topic, partition=number))
        except errors.KafkaError as error:
            is_broken = type(error) in (errors.KafkaError, *_NEEDS_NEW_PRODUCER)
            if is_broken and producer is self._current:
                self._current = None
            raise ClientError(f"write to partition {number}", error) from None
        finally:
            self._batches[producer] -= 1
            await self._stop_if_replaced(producer)

    async def stop(self) -> None:
        """Stop every producer."""
        await asyncio.gather(*(producer.stop() for producer in self._batches))

    async def _started(self) -> Any:
        async with self._starting:
            if self._current is None:
                options = self.cluster.options
                producer = self.cluster.client(
                    AIOKafkaProducer,
                    enable_idempotence=True,
                    compression_type=options.compression,
                    max_batch_size=2**31 - 1,
                )
                self._batches[producer] = 0
                try:
                    async with translated("start a producer", options.timeout):
                        await producer.start()
                    self._current = producer
                finally:
                    await self._stop_if_replaced(producer)
            return self._current

    async def _stop_if_replaced(self, producer: Any) -> None:
        if producer is not self._current and not self._batches[producer]:
            del self._batches[producer]
            await producer.stop()


class Appender:
    """Has one batch in flight, made of all that has gathered. No record waits for a timer."""

    def __init__(self, producers: Producers, topic: str, number: int, batch_bytes: int) -> None:
        self._producers = producers
        self._topic = topic
        self._number = number
        self._batch_bytes = batch_bytes
        self._waiting: deque[Record] = deque()
        self._task: asyncio.Task[None] | None = None

    def put(self, records: list[Record]) -> None:
        """Queue records. Each one's call hears how it went."""
        while self._waiting and self._waiting[0].call.ended.is_set():
            self._waiting.popleft()  # or they would pile up during an outage
        self._waiting += records
        if self._task is None:
            self._task = asyncio.create_task(self._send_waiting(), context=Context())

    async def _send_waiting(self) -> None:
        waiting = self._waiting
        while waiting:
            records: list[Record] = []
            room = self._batch_bytes
            while waiting and (waiting[0].size <= room or not records):
                records.append(record := waiting.popleft())
                room -= record.size
            await self._store(records)
        self._task = None

    async def _store(self, records: list[Record]) -> None:
        """Settle the records. If the broker objects to one of them, find out which."""
        try:
            records = await self._append(records)
        except Exception as error:
            cause = error.error if isinstance(error, ClientError) else None
            problem = str(error) if isinstance(error, BrokerError) else describe(error)
            if unfit := isinstance(cause, _TOO_LARGE):
                problem += ": a record is over the topic's max.message.bytes"
            elif unfit := isinstance(cause, _INVALID):
                problem += ": a compacted topic takes no record without a key"
            if unfit and (half := len(records) // 2):
                if isinstance(cause, _TOO_LARGE):
                    self._batch_bytes = min(self._batch_bytes, sum(r.size for r in records) // 2)
                await self._store(records[:half])
                await self._store(records[half:])
                return
            for record in records:
                record.unfit, record.call.problem = unfit, problem
                if not unfit:
                    record.call.ended.set()  # Its later records must not overtake this one.
        else:
            for record in records:
                record.stored = True
        for record in records:
            record.call.unsettled -= 1
            if not record.call.unsettled:
                record.call.ended.set()

    async def _append(self, records: list[Record]) -> list[Record]:
        """Send, until it is confirmed or refused, what somebody still waits for. Returns that."""
        cluster, failures = self._producers.cluster, 0
        while records := [record for record in records if not record.call.ended.is_set()]:
            try:
                layout = await cluster.provide(self._topic, 0.1 if failures else LAYOUT_MAX_AGE)
                if layout.leaders.get(self._number, NO_LEADER) == NO_LEADER:
                    raise BrokerError(f"partition {self._number} has no leader")
                await self._producers.send(self._topic, self._number, records)
                break
            except BrokerError as error:
                if not _is_worth_retrying(error) or await self._lacks_a_key(error, records):
                    raise
                for call in {record.call for record in (*records, *self._waiting)}:
                    call.problem = str(error)
            await asyncio.sleep(RETRY.delay(failures := failures + 1))
        return records

    async def _lacks_a_key(self, error: BrokerError, records: list[Record]) -> bool:
        """Whether a compacted topic has refused the records because one of them has no key."""
        is_invalid = isinstance(error, ClientError) and isinstance(error.error, _INVALID)
        if is_invalid and any(record.key is None for record in records):
            return "compact" in await self._producers.cluster.setting(self._topic, "cleanup.policy")
        return False


def _is_worth_retrying(error: BrokerError) -> bool:
    if isinstance(error, ClientError):
        passing = (errors.KafkaTimeoutError, *_NEEDS_NEW_PRODUCER)
        return error.error.retriable or isinstance(error.error, passing)
    return not isinstance(error, LoginError | MissingTopicError)
