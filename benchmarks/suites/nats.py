"""NATS JetStream: a handler that awaits once, on a stream on disk, with explicit acks"""

from collections.abc import Iterator
from functools import partial

from benchmarks import broker_contenders as peers
from benchmarks.broker_backlog import NatsBacklog, race
from benchmarks.rounds import Comparison, sized
from tests.support.nats_server import NatsServer

PACKAGES = ["faststream", "repid", "nats-py"]

_PEERS = {"plain loop": peers.nats_py_loop, "FastStream": peers.faststream_on_nats}


def run(rounds: int) -> Iterator[Comparison]:
    backlog = partial(NatsBacklog, size=sized(30_000))
    with NatsServer() as server:
        yield from race("NATS", rounds, server.url, backlog, _PEERS, peers.repid_on_nats)
