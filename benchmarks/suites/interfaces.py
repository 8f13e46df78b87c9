"""Each interface against its plain counterpart, on each backend, with 100 B and with 100 KB"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from benchmarks.interface_timings import time_all
from benchmarks.redis_backlog import new_redis
from benchmarks.rounds import Comparison, session, sized, wanted
from benchmarks.sql_backlog import new_file
from benchmarks.trial import reported
from tests.support import KafkaBroker, PostgresServer

PACKAGES = ["redis", "redis-server", "psycopg", "postgres", "sqlite", "aiokafka"]

_SIZES = {"100 B": (100, 4000), "100 KB": (100_000, 400)}
_COUNTERPARTS = {
    "`publish`": "the client's write",
    "`publish_in`": "an `INSERT`",
    "`blocking`": "`publish`",
    "requests": "two publishes",
    "`consume`": "a handler",
    "`Depends`": "a handler",
    "`OpenTelemetry`": "a handler",
}


def run(rounds: int) -> Iterator[Comparison]:
    backends = {
        "Redis": new_redis,
        "Postgres": partial(_url_of, PostgresServer),
        "SQLite": new_file,
        "Kafka": partial(_url_of, KafkaBroker),
    }
    for backend in filter(wanted, backends):
        try:
            yield from _compare(backend, backends[backend], rounds)
        except Exception as error:
            session.leave_out(backend, error)


def _compare(
    backend: str, new: Callable[[], AbstractContextManager[str]], rounds: int
) -> Iterator[Comparison]:
    with new() as url:
        for label, (size, count) in _SIZES.items():
            rates = reported(partial(time_all, url, size, sized(count), rounds))
            for name, plain in _COUNTERPARTS.items():
                if name in rates:
                    column = f"{backend}, {label}"
                    yield Comparison(name, "/s", rates[name], plain, rates[plain], False, column)


@contextmanager
def _url_of(kind: type[PostgresServer | KafkaBroker]) -> Iterator[str]:
    with kind() as server:
        yield server.url
