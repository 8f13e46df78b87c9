"""Redis Streams: 10,000 messages that fall due over ten seconds, and how late each is handled"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import delay_contenders, heap
from benchmarks.rounds import Comparison, paired
from tests.support import RedisServer

PACKAGES = ["headrace", "dramatiq", "redis", "hiredis", "redis-server"]

# arq pins an old redis-py, so it gets an environment of its own.
_WITH_ARQ = [Path(sys.executable).with_name("uv"), "run", "-q", "--no-project", "--isolated"]
_ARQ_NEEDS = ",".join(["arq", *heap.PACKAGES])
_PYTHONS = {
    "headrace": [sys.executable],
    "arq": [*_WITH_ARQ, "--python", sys.executable, "--with", _ARQ_NEEDS, "python"],
    "dramatiq": [sys.executable],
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
    results = paired(rounds, {name: partial(_trial, name) for name in _PYTHONS})
    if min(each.least for each in results["headrace"]) < 0:
        raise RuntimeError("a message was handled early")
    ours = [each.p99 for each in results.pop("headrace")]
    for peer, series in results.items():
        theirs = [each.p99 for each in series]
        yield Comparison(
            "Redis, delayed messages, p99 lateness", "ms", ours, peer, theirs, at_most=1
        )


def _trial(name: str) -> Lateness:
    with RedisServer() as server:
        command = [*_PYTHONS[name], "-m", delay_contenders.__name__, name, server.url]
        ended = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300)
    late = [1000 * seconds for seconds in json.loads(ended.stdout.splitlines()[-1])]
    percentiles = statistics.quantiles(late, n=100)
    return Lateness(min(late), percentiles[49], percentiles[98])
