"""The job queue's public face."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar
from uuid import uuid4
from weakref import WeakKeyDictionary

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    Backoff,
    BrokerError,
    Message,
    Middleware,
    Reject,
    Router,
)
from headrace.backend import retry
from headrace.jobs._errors import JobError, UnknownJob
from headrace.jobs._memory_store import MemoryStore
from headrace.jobs._sql_store import SqlStore
from headrace.jobs._status import FINAL_STATES, JobStats, JobStatus
from headrace.jobs._store import Record, Store, Tally
from headrace.jobs._watching import Watchers
from headrace.jobs._worker import JOB_ID, Worker
from headrace.lowlevel import (
    check_backend,
    check_count,
    check_name,
    check_seconds,
    handler_context,
)
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub

if TYPE_CHECKING:
    from redis.asyncio import Redis

F = TypeVar("F", bound=Callable[..., Any])

_OUTAGE_RETRY = Backoff(initial=0.5, maximum=0.5, jitter=0)

# Two queues of one name on one memory bus are the same queue, as they are on Redis.
_memory_stores: WeakKeyDictionary[MemoryPubSub, dict[str, MemoryStore]] = WeakKeyDictionary()


class JobQueue:
    """Slow work, queued on the topic `name`, with a state that can be watched.

    Args:
        name: The topic. Endings go to `"<name>.finished"`, and failures to `"<name>.failed"` too.
        bus: The backend that carries the jobs.
        redis: A URL or client for the state. By default it is kept in the bus's own Redis or
            database, or in this process on the memory bus; any other bus needs it.
        keep_for: Seconds for which an ended job is remembered.
    """

    def __init__(
        self,
        name: str,
        bus: Any,
        redis: "str | Redis | None" = None,
        keep_for: float = 86400.0,
    ) -> None:
        self._name = check_name("the queue's name", name)
        check_backend("bus", bus, "publish")
        check_seconds("keep_for", keep_for)
        self._bus = bus
        self._store = _store_for(name, inspect.unwrap(bus), redis, keep_for)
        self._watchers = Watchers(self._store)
        self._result_type: Any = Any

    def worker(
        self,
        router: Router,
        *,
        concurrency: int = 4,
        max_attempts: int = 3,
        middlewares: Iterable[Middleware] = (),
    ) -> Callable[[F], F]:
        """A decorator that adds a function to `router` as a handler named after this queue.

        The function takes the request, decoded as its first annotation says, and if it likes a
        `Job`. Its result must go into JSON. `middlewares` run before a job counts as started.
        """
        if not isinstance(router, Router):
            raise ArgumentTypeError("worker needs the router: write @jobs.worker(router)")
        check_count("concurrency", concurrency)
        check_count("max_attempts", max_attempts)

        def register(func: F) -> F:
            worker = Worker(func, self._name, self._bus, self._store, concurrency, max_attempts)
            handler = router.add_handler(
                self._name,
                worker,
                topic=self._name,
                group=f"{self._name}.workers",
                subscriber=self._bus,
                publisher=self._bus,
                concurrency=concurrency,
                middlewares=middlewares,
            )
            worker.context = handler_context(handler)
            worker.context.observers.append(worker)
            self._result_type = worker.function.returns()
            return func

        return register

    async def submit(
        self,
        request: object,
        *,
        job_id: str | None = None,
        ttl: float | None = None,
        key: str | None = None,
    ) -> str:
        """Queue a job and return its id. Raises `IntakePaused` while intake is paused.

        Args:
            request: Anything that goes into JSON.
            job_id: An id that is already known is not run again, so a submit is safe to repeat.
            ttl: The job expires if it has not started within this many seconds.
            key: Jobs that share a key run one at a time, in order, as messages do.
        """
        job_id = str(uuid4()) if job_id is None else _checked_id(job_id)
        if ttl is not None:
            check_seconds("ttl", ttl)
        message = Message.of(request, metadata={JOB_ID: job_id}, key=key)
        if await self._store.create(job_id, ttl):
            await self._bus.publish(self._name, message)
            with suppress(BrokerError):  # The job is on its way, and its worker will confirm it.
                await self._store.confirm(job_id)
        return job_id

    async def status(self, job_id: str) -> JobStatus:
        """The job at this moment. Raises `UnknownJob`."""
        return self._describe(job_id, *await self._read(job_id))

    def watch(self, job_id: str) -> AsyncGenerator[JobStatus, None]:
        """The job's status now, and after each change up to a final state.

        Changes that follow each other quickly may come as one.
        """
        return self._follow(job_id, positions=True)

    async def result(self, job_id: str) -> Any:
        """Wait for the job's end, and return its result or raise `JobError`.

        The result has the worker's return type if this process has declared the worker, and is
        plain JSON data otherwise.
        """
        status = [each async for each in self._follow(job_id, positions=False)][-1]
        if status.state != "done":
            raise JobError(status)
        return status.result

    async def cancel(self, job_id: str) -> bool:
        """End a job, interrupting it if it is running. False if it had already ended."""
        if (cancelled := await self._store.cancel(_checked_id(job_id))) is None:
            raise self._unknown(job_id)
        return cancelled

    async def stats(self) -> JobStats:
        """How the queue is doing, over all processes."""
        queued, running, paused, tally = await self._store.overview()
        started, ended = tally["started"], tally["ended"]
        return JobStats(
            queued=queued,
            running=running,
            waiting_time=tally["waited"] / started if started else None,
            failed_share=tally["failed"] / ended if ended else None,
            retries_per_job=max(tally["attempts"] / ended - 1, 0.0) if ended else None,
            paused=paused,
        )

    async def pause_intake(self, reason: str) -> None:
        """Have `submit` raise `IntakePaused` in every process. Queued jobs still run."""
        await self._store.set_paused(check_name("reason", reason))

    async def resume_intake(self) -> None:
        """Undo `pause_intake`."""
        await self._store.set_paused(None)

    async def aclose(self) -> None:
        """Drop the connections that `redis=` made. The bus stays open."""
        await self._store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _follow(self, job_id: str, *, positions: bool) -> AsyncGenerator[JobStatus, None]:
        previous, read = None, partial(self._read, job_id)
        async with self._watchers.watching(_checked_id(job_id)) as watch:
            while True:
                watch.reset()
                if previous is None:
                    record, tally = await read()
                else:  # Once it has begun, a watch outlasts an outage.
                    record, tally = await retry(read, lambda *_: None, _OUTAGE_RETRY)
                status = self._describe(job_id, record, tally)
                if (current := replace(status, eta=None)) != previous:
                    previous = current
                    yield status
                if record.state in FINAL_STATES:
                    return
                await watch.wait(record, positions=positions)

    async def _read(self, job_id: str) -> tuple[Record, Tally]:
        if (found := await self._store.read(_checked_id(job_id))) is None:
            raise self._unknown(job_id)
        return found

    def _describe(self, job_id: str, record: Record, tally: Tally) -> JobStatus:
        return JobStatus(
            id=job_id,
            state=record.state,
            stage=record.stage,
            attempts=record.attempts,
            position=record.ahead if record.state == "queued" else None,
            eta=_estimate(record, tally),
            result=None if record.result is None else self._decoded(record.result),
            error=record.error,
        )

    def _decoded(self, result: bytes) -> Any:
        # If the annotation is wrong, or has changed since, the data is still good.
        with suppress(Reject, ArgumentTypeError):
            return Message(result).json(self._result_type)
        return Message(result).json()

    def _unknown(self, job_id: str) -> UnknownJob:
        return UnknownJob(
            f"queue {self._name!r} has no job {job_id!r}: it was never submitted, or it ended "
            "longer ago than keep_for"
        )


def _estimate(record: Record, tally: Tally) -> float | None:
    if record.state in FINAL_STATES or not (ended := tally["ended"]):
        return None
    duration = tally["ran"] / ended
    if record.state == "running":
        return max(duration - record.ran_for, 0.0)
    # Idle time is left out of the rate, or a quiet hour would make every burst look endless.
    return record.ahead * tally["busy"] / ended + duration


def _checked_id(job_id: object) -> str:
    if not (text := check_name("job_id", job_id)).isprintable():
        raise ArgumentError(f"job_id must be printable text, not {text!r}")
    return text


def _store_for(name: str, bus: object, redis: "str | Redis | None", keep_for: float) -> Store:
    if redis is None and isinstance(bus, MemoryPubSub):
        return _memory_stores.setdefault(bus, {}).setdefault(name, MemoryStore(keep_for))
    if redis is None and isinstance(bus, SqlitePubSub | PostgresPubSub):
        return SqlStore(bus, name, keep_for)
    from headrace.jobs._redis_store import RedisStore  # only now, since it needs its extra
    from headrace.pubsub.redis import RedisPubSub

    if redis is not None:
        return RedisStore(RedisPubSub(redis), name, keep_for, owned=True)
    if isinstance(bus, RedisPubSub):
        return RedisStore(bus, name, keep_for, owned=False)
    raise ArgumentError(f"a {type(bus).__name__} cannot keep the jobs' state: pass redis=")
