"""A queue on Redis that the first release still uses. The tests write its keys as it does."""

import json

import anyio
import pytest
import redis

from headrace import Message, Router, consume
from headrace.jobs import IntakePaused, JobQueue
from tests.jobs.workers import all_ended, reaches, workers
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("bus", ["redis"], indirect=True)]


class OldProcess:
    def __init__(self, url, queue):
        self.client = redis.from_url(url, decode_responses=True)
        self.prefix = f"headrace:jobs:v1:{{{queue}}}:"
        self.client.hset(f"{self.prefix}meta", "number", 1)

    def add(self, job_id, state, **fields):
        common = {"number": 1, "submitted": 1700000000000, "deadline": "", "sent": 1, "attempts": 0}
        self.client.hset(f"{self.prefix}job:{job_id}", mapping=common | {"state": state} | fields)
        if state == "running":
            self.client.sadd(f"{self.prefix}running", job_id)
        else:
            self.client.zadd(f"{self.prefix}queued", {job_id: 1})

    def start(self, job_id):
        self.add(job_id, "running", attempts=1, uuid="u", run="r", started=1700000000001)

    def end(self, job_id, state, **fields):
        if self.read(job_id):
            self.client.hset(f"{self.prefix}job:{job_id}", mapping={"state": state} | fields)
            self.client.srem(f"{self.prefix}running", job_id)

    def read(self, job_id):
        return self.client.hgetall(f"{self.prefix}job:{job_id}")

    def was_told(self, channel, job_id):
        events = self.client.xrange(self.prefix + channel)
        return any(job_id in json.loads(fields["ids"]) for _, fields in events)


@pytest.fixture
def old(redis_url, topic):
    process = OldProcess(redis_url, topic)
    with process.client:
        yield process


async def test_jobs_that_an_old_worker_runs_end_here_too(jobs, old):
    old.start("earlier")
    await jobs.submit(None, job_id="later")
    old.start("later")
    assert (await jobs.stats()).running == 2
    old.end("earlier", "failed", error="no credit")
    old.end("later", "done", result="7")
    await all_ended(jobs)
    assert (await jobs.status("earlier")).error == "no credit"
    assert await jobs.result("later") == 7


async def test_a_watch_sees_an_old_workers_result_with_no_new_worker(jobs, old):
    old.start("a")
    with anyio.fail_after(30):
        async for status in jobs.watch("a"):  # noqa: B007
            old.end("a", "done", result="7")
    assert status.result == 7


@pytest.mark.parametrize("delay", [0, 600])
async def test_an_old_worker_takes_a_stored_jobs_message_for_a_spare_copy(
    bus, jobs, topic, old, delay
):
    job_id = await jobs.submit(None, delay=delay)
    async with consume(bus, topic, start="earliest") as messages:
        assert old.read(job_id)["uuid"] != (await anext(messages)).uuid
    assert old.client.ttl(f"{old.prefix}job:{job_id}") > 0


async def test_an_old_submitter_sees_a_new_workers_result(bus, jobs, topic, old):
    old.add("a", "queued")
    await bus.publish(topic, Message.of(7, metadata={"job_id": "a"}))
    async with workers(bus, topic, lambda number: -number):
        await reaches(jobs, "a", "done")
    assert (old.read("a")["state"], old.read("a")["result"]) == ("done", "-7")
    assert old.was_told("changes", "a")


async def test_a_cancel_crosses_in_both_directions(bus, jobs, topic, old):
    calls = []
    await jobs.submit("new", job_id="new")
    old.end("new", "cancelled")
    old.start("old")
    await jobs.cancel("old")
    assert (old.read("old")["state"], old.was_told("interrupts", "old")) == ("cancelled", True)
    async with workers(bus, topic, calls.append):
        await all_ended(jobs)
    assert ((await jobs.status("new")).state, calls) == ("cancelled", [])


async def test_a_pause_crosses_in_both_directions(jobs, old):
    meta = f"{old.prefix}meta"
    old.client.hset(meta, "paused", "repairs")
    with pytest.raises(IntakePaused):
        await jobs.submit(None)
    assert old.client.hdel(meta, "paused") == 1
    await jobs.submit(None)
    await jobs.pause_intake("again")
    assert old.client.hget(meta, "paused") == "again"
    await jobs.resume_intake()
    assert (old.client.hget(meta, "paused"), (await jobs.stats()).paused) == (None, None)


async def test_a_jobs_copy_is_forgotten_with_it(bus, topic, old):
    jobs = JobQueue(topic, bus, keep_for=0.001)
    old.add("a", "queued")
    await bus.publish(topic, Message.of(7, metadata={"job_id": "a"}))
    jobs.worker(router := Router("r", bus, close_pubsubs=False))(lambda number: number)
    async with router:
        await until(lambda: not old.read("a"))
    assert await jobs.list() == []


async def test_a_cancelled_job_whose_message_an_old_worker_acks_is_not_kept_for_ever(
    jobs, topic, old
):
    old.start("a")
    old.start("b")
    await jobs.cancel("a")
    old.end("b", "cancelled")
    await all_ended(jobs)
    assert old.client.zcard(f"headrace:jobs:v2:{{{topic}}}:checks") == 2
