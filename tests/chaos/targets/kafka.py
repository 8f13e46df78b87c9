"""One Kafka node behind a proxy. Delayed messages wait on a Redis, and are copied from there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from sys import intern

import anyio

from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import TOPICS, Stored, number_in
from tests.chaos.target import Target
from tests.support import KafkaBroker, RedisServer
from tests.support.kafka_clients import OtherClients

_REQUESTS = {
    "fetch": b"headrace" + b"\xff" * 4,  # the client's id, then a replica id of -1
    "commit": b"\xff" * 8 + b"\0\0\0\1\0",  # a retention time of -1, then one topic
}


@contextmanager
def kafka(partitions: int = 6) -> Iterator[Target]:
    async def create_topics() -> None:
        async with OtherClients(server.url) as clients:
            for topic in TOPICS:
                await clients.create(topic, partitions)

    with KafkaBroker.behind_proxy() as server, RedisServer() as delayer:
        anyio.run(create_topics)
        yield Target(
            server.url,
            options={"session_timeout": LEASE, "timeout": LEASE},
            replicas=3,
            faults={
                **faults.OF_A_WORKER,
                **faults.of_a_server(server),
                **faults.of_a_network(server.proxy, _REQUESTS),
            },
            read=lambda topic: anyio.run(read, server.url, topic),
            delay_url=delayer.url,
        )


@contextmanager
def kafka_failing_keys() -> Iterator[Target]:
    """One partition, so that all the keys that fail are in it. Every restart is in good order."""
    with kafka(partitions=1) as target:
        kinds = {"failing keys": faults.fail_many_keys, "SIGTERM": faults.terminate}
        yield replace(target, faults=kinds)


async def read(url: str, topic: str) -> list[Stored]:
    stored: list[Stored] = []
    async with OtherClients(url) as clients, clients.consumer(topic) as consumer:
        count = sum((await consumer.end_offsets(list(consumer.assignment()))).values())
        while len(stored) < count:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                stored += (
                    Stored(r.timestamp / 1000, topic, intern(r.key.decode()), number_in(r.value))
                    for r in records
                )
    return stored
