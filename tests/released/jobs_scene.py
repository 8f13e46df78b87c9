"""Going on with the stored jobs, for both the release and today's code."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import redis

from headrace import Router
from headrace.jobs import Job, JobQueue
from headrace.pubsub.redis import RedisPubSub
from tests.support import RedisServer
from tests.support.waiting import drained, until

JOBS_DATA = Path(__file__).with_name("jobs.rdb")
JOBS_OUTCOME = Path(__file__).with_name("jobs.json")

QUEUE = "reports"
UNFINISHED = [
    "running",
    "last-attempt",
    "retrying",
    "key-1",
    "key-2",
    "queued",
    "far-ttl",
    "unsent",
]
ENDED = ["done", "done-unacked", "failed", "failed-unacked", "cancelled", "cancelled-running"]
JOBS = [*UNFINISHED, *ENDED, "expired", "expiring"]
"""Each is both a job's id and its request, and says how the release left it."""


@contextmanager
def restored():
    server = RedisServer()
    shutil.copy(JOBS_DATA, server.directory / "dump.rdb")
    with server:
        yield server.url


async def carry_on(url: str) -> dict:
    """All that users can see, before and after a new worker has emptied the queue."""
    bus, calls = RedisPubSub(url, lease=1), []
    jobs, router = JobQueue(QUEUE, bus), Router("shop", bus)

    @jobs.worker(router, max_attempts=2)
    async def work(name: str, job: Job) -> dict:
        calls.append([name, job.attempt])
        return {"by": "the new worker"}

    async def look(names: list[str]) -> dict:
        stats, found = await jobs.stats(), {name: await jobs.status(name) for name in names}
        fields = ("state", "stage", "attempts", "result", "error")
        statuses = {name: [getattr(s, field) for field in fields] for name, s in found.items()}
        return {"stats": [stats.queued, stats.running, stats.paused]} | statuses

    async def is_idle() -> bool:
        stats = await jobs.stats()
        return stats.queued + stats.running == 0

    async def all_announced() -> bool:
        return await bus.written(f"{QUEUE}.finished") > len(JOBS)

    async def emptied() -> None:
        await drained(bus, QUEUE, f"{QUEUE}.workers", 60)
        await until(is_idle)

    before = await look(JOBS)
    positions = {name: (await jobs.status(name)).position for name in UNFINISHED[:-1]}
    async with router:
        await emptied()
        await jobs.resume_intake()
        await jobs.submit("unsent", job_id="unsent")
        await jobs.pause_intake("repairs")
        await emptied()
        await until(all_announced)
        after = await look([*JOBS, "foreign"])
    with redis.from_url(url) as client:
        published = {
            topic: sorted(
                [entry[b"_watermill_message_uuid"].decode(), entry[b"payload"].decode()]
                for _, entry in client.xrange(f"{QUEUE}.{topic}")
                if b"unsent" not in entry[b"payload"]  # Its message's uuid is new each time.
            )
            for topic in ("finished", "failed")
        }
    keyed = [name for name, _ in calls if name in ("running", "key-1", "key-2")]
    outcome = {"before": before, "positions": positions, "after": after, "calls": sorted(calls)}
    return outcome | {"keyed": keyed} | published
