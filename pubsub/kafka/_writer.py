"""Publishing: each record goes to its partition's appender, and the call waits for them all."""

import asyncio
import random
import struct
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from headrace import BrokerError, Message, PublishError
from headrace.backend import encode_text, retry
from headrace.pubsub.kafka import _wire
from headrace.pubsub.kafka._appender import LAYOUT_MAX_AGE, Appender, Call, Producers, Record
from headrace.pubsub.kafka._cluster import NO_LEADER, RETRY, Cluster

_CACHED_KEYS, _LONGEST_CACHED_KEY = 16_384, 128
_LARGEST_RECORD = 100_000_000  # To a request over 100 MiB a broker gives no reason: it hangs up.
_BATCH_BYTES, _REQUEST_BYTES = 512 * 1024, 32 * 1024 * 1024  # A request has a batch a partition.
_FRAMING = 70  # about the bytes of a record's lengths and uuid
_UNCONFIRMED = (
    "Kafka answers, but has not confirmed the records: a quota may be throttling this client, a "
    "leader may be down, or too few replicas may be in sync"
)


def _java_hash(key: bytes) -> int:
    """MurmurHash2 with Kafka's seed, less its sign bit."""
    factor, mask = 0x5BD1E995, 0xFFFFFFFF
    value, (words, rest) = 0x9747B28C ^ len(key), divmod(len(key), 4)
    for word in struct.unpack_from(f"<{words}I", key):
        mixed = word * factor & mask
        value = (value * factor ^ (mixed ^ mixed >> 24) * factor) & mask
    if rest:
        value = (value ^ int.from_bytes(key[-rest:], "little")) * factor & mask
    value = (value ^ value >> 13) * factor & mask
    return (value ^ value >> 15) & 0x7FFFFFFF


def _sarama_hash(key: bytes) -> int:
    """The magnitude of 32-bit FNV-1a, read as a signed number."""
    value = 0x811C9DC5
    for byte in key:
        value = ((value ^ byte) * 0x01000193) & 0xFFFFFFFF
    return min(value, 2**32 - value)


KEY_HASHES: dict[str, Callable[[bytes], int]] = {
    "murmur2": _java_hash,
    "sarama": _sarama_hash,
    "crc32": zlib.crc32,
}


def records_of(topic: str, messages: Sequence[Message]) -> list[Record]:
    """The messages as they are now. If one cannot be stored, none is, so that none overtakes it."""
    records, call = [], Call(len(messages))
    try:
        for message in messages:
            key, value, headers = _wire.encode(message)
            size = _FRAMING + len(key or b"") + len(value or b"")
            if message.metadata:
                size += sum(len(name) + len(text) for name, text in headers)
            if size > _LARGEST_RECORD:
                raise ValueError(f"has {size:,} bytes, and the most is {_LARGEST_RECORD:,}")
            records.append(Record(message, call, key, value, headers, size))
    except ValueError as problem:
        reason = f"a message for {topic!r} {problem}"
        raise PublishError(reason, unsent=messages, permanent=True) from None
    return records


class Writer:
    """Chooses partitions: by the key's hash, or in turn for records without one.

    Its coroutines must run on the cluster's thread.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._timeout = cluster.options.timeout
        self._producers = Producers(cluster)
        self._hash = KEY_HASHES[cluster.options.key_hash]
        # In Python, hashing a key costs more than all the rest of publishing its message.
        self._cached_hash = lru_cache(_CACHED_KEYS)(self._hash)
        self._turn = random.randrange(2**16)
        self._appenders: dict[tuple[str, int], Appender] = {}
        self._calls: set[Call] = set()

    async def publish(self, topic: str, records: list[Record]) -> None:
        """Store the records of one call, or raise `PublishError` by the deadline."""
        call, cluster = records[0].call, self._cluster
        self._calls.add(call)
        timer = asyncio.get_running_loop().call_later(self._timeout / 4, self._watch, topic, call)
        try:
            if (layout := cluster.known_layout(topic, LAYOUT_MAX_AGE)) is None:
                async with asyncio.timeout(self._timeout):
                    provide = partial(cluster.provide, topic, LAYOUT_MAX_AGE)
                    layout = await retry(provide, call.retrying, RETRY)
            self._dispatch(topic, records, layout.leaders)
            await call.ended.wait()
        except TimeoutError:
            call.is_overdue = True
        except BrokerError as error:
            call.problem = str(error)
        finally:
            timer.cancel()
            call.ended.set()
            self._calls.remove(call)
        if unsent := [record for record in records if not record.stored]:
            servers = ",".join(map(str, self._cluster.options.servers))
            reason = call.problem or f"Kafka at {servers} did not answer"
            outcome = f"gave up after {self._timeout:g} s" if call.is_overdue else "failed"
            raise PublishError(
                f"publishing to {topic!r} {outcome}: {reason}",
                unsent=[record.message for record in unsent],
                permanent=all(record.unfit for record in unsent),
            )

    def partition_of(self, topic: str, key: str) -> int | None:
        """Where a key goes, as far as the topic's layout is known. Any thread may ask."""
        if (layout := self._cluster.known_layout(topic)) is None or len(layout.leaders) == 1:
            return None
        return self._hash_of(encode_text(key)) % len(layout.leaders)

    async def wait_idle(self) -> None:
        """Wait for the publishes under way, each by its deadline."""
        for call in list(self._calls):
            await call.ended.wait()

    async def stop(self) -> None:
        """Stop the producers."""
        await self._producers.stop()

    def _hash_of(self, key: bytes) -> int:
        return self._cached_hash(key) if len(key) <= _LONGEST_CACHED_KEY else self._hash(key)

    def _dispatch(self, topic: str, records: list[Record], leaders: dict[int, int]) -> None:
        available = [n for n, leader in leaders.items() if leader != NO_LEADER] or list(leaders)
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
                size = min(_BATCH_BYTES, _REQUEST_BYTES // len(leaders))
                size = self._cluster.options.batch_bytes or size
                self._appenders[topic, number] = Appender(self._producers, topic, number, size)
            self._appenders[topic, number].put(share)

    def _watch(self, topic: str, call: Call) -> None:
        call.watcher = asyncio.create_task(self._end_by_deadline(topic, call))

    async def _end_by_deadline(self, topic: str, call: Call) -> None:
        """Meanwhile find out why the call is slow, since aiokafka retries without a word."""
        try:
            async with asyncio.timeout(self._timeout * 3 / 4):
                call.problem = await self._diagnose(topic) or call.problem or _UNCONFIRMED
                await call.ended.wait()
        except TimeoutError:
            call.is_overdue = True
            call.ended.set()

    async def _diagnose(self, topic: str) -> str:
        try:
            leaders = (await self._cluster.layout(topic, 1.0)).leaders
        except BrokerError as error:
            return str(error)
        leaderless = [number for number, leader in leaders.items() if leader == NO_LEADER]
        return f"partition {leaderless[0]} has no leader" if leaderless else ""
