"""Appending to one partition: in order, idempotently, and confirmed by all in-sync replicas."""

import asyncio
from collections import deque
from contextvars import Context
from dataclasses import dataclass
from itertools import count
from time import time

from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import InitProducerIdRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from headrace import BrokerError, Message
from headrace.lowlevel import describe
from headrace.pubsub.kafka._cluster import (
    LAYOUT_MAX_AGE,
    RETRY,
    Cluster,
    is_worth_retrying,
    leader_of,
)
from headrace.pubsub.kafka._protocol import Code, RefusedError, require
from headrace.pubsub.kafka._topic import answers_in
from headrace.pubsub.kafka._wire import Headers

CODECS = (None, "gzip", "snappy", "lz4", "zstd")  # in the order of Kafka's numbers for them

_ALL_REPLICAS = -1
_BATCH_BYTES = 512 * 1024
_LAST_EPOCH = 2**15 - 2
_TOO_LARGE = (Code.MESSAGE_TOO_LARGE, Code.RECORD_LIST_TOO_LARGE)
_FORGOTTEN = (Code.OUT_OF_ORDER_SEQUENCE_NUMBER, Code.UNKNOWN_PRODUCER_ID)


class Call:
    """One call of `publish`.

    Attributes:
        problem: The latest reason why one of its records is not stored.
        ended: Set when all its records are settled, or the caller has stopped waiting.
    """

    __slots__ = ("unsettled", "problem", "ended")

    def __init__(self, records: int) -> None:
        self.unsettled = records
        self.problem = ""
        self.ended = asyncio.Event()


@dataclass(slots=True)
class Record:
    """A message on its way. It is `unfit` if the broker will never take it."""

    message: Message
    call: Call
    key: bytes | None
    value: bytes | None
    headers: Headers
    size: int
    stored: bool = False
    unfit: bool = False


class Producer:
    """The identity under which Kafka recognises a batch that is sent twice."""

    def __init__(self, cluster: Cluster, compression: str | None) -> None:
        self.cluster = cluster
        self.codec = CODECS.index(compression)
        self._id: int | None = None
        self._asking = asyncio.Lock()

    async def id(self, *, other_than: int | None) -> int:
        """An id that the cluster has issued."""
        async with self._asking:
            if self._id is None or self._id == other_than:
                response = await self.cluster.ask_any(InitProducerIdRequest(None, 2**31 - 1))
                require(response.error_code, "issue a producer id")
                self._id = int(response.producer_id)
            return self._id


class Appender:
    """Has one batch in flight, made of all that has gathered. No record waits for a timer."""

    def __init__(self, producer: Producer, topic: str, partition: int) -> None:
        self.task: asyncio.Task[None] | None = None
        self._producer = producer
        self._cluster = producer.cluster
        self._topic = topic
        self._partition = partition
        self._waiting: deque[Record] = deque()
        self._batch_bytes = _BATCH_BYTES
        self._id = -1
        self._epoch = _LAST_EPOCH + 1  # so that the first batch asks for an id
        self._sequence = 0
        self._doubts_leader = False

    def put(self, records: list[Record]) -> None:
        """Queue records. Each one's call hears how it went."""
        self._waiting += records
        if self.task is None:
            # In a task of its own, so that cancelling one caller does not fail the others.
            self.task = asyncio.create_task(self._send_waiting(), context=Context())

    async def _send_waiting(self) -> None:
        try:
            while self._waiting:
                await self._store(self._next_batch())
        finally:
            self.task = None

    def _next_batch(self) -> list[Record]:
        records: list[Record] = []
        waiting, room = self._waiting, self._batch_bytes
        while waiting and (waiting[0].size <= room or not records):
            records.append(record := waiting.popleft())
            room -= record.size
        return records

    async def _store(self, records: list[Record]) -> None:
        """Settle the records. If the broker objects to one of them, find out which."""
        # What is left of a call that has failed must not overtake the part that failed.
        if not (records := [record for record in records if not record.call.ended.is_set()]):
            return
        try:
            await self._append(records)
        except Exception as error:
            # A new epoch keeps a copy that is still on its way from landing after later batches.
            self._begin_epoch()
            code = error.code if isinstance(error, RefusedError) else None
            unfit = code in (*_TOO_LARGE, Code.INVALID_RECORD)
            if unfit and (half := len(records) // 2):
                if code in _TOO_LARGE:
                    size = sum(record.size for record in records)
                    self._batch_bytes = min(self._batch_bytes, size // 2)
                await self._store(records[:half])
                await self._store(records[half:])
                return
            problem = str(error) if isinstance(error, BrokerError) else describe(error)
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

    async def _append(self, records: list[Record]) -> None:
        """Send one batch until it is confirmed or refused, or nobody waits for it any more."""
        batch = None
        for failures in count():
            try:
                batch = batch or await self._build(records)
                await self._send(batch)
            except BrokerError as error:
                self._doubts_leader = True
                if isinstance(error, RefusedError) and error.code in _FORGOTTEN:
                    self._begin_epoch()
                    batch = None
                elif not is_worth_retrying(error):
                    raise
                calls = {record.call for record in records}
                for call in (*calls, *{record.call for record in self._waiting}):
                    call.problem = str(error)
                await asyncio.sleep(RETRY.delay(failures + 1))
                if all(call.ended.is_set() for call in calls):
                    raise
            else:
                self._doubts_leader = False
                self._sequence = (self._sequence + len(records)) % 2**31
                return

    async def _build(self, records: list[Record]) -> bytes:
        if self._epoch > _LAST_EPOCH:
            self._id, self._epoch = await self._producer.id(other_than=self._id), 0
        builder = DefaultRecordBatchBuilder(
            2, self._producer.codec, False, self._id, self._epoch, self._sequence, 2**31 - 1
        )
        now = int(time() * 1000)
        for index, record in enumerate(records):
            builder.append(index, now, record.key, record.value, record.headers)
        return bytes(builder.build())

    async def _send(self, batch: bytes) -> None:
        brokers, topic, partition = self._cluster.brokers, self._topic, self._partition
        leaders = await self._cluster.provide(
            topic, max_age=0.0 if self._doubts_leader else LAYOUT_MAX_AGE
        )
        request = ProduceRequest(
            None, _ALL_REPLICAS, int(brokers.timeout * 1000), [(topic, [(partition, batch)])]
        )
        response = await brokers.ask(leader_of(topic, leaders, partition), request)
        [(_, code, *_)] = answers_in(response)
        if code != Code.DUPLICATE_SEQUENCE_NUMBER:
            require(code, f"write to partition {partition}")

    def _begin_epoch(self) -> None:
        self._epoch += 1
        self._sequence = 0
