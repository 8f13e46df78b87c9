"""Memory: the peak of one worker, as its backlog grows tenfold"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import peak_memory

PACKAGES = ["headrace", "redis", "hiredis"]


def run(rounds: int) -> Iterator[Comparison]:
    with redis_backlog(1_000_000) as large, redis_backlog(100_000) as small:
        trials = {
            f"{backlog.size:,} messages": partial(
                peak_memory, partial(headrace, backlog.url), backlog
            )
            for backlog in (large, small)
        }
        (many, peaks), (few, baseline) = paired(rounds, trials).items()
    yield Comparison(f"{large.server}, {many}", "MiB", peaks, few, baseline, at_most=1.2)
