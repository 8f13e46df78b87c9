"""The same job queue from several libraries. A job adds one to a number, and stores the result."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

QUEUE = "bench"
_KEEP_FOR = 86_400
_CALLERS = 100


class Queue(Protocol):
    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        """With `slots`, as a worker. A client opens first, and makes any tables."""

    async def submit_many(self, numbers: Sequence[int]) -> list:
        """The jobs' ids, by the library's fastest call."""

    async def work(self) -> None: ...

    async def result(self, job_id) -> int | None:
        """What the server has stored, or None if the job is not done."""


async def add_one(number: int) -> int:
    await asyncio.sleep(0)
    return number + 1


async def add_one_in_20_ms(number: int) -> int:
    await asyncio.sleep(0.02)
    return number + 1


async def add(number: int, amount: int) -> int:
    return number + amount


async def add_one_in_three_steps(number: int) -> int:
    from headrace import step

    number = await step("first", add, number, 1)
    number = await step("second", add, number, 1)
    return await step("third", add, number, -1)


class Headrace:
    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        from headrace import Router
        from headrace.jobs import JobQueue
        from headrace.pubsub import from_url

        self._router = Router("bench", bus := from_url(url))
        self._jobs = JobQueue(QUEUE, bus, keep_for=_KEEP_FOR)
        if slots:
            self._jobs.worker(self._router, concurrency=slots)(job)
        await self._jobs.stats()

    async def submit_many(self, numbers: Sequence[int]) -> list:
        return await self._jobs.submit_many(numbers)

    async def work(self) -> None:
        await self._router.run()

    async def result(self, job_id: str) -> int | None:
        return (await self._jobs.status(job_id)).result


class HeadraceWithoutBulk(Headrace):
    """For the release that has no `submit_many`."""

    async def submit_many(self, numbers: Sequence[int]) -> list:
        ids, rest = {}, iter(numbers)

        async def caller() -> None:
            for number in rest:
                ids[number] = await self._jobs.submit(number)

        await asyncio.gather(*(caller() for _ in range(_CALLERS)))
        return [ids[number] for number in numbers]


class Ardiq:
    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        import ardiq

        self._app = ardiq.Ardiq(url, QUEUE, concurrency=slots, result_ttl_ms=1000 * _KEEP_FOR)
        self._task = self._app.task(job)
        await self._app.queue_size()

    async def submit_many(self, numbers: Sequence[int]) -> list:
        return [job.id for job in await self._app.enqueue_many(map(self._task.prepare, numbers))]

    async def work(self) -> None:
        await self._app.run()

    async def result(self, job_id: str) -> int | None:
        return (result := await self._app.result(job_id)) and result.value


class Chasquimq:
    """Large reads, and no events, delays or schedules."""

    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        import chasquimq

        self._queue = chasquimq.Queue(QUEUE, redis_url=url)
        await self._queue.get_job_result("none")
        if slots:
            self._worker = chasquimq.Worker(
                QUEUE,
                lambda each: job(each.data),
                redis_url=url,
                concurrency=slots,
                read_count=500,
                store_results=True,
                result_ttl_ms=1000 * _KEEP_FOR,
                **dict.fromkeys(["events_enabled", "delayed_enabled", "run_scheduler"], False),
            )

    async def submit_many(self, numbers: Sequence[int]) -> list:
        jobs = await self._queue.add_bulk([{"name": "", "data": number} for number in numbers])
        return [job.id for job in jobs]

    async def work(self) -> None:
        await self._worker.run()

    async def result(self, job_id: str) -> int | None:
        return await self._queue.get_job_result(job_id)


class Procrastinate:
    """It stores that a job succeeded, and no result. Ids count from 1, as the results do."""

    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        from procrastinate import App, PsycopgConnector

        self._app = App(connector=PsycopgConnector(conninfo=url, min_size=5, max_size=5))
        self._task, self._slots = self._app.task(name=QUEUE)(job), slots
        await self._app.open_async()
        if not slots:
            await self._app.schema_manager.apply_schema_async()

    async def submit_many(self, numbers: Sequence[int]) -> list:
        return await self._task.batch_defer_async(*({"number": number} for number in numbers))

    async def work(self) -> None:
        await self._app.run_worker_async(concurrency=self._slots)

    async def result(self, job_id: int) -> int | None:
        status = await self._app.job_manager.get_job_status_async(job_id)
        return job_id if status.value == "succeeded" else None


class Pgqueuer:
    """As `Procrastinate`, it stores no result. A batch may be at most half of the slots."""

    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        import asyncpg
        from pgqueuer import Queries

        self._connection, self._job, self._slots = await asyncpg.connect(url), job, slots
        self._queries = Queries.from_asyncpg_connection(self._connection)
        if not slots:
            await self._queries.install()

    async def submit_many(self, numbers: Sequence[int]) -> list:
        payloads = [b"%d" % number for number in numbers]
        return await self._queries.enqueue([QUEUE] * len(numbers), payloads, [0] * len(numbers))

    async def work(self) -> None:
        from pgqueuer import QueueManager

        @(manager := QueueManager(self._queries)).entrypoint(QUEUE)
        async def work(job) -> None:
            await self._job(int(job.payload))

        await manager.run(batch_size=self._slots // 2, max_concurrent_tasks=self._slots)

    async def result(self, job_id: int) -> int | None:
        is_left = await self._connection.fetchval("SELECT true FROM pgqueuer WHERE id = $1", job_id)
        return None if is_left else job_id


class Dbos:
    """A queued workflow of three steps, whatever `job` is. It polls 100 times as often as usual."""

    async def open(self, url: str, job: Callable, slots: int | None) -> None:
        import dbos

        self._declare(dbos.DBOS)
        config = {"name": QUEUE, "application_version": "1", "log_level": "WARNING"}
        if slots:
            dbos.DBOS(config={**config, "system_database_url": url, "sys_db_pool_size": slots})
            dbos.DBOS.launch()
            await dbos.DBOS.register_queue_async(
                QUEUE, worker_concurrency=slots, polling_interval_sec=0.01
            )
        else:
            dbos.run_dbos_database_migrations(url)
            self._client = dbos.DBOSClient(system_database_url=url)

    def _declare(self, dbos) -> None:
        add_in_a_step = dbos.step()(add)

        @dbos.workflow(name=QUEUE)
        async def workflow(number: int) -> int:
            return await add_in_a_step(await add_in_a_step(await add_in_a_step(number, 1), 1), -1)

    async def submit_many(self, numbers: Sequence[int]) -> list:
        options = {"workflow_name": QUEUE, "queue_name": QUEUE, "app_version": "1"}
        return [(await self._client.enqueue_async(options, n)).workflow_id for n in numbers]

    async def work(self) -> None:
        await asyncio.Event().wait()

    async def result(self, job_id: str) -> int | None:
        [status] = await self._client.list_workflows_async(workflow_ids=[job_id])
        return status.output


class DbosInThreads(Dbos):
    def _declare(self, dbos) -> None:
        @dbos.step()
        def add_in_a_step(number: int, amount: int) -> int:
            return number + amount

        @dbos.workflow(name=QUEUE)
        def workflow(number: int) -> int:
            return add_in_a_step(add_in_a_step(add_in_a_step(number, 1), 1), -1)
