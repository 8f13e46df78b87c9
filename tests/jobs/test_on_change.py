"""`on_change`, on every store."""

from collections import defaultdict
from dataclasses import dataclass

import anyio
import pytest

from headrace import CloseTimeoutError, Reject, Router
from headrace.jobs import Job, JobQueue, JobStatus
from tests.jobs.workers import all_ended, reaches, workers
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

FINAL = {"done", "failed", "cancelled", "expired"}


@dataclass
class Request:
    chat: int


async def test_it_gets_the_request_with_the_position_each_stage_and_the_result(jobs, router):
    steps, seen = anyio.Semaphore(0), []

    @jobs.worker(router, concurrency=1)
    async def work(request: Request, job: Job) -> Request:
        await steps.acquire()
        if request.chat == 2:
            await job.progress("reading")
            await steps.acquire()
        return request

    @jobs.on_change(router, min_interval=0)
    async def show(request: Request, status: JobStatus) -> None:
        if request == Request(2):
            seen.append((status.state, status.position, status.stage, status.result))
            steps.release()

    for chat in range(3):
        await jobs.submit(Request(chat))
    async with router:
        await until(lambda: seen and seen[-1][0] == "done")
    assert seen[0][0] == "queued"
    assert seen[-1] == ("done", None, "reading", Request(2))
    assert ("running", None, None, None) in seen or ("running", None, "reading", None) in seen


async def test_a_queued_job_is_told_when_its_position_changes(jobs, router):
    positions = []

    @jobs.on_change(router, min_interval=0)
    def show(request: str, status: JobStatus) -> None:
        if request == "mine":
            positions.append(status.position)

    ahead = await jobs.submit("ahead")
    await jobs.submit("mine")
    async with router:
        await until(lambda: positions == [1])
        await jobs.cancel(ahead)
        await until(lambda: positions == [1, 0])


async def test_min_interval_merges_changes_but_never_holds_back_the_end(jobs, router):
    seen, shown = [], anyio.Event()

    @jobs.worker(router)
    async def work(request, job: Job):
        await shown.wait()
        for number in range(5):
            await job.progress(f"page {number}")

    @jobs.on_change(router, min_interval=3600)
    async def show(request, status: JobStatus) -> None:
        seen.append((status.state, status.stage))
        shown.set()

    async with router:
        await jobs.submit(None)
        await until(lambda: len(seen) == 2)
    assert seen[1] == ("done", "page 4")


async def test_every_kind_of_end_comes_even_if_it_came_while_nobody_listened(
    bus, jobs, router, topic
):
    seen = []

    @jobs.on_change(router)
    async def show(request: int, status: JobStatus) -> None:
        seen.append((request, status.state))

    await jobs.cancel(await jobs.submit(2))
    await reaches(jobs, await jobs.submit(3, ttl=0.001), "expired")
    async with workers(bus, topic, lambda number: 1 / number, max_attempts=1):
        await jobs.submit(0)
        await jobs.submit(1)
        await all_ended(jobs)
    async with router:
        await until(lambda: len(seen) == 4)
    assert sorted(seen) == [(0, "failed"), (1, "done"), (2, "cancelled"), (3, "expired")]


async def test_a_job_that_expires_with_no_worker_is_reported(jobs, router):
    seen = []

    @jobs.on_change(router)
    async def show(request, status: JobStatus) -> None:
        seen.append(status.state)

    async with router:
        await jobs.submit(None, delay=0.2, ttl=0.3)
        await until(lambda: "expired" in seen)


async def test_a_call_that_raises_is_repeated_unless_it_rejects(jobs, router):
    calls = []

    @jobs.on_change(router)
    async def show(request: str, status: JobStatus) -> None:
        calls.append(request)
        if request == "hopeless":
            raise Reject("the chat is gone")
        if calls.count(request) < 3:
            raise ConnectionError("try again")

    for request in ("hopeless", "flaky"):
        await jobs.cancel(await jobs.submit(request))
    async with router:
        await until(lambda: calls.count("flaky") == 3)
    assert calls.count("hopeless") == 1


async def test_a_call_that_a_shutdown_cuts_short_is_made_by_another_process(
    bus, jobs, router, topic
):
    seen = []

    @jobs.on_change(router)
    async def hang(request, status: JobStatus) -> None:
        seen.append("hung")
        await anyio.sleep_forever()

    async def show(request, status: JobStatus) -> None:
        seen.append(status.state)

    await jobs.cancel(await jobs.submit(None))
    JobQueue(topic, bus).on_change(other := Router("other", bus, close_pubsubs=False))(show)
    with pytest.raises(CloseTimeoutError):  # noqa: PT012
        async with router:
            await until(lambda: seen)
            await router.close(timeout=0)
    async with other:
        await until(lambda: seen == ["hung", "cancelled"])


async def test_over_several_processes_a_jobs_calls_never_overlap_and_the_end_is_last(
    bus, jobs, topic
):
    seen, showing, overlaps = defaultdict(list), set(), []

    async def work(number: int, job: Job):
        for stage in "123":
            await job.progress(stage)

    async def show(number: int, status: JobStatus) -> None:
        overlaps.extend(showing & {number})
        showing.add(number)
        await anyio.sleep(0.005)
        showing.discard(number)
        seen[number].append((status.state in FINAL, status.stage or ""))

    async with workers(bus, topic, work, 3, show=show):
        for number in range(30):
            await jobs.submit(number)
        await until(lambda: sum(calls[-1][0] for calls in seen.values()) == 30)
    assert overlaps == []
    for calls in seen.values():
        assert (calls == sorted(calls), calls.count((True, "3"))) == (True, 1)
