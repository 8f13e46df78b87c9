from asgiref.sync import sync_to_async
from lab import tasks

from headrace import RetryLater
from headrace.integrations.django import bus, router
from headrace.jobs import Job, JobQueue
from headrace.middlewares import PoisonQueue

poison = PoisonQueue("poison", max_attempts=1)
sums = JobQueue("sums", bus)


@sums.worker(router)
def add(number: int, job: Job) -> int:
    tasks.mark(str(number))
    return number + sum(each.result for each in job.inputs)


@router.handler("plain", topic="plain", concurrency=4, middlewares=[poison])
def plain(item: str) -> None:
    tasks.mark(item)


@router.handler("async", topic="async", concurrency=4, middlewares=[poison])
async def on_loop(item: str) -> None:
    await sync_to_async(tasks.mark)(item, True)


@router.handler("enqueue", topic="items")
def enqueue(item: str) -> None:
    if item == "bad":
        raise tasks.OutOfTeaError(item)
    if item == "early" and not tasks.calls:
        tasks.calls.append(item)
        raise RetryLater(600)
    tasks.order.enqueue(item)
