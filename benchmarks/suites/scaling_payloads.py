"""Scaling on Redis: the peak memory of a worker whose backlog is 1,000 payloads of 1 MB"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import cost

PACKAGES = ["redis", "hiredis", "redis-server"]

_LARGE = 1000  # a whole window, by count


def run(rounds: int) -> Iterator[Comparison]:
    # Small messages teach the window to ask for many at once, which is the harder case.
    for title, small in {"1 MB payloads": 0, "1 MB payloads after 10,000 of 256 B": 10_000}.items():
        with redis_backlog(small) as backlog:
            backlog.add(_LARGE, b"x" * 1_000_000)
            trial = partial(cost, partial(headrace, backlog.url), backlog)
            peaks = [each.peak for each in paired(rounds, {title: trial})[title]]
        yield Comparison(f"{title}, peak memory", "MiB", peaks)
