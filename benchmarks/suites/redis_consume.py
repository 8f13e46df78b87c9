"""Redis Streams: one handler with default settings, 256 B payloads"""

from collections.abc import Iterator

from benchmarks.redis_backlog import race
from benchmarks.redis_contenders import faststream, faststream_batches, headrace, plain_loop
from benchmarks.rounds import Comparison, against_peers

PACKAGES = ["headrace", "faststream", "redis", "hiredis", "redis-server"]

_ENTRANTS = {
    "headrace": (headrace, 150_000),
    "FastStream": (faststream, 4_000),
    "FastStream, batch mode": (faststream_batches, 150_000),
    "plain loop": (plain_loop, 150_000),
}
_TARGETS = {"FastStream": 30, "plain loop": 0.8}


def run(rounds: int) -> Iterator[Comparison]:
    return against_peers("Redis, consume and ack", "msg/s", race(rounds, _ENTRANTS), _TARGETS)
