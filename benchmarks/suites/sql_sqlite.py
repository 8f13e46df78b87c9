"""SQLite: one handler with default settings, 256 B payloads, every commit synced"""

from collections.abc import Iterator

from benchmarks import sql_contenders as peers
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison
from benchmarks.sql_backlog import new_file, race

PACKAGES = ["headrace", "huey", "sqlite"]

_ENTRANTS = {
    "headrace": (headrace, peers.headrace_queue("headrace_"), 60_000),
    "keys": (headrace, peers.headrace_queue("headrace_", keys=1000), 40_000),
    "huey": (peers.huey, peers.HUEY, 3000),
}


def run(rounds: int) -> Iterator[Comparison]:
    ours, with_keys, theirs = race(rounds, _ENTRANTS, new_file).values()
    yield Comparison("SQLite, consume and ack", "msg/s", ours, "huey", theirs, at_least=10)
    yield Comparison("SQLite, 1,000 keys in order", "msg/s", with_keys, "huey", theirs)
