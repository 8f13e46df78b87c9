"""The same job queue from two libraries. Each acks a job only after its result is stored."""

import asyncio
from typing import Protocol

QUEUE = "bench"
GROUP = f"{QUEUE}.workers"
CONCURRENCY = 100  # taskiq's default
_KEEP_FOR = 86_400
_READ = 500


class Queue(Protocol):
    def __init__(self, url: str) -> None: ...

    async def submit(self, job_id: str, number: int) -> None: ...

    async def work(self) -> None: ...

    async def stored_result(self, job_id: str) -> object: ...


async def add_one(number: int) -> int:
    return number + 1


class Headrace:
    def __init__(self, url: str) -> None:
        from headrace.jobs import JobQueue
        from headrace.pubsub import from_url

        self._bus = from_url(url)
        self._jobs = JobQueue(QUEUE, self._bus, keep_for=_KEEP_FOR)

    async def submit(self, job_id: str, number: int) -> None:
        await self._jobs.submit(number, job_id=job_id)

    async def work(self) -> None:
        from headrace import Router

        router = Router("bench", self._bus)
        self._jobs.worker(router, concurrency=CONCURRENCY)(add_one)
        await router.run()

    async def stored_result(self, job_id: str) -> object:
        return (await self._jobs.status(job_id)).result


class Taskiq:
    """Its worker runs without the supervising process, with validation off and large reads."""

    def __init__(self, url: str) -> None:
        from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

        self._results = RedisAsyncResultBackend(url, result_ex_time=_KEEP_FOR)
        self._broker = RedisStreamBroker(
            url, queue_name=QUEUE, consumer_group_name=GROUP, xread_count=_READ
        ).with_result_backend(self._results)
        self._task = self._broker.register_task(add_one, "add_one")

    async def submit(self, job_id: str, number: int) -> None:
        await self._task.kicker().with_task_id(job_id).kiq(number)

    async def work(self) -> None:
        from taskiq.acks import AcknowledgeType
        from taskiq.receiver import Receiver

        self._broker.is_worker_process = True
        receiver = Receiver(
            self._broker,
            validate_params=False,
            max_async_tasks=CONCURRENCY,
            max_prefetch=CONCURRENCY,
            ack_type=AcknowledgeType.WHEN_SAVED,
        )
        await receiver.listen(asyncio.Event())

    async def stored_result(self, job_id: str) -> object:
        return (await self._results.get_result(job_id)).return_value
