"""A job's function takes the core's wrappers and steps, as a handler's does."""

import os

import pytest

from headrace import (
    ArgumentTypeError,
    Backoff,
    Message,
    Reject,
    RetryLater,
    in_batches,
    in_processes,
    step,
)
from headrace.jobs import Job, JobError, JobQueue
from headrace.middlewares import CorrelationId
from tests.jobs import functions
from tests.jobs.workers import reaches, workers
from tests.support.databases import stored
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

in_memory = pytest.mark.parametrize("bus", ["memory"], indirect=True)


@in_memory
@pytest.mark.slow
async def test_a_job_runs_in_another_process_and_ends_as_it_would_here(bus, jobs, topic):
    async with workers(bus, topic, in_processes(functions.shout, workers=1)):
        text, pid = await jobs.result(await jobs.submit("hi"))
        assert (text, pid == os.getpid()) == ("HI", False)
        for request, error in [("", "nothing to shout"), ("inf", "cannot be stored"), (5, "str")]:
            with pytest.raises(JobError, match=error) as caught:
                await jobs.result(await jobs.submit(request))
            assert caught.value.status.attempts == 1


@in_memory
@pytest.mark.slow
async def test_in_another_process_a_job_has_inputs_reports_and_is_cancelled(
    bus, jobs, topic, tmp_path
):
    async def stage():
        return (await jobs.status(last)).stage

    first = await jobs.submit("", job_id="first")
    last = await jobs.submit(str(file := tmp_path / "cancelled"), after=[first])
    async with workers(bus, topic, in_processes(functions.report, workers=1)):
        assert await until(stage) == "attempt 1, after ['first']"
        await jobs.cancel(last)
        await until(lambda: file.exists() and file.read_text() == "True")


@in_memory
@pytest.mark.slow
async def test_a_process_that_dies_spends_an_attempt(bus, jobs, topic):
    function = in_processes(functions.crash_once, workers=1)
    async with workers(bus, topic, function, backoff=Backoff(0, 0)):
        assert await jobs.result(await jobs.submit(None)) == 2


@in_memory
async def test_a_handler_that_asks_for_a_job_is_refused(router):
    with pytest.raises(ArgumentTypeError, match="Job"):
        router.add_handler("h", in_processes(functions.report), topic="t")


@in_memory
async def test_jobs_run_in_batches_and_each_gets_its_own_result(bus, jobs, topic):
    batches = []

    async def embed(texts: list[str]):
        batches.append(texts)
        return [text.upper() or Reject("empty") for text in texts]

    *ids, empty = await jobs.submit_many([*"abcde", ""])
    async with workers(bus, topic, in_batches(embed, size=6, wait=600)):
        assert [await jobs.result(job_id) for job_id in ids] == list("ABCDE")
        await reaches(jobs, empty, "failed")
    assert batches == [[*"abcde", ""]]


async def test_steps_last_over_attempts_and_retries_and_go_once_the_job_is_done(bus, jobs, topic):
    paid, ends = [], iter([OSError(), RetryLater(0), Reject(), Reject(), None, None])

    async def pay(name: str) -> str:
        paid.append(name)
        return name

    async def work(name: str, job: Job):
        result = await step("pay", pay, name)
        if error := next(ends):
            raise error
        return result

    async with workers(bus, topic, work, 2, backoff=Backoff(0, 0)):
        await reaches(jobs, first := await jobs.submit("a"), "failed")
        assert await jobs.steps(first) == {"pay": b'"a"'}
        await reaches(jobs, second := await jobs.retry(first), "failed")
        assert (await jobs.result(await jobs.retry(second)), paid) == ("a", ["a"])
    async with workers(bus, topic, work):
        await jobs.result(await jobs.retry(first))
    assert paid == ["a", "a"]


@in_memory
async def test_what_a_call_submits_carries_its_correlation_id(bus, jobs, router, topic):
    router.add_middleware(CorrelationId())
    jobs.worker(router)(lambda request: request)

    @router.handler("h", topic="t")
    async def submit(message):
        await JobQueue(topic, bus).submit(1)

    async with router:
        await bus.publish("t", Message(metadata={"correlation_id": "chain"}))
        [ending] = await until(lambda: stored(bus, f"{topic}.finished"))
    assert ending.metadata == {"correlation_id": "chain"}
