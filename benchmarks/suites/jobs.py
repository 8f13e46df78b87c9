"""Jobs on Redis Streams: add one to a number and store the result, 100 at a time"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.job_contenders import CONCURRENCY, GROUP, QUEUE, Headrace, Queue, Taskiq
from benchmarks.redis_backlog import redis_backlog
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import reported, throughput

PACKAGES = ["headrace", "taskiq", "taskiq-redis", "redis", "hiredis", "redis-server"]

_CHECK_EVERY = 50


@dataclass(frozen=True)
class Rates:
    """In jobs a second."""

    submitted: float
    done: float

    def __str__(self) -> str:
        return f"{self.submitted:,.0f} submitted, {self.done:,.0f} done"


def run(rounds: int) -> Iterator[Comparison]:
    trials = {
        "headrace": partial(_trial, Headrace, 12_000),
        "taskiq": partial(_trial, Taskiq, 3_000),
    }
    rates = paired(rounds, trials).values()
    for title, field, target in [
        ("Jobs, run and store the result", "done", 3),
        (f"Jobs, submit from {CONCURRENCY} tasks", "submitted", None),
    ]:
        ours, theirs = ([getattr(each, field) for each in series] for series in rates)
        yield Comparison(title, "jobs/s", ours, "taskiq", theirs, at_least=target)


def _trial(kind: type[Queue], count: int) -> Rates:
    """Submit every job, then start a worker, and at last read back a sample of the results."""
    with redis_backlog(topics=[QUEUE], group=GROUP) as backlog:
        submitted = reported(partial(_submit, kind, backlog.url, count))
        done = throughput(partial(_work, kind, backlog.url), backlog)
        reported(partial(_check, kind, backlog.url, count))
    return Rates(submitted, done)


async def _submit(kind: type[Queue], url: str, count: int) -> float:
    queue, numbers = kind(url), iter(range(count))

    async def task() -> None:
        for number in numbers:
            await queue.submit(f"job-{number}", number)

    start = time.perf_counter()
    await asyncio.gather(*(task() for _ in range(CONCURRENCY)))
    return count / (time.perf_counter() - start)


async def _work(kind: type[Queue], url: str) -> None:
    await kind(url).work()


async def _check(kind: type[Queue], url: str, count: int) -> None:
    queue = kind(url)
    for number in range(count - 1, -1, -_CHECK_EVERY):
        if (result := await queue.stored_result(f"job-{number}")) != number + 1:
            raise RuntimeError(f"job {number} is acked, and its stored result is {result!r}")
