"""One NATS server behind a proxy. Delayed messages wait on a Redis, and are copied from there."""

from collections.abc import Iterator
from contextlib import contextmanager
from sys import intern

import anyio
from nats import connect

from tests.chaos import faults
from tests.chaos.load import LEASE
from tests.chaos.record import Stored, number_in
from tests.chaos.target import Target
from tests.support import Proxy, RedisServer
from tests.support.nats_server import NatsServer

_REQUESTS = {"fetch": b"CONSUMER.MSG.NEXT", "commit": b"PUB $JS.ACK", "turn": b"HPUB _headrace"}


@contextmanager
def nats() -> Iterator[Target]:
    with NatsServer() as server, Proxy(server.port) as proxy, RedisServer() as delayer:
        yield Target(
            f"nats://127.0.0.1:{proxy.port}",
            options={"lease": LEASE, "timeout": LEASE},
            replicas=3,
            faults={
                **faults.OF_A_WORKER,
                **faults.of_a_server(server),
                **faults.of_a_network(proxy, _REQUESTS),
            },
            read=lambda topic: anyio.run(_read, server.url, topic),
            delay_url=delayer.url,
        )


async def _read(url: str, topic: str) -> list[Stored]:
    stored = []
    async with await connect(url) as client:
        jetstream = client.jetstream()
        stream = await jetstream.find_stream_name_by_subject(topic)
        count = (await jetstream.stream_info(stream)).state.messages
        reader = await jetstream.subscribe(topic, ordered_consumer=True)
        for _ in range(count):
            each = await reader.next_msg(timeout=30)
            at, key = each.metadata.timestamp.timestamp(), intern(each.headers["_headrace_key"])
            stored.append(Stored(at, topic, key, number_in(each.data)))
    return stored
