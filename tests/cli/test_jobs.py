import pytest

from headrace import Reject, Router, step
from headrace.jobs import IntakePaused, JobQueue
from tests.jobs.workers import reaches

pytestmark = pytest.mark.anyio

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@pytest.fixture
def redis(request, url):
    return request.getfixturevalue("redis_url") if url.startswith("kafka://") else None


@pytest.fixture
async def queue(bus, topic, redis):
    async with JobQueue(topic, bus, redis=redis) as queue:
        yield queue


@pytest.fixture
def jobs(headrace, url, topic, redis):
    where = [url, topic, *(["--store", redis] if redis else [])]
    return lambda action, *more: headrace("jobs", action, *where, *more)


async def test_a_failed_job_is_found_and_run_again(bus, queue, jobs):
    router, answers = Router("test", bus, close_pubsubs=False), [Reject("no credit"), "written"]

    @queue.worker(router)
    async def work(request):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    await queue.submit(None, delay=600)
    async with router:
        await reaches(queue, failed := await queue.submit(None, owner="ann"), "failed")
        [row] = (await jobs("list", "--state", "failed", "--json").ended()).objects
        assert (row["id"], row["owner"], row["error"]) == (failed, "ann", "Reject: no credit")
        [retried] = (await jobs("retry", failed, failed, "--json").ended()).objects
        assert await queue.result(retried["new_id"]) == "written"


@on_sqlite
async def test_list_and_show_are_safe_on_a_terminal(queue, jobs):
    await queue.submit(None, job_id="first", owner="\x1b[2J[b]")
    await queue.submit(None, job_id="paid", owner=7, priority=1)
    await queue.pause_intake("repairs")
    head, *rows, summary = (await jobs("list").ended()).out.splitlines()
    assert [row.split()[:5] for row in (head, *rows)] == [
        ["Id", "State", "Position", "Owner", "Priority"],
        ["paid", "queued", "0", "7", "1"],
        ["first", "queued", "1", r"\x1b[2J[b]", "0"],
    ]
    assert summary == "2 listed. The queue has 2 queued and 0 running. Intake is paused: repairs"
    assert r"owner:        \x1b[2J[b]" in (await jobs("show", "first").ended()).out.splitlines()
    [row] = (await jobs("list", "--owner", "7", "--json").ended()).objects
    assert (await jobs("show", "paid", "--json").ended()).objects == [
        row | {"after": [], "steps": {}}
    ]


@on_sqlite
async def test_show_has_a_jobs_inputs_steps_and_traceback(bus, queue, jobs):
    async def price() -> int:
        return 7

    @queue.worker(router := Router("test", bus, close_pubsubs=False))
    async def work(request):
        if request and await step("price", price):
            raise Reject("no credit")

    async with router:
        await queue.submit(False, job_id="a")
        await reaches(queue, await queue.submit(True, job_id="b", after=["a"]), "failed")
    lines = set((await jobs("show", "b").ended()).out.splitlines())
    assert {
        "after:        a",
        "step:         price=7",
        "Traceback (most recent call last):",
    } < lines
    [shown] = (await jobs("show", "b", "--json").ended()).objects
    assert (shown["after"], shown["steps"]) == (["a"], {"price": 7})


@on_sqlite
async def test_cancel_says_whether_it_ended_the_job(queue, jobs):
    await queue.submit(None, job_id="a")
    assert (await jobs("cancel", "a", "a").ended()).out == "Cancelled a.\na had already ended.\n"
    assert (await queue.status("a")).state == "cancelled"


@on_sqlite
async def test_pause_refuses_new_jobs_until_resume(queue, jobs):
    await queue.submit(None)
    await jobs("pause", "--reason", "the provider is down").ended()
    with pytest.raises(IntakePaused, match="the provider is down"):
        await queue.submit(None)
    await jobs("resume").ended()
    assert (await queue.status(await queue.submit(None))).state == "queued"


@on_sqlite
async def test_a_mistake_is_told_in_one_line(queue, jobs):
    await queue.submit(None, job_id="a")
    assert "has no job 'b'" in await jobs("show", "b").refused(1)
    assert "only a failed" in await jobs("retry", "a").refused(2)


async def test_kafka_needs_the_store_that_keeps_the_state(headrace, kafka_url):
    assert "store=" in await headrace("jobs", "list", kafka_url, "q").refused(2)
