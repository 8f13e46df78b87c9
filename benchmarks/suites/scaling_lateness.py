"""Redis Streams: 10,000 messages that fall due over ten seconds, and how late each is handled"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks import delay_contenders
from benchmarks.environments import PEERS, Environment, current
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import reported
from tests.support import RedisServer

PACKAGES = ["arq", "dramatiq", "redis", "hiredis", "redis-server"]

_CONTENDERS = {
    "headrace": (delay_contenders.headrace, current),
    "arq": (delay_contenders.arq, PEERS["arq"]),
    "dramatiq": (delay_contenders.dramatiq, current),
}


@dataclass(frozen=True)
class Lateness:
    """In milliseconds."""

    least: float
    median: float
    p99: float

    def __str__(self) -> str:
        return f"least {self.least:.1f} ms, median {self.median:.1f} ms, p99 {self.p99:.1f} ms"


def run(rounds: int) -> Iterator[Comparison]:
    results = paired(rounds, {name: partial(_trial, *c) for name, c in _CONTENDERS.items()})
    if min(each.least for each in results["headrace"]) < 0:
        raise RuntimeError("a message was handled early")
    ours = [each.p99 for each in results.pop("headrace")]
    for peer, series in results.items():
        theirs = [each.p99 for each in series]
        yield Comparison("Redis, delayed messages, p99 lateness", "ms", ours, peer, theirs)


def _trial(contender: Callable, where: Environment) -> Lateness:
    with RedisServer() as server:
        late = [1000 * seconds for seconds in reported(partial(contender, server.url), where)]
    percentiles = statistics.quantiles(late, n=100)
    return Lateness(min(late), percentiles[49], percentiles[98])
