"""One message at a time: the median wait from the call that publishes it to the handler"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from benchmarks import latency_on_postgres as postgres
from benchmarks import latency_on_redis as redis
from benchmarks.redis_backlog import new_redis
from benchmarks.rounds import Comparison, against_peers, paired
from benchmarks.trial import reported
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = ["redis", "hiredis", "redis-server", "psycopg", "postgres"]


def run(rounds: int) -> Iterator[Comparison]:
    contenders = {"headrace": redis.headrace, "plain loop": redis.plain_loop}
    yield from against_peers("Redis, `publish`", "ms", _medians(rounds, contenders, new_redis))

    contenders = {
        "publish": postgres.headrace,
        "publish_in": partial(postgres.headrace, outbox=True),
        "bare": postgres.bare_listen,
    }
    with PostgresServer() as server:
        waits = _medians(rounds, contenders, partial(new_database, server.url))
    bare = waits.pop("bare")
    for name, ours in waits.items():
        yield Comparison(f"Postgres, `{name}`", "ms", ours, "bare `LISTEN`", bare)


def _medians(
    rounds: int, contenders: dict[str, Callable], new: Callable[[], AbstractContextManager[str]]
) -> dict[str, list[float]]:
    def trial(contender: Callable) -> float:
        with new() as url:
            return reported(partial(contender, url))

    return paired(rounds, {name: partial(trial, each) for name, each in contenders.items()})
