"""RabbitMQ: a handler that awaits once, on a quorum queue of persistent messages"""

from collections.abc import Iterator
from functools import partial

from benchmarks import broker_contenders as peers
from benchmarks.broker_backlog import RabbitBacklog, race
from benchmarks.rounds import Comparison, sized
from tests.support.rabbitmq_server import RabbitServer

PACKAGES = ["faststream", "repid", "aio-pika"]

_PEERS = {"plain loop": peers.aio_pika_loop, "FastStream": peers.faststream_on_rabbitmq}


def run(rounds: int) -> Iterator[Comparison]:
    backlog = partial(RabbitBacklog, size=5000 + sized(10_000))
    with RabbitServer() as server:
        yield from race("RabbitMQ", rounds, server.url, backlog, _PEERS, peers.repid_on_rabbitmq)
