"""Postgres beside Go's Watermill: one handler, 256 B payloads, every commit synced"""

from collections.abc import Iterator
from functools import partial

from benchmarks.go_contenders import watermill, watermill_queue
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, against_peers, only_fastest
from benchmarks.sql_backlog import race
from benchmarks.sql_contenders import headrace_queue
from tests.go.program import built
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = ["headrace", "psycopg", "go", "watermill", "watermill-sql", "postgres"]

_MESSAGES = 100_000
_LARGER = {f"Go's Watermill, {size:,} a batch": size for size in (1000, 10_000)}


def run(rounds: int) -> Iterator[Comparison]:
    go, queue = partial(watermill, built()), watermill_queue(built())
    entrants = {
        "headrace": (headrace, headrace_queue("headrace."), _MESSAGES),
        **{name: (partial(go, batch=size), queue, _MESSAGES) for name, size in _LARGER.items()},
    }
    with PostgresServer() as server:
        rates = race(rounds, entrants, partial(new_database, server.url))
    return against_peers("Postgres, consume and ack", "msg/s", only_fastest(_LARGER, rates), {})
