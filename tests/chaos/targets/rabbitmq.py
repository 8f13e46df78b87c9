"""One RabbitMQ behind a proxy. Delayed messages wait on a Redis, and are copied from there.

A queue forgets what is acked, so one more queue on each topic keeps a copy for the checker.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from sys import intern

import aio_pika
import anyio

from headrace import consume
from headrace.pubsub import from_url
from tests.chaos import faults
from tests.chaos.load import LEASE, delay_of
from tests.chaos.record import STAGES, TOPICS, Stored, number_in
from tests.chaos.target import Target
from tests.support import Proxy, RedisServer
from tests.support.rabbitmq_server import RabbitServer
from tests.support.waiting import wait_until

_STAMP_MESSAGES = "message_interceptors.incoming.set_header_timestamp.overwrite = true"
_REQUESTS = {"commit": b"\0\0\0\x0d\0\x3c\0\x50"}  # a frame's length, then basic.ack
_COUNTS_LAG = 1.5


@contextmanager
def rabbitmq() -> Iterator[Target]:
    with (
        RabbitServer(_STAMP_MESSAGES) as server,
        Proxy(server.port) as proxy,
        RedisServer() as delayer,
    ):
        anyio.run(_make_queues, server.url)
        yield Target(
            server.url.replace(f":{server.port}", f":{proxy.port}"),
            options={"lease": LEASE, "timeout": LEASE},
            replicas=3,
            faults={
                **faults.OF_A_WORKER,
                **faults.of_a_server(server),
                **faults.of_a_network(proxy, _REQUESTS),
            },
            read=lambda topic: anyio.run(_read, server.url, topic),
            delay_url=delayer.url,
            settle=partial(_wait_for_acks, server),
        )


async def _make_queues(url: str) -> None:
    async with await aio_pika.connect(url) as connection, from_url(url) as bus:
        channel = await connection.channel()
        for topic in TOPICS:
            quorum = {"x-queue-type": "quorum"}
            copy = await channel.declare_queue(f"copy of {topic}", durable=True, arguments=quorum)
            await copy.bind(await channel.declare_exchange(topic, "fanout", durable=True))
        for stage, (topic, _) in STAGES.items():
            async with consume(bus, topic, group=stage):
                await anyio.sleep(1)  # RabbitMQ cannot recover a queue made just before a crash.


def _wait_for_acks(server: RabbitServer, stage: str) -> None:
    """A backlog leaves out what other processes hold, but RabbitMQ's own tool does not."""
    time.sleep(_COUNTS_LAG)
    empty = f"{STAGES[stage][0]}:{stage}\t0"
    wait_until(lambda: empty in server.control("list_queues", "name", "messages").splitlines())


async def _read(url: str, topic: str) -> list[Stored]:
    stored = []
    async with await aio_pika.connect(url) as connection:
        channel = await connection.channel()
        await channel.set_qos(2000)
        copy = await channel.declare_queue(f"copy of {topic}", passive=True)
        async with copy.iterator(no_ack=True) as messages:
            for _ in range(copy.declaration_result.message_count):
                each = await anext(messages)
                key, number = each.headers["_headrace_key"], number_in(each.body)
                # Delayed messages have a publisher of their own, and two queues may merge two
                # publishers differently. So the copy can vouch for each one's order only.
                lane = intern(key if delay_of(number) is None else f"{key}, delayed")
                stored.append(Stored(each.headers["timestamp_in_ms"] / 1000, topic, lane, number))
    return stored
