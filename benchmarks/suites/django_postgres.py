"""Django tasks on Postgres: one ORM query each, persistent connections; headrace has 32 threads"""

from collections.abc import Iterator

from benchmarks.django_trial import Entrant, race
from benchmarks.rounds import Comparison, against_peers
from tests.support.postgres_server import PostgresServer

PACKAGES = ["django", "django-tasks-db", "procrastinate", "psycopg", "postgres"]

_DB_WORKER = "db_worker --no-reload --no-startup-delay --verbosity=0"
_PROCRASTINATE = "procrastinate worker --concurrency=8"

_ENTRANTS = {
    "headrace": Entrant("headrace", 3000, "headrace -v0 --concurrency=32"),
    # Its worker runs one task at a time, so the way to go faster is to run several.
    "django-tasks-db, 3 processes": Entrant("django-tasks-db", 700, _DB_WORKER, 3),
    "procrastinate": Entrant("procrastinate", 700, _PROCRASTINATE),
}


def run(rounds: int) -> Iterator[Comparison]:
    with PostgresServer() as server:
        rates = race(rounds, _ENTRANTS, server.url)
    yield from against_peers("Django, Postgres", "tasks/s", rates)
