"""Today's code goes on with the jobs that the releases stored."""

import json
import shutil
from pathlib import Path

import pytest

from headrace import ArgumentError, Router
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from headrace.pubsub.redis import RedisPubSub
from tests.jobs.workers import reaches
from tests.released.jobs_scene import JOBS_OUTCOME, QUEUE, carry_on, restored
from tests.support import RedisServer, or_skip
from tests.support.databases import connect
from tests.support.waiting import drained, until

pytestmark = [pytest.mark.anyio, pytest.mark.broker]


@pytest.fixture
def url():
    with or_skip(), restored() as url:
        yield url


async def test_jobs_in_every_state_end_as_they_did_under_the_release(url):
    assert await carry_on(url) == json.loads(JOBS_OUTCOME.read_text())


async def test_a_new_job_does_not_overtake_the_releases_jobs_of_its_key(url):
    bus, calls = RedisPubSub(url, lease=1), []
    jobs, router = JobQueue(QUEUE, bus), Router("shop", bus)
    jobs.worker(router)(calls.append)
    await jobs.resume_intake()
    new = await jobs.submit("new", key="k", priority=9)
    async with router:
        await jobs.result(new)
        with pytest.raises(ArgumentError, match=r"reports\.failed"):
            await jobs.retry("failed")
    keyed = ["running", "key-1", "key-2", "new"]
    assert [name for name in calls if name in keyed] == keyed


@pytest.fixture(params=["redis", "sqlite", "postgres"])
def second_url(request):
    """What commit 2ba05db stored: see make_jobs_2.py."""
    data = Path(__file__).with_name("jobs_2")
    if request.param == "redis":
        shutil.copy(f"{data}.rdb", (server := RedisServer()).directory / "dump.rdb")
        with or_skip(), server:
            yield server.url
        return
    connection = connect(url := request.getfixturevalue(f"{request.param}_url"))
    run = getattr(connection, "executescript", connection.execute)
    run(Path(f"{data}.{request.param}.sql").read_text())
    connection.close()
    yield url


async def test_the_second_releases_jobs_go_on_from_where_they_were(second_url):
    bus, calls, shown = from_url(second_url, lease=1), [], {}
    jobs, router = JobQueue(QUEUE, bus), Router("shop", bus)
    jobs.worker(router)(lambda name: calls.append(name))
    jobs.on_change(router)(lambda name, status=None: shown.setdefault(name, True))
    found = {status.request: status for status in await jobs.list()}
    assert {name: status.state for name, status in found.items()} == {
        **dict.fromkeys(["waiting", "key-1", "key-2", "binary-key", "delayed"], "queued"),
        **{name: name for name in ("done", "failed", "running", "cancelled")},
        **({"foreign": "queued"} if "foreign" in found else {}),
    }
    assert (found["done"].result, found["running"].stage) == ({"by": "the release"}, "читаю")
    assert (found["waiting"].error, found["waiting"].owner) == ("OSError: the bank is down", "ann")
    assert (await jobs.stats()).paused == "repairs"
    await jobs.resume_intake()
    async with router:
        await drained(bus, QUEUE, f"{QUEUE}.workers")
        for name in ("key-2", "binary-key", "foreign", await jobs.retry("failed")):
            await reaches(jobs, name, "done")
        assert await jobs.cancel_all() == 2
        await until(lambda: len(shown) == 10)
    assert sorted(calls) == ["binary-key", "failed", "foreign", "key-1", "key-2", "running"]
    assert [name for name in calls if name[:3] in ("run", "key")] == ["running", "key-1", "key-2"]
