"""Jobs in a usual fleet: 10 workers of 4 slots, 20 ms a job, 1 ms more for each round trip"""

from collections.abc import Iterator
from functools import partial

from benchmarks import job_contenders as queues
from benchmarks.environments import BASELINE, baseline
from benchmarks.job_trial import Entrant, race
from benchmarks.redis_backlog import new_redis
from benchmarks.rounds import Comparison, against_peers, wanted
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = ["procrastinate", "pgqueuer", "psycopg", "asyncpg", "postgres", "redis", "redis-server"]

_ON_REDIS = {
    "headrace": Entrant(queues.Headrace, 2_500),
    BASELINE: Entrant(queues.HeadraceWithoutBulk, 2_500, baseline),
}
_ON_POSTGRES = {
    "headrace": Entrant(queues.Headrace, 1_500),
    "procrastinate": Entrant(queues.Procrastinate, 1_000),
    "pgqueuer": Entrant(queues.Pgqueuer, 1_500),
}


def run(rounds: int) -> Iterator[Comparison]:
    fleet = partial(race, rounds, job=queues.add_one_in_20_ms, slots=4, workers=10, distant=True)
    if wanted(title := "Redis, a fleet"):
        yield from against_peers(title, "jobs/s", fleet(_ON_REDIS, new_redis)[1])
    if wanted(title := "Postgres, a fleet"):
        with PostgresServer() as server:
            _, done = fleet(_ON_POSTGRES, partial(new_database, server.url))
        yield from against_peers(title, "jobs/s", done)
