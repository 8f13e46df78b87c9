"""One Kafka node behind a proxy."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import TOPICS, Stored, number_in
from tests.chaos.target import Target
from tests.support import KafkaBroker
from tests.support.kafka_clients import OtherClients

_PARTITIONS = 6
_REQUESTS = {
    "fetch": b"headrace" + b"\xff" * 4,  # the client's id, then a replica id of -1
    "commit": b"\xff" * 8 + b"\0\0\0\1\0",  # a retention time of -1, then one topic
}


@contextmanager
def kafka() -> Iterator[Target]:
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
        yield Target(
            server.url,
            options={"session_timeout": LEASE, "timeout": LEASE},
            replicas=2,
            faults={
                **faults.OF_A_WORKER,
                **faults.of_a_server(server),
                **faults.of_a_network(server.proxy, _REQUESTS),
            },
            read=lambda topic: anyio.run(read, topic),
        )
