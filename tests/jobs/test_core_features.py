"""A job's function takes the core's wrappers and steps, as a handler's does."""

import os
from dataclasses import dataclass

import pytest

from headrace import (
    ArgumentTypeError,
    Backoff,
    Message,
    PublishError,
    Reject,
    RetryLater,
    by_type,
    event,
    in_batches,
    in_processes,
    step,
)
from headrace.jobs import Job, JobError, JobQueue, UnknownJob
from headrace.lowlevel import Steps
from headrace.middlewares import CorrelationId
from tests.jobs import functions
from tests.jobs.workers import all_announced, reaches, workers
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

    def resize(request: Resize, job: Job): ...

    with pytest.raises(ArgumentTypeError, match="Job"):
        router.add_handler("h", by_type(resize), topic="t")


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


async def test_steps_last_over_attempts_and_retries_and_a_done_job_shows_them(bus, jobs, topic):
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
        assert await jobs.result(third := await jobs.retry(second)) == "a"
    async with workers(bus, topic, work):
        await jobs.result(await jobs.retry(first))
    assert (paid, await jobs.steps(third)) == (["a"], {"pay": b'"a"'})


@in_memory
@pytest.mark.parametrize("end", [None, Reject(), RetryLater(600)])
async def test_steps_go_when_their_job_is_forgotten_but_not_those_of_its_retry(
    bus, jobs, topic, end
):
    async def work(request):
        await step("pay", lambda: 1)
        if end:
            raise end

    async def stage():
        status = await jobs.status(job_id)
        return status.due_at or status.ended_at

    job_id, again = await jobs.submit(None), None
    async with workers(bus, topic, work):
        await until(stage)
        await jobs.cancel(job_id)
        await all_announced(bus, jobs)
    if end:
        again = await jobs.retry(job_id)
    steps = Steps(bus, f"job\0{topic}\0{job_id}")
    await bus.advance(86400 - 60)
    assert await jobs.steps(job_id) == await steps.results() == {"pay": b"1"}
    await bus.advance(120)
    with pytest.raises(UnknownJob):
        await jobs.steps(job_id)
    assert await steps.results() == {}
    assert not again or await jobs.steps(again) == {"pay": b"1"}


@event("resize")
@dataclass
class Resize:
    width: int


@event("mail")
@dataclass
class Mail:
    to: str


@event("fax")
@dataclass
class Fax:
    to: str


@in_memory
async def test_by_type_gives_each_kind_of_job_its_function_job_and_result_type(jobs, router):
    async def resize(request: Resize, job: Job) -> list[Resize]:
        await job.progress("resizing")
        return [request] + [Resize(len(mail.to)) for mail in job.superseded]

    def mail(request: Mail) -> Fax | None:
        return Fax(request.to) if request.to else None

    jobs.worker(router)(by_type(resize, mail))
    await jobs.submit(Mail("ann"), key="k")
    replacing = await jobs.submit(Resize(9), key="k", supersede=True)
    async with router:
        assert await jobs.result(replacing) == [Resize(9), Resize(3)]
        assert await jobs.result(await jobs.submit(Resize(1))) == [Resize(1)]
        assert await jobs.result(await jobs.submit(Mail(""))) is None
        assert await jobs.result(job_id := await jobs.submit(Mail("bob"))) == Fax("bob")
        assert (await jobs.status(job_id)).request == Mail("bob")
        for request, error in [(Fax("eve"), "no function takes"), ({"to": "x"}, "no `name`")]:
            with pytest.raises(JobError, match=error):
                await jobs.result(await jobs.submit(request))


@in_memory
async def test_a_superseded_request_of_the_wrong_type_does_not_fail_the_new_job(jobs, router):
    @jobs.worker(router)
    async def merge(number: int, job: Job):
        return [*job.superseded, number]

    await jobs.submit("old", key="k")
    job_id = await jobs.submit(1, key="k", supersede=True)
    async with router:
        assert await jobs.result(job_id) == ["old", 1]


@in_memory
async def test_a_permanent_publish_error_fails_a_job_at_once(bus, jobs, topic):
    async def work(request):
        raise PublishError("too big", unsent=[], permanent=True)

    async with workers(bus, topic, work):
        with pytest.raises(JobError, match="too big") as caught:
            await jobs.result(await jobs.submit(None), 10)
    assert caught.value.status.attempts == 1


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
