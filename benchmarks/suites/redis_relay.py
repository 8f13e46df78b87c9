"""Redis Streams: one handler that republishes each payload, with default settings"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import race, redis_backlog
from benchmarks.redis_contenders import faststream, faststream_batches, headrace, plain_loop
from benchmarks.rounds import Comparison, against_peers

PACKAGES = ["headrace", "faststream", "redis", "hiredis", "redis-server"]

_ENTRANTS = {
    "headrace": (partial(headrace, relay=True), 70_000),
    "FastStream": (partial(faststream, relay=True), 2_500),
    "FastStream, batch mode": (partial(faststream_batches, relay=True), 30_000),
    "plain loop": (partial(plain_loop, relay=True), 35_000),
}
_TARGETS = {"FastStream": 25, "plain loop": 1.4}


def run(rounds: int) -> Iterator[Comparison]:
    rates = race(rounds, _ENTRANTS, partial(redis_backlog, relay=True))
    return against_peers("Redis, consume, publish and ack", "msg/s", rates, _TARGETS)
