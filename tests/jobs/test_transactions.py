"""`submit_in`, and the view of the jobs, on both SQL databases."""

import subprocess
import sys
from contextlib import closing

import anyio
import pytest

from headrace import ArgumentError, blocking
from headrace.jobs import IntakePaused, Job, UnknownJob
from headrace.pubsub import from_url
from tests.jobs.workers import reaches, workers
from tests.support.databases import connect

pytestmark = pytest.mark.anyio

DJANGO = """
import sys, django
from urllib.parse import urlsplit
from django.conf import settings
from headrace import blocking
from headrace.jobs import JobQueue
from headrace.pubsub import from_url

url = urlsplit(sys.argv[1])
database = {"ENGINE": f"django.db.backends.{url.scheme.replace('sqlite', 'sqlite3')}"}
database |= {"NAME": url.path[1:], "HOST": url.hostname, "PORT": url.port, "USER": url.username}
settings.configure(DATABASES={"default": database | {"PASSWORD": url.password}})
django.setup()
from django.db import connection, transaction

jobs = blocking(JobQueue(sys.argv[2], from_url(sys.argv[1])))
for name in ("rolled back", "committed"):
    with transaction.atomic():
        jobs.submit_in(connection, name, after=[jobs.submit_in(connection, "input")])
        transaction.set_rollback(name == "rolled back")
"""


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def bus(url):
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
def connection(url):
    with closing(connect(url)) as connection:
        yield connection


def view(connection, url, columns):
    name = "headrace_job_status" if url.startswith("sqlite") else "headrace.job_status"
    return connection.execute(f"SELECT {columns} FROM {name} ORDER BY id").fetchall()


async def test_a_job_exists_if_and_only_if_its_transaction_commits(bus, jobs, topic, connection):
    async def work(number: int, job: Job):
        return number + sum(status.result for status in job.inputs)

    ids = {}
    async with workers(bus, topic, work):
        for end in ("ROLLBACK", "COMMIT"):
            connection.execute("BEGIN")
            first = await jobs.submit_in(connection, 1, owner="ann")
            ids[end] = blocking(jobs).submit_in(connection, 2, after=[first], job_id=end)
            connection.execute(end)
        assert await jobs.result(ids["COMMIT"]) == 3
    with pytest.raises(UnknownJob):
        await jobs.status(ids["ROLLBACK"])


async def test_all_are_known_at_the_commit_and_in_order(jobs, connection):
    connection.execute("BEGIN")
    ids = [await jobs.submit_in(connection, number, key="k") for number in range(520)]
    connection.execute("COMMIT")
    later = await jobs.submit(520, key="k")
    assert [(await jobs.status(each)).position for each in (later, ids[-1])] == [520, 519]


async def test_what_submit_refuses_is_refused_and_leaves_the_transaction_whole(jobs, connection):
    await jobs.submit(1, job_id="known")
    with pytest.raises(ArgumentError, match="not in a transaction"):
        await jobs.submit_in(connection, 1)
    connection.execute("BEGIN")
    with pytest.raises(UnknownJob, match="itself"):
        await jobs.submit_in(connection, 1, job_id="itself", after=["known", "itself"])
    connection.execute("COMMIT")
    await jobs.pause_intake("repairs")
    connection.execute("BEGIN")
    with pytest.raises(IntakePaused, match="repairs"):
        await jobs.submit_in(connection, 1)
    await jobs.submit_in(connection, 2, job_id="known")
    connection.execute("COMMIT")
    assert [status.request for status in await jobs.list()] == [1]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_an_open_transaction_holds_up_no_other_job(bus, jobs, topic, connection):
    await jobs.stats()
    connection.execute("BEGIN")
    await jobs.submit_in(connection, 1)
    async with workers(bus, topic, lambda number: number):
        assert await jobs.result(await jobs.submit(2)) == 2


async def test_sqlalchemy_plain_and_async(jobs, url):
    from sqlalchemy import create_engine
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
    from sqlalchemy.orm import Session

    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with Session(engine) as session, session.begin():
        blocking(jobs).submit_in(session, "plain")
    engine.dispose()
    url = url.replace("postgresql:", "postgresql+asyncpg:").replace("sqlite:", "sqlite+aiosqlite:")
    async with AsyncSession(engine := create_async_engine(url)) as session, session.begin():
        await jobs.submit_in(session, "async", after=[(await jobs.submit_in(session, "input"))])
    await engine.dispose()
    assert [status.request for status in await jobs.list()] == ["async", "input", "plain"]


async def test_django(jobs, url, topic):
    await anyio.to_thread.run_sync(
        subprocess.check_call, [sys.executable, "-c", DJANGO, url, topic]
    )
    assert [status.request for status in await jobs.list()] == ["committed", "input"]


async def test_the_view_has_a_row_for_each_job(bus, jobs, topic, url, connection):
    await jobs.submit([1], job_id="a", owner="ан", key="k", priority=2)
    await jobs.submit([0], job_id="b", key="\0")
    await jobs.submit([1], job_id="c", delay=600)
    async with workers(bus, topic, lambda numbers: [1 / numbers[0]], max_attempts=1):
        await reaches(jobs, "a", "done")
        await reaches(jobs, "b", "failed")
    connection.execute("BEGIN")
    await jobs.submit_in(connection, 1, job_id="d", owner=7)
    connection.execute("COMMIT")
    assert view(connection, url, "queue, id, state, owner, priority, attempts, error") == [
        (topic, "a", "done", "ан", 2, 1, None),
        (topic, "b", "failed", None, 0, 1, "ZeroDivisionError: division by zero"),
        (topic, "c", "queued", None, 0, 0, None),
        (topic, "d", "queued", "7", 0, 0, None),
    ]
    times = view(connection, url, "submitted_at, started_at, ended_at, due_at, worker")
    assert [[bool(cell) for cell in row].count(True) for row in times] == [4, 4, 2, 1]
    assert times[0][0] <= times[0][1] <= times[0][2] <= times[3][0] < times[2][3]
