"""What is particular to state in Redis: real processes, outages, scale and the stored keys."""

import subprocess
import sys

import anyio
import pytest
import redis

from headrace import Router
from headrace.jobs import JobError, JobQueue
from headrace.pubsub.redis import RedisPubSub
from tests.jobs.workers import all_announced
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

# It kills itself just before or just after one step of a job's life.
WORKER = """
import os, signal, sys, anyio, redis
from headrace import Router
from headrace.jobs import JobQueue
from headrace.pubsub.redis import RedisPubSub

url, name, moment, step = sys.argv[1:]
bus = RedisPubSub(url, lease=0.5)
router, jobs = Router("r", bus), JobQueue(name, bus)

async def effect():
    redis.from_url(url).incr(f"{name}:calls")

def fatal(original, applies=lambda *_: True):
    async def wrapper(*args):
        if not applies(*args):
            return await original(*args)
        if moment == "after":
            await original(*args)
        os.kill(os.getpid(), signal.SIGKILL)
    return wrapper

if step == "effect":
    effect = fatal(effect)
elif step == "publish":
    bus.publish = fatal(bus.publish)
else:
    jobs._store.run = fatal(jobs._store.run, lambda *steps: steps[0][0] == step)

@jobs.worker(router, max_attempts=2)
async def work(request):
    await effect()
    return "result"

anyio.run(router.run)
"""


@pytest.fixture
async def bus(redis_url):
    async with RedisPubSub(redis_url, lease=0.5) as bus:
        yield bus


async def die(url, name, moment, step):
    command = [sys.executable, "-c", WORKER, url, name, moment, step]
    assert (await anyio.to_thread.run_sync(subprocess.run, command)).returncode == -9


@pytest.mark.parametrize(
    ("deaths", "state", "calls"),
    [
        ([("before", "claim")], "done", 1),
        ([("after", "claim")], "done", 1),
        ([("after", "effect")], "done", 2),
        ([("after", "finish")], "done", 1),
        ([("after", "publish")], "done", 1),
        ([("after", "effect")] * 2, "failed", 2),
    ],
)
async def test_a_kill_at_any_step_ends_in_exactly_one_final_state(
    redis_url, bus, topic, deaths, state, calls
):
    client, jobs, router = redis.from_url(redis_url), JobQueue(topic, bus), Router("r", bus)
    job_id = await jobs.submit(None)
    for moment, step in deaths:
        await die(redis_url, topic, moment, step)
    jobs.worker(router, max_attempts=2)(lambda _: client.incr(f"{topic}:calls") and "result")
    async with router:
        await all_announced(bus, jobs)
        status, stats = await jobs.status(job_id), await jobs.stats()
    assert (status.state, int(client.get(f"{topic}:calls"))) == (state, calls)
    assert status.result == "result" if state == "done" else "worker died" in status.error
    assert (stats.queued, stats.running) == (0, 0)
    endings = {tuple(fields.items()) for _, fields in client.xrange(f"{topic}.finished")}
    assert len(endings) == 1
    assert client.xlen(f"{topic}.failed") == (state == "failed")


async def test_a_cancel_reaches_a_job_in_another_process(redis_url, bus, topic):
    script = WORKER.replace("await effect()", "await anyio.sleep_forever()")
    jobs = JobQueue(topic, bus)
    with subprocess.Popen(
        [sys.executable, "-c", script, redis_url, topic, "-", "effect"]
    ) as worker:
        try:
            async for status in jobs.watch(job_id := await jobs.submit(None)):
                if status.state == "running":
                    await jobs.cancel(job_id)
            await all_announced(bus, jobs)
        finally:
            worker.kill()
    with pytest.raises(JobError, match="cancelled"):
        await jobs.result(job_id)


async def test_the_streams_that_a_queue_keeps_for_itself_are_not_topics(own_redis):
    bus = RedisPubSub(own_redis.url)
    jobs, router = JobQueue("q", bus), Router("r", bus)
    jobs.worker(router)(lambda request: request)
    async with router:
        await jobs.result(await jobs.submit(1))
        assert list(redis.from_url(own_redis.url).scan_iter("headrace:*", _type="stream"))
        assert [name for name in await bus.topics() if name.startswith("headrace:")] == []


async def test_an_outage_costs_no_attempt_no_finished_work_and_no_watcher(own_redis):
    bus, calls = RedisPubSub(own_redis.url), []
    jobs, router = JobQueue("q", bus), Router("r", bus)

    @jobs.worker(router, max_attempts=1)
    async def work(request):
        calls.append(request)
        await watching.wait()
        own_redis.kill()
        tasks.start_soon(anyio.to_thread.run_sync, own_redis.start)
        return "finished while Redis was down"

    watching = anyio.Event()
    async with router, anyio.create_task_group() as tasks:
        async for status in jobs.watch(await jobs.submit(1)):  # noqa: B007
            watching.set()
    assert (status.result, calls) == ("finished while Redis was down", [1])


async def test_a_thousand_watchers_share_a_few_connections(own_redis):
    bus, client, results = RedisPubSub(own_redis.url), redis.from_url(own_redis.url), []
    jobs, router = JobQueue("q", bus), Router("r", bus)

    @jobs.worker(router, concurrency=50)
    async def work(number: int):
        return number

    async def submit_and_watch(number):
        async for status in jobs.watch(await jobs.submit(number)):
            watching.add(number)
            if status.state == "done":
                results.append(status.result)

    watching = set()
    async with anyio.create_task_group() as tasks:
        for number in range(1000):
            tasks.start_soon(submit_and_watch, number)
        await until(lambda: len(watching) == 1000)
        assert len(client.client_list()) <= 6
        async with router:
            await until(lambda: len(results) == 1000)
    assert sorted(results) == list(range(1000))


async def test_status_takes_the_same_few_commands_with_100_000_queued(own_redis):
    client = redis.from_url(own_redis.url)

    async def commands_for_status():
        job_id = await jobs.submit(None)
        client.config_resetstat()
        position = (await jobs.status(job_id)).position
        return position, {name: stat["calls"] for name, stat in client.info("commandstats").items()}

    async with RedisPubSub(own_redis.url) as bus:
        jobs = JobQueue("q", bus)
        await jobs.stats()  # It loads the script.
        _, few = await commands_for_status()
        client.zadd("headrace:jobs:v2:{q}:ready", {f"0{n} {n}": 0 for n in range(100_000)})
        position, many = await commands_for_status()
    assert (position, many) == (100_001, few)
    assert "cmdstat_zlexcount" in many


async def test_state_in_format_1_is_read_and_carried_on(redis_url, bus, topic):
    client, prefix = redis.from_url(redis_url), f"headrace:jobs:v1:{{{topic}}}:"
    common = {"number": 1, "submitted": 1700000000000, "deadline": "", "sent": 1, "attempts": 1}
    client.hset(f"{prefix}job:a", mapping=common | {"state": "done", "result": '{"n":1}'})
    crashed = {"state": "running", "uuid": "u", "run": "r", "started": 1700000000001, "stage": "s"}
    client.hset(f"{prefix}job:b", mapping=common | crashed)
    client.sadd(f"{prefix}running", "b")
    metadata = b"\x81\xa6job_id\xa1b"
    client.xadd(topic, {"_watermill_message_uuid": "u", "metadata": metadata, "payload": "7"})
    jobs, router = JobQueue(topic, bus), Router("r", bus)
    jobs.worker(router)(lambda request: request)
    async with router:
        assert (await jobs.result("a"), await jobs.result("b")) == ({"n": 1}, 7)
        assert (await jobs.status("b")).attempts == 2
