"""The processes of a job trial: a client that submits and watches, and the workers."""

import asyncio
from collections.abc import Callable
from time import perf_counter

from benchmarks.contender import now, starting_line
from benchmarks.job_contenders import Queue

_BULK = 1000
_LAST = 200  # jobs, among which is the one that ends last
_CHECK_EVERY = 50


async def worker(kind: type[Queue], url: str, job: Callable, slots: int) -> None:
    await (queue := kind()).open(url, job, slots)
    starting_line()
    await queue.work()


async def client(kind: type[Queue], url: str, job: Callable, count: int) -> tuple[float, float]:
    """The seconds that submitting took, and those until the server had every result."""
    await (queue := kind()).open(url, job, None)
    starting_line()
    began, ids = now(), []
    for first in range(0, count, _BULK):
        ids += await queue.submit_many(range(first, min(first + _BULK, count)))
    submitting = now() - began

    starting_line()
    began = ended = perf_counter()
    for job_id in reversed(ids[-_LAST:]):
        while await queue.result(job_id) is None:
            await asyncio.sleep(0.01)
            ended = perf_counter()
    for number in range(0, count, _CHECK_EVERY):
        if (result := await queue.result(ids[number])) != number + 1:
            raise RuntimeError(f"the last jobs are done, and job {number} has the result {result}")
    return submitting, ended - began
