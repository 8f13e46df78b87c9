"""A process dies with jobs in hand, on every store that outlives it."""

import sys

import anyio
import pytest

from headrace.jobs import Job, JobQueue, JobStatus
from headrace.pubsub import from_url
from tests.jobs.workers import workers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

DYING = """
import os, signal, sys, anyio
from headrace import Router
from headrace.jobs import JobQueue, JobStatus
from headrace.pubsub import from_url

bus = from_url(sys.argv[1], lease=1)
router, jobs = Router("r", bus), JobQueue(sys.argv[2], bus)
showing = anyio.Event()

@jobs.worker(router, max_per_owner=1)
async def work(request):
    await showing.wait()
    os.kill(os.getpid(), signal.SIGKILL)

@jobs.on_change(router)
async def show(request, status: JobStatus):
    if status.state == "cancelled":
        showing.set()
        await anyio.sleep_forever()

anyio.run(router.run)
"""


@pytest.mark.parametrize("store", ["redis", "sqlite", "postgres"])
async def test_others_take_over_its_job_its_key_its_owners_slot_and_its_changes(
    request, store, topic
):
    url, calls, states = request.getfixturevalue(f"{store}_url"), [], {}

    async def work(name: str, job: Job):
        calls.append((name, job.attempt))

    async def show(name: str, status: JobStatus):
        states[name] = status.state

    async with from_url(url) as bus:
        jobs = JobQueue(topic, bus)
        await jobs.submit("first", owner="ann", key="k")
        await jobs.submit("same key", owner="ann", key="k")
        await jobs.submit("same owner", owner="ann")
        await jobs.cancel(await jobs.submit("unwanted"))
        died = await anyio.run_process([sys.executable, "-c", DYING, url, topic], check=False)
        assert died.returncode == -9, died.stderr
        expected = dict.fromkeys(["first", "same key", "same owner"], "done")
        async with workers(bus, topic, work, 2, show=show, max_per_owner=1):
            await until(lambda: states == expected | {"unwanted": "cancelled"}, 60)
    assert (calls[0], sorted(calls[1:])) == (("first", 2), [("same key", 1), ("same owner", 1)])
