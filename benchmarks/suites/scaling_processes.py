"""in_processes on Redis: a handler that computes in pure Python for some milliseconds"""

from collections.abc import Iterator
from functools import partial

from benchmarks.redis_backlog import Entrant, race
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison

PACKAGES = ["redis", "hiredis", "redis-server"]

_MESSAGES = 240


def crunch(payload: bytes) -> None:
    digest = 0
    for byte in payload * 600:
        digest = (31 * digest + byte) % 1_000_003


async def crunching(url: str, *, workers: int) -> None:
    from headrace import in_processes

    await headrace(url, work=in_processes(crunch, workers=workers))


def run(rounds: int) -> Iterator[Comparison]:
    entrants = {
        "two workers": Entrant(partial(crunching, workers=2), _MESSAGES),
        "one worker": Entrant(partial(crunching, workers=1), _MESSAGES),
    }
    two, one = race(rounds, entrants).values()
    title = "CPU-bound handler, two workers"
    yield Comparison(title, "msg/s", two, "one worker", one, peer=False)
