"""Redis Streams: a handler that awaits once, so that each call gets a task of its own"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import race
from benchmarks.redis_contenders import await_once, faststream, headrace
from benchmarks.rounds import Comparison, against_peers

PACKAGES = ["headrace", "faststream", "redis", "hiredis", "redis-server"]

_ENTRANTS = {
    "headrace": (partial(headrace, work=await_once), 100_000),
    "FastStream": (partial(faststream, work=await_once), 4_000),
    "headrace, never awaiting": (headrace, 150_000),
}


def run(rounds: int) -> Iterator[Comparison]:
    return against_peers("Redis, a handler that awaits once", "msg/s", race(rounds, _ENTRANTS), {})
