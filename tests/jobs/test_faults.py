"""What is refused, what goes on, and what is shown, when things go wrong."""

import asyncio
import os
import sys
import tracemalloc
from datetime import UTC, datetime, timedelta

import anyio
import pytest
import redis
from pydantic import BaseModel, SecretStr

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    Backoff,
    BrokerError,
    CloseTimeoutError,
    HeadraceError,
    Message,
    RetryLater,
    Router,
)
from headrace.jobs import Job, JobError, JobQueue, JobStatus, UnknownJob
from headrace.middlewares import PoisonQueue, Timeout
from headrace.pubsub import from_url
from tests.jobs.workers import all_ended, reaches, workers
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

in_memory = pytest.mark.parametrize("bus", ["memory"], indirect=True)


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize("bus", ["redis", "postgres"], indirect=True)
@pytest.mark.parametrize("fault", ["refuses", "hangs"])
@pytest.mark.parametrize("options", [{"key": "k"}, {"owner": "ann"}])
async def test_a_job_is_cancelled_before_its_lease_can_pass_on(bus, topic, fault, options):
    running, overlaps, bus.lease = [], [], 1.5
    jobs, router = JobQueue(topic, bus), Router("cut off", bus, close_pubsubs=False)

    async def work(name: str, job: Job):
        overlaps.extend(running)
        running.append(name)
        try:
            await anyio.sleep(600 if (name, job.attempt) == ("first", 1) else 0)
        finally:
            running.remove(name)

    async def cut_off(call):
        await (mended.wait() if fault == "hangs" else anyio.sleep(0))
        raise BrokerError("cut off")

    jobs.worker(router, max_per_owner=1)(work)
    last = [await jobs.submit(name, **options) for name in ("first", "second")][-1]
    async with router:
        await until(lambda: running)
        jobs._store._call, mended = cut_off, anyio.Event()
        async with workers(bus, topic, work, max_per_owner=1):
            await JobQueue(topic, bus).result(last)
        del jobs._store._call
        mended.set()
    assert overlaps == []


@in_memory
@pytest.mark.parametrize("outage", [3, 20])
async def test_by_default_a_providers_outage_fails_no_job(bus, jobs, router, outage):
    ends_at = bus.now() + outage

    @jobs.worker(router)
    async def work(number: int):
        if bus.now() < ends_at:
            raise ConnectionError("the provider is down")

    async def all_done():
        unfinished = [status for status in await jobs.list() if not status.ended_at]
        if unfinished and all(status.due_at for status in unfinished):
            await bus.advance(60)  # It stops at each attempt that is due.
        return (counts := await jobs.counts())["done"] + counts["failed"] == 3

    async with router:
        await jobs.submit_many(range(3))
        await until(all_done)
    assert (await jobs.counts())["failed"] == 0


@pytest.mark.parametrize(
    "refused",
    ["x" * 17 * 2**20, float("inf"), Login(password="secret")],
    ids=lambda r: type(r).__name__,
)
async def test_a_refused_request_leaves_no_job(jobs, refused):
    with pytest.raises(HeadraceError):
        await jobs.submit(refused, job_id="a", delay=3600)
    with pytest.raises(HeadraceError):
        await jobs.submit_many([*range(600), refused])
    assert await jobs.list() == []
    assert (await jobs.status(await jobs.submit(1, job_id="a"))).position == 0


@in_memory
@pytest.mark.parametrize(
    "result", [float("nan"), Login(password="secret"), "x" * 17 * 2**20], ids="abc"
)
async def test_a_result_that_would_not_arrive_fails_the_job_at_once(bus, jobs, topic, result):
    async with workers(bus, topic, lambda _: result):
        with pytest.raises(JobError, match="result cannot be stored") as caught:
            await jobs.result(await jobs.submit(1))
    assert caught.value.status.attempts == 1


@pytest.mark.parametrize("bus", ["sqlite", "postgres"], indirect=True)
async def test_a_worker_reads_no_request_that_it_does_not_take(bus, jobs, topic):
    await jobs.submit_many(["x" * 2**18] * 120, owner="ann")
    tracemalloc.start()
    try:
        async with workers(bus, topic, lambda text: None, max_per_owner=1):
            await until(lambda: jobs.list(state="done"))
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("bus", ["sqlite"], indirect=True)
async def test_forgetting_jobs_takes_few_statements(bus, router, topic):
    statements, run, jobs = [], bus.run_transaction, JobQueue(topic, bus, keep_for=2)
    jobs.worker(router, concurrency=100)(lambda number: number)

    def counting(step, **options):
        def counted(sql):
            def call(*args, **values):
                statements.append(args[0])
                return sql(*args, **values)

            call.defer, call.insert = sql.defer, sql.insert
            call.delete, call.snapshot = sql.delete, sql.snapshot
            return step(call)

        return run(counted, **options)

    ids = await jobs.submit_many(range(300))
    async with router:
        await all_ended(jobs)
    await anyio.sleep(2.1)
    bus.run_transaction = counting
    with pytest.raises(UnknownJob):
        await jobs.status(ids[-1])
    assert (len(statements) < 10, await jobs.list()) == (True, [])


