"""Attempts, running a job again, and finding jobs and results, on every store."""

import time
from dataclasses import dataclass
from itertools import pairwise

import pytest

from headrace import ArgumentError, Backoff, Reject
from headrace.jobs import IntakePaused, Job, UnknownJob
from tests.jobs.workers import all_ended, reaches, workers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@dataclass
class Report:
    words: int


async def test_backoff_spreads_the_attempts_whichever_worker_makes_them(bus, jobs, topic):
    times = []

    async def work(request, job: Job):
        times.append(time.monotonic())
        if job.attempt < 3:
            raise ConnectionError("the provider is down")

    async with workers(bus, topic, work, 2, backoff=Backoff(0.3, 10, jitter=0)):
        await jobs.result(job_id := await jobs.submit(None))
    first, second = (later - earlier for earlier, later in pairwise(times))
    assert (first > 0.29, second > 0.59) == (True, True)
    status = await jobs.status(job_id)
    assert (status.attempts, status.error) == (3, None)


async def test_a_job_that_backs_off_holds_its_key_but_no_worker_and_outlasts_a_restart(
    bus, jobs, topic
):
    calls = []

    async def work(name: str):
        calls.append(name)
        if name == "bad":
            raise ConnectionError("the provider is down")

    options = {"concurrency": 1, "backoff": Backoff(600, 600)}
    bad = await jobs.submit("bad", key="k")
    behind = await jobs.submit("behind", key="k")
    for _ in range(2):
        async with workers(bus, topic, work, **options):
            await reaches(jobs, await jobs.submit("other"), "done")
    status = await jobs.status(bad)
    assert (status.state, status.error) == ("queued", "ConnectionError: the provider is down")
    async with workers(bus, topic, work, **options):
        await jobs.cancel(bad)
        await reaches(jobs, behind, "done")
    assert calls == ["bad", "other", "other", "behind"]


async def test_a_job_that_backs_off_leaves_its_owners_slot_free(bus, jobs, topic):
    options = {"max_per_owner": 1, "backoff": Backoff(600, 600)}
    await jobs.submit(0, owner="a")
    async with workers(bus, topic, lambda number: 1 / number, **options):
        await reaches(jobs, await jobs.submit(1, owner="a"), "done")


async def test_retry_runs_a_failed_job_again_and_leaves_the_old_one(bus, jobs, topic):
    calls = []

    async def work(request: Report):
        calls.append(request)
        if len(calls) == 1:
            raise Reject("not yet")
        return request.words

    async with workers(bus, topic, work, 2):
        await reaches(jobs, old := await jobs.submit(Report(5), owner=7, priority=2), "failed")
        before = await jobs.status(old)
        new = await jobs.retry(old)
        assert await jobs.result(new) == 5
    status = await jobs.status(new)
    assert (status.owner, status.priority, status.attempts) == ("7", 2, 1)
    assert (await jobs.status(old), calls) == (before, [Report(5)] * 2)
    with pytest.raises(ArgumentError, match="is done"):
        await jobs.retry(new)


async def test_retry_takes_a_cancelled_or_expired_job_unless_intake_is_paused(bus, jobs, topic):
    cancelled, expired = await jobs.submit(1, delay=600), await jobs.submit(2, ttl=0.001)
    with pytest.raises(ArgumentError, match="is queued"):
        await jobs.retry(cancelled)
    with pytest.raises(UnknownJob):
        await jobs.retry("unknown")
    await jobs.cancel(cancelled)
    await reaches(jobs, expired, "expired")
    again = [await jobs.retry(cancelled), await jobs.retry(expired)]
    async with workers(bus, topic, lambda number: -number):
        assert [await jobs.result(job_id) for job_id in again] == [-1, -2]
    await jobs.pause_intake("repairs")
    with pytest.raises(IntakePaused):
        await jobs.retry(cancelled)


async def test_list_gives_the_newest_first_by_owner_and_state(bus, jobs, topic):
    async def listed(**options):
        return "".join(status.id for status in await jobs.list(**options))

    for job_id, number, owner in [("a", 1, "ann"), ("b", 0, "ann"), ("c", 0, 7), ("d", 1, None)]:
        await jobs.submit(number, job_id=job_id, owner=owner)
    async with workers(bus, topic, lambda number: 1 // number, max_attempts=1):
        await all_ended(jobs)
    await jobs.submit(1, job_id="e", owner="ann")
    await jobs.submit(1, job_id="f", owner=7, delay=600)
    assert [await listed(), await listed(limit=3)] == ["fedcba", "fed"]
    assert [await listed(owner=owner) for owner in ("ann", 7, "7", "x")] == ["eba", "fc", "fc", ""]
    assert [await listed(state=state) for state in ("queued", "failed")] == ["fe", "cb"]
    assert await jobs.list("ann", "done") == [await jobs.status("a")]


async def test_a_process_with_no_worker_names_the_results_type(bus, jobs, topic):
    async with workers(bus, topic, lambda words: Report(words)):
        job_id = await jobs.submit(3)
        assert await jobs.result(job_id, type=Report) == Report(3)
    assert await jobs.result(job_id) == {"words": 3}
    with pytest.raises(Reject):
        await jobs.result(job_id, type=int)


async def test_workers_that_come_and_go_run_each_job_once(bus, jobs, topic):
    calls = []

    async def work(number: int):
        calls.append(number)

    async with workers(bus, topic, work, 2, max_per_owner=3):
        for start in range(0, 60, 20):
            async with workers(bus, topic, work, max_per_owner=3):
                for n in range(start, start + 20):
                    await jobs.submit(n, owner=n % 4, priority=n % 3, delay=n % 5 / 100)
        await until(lambda: len(calls) >= 60)
        await all_ended(jobs)
    assert sorted(calls) == list(range(60))
