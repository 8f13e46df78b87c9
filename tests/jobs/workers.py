"""Several workers on one queue, and waiting for a job."""

from contextlib import AsyncExitStack, asynccontextmanager

from headrace import Router
from headrace.jobs import JobQueue
from tests.support.waiting import until


@asynccontextmanager
async def workers(bus, name, function, count=1, show=None, **options):
    """Each has a router and a queue object of its own, as it would in its own process."""
    async with AsyncExitStack() as stack:
        for number in range(count):
            router, jobs = Router(f"w{number}", bus, close_pubsubs=False), JobQueue(name, bus)
            jobs.worker(router, **options)(function)
            if show is not None:
                jobs.on_change(router, min_interval=0)(show)
            await stack.enter_async_context(router)
        yield


async def reaches(jobs, job_id, state):
    async def there():
        return (await jobs.status(job_id)).state == state

    await until(there)


async def all_ended(jobs):
    async def none_left():
        stats = await jobs.stats()
        return stats.queued + stats.running == 0

    await until(none_left, 60)


async def all_announced(bus, jobs):
    """Waits until no job is left to run, and each end has been published."""

    async def announced():
        counts, stats = await jobs.counts(), await jobs.stats()
        ended = sum(counts.values()) - counts["queued"] - counts["running"]
        written = await bus.written(f"{jobs.name}.finished")
        return stats.queued + stats.running == 0 and written >= ended

    await until(announced, 60)
