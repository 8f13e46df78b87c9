"""Writes jobs.rdb and jobs.json by running the first release. Run it as make.py says.

jobs.rdb has a job in every state, as a worker's crash would leave them. jobs.json is what the
release itself made of that, with a new worker.
"""

import json
import shutil
import sys
from contextlib import suppress

import anyio
import redis

import headrace
from headrace import CloseTimeoutError, Message, PublishError, Router
from headrace.jobs import Job, JobQueue
from headrace.pubsub.redis import RedisPubSub
from tests.released.jobs_scene import JOBS_DATA, JOBS_OUTCOME, QUEUE, carry_on, restored
from tests.released.scene import DECADES
from tests.support import RedisServer
from tests.support.waiting import drained, until

hanging: set[str] = set()


async def hang(name: str) -> None:
    hanging.add(name)
    await anyio.sleep_forever()


async def work(name: str, job: Job) -> dict:
    await job.progress("читаю")
    if name in ("running", "cancelled-running") or (name, job.attempt) == ("last-attempt", 2):
        await hang(name)
    if name.startswith("failed") or name in ("retrying", "last-attempt"):
        raise ValueError("the bank is down")
    return {"by": "the release"}


def stalling(call):
    async def stalled(message: Message):
        if (name := message.json()) == "retrying" and message.attempt == 2:
            await hang(name)
        outputs = await call(message)
        if name.endswith("-unacked"):
            await hang(name)
        return outputs

    return stalled


async def store(server: RedisServer, client: redis.Redis) -> None:
    bus = RedisPubSub(server.url, lease=1)
    jobs, router = JobQueue(QUEUE, bus, keep_for=DECADES), Router("shop", bus)
    stuck = ["running", "last-attempt", "retrying", "done-unacked", "failed-unacked"]
    jobs.worker(router, concurrency=len(stuck), max_attempts=2, middlewares=[stalling])(work)

    async def submit(name: str, **options) -> None:
        await jobs.submit(name, job_id=name, **options)

    client.set(QUEUE, "not a stream")
    try:
        await submit("unsent")
    except PublishError:
        client.delete(QUEUE)
    async with router:
        for name in ("done", "failed", "cancelled-running"):
            await submit(name)
        await until(lambda: hanging)
        await jobs.cancel(hanging.pop())
        await drained(bus, QUEUE, f"{QUEUE}.workers")
        for name in stuck:
            await submit(name, key="k" if name == "running" else None)
        await until(lambda: hanging == set(stuck))
        for name in ("key-1", "key-2"):
            await submit(name, key="k")
        await submit("queued")
        await submit("cancelled")
        await jobs.cancel("cancelled")
        await submit("expired", ttl=0.001)
        await submit("far-ttl", ttl=DECADES)
        await bus.publish(QUEUE, Message('"foreign"', uuid="foreign"))
        await submit("expiring", ttl=3)
        await jobs.pause_intake("repairs")
        client.save()
        shutil.copy(server.directory / "dump.rdb", JOBS_DATA)
        await anyio.sleep(3)
        with restored() as url:
            JOBS_OUTCOME.write_text(json.dumps(await carry_on(url), indent=1) + "\n")
        await router.close(timeout=0)


if __name__ == "__main__":
    if hasattr(headrace, "blocking"):
        sys.exit(f"{headrace.__file__} is not the first release: see the top of make.py")
    with RedisServer() as server, suppress(CloseTimeoutError):
        anyio.run(store, server, redis.from_url(server.url))
