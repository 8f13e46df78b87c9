"""Today's code goes on with the jobs that the first release stored."""

import json

import pytest

from headrace import ArgumentError, Router
from headrace.jobs import JobQueue
from headrace.pubsub.redis import RedisPubSub
from tests.released.jobs_scene import JOBS_OUTCOME, QUEUE, carry_on, restored
from tests.support import or_skip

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