async def test_a_job_that_polls_keeps_its_stage_shows_when_it_is_due_and_is_not_waiting(
    bus, jobs, router, topic
):
    @jobs.worker(router)
    async def poll(request, job: Job):
        await job.progress("waiting")
        raise RetryLater(timedelta(minutes=10))

    async def is_put_off():
        return (status := await jobs.status(job_id)).due_at and status

    job_id, behind = await jobs.submit_many([1, 2], key="k")
    async with router:
        status = await until(is_put_off)
        assert (await jobs.status(behind)).started_at is None
        await jobs.cancel(behind)
        backlog = await router.handlers[topic].backlog()
    assert (status.state, status.stage, status.position) == ("queued", "waiting", None)
    assert (status.due_at - status.started_at).total_seconds() == pytest.approx(600, abs=30)
    assert (backlog.waiting, backlog.oldest_age) == (0, None)


async def test_a_retry_later_that_counts_spends_attempts(bus, jobs, topic):
    async def work(request):
        raise RetryLater(0.01, counts=True)

    async with workers(bus, topic, work, max_attempts=3, backoff=Backoff(600, 600)):
        with pytest.raises(JobError, match="RetryLater") as caught:
            await jobs.result(await jobs.submit(1))
    assert caught.value.status.attempts == 3


@in_memory
async def test_the_memory_clock_runs_delays_and_ends_ttls_and_no_lease(bus, jobs, topic):
    calls = []

    async def work(name: str):
        calls.append((name, round((bus.now() - began) / 3600)))
        if name == "polls" and len(calls) < 3:
            raise RetryLater(timedelta(hours=2))

    async with workers(bus, topic, work, 2):
        began = bus.now()
        await jobs.submit("delayed", delay=timedelta(hours=1))
        await jobs.submit("polls")
        blocked = await jobs.submit(
            "x", ttl=timedelta(hours=1), after=[await jobs.submit("y", delay=10**6)]
        )
        await bus.advance(timedelta(hours=3))
        await bus.join()
        assert calls == [("polls", 0), ("delayed", 1), ("polls", 2)]
        assert (await jobs.status(blocked)).state == "expired"


@in_memory
async def test_advance_runs_the_attempts_and_join_waits_for_no_key_that_is_not_due(
    bus, jobs, topic, monkeypatch
):
    async def work(name: str):
        raise RetryLater(10**6) if name == "polls" else OSError()

    monkeypatch.setattr("headrace.pubsub._memory_activity._PATIENCE", 600)
    async with workers(bus, topic, work, backoff=Backoff(60, 60)):
        await jobs.submit_many(["polls", "behind"], key="k")
        await bus.join()
        fails = await jobs.submit("fails")
        await bus.advance(600)
        await bus.join()
        assert ((status := await jobs.status(fails)).state, status.attempts) == ("failed", 5)


@in_memory
async def test_join_waits_for_a_retry_and_for_on_change(bus, jobs, topic):
    shown = []

    async def work(request, job: Job):
        if job.attempt == 1:
            raise RetryLater(1.05, counts=True)

    async def show(request, status: JobStatus):
        await anyio.sleep(0.05)
        shown.append(status.state)

    async with workers(bus, topic, work, show=show):
        await jobs.submit(None)
        await bus.join()
        assert shown[-1] == "done"


@in_memory
@pytest.mark.parametrize("fault", ["raises", "times out"])
async def test_the_log_says_how_many_attempts_are_left(bus, jobs, topic, logs, fault):
    async def work(request):
        await anyio.sleep(600 if fault == "times out" else 0)
        raise OSError

    options = {"max_attempts": 3, "backoff": Backoff(0, 0), "middlewares": [Timeout(0.2)]}
    async with workers(bus, topic, work, **options):
        await reaches(jobs, await jobs.submit(1, job_id="a"), "failed")
    hints = [line["hint"] for line in lines(logs, "message failed")]
    assert hints == ["job a has 2 attempts left", "job a has 1 attempt left"]
    assert len(lines(logs, "job failed")) == 1


async def test_a_status_has_its_request_times_worker_and_a_bounded_traceback(bus, jobs, topic):
    async def work(request):
        raise OSError(f"postgresql://ann:{request['password']}@db " + "x" * 50_000)

    async with workers(bus, topic, work, max_attempts=1):
        await reaches(jobs, job_id := await jobs.submit({"password": "hunter2"}, key="k"), "failed")
    status = await jobs.status(job_id)
    assert (status.request, status.key, status.due_at) == ({"password": "hunter2"}, "k", None)
    assert (
        status.submitted_at
        <= status.started_at
        <= status.ended_at
        <= datetime.now(UTC) + timedelta(seconds=1)
    )
    assert status.worker.endswith(f":{os.getpid()}")
    assert ("in work" in status.traceback, "hunter2" in status.traceback) == (True, False)
    assert (len(status.traceback) < 8100, len(status.error)) == (True, 2000)


