"""Scaling on Redis: 100,000 messages at concurrency=32, over ten times the keys"""

from collections.abc import Iterator
from functools import partial

from benchmarks.growth import growth
from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import cost

PACKAGES = ["redis", "hiredis", "redis-server"]

_MESSAGES = 100_000


def run(rounds: int) -> Iterator[Comparison]:
    with (
        redis_backlog(_MESSAGES, keys=10_000) as few,
        redis_backlog(_MESSAGES, keys=100_000) as many,
    ):
        trials = {
            name: partial(cost, partial(headrace, backlog.url, concurrency=32), backlog)
            for name, backlog in {"10,000 keys": few, "100,000 keys": many}.items()
        }
        return growth(paired(rounds, trials))
