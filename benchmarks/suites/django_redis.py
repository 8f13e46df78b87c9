"""Django tasks on Redis: an empty task; headrace has 32 threads, and Celery acks late"""

from collections.abc import Iterator

from benchmarks.django_trial import Entrant, race
from benchmarks.rounds import Comparison, against_peers, only_fastest
from tests.support import RedisServer
from tests.support.postgres_server import PostgresServer

PACKAGES = ["django", "celery", "redis", "hiredis", "redis-server"]

_WORKER = "celery worker --without-mingle --without-gossip --without-heartbeat --loglevel=error"
_CELERY = {
    f"Celery, {pool} pool": Entrant("celery", 1500, f"{_WORKER} --pool={pool} -c{concurrency}")
    for pool, concurrency in [("solo", 1), ("prefork", 2), ("threads", 8)]
}
_ENTRANTS = {"headrace": Entrant("headrace", 12_000, "headrace -v0 --concurrency=32"), **_CELERY}


def run(rounds: int) -> Iterator[Comparison]:
    with PostgresServer() as postgres, RedisServer() as redis:
        rates = race(rounds, _ENTRANTS, postgres.url, redis.url, queries=False)
    yield from against_peers("Django, Redis", "tasks/s", only_fastest(_CELERY, rates))
