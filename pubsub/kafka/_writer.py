"""Publishing: each message goes to its partition's appender, and the call waits for them all."""

import asyncio
import random
from collections.abc import Callable, Sequence
from functools import lru_cache

from aiokafka.partitioner import murmur2
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from headrace import BrokerError, Message, PublishError
from headrace.pubsub.kafka import _wire
from headrace.pubsub.kafka._appender import Appender, Call, Producer, Record
from headrace.pubsub.kafka._cluster import (
    LAYOUT_MAX_AGE,
    RETRY,
    Cluster,
    Leaders,
    is_worth_retrying,
)

_CACHED_KEYS, _LONGEST_CACHED_KEY = 16_384, 128
_LARGEST_RECORD = 100_000_000  # To a request over 100 MiB a broker gives no reason: it hangs up.

_size_of = DefaultRecordBatchBuilder.estimate_size_in_bytes


def _java_hash(key: bytes) -> int:
    return int(murmur2(key)) & 0x7FFFFFFF


def _sarama_hash(key: bytes) -> int:
    """The magnitude of 32-bit FNV-1a, read as a signed number."""
    value = 0x811C9DC5
    for byte in key:
        value = ((value ^ byte) * 0x01000193) & 0xFFFFFFFF
    return min(value, 2**32 - value)


KEY_HASHES: dict[str, Callable[[bytes], int]] = {"murmur2": _java_hash, "sarama": _sarama_hash}


class Writer:
    """Chooses partitions: by the key's hash, or in turn for messages without one."""

    def __init__(self, cluster: Cluster, *, key_hash: str, compression: str | None) -> None:
        self.cluster = cluster
        self._producer = Producer(cluster, compression)
        self._hash = KEY_HASHES[key_hash]
        # In Python, hashing a key costs more than all the rest of publishing its message.
        self._cached_hash = lru_cache(_CACHED_KEYS)(self._hash)
        self._turn = random.randrange(2**16)
        self._appenders: dict[tuple[str, int], Appender] = {}
        self._partitions: dict[str, int] = {}
        self._calls: set[Call] = set()

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Store the messages, or raise `PublishError` by the deadline."""
        call = Call(len(messages))
        try:
            records = [self._encode(message, call) for message in messages]
        except ValueError as problem:  # None is sent, so that the others cannot overtake it.
            reason = f"a message for {topic!r} {problem}"
            raise PublishError(reason, unsent=messages, permanent=True) from None
        timeout, outcome = self.cluster.brokers.timeout, "failed"
        self._calls.add(call)
        try:
            async with asyncio.timeout(timeout):
                self._dispatch(topic, records, await self._leaders(topic, call))
                await call.ended.wait()
        except TimeoutError:
            outcome = f"gave up after {timeout:g} s"
        except BrokerError as error:
            call.problem = str(error)
        finally:
            call.ended.set()
            self._calls.remove(call)
        if unsent := [record for record in records if not record.stored]:
            reason = call.problem or f"Kafka at {self.cluster} did not answer"
            raise PublishError(
                f"publishing to {topic!r} {outcome}: {reason}",
                unsent=[record.message for record in unsent],
                permanent=all(record.unfit for record in unsent),
            )

    def partition_of(self, topic: str, key: str) -> int | None:
        """Where a key goes, as far as the topic's layout is known."""
        if (count := self._partitions.get(topic, 1)) == 1:
            return None
        return self._hash_of(key.encode(errors="replace")) % count

    async def aclose(self) -> None:
        """Wait for the publishes under way, each by its deadline, and drop the connections."""
        try:
            for call in list(self._calls):
                await call.ended.wait()
        finally:
            tasks = [appender.task for appender in self._appenders.values() if appender.task]
            for task in tasks:
                task.cancel()
            self.cluster.brokers.close()
        if tasks:
            await asyncio.wait(tasks)

    def _hash_of(self, key: bytes) -> int:
        return self._cached_hash(key) if len(key) <= _LONGEST_CACHED_KEY else self._hash(key)

    def _encode(self, message: Message, call: Call) -> Record:
        key, value, headers = _wire.encode(message)
        if (size := _size_of(key, value, headers)) > _LARGEST_RECORD:
            raise ValueError(f"has {size:,} bytes, and the most is {_LARGEST_RECORD:,}")
        return Record(message, call, key, value, headers, size)

    async def _leaders(self, topic: str, call: Call) -> Leaders:
        failures = 0
        while True:
            try:
                return await self.cluster.provide(topic, max_age=LAYOUT_MAX_AGE)
            except BrokerError as error:
                if not is_worth_retrying(error):
                    raise
                call.problem = str(error)
            failures += 1
            await asyncio.sleep(RETRY.delay(failures))

    def _dispatch(self, topic: str, records: list[Record], leaders: Leaders) -> None:
        available = [number for number, leader in leaders.items() if leader] or list(leaders)
        self._partitions[topic] = len(leaders)
        shares: dict[int, list[Record]] = {}
        for record in records:
            if len(leaders) == 1:
                number = 0
            elif (key := record.key) is None:
                self._turn += 1
                number = available[self._turn % len(available)]
            else:
                number = self._hash_of(key) % len(leaders)
            shares.setdefault(number, []).append(record)
        for number, share in shares.items():
            if (topic, number) not in self._appenders:
                self._appenders[topic, number] = Appender(self._producer, topic, number)
            self._appenders[topic, number].put(share)
