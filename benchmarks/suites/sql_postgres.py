"""Postgres: one handler with default settings, 256 B payloads, every commit synced"""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import sql_contenders as peers
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison
from benchmarks.sql_backlog import race
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = ["headrace", "pgqueuer", "procrastinate", "psycopg", "asyncpg", "postgres"]

_BATCH_SIZES = {f"pgqueuer, {size:,} a batch": size for size in (100, 1000, 5000)}
_ENTRANTS = {
    "headrace": (headrace, peers.headrace_queue("headrace."), 60_000),
    "keys": (headrace, peers.headrace_queue("headrace.", keys=1000), 40_000),
    **{
        name: (partial(peers.pgqueuer, batch_size=size), peers.PGQUEUER, 20_000)
        for name, size in _BATCH_SIZES.items()
    },
    "procrastinate": (partial(peers.procrastinate, concurrency=10), peers.PROCRASTINATE, 600),
}


def run(rounds: int) -> Iterator[Comparison]:
    with PostgresServer() as server:
        rates = race(rounds, _ENTRANTS, partial(new_database, server.url))
    best = max(_BATCH_SIZES, key=lambda name: median(rates[name]))
    for peer, target in ((best, 2), ("procrastinate", 20)):
        title = "Postgres, consume and ack"
        yield Comparison(title, "msg/s", rates["headrace"], peer, rates[peer], target)
    yield Comparison("Postgres, 1,000 keys in order", "msg/s", rates["keys"], best, rates[best])
