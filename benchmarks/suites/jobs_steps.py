"""Jobs of three steps on Postgres, 32 at a time: each step's result is synced before the next"""

from collections.abc import Iterator
from functools import partial

from benchmarks.environments import PEERS
from benchmarks.job_contenders import Dbos, DbosInThreads, Headrace, add_one_in_three_steps
from benchmarks.job_trial import Entrant, race
from benchmarks.rounds import Comparison, against_peers, only_fastest
from tests.support.postgres_server import PostgresServer, new_database

PACKAGES = ["dbos", "psycopg", "postgres"]

_DBOS = {
    "DBOS, async": Entrant(Dbos, 300, PEERS["dbos"]),
    "DBOS, threads": Entrant(DbosInThreads, 300, PEERS["dbos"]),
}


def run(rounds: int) -> Iterator[Comparison]:
    entrants = {"headrace": Entrant(Headrace, 1_500), **_DBOS}
    with PostgresServer() as server:
        database = partial(new_database, server.url)
        _, done = race(rounds, entrants, database, add_one_in_three_steps, slots=32)
    return against_peers("Postgres, three steps", "jobs/s", only_fastest(_DBOS, done))
