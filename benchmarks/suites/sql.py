"""Postgres and SQLite: a handler that never awaits, 256 B payloads, every commit synced"""

from collections.abc import Iterator
from functools import partial

from benchmarks import sql_contenders as peers
from benchmarks.environments import BASELINE, baseline
from benchmarks.go_contenders import watermill, watermill_queue
from benchmarks.redis_contenders import headrace
from benchmarks.rounds import Comparison, against_peers, only_fastest, paired, wanted
from benchmarks.sql_backlog import NewDatabase, new_file, rate
from tests.go.program import built
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = [
    *("pgqueuer", "huey", "go", "watermill", "watermill-sql"),
    *("psycopg", "asyncpg", "postgres", "sqlite"),
]


def run(rounds: int) -> Iterator[Comparison]:
    if wanted(title := "Postgres, never awaits"):
        with PostgresServer() as server:
            new = partial(new_database, server.url)
            go = {f"Watermill, {n:,} a batch": partial(_go, new, n) for n in (1000, 10_000)}
            pgqueuer = partial(peers.pgqueuer, batch_size=1000)
            trials = {**go, "pgqueuer": partial(rate, new, pgqueuer, peers.PGQUEUER, 12_000)}
            rates = paired(rounds, _ours(new, "headrace.") | trials)
        yield from against_peers(title, "msg/s", only_fastest(go, rates))
    if wanted(title := "SQLite, never awaits"):
        trials = {"huey": partial(rate, new_file, peers.huey, peers.HUEY, 2000)}
        yield from against_peers(
            title, "msg/s", paired(rounds, _ours(new_file, "headrace_") | trials)
        )


def _ours(new: NewDatabase, prefix: str) -> dict[str, partial]:
    ours = partial(rate, new, headrace, peers.headrace_queue(prefix))
    return {"headrace": partial(ours, 70_000), BASELINE: partial(ours, 50_000, baseline)}


def _go(new: NewDatabase, batch: int) -> float:
    return rate(new, partial(watermill, built(), batch=batch), watermill_queue(built()), 70_000)
