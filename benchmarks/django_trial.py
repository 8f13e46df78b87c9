"""Django tasks wait in a backlog, and a library's own worker command runs them.

Each library's backlog is made once, and copied for every trial. The time is from the worker's first
change to it until the last task has ended, as the server shows.
"""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

import psycopg
from redis import Redis

from benchmarks.contender import HELD
from benchmarks.environments import PEERS, current
from benchmarks.rounds import paired, sized
from benchmarks.trial import release, time_when
from tests.support.postgres_server import new_database

# For each library on Postgres: whether it has begun, and whether it has ended %(count)s tasks well.
_PROGRESS = {
    "headrace": (
        "SELECT NOT EXISTS (SELECT FROM headrace.job_inbox WHERE seq = 1)",
        "SELECT written = %(count)s FROM headrace.topics WHERE name = 'tasks.default.finished'",
    ),
    "django-tasks-db": (
        "SELECT EXISTS (SELECT FROM django_tasks_database_dbtaskresult WHERE status <> 'READY')",
        """SELECT count(*) = %(count)s FROM django_tasks_database_dbtaskresult
           WHERE status = 'SUCCESSFUL'""",
    ),
    "procrastinate": (
        "SELECT EXISTS (SELECT FROM procrastinate_jobs WHERE status <> 'todo')",
        "SELECT count(*) = %(count)s FROM procrastinate_jobs WHERE status = 'succeeded'",
    ),
}

Progress = tuple[Callable[[], object], Callable[[], object]]


class Entrant(NamedTuple):
    library: str
    count: int
    command: str
    processes: int = 1


def race(
    rounds: int, entrants: Mapping[str, Entrant], postgres: str, redis: str = "", queries=True
) -> dict[str, list[float]]:
    """Each entrant's tasks a second. They wait in Redis if that is given, or else in Postgres."""
    with ExitStack() as templates:

        @cache
        def filled(library: str, count: int) -> tuple[str, str]:
            database = templates.enter_context(new_database(postgres))
            broker = redis and _with_number(redis, 1 + filled.cache_info().currsize)
            with _running(library, database, broker, f"fill {count} {queries}") as filling:
                if filling.wait():
                    raise RuntimeError(f"{library} could not enqueue its tasks")
            return urlsplit(database).path[1:], broker

        def trial(library: str, count: int, command: str, processes: int) -> float:
            template, source = filled(library, count := sized(count))
            with ExitStack() as stack:
                database = stack.enter_context(new_database(postgres, f"TEMPLATE {template}"))
                if redis:
                    watching = _watching_redis(library, count, redis, source)
                else:
                    watching = _watching_postgres(library, count, database)
                begun, ended = stack.enter_context(watching)
                start = partial(_running, library, database, redis, command)
                release(fleet := [stack.enter_context(start()) for _ in range(processes)])
                began = time_when(begun, fleet[0])
                return count / (time_when(ended, fleet[0]) - began)

        return paired(rounds, {name: partial(trial, *each) for name, each in entrants.items()})


@contextmanager
def _running(library: str, database: str, broker: str, command: str) -> Iterator[subprocess.Popen]:
    python = PEERS.get(library, current)()
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, python.path)),
        "DJANGO_SETTINGS_MODULE": "benchmarks.django_project.settings",
        "LIBRARY": library,
        "DATABASE_URL": database,
        "BROKER_URL": broker,
        HELD: "1",
    }
    arguments = [python.program, "-m", "benchmarks.django_project", *command.split()]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(arguments, env=variables, stdout=quiet, process_group=0) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def _watching_postgres(library: str, count: int, url: str) -> Iterator[Progress]:
    with psycopg.connect(url, autocommit=True) as connection:

        def holds(query: str) -> bool:
            connection.execute("SELECT pg_sleep(0.015)")  # Counting often would slow the server.
            return connection.execute(query, {"count": count}).fetchone() == (True,)

        connection.execute("ANALYZE")
        begun, ended = _PROGRESS[library]
        yield partial(holds, begun), partial(holds, ended)
        if library == "headrace":
            failed = "SELECT FROM headrace.job_status WHERE state <> 'done'"
            assert connection.execute(failed).fetchone() is None, "a task has failed"


@contextmanager
def _watching_redis(library: str, count: int, url: str, source: str) -> Iterator[Progress]:
    with Redis.from_url(url) as client, Redis.from_url(source) as template:
        client.flushdb()
        copying = template.pipeline(transaction=False)
        for key in set(template.scan_iter(count=10_000)):
            copying.copy(key, key, destination_db="0")
        copying.execute()

        def unacked() -> int:
            return sum(client.pipeline().llen("celery").hlen("unacked").execute())

        if library == "celery":
            yield lambda: client.llen("celery") < count, lambda: not unacked()
        else:
            ended = partial(client.xlen, "tasks.default.finished")
            yield partial(client.exists, "tasks.default"), lambda: ended() == count
            assert not client.exists("tasks.default.failed"), "a task has failed"


def _with_number(url: str, number: int) -> str:
    return urlsplit(url)._replace(path=f"/{number}").geturl()