@in_memory
async def test_in_clean_up_a_shutdown_is_not_cancelled(jobs, router):
    seen = []

    @jobs.worker(router)
    async def work(request, job: Job):
        try:
            seen.append("started")
            await anyio.sleep_forever()
        finally:
            seen.append(job.cancelled)

    await jobs.submit(None)
    with pytest.raises(CloseTimeoutError):  # noqa: PT012
        async with router:
            await until(lambda: seen)
            await router.close(timeout=0)
    assert seen == ["started", False]


async def test_bytes_that_are_not_utf_8_pass_through_a_job(bus, jobs, topic):
    seen = []

    async def work(request: int, message: Message):
        seen.append((message.key, message.metadata["h"]))

    async with workers(bus, topic, work):
        await bus.publish(topic, Message("1", key="\udcff", metadata={"h": "\udc80"}))
        await bus.publish(topic, Message(b"\xff", uuid="binary"))
        await until(lambda: jobs.list(state="failed"))
        await until(lambda: seen)
    assert (seen, (await jobs.status("binary")).request) == ([("\udcff", "\udc80")], b"\xff")


@pytest.mark.parametrize("bus", ["redis", "sqlite"], indirect=True)
async def test_a_poisoned_change_is_stuck_until_it_is_requeued(bus, jobs, router, topic, request):
    url, shown, changes = (
        request.getfixturevalue(f"{request.node.callspec.params['bus']}_url"),
        [],
        f"{topic}.changes",
    )
    router.add_middleware(PoisonQueue(poison := f"{topic}.poison", max_attempts=2))
    is_down = True

    @jobs.on_change(router)
    async def show(request: int, status: JobStatus):
        if is_down:
            raise ConnectionError("the chat is down")
        shown.append((request, status.state))

    async def stuck():
        return [(each.key, each.error) for each in await bus.stuck(changes, changes)]

    async def is_stuck():
        return await stuck() == [(job_id, "ConnectionError: the chat is down")]

    async def is_cleared():
        return not await stuck()

    await jobs.cancel(job_id := await jobs.submit(7))
    async with router:
        await until(lambda: bus.written(poison))
        await until(is_stuck)
        is_down = False
        await anyio.run_process(
            [sys.executable, "-m", "headrace.cli", "poison", "requeue", url, poison, "--all"]
        )
        await until(lambda: shown == [(7, "cancelled")])
        await until(is_cleared)


async def test_a_full_redis_refuses_new_jobs_and_goes_on_with_the_rest(own_redis):
    client, bus = redis.from_url(own_redis.url), from_url(own_redis.url)
    jobs, router = JobQueue("q", bus), Router("r", bus)
    jobs.worker(router)(lambda text: len(text))
    ids = await jobs.submit_many(["x" * 1000] * 200)
    client.config_set("maxmemory", 1)
    with pytest.raises(BrokerError, match="OOM"):
        await jobs.submit("one more")
    assert await jobs.cancel(ids.pop())
    await jobs.pause_intake("full")
    async with router:
        assert await jobs.result(ids[-1]) == 1000
        client.config_set("maxmemory", 0)

        async def all_published():
            return await bus.written("q.finished") >= 200

        await until(all_published)


@pytest.mark.parametrize("store", ["redis", "sqlite"])
async def test_the_store_may_be_apart_from_the_bus(request, store, topic):
    bus, url = from_url("memory://"), request.getfixturevalue(f"{store}_url")
    async with JobQueue(topic, bus, url, keep_for=timedelta(hours=1)) as jobs:
        jobs.worker(router := Router("r", bus))(lambda number: -number)
        async with router:
            assert await jobs.result(await jobs.submit(1)) == -1
    assert [ending.json()["state"] for ending in bus.messages(f"{topic}.finished")] == ["done"]
    if store == "redis":
        with pytest.raises(ArgumentError, match="store="):
            await jobs.submit_in(None, 1)


async def _cancelled_future():
    (future := asyncio.Future()).cancel()
    await future


@pytest.mark.parametrize("bus", ["memory"], indirect=True)
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda request: sys.exit(3), "SystemExit"),
        (lambda request: next(iter(())), "StopIteration"),
        (lambda request: _cancelled_future(), "interrupted"),
    ],
)
async def test_whatever_a_function_raises_spends_an_attempt(bus, jobs, topic, function, error):
    async def work(request):
        await function(request)

    async with workers(bus, topic, work, max_attempts=2, backoff=Backoff(0, 0)):
        with pytest.raises(JobError, match=error) as caught:
            await jobs.result(await jobs.submit(None, after=None), 10)
    assert caught.value.status.attempts == 2


@pytest.mark.parametrize("bus", ["memory"], indirect=True)
async def test_many_jobs_cannot_share_an_id(jobs):
    with pytest.raises(ArgumentTypeError, match="job_id= is not an option"):
        await jobs.submit_many([1, 2], job_id="same")
