"""Each broker behind its proxy, with a way to read it that uses none of headrace's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
import redis

from tests.chaos.record import TOPICS, Stored, number_in
from tests.support import KafkaBroker, Proxy, RedisServer
from tests.support.kafka_clients import OtherClients
from tests.support.server import Server

LEASE = 3.0
"""Redis's lease and Kafka's session timeout: a tenth of the default, so that a run is short."""

_TIMEOUT = 3.0
_PARTITIONS = 6


@dataclass(frozen=True)
class Broker:
    """A running broker.

    Attributes:
        url: Leads through the proxy.
        options: For `from_url`.
        replicas: How many workers each stage has.
        fetch: Bytes that mark a request for messages.
        commit: Bytes that mark a request to commit them.
        read: Gives all that a topic holds.
    """

    server: Server
    proxy: Proxy
    url: str
    options: dict[str, float]
    replicas: int
    fetch: bytes
    commit: bytes
    read: Callable[[str], list[Stored]]


@contextmanager
def _redis() -> Iterator[Broker]:
    def read(topic: str) -> list[Stored]:
        with redis.Redis(port=server.port, host="127.0.0.1", socket_timeout=60) as client:
            entries = client.xrange(topic)
        return [
            Stored(
                int(entry_id.partition(b"-")[0]) / 1000,
                topic,
                fields[b"key"].decode(),
                number_in(fields[b"payload"]),
            )
            for entry_id, fields in entries
        ]

    durable = ("--appendonly", "yes", "--appendfsync", "always")
    with RedisServer(*durable) as server, Proxy(server.port) as proxy:
        yield Broker(
            server,
            proxy,
            url=f"redis://127.0.0.1:{proxy.port}",
            options={"lease": LEASE, "timeout": _TIMEOUT},
            replicas=1,  # Replicas on Redis share a key's messages, so there is no order to check.
            fetch=b"$10\r\nXREADGROUP\r\n",
            commit=b"$4\r\nXACK\r\n",
            read=read,
        )


@contextmanager
def _kafka() -> Iterator[Broker]:
    async def create_topics() -> None:
        async with OtherClients(server.url) as clients:
            for topic in TOPICS:
                await clients.create(topic, _PARTITIONS)

    async def read(topic: str) -> list[Stored]:
        async with OtherClients(server.url) as clients:
            records = await clients.records(topic)
        return [
            Stored(record.timestamp / 1000, topic, record.key.decode(), number_in(record.value))
            for record in records
        ]

    with KafkaBroker.behind_proxy() as server:
        anyio.run(create_topics)
        yield Broker(
            server,
            server.proxy,
            url=server.url,
            options={"session_timeout": LEASE, "timeout": _TIMEOUT},
            replicas=2,
            fetch=b"headrace" + b"\xff" * 4,  # the client's id, then a replica id of -1
            commit=b"\xff" * 8 + b"\0\0\0\1\0",  # a retention time of -1, then one topic
            read=lambda topic: anyio.run(read, topic),
        )


BROKERS = {"redis": _redis, "kafka": _kafka}
