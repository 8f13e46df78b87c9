"""Scaling on Redis: ten times the backlog should take ten times as long, and no more memory"""

from collections.abc import Iterator
from functools import partial

from benchmarks.growth import growth
from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import cost

PACKAGES = ["redis", "hiredis", "redis-server"]


def run(rounds: int) -> Iterator[Comparison]:
    with redis_backlog(100_000) as small, redis_backlog(1_000_000) as large:
        trials = {
            "100,000 messages": partial(cost, partial(headrace, small.url), small),
            "1,000,000 messages": partial(cost, partial(headrace, large.url), large),
        }
        return growth(paired(rounds, trials))
