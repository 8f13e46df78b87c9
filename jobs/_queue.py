"""The job queue's public face."""

import inspect
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args, overload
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
from headrace.backend import Backlog, retry
from headrace.jobs._changes import CONCURRENCY, Changes
from headrace.jobs._entries import TOP_PRIORITY
from headrace.jobs._errors import IntakePaused, JobError, UnknownJob
from headrace.jobs._member import Settings
from headrace.jobs._memory_store import MemoryStore
from headrace.jobs._source import Source
from headrace.jobs._sql_store import SqlStore
from headrace.jobs._status import FINAL_STATES, JobStats, JobStatus, State
from headrace.jobs._store import JOB_ID, Store, admission, milliseconds, stored_message, valid_text
from headrace.jobs._watching import Watchers
from headrace.jobs._worker import Worker
from headrace.lowlevel import (
    check_backend,
    check_count,
    check_duration,
    check_name,
    check_seconds,
    handler_context,
)
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub

if TYPE_CHECKING:
    from redis.asyncio import Redis

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_BACKOFF = Backoff()
_LEASE = 30.0  # unless the bus has one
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
        self._store = _store_for(name, inspect.unwrap(bus), redis, milliseconds(keep_for))
        self._lease: float = getattr(inspect.unwrap(bus), "lease", _LEASE)
        self._watchers = Watchers(self._store)
        self._result_type: Any = Any

    def worker(
        self,
        router: Router,
        *,
        concurrency: int = 4,
        max_attempts: int = 3,
        middlewares: Iterable[Middleware] = (),
        backoff: Backoff = _BACKOFF,
        max_per_owner: int | None = None,
    ) -> Callable[[F], F]:
        """A decorator that adds a function to `router` as a handler named after this queue.

        The function takes the request, decoded as its first annotation says, and if it likes a
        `Job`. Its result must go into JSON. `middlewares` run before a job counts as started.
        `backoff` spaces a job's attempts. No owner has more than `max_per_owner` jobs with workers
        at once, over all processes.
        """
        if not isinstance(router, Router):
            raise ArgumentTypeError("worker needs the router: write @jobs.worker(router)")
        check_count("concurrency", concurrency)
        check_count("max_attempts", max_attempts)
        if max_per_owner is not None:
            check_count("max_per_owner", max_per_owner)
        if not isinstance(backoff, Backoff):
            raise ArgumentTypeError(f"backoff must be a Backoff(initial, maximum), not {backoff!r}")
        limits = concurrency, max_attempts, max_per_owner or 0
        settings = Settings(self._name, self._bus, self._store, self._lease, *limits)

        def register(func: F) -> F:
            worker = Worker(func, settings)
            handler = router.add_handler(
                self._name,
                worker,
                topic=self._name,
                group=f"{self._name}.workers",
                subscriber=Source(self._bus, worker.subscribed, self._backlog),
                publisher=self._bus,
                concurrency=concurrency,
                redelivery=backoff,
                middlewares=middlewares,
            )
            worker.context = handler_context(handler)
            worker.context.observers.append(worker)
            self._result_type = worker.function.returns()
            return func

        return register

    def on_change(
        self, router: Router, *, min_interval: float | timedelta = 1.0
    ) -> Callable[[F], F]:
        """A decorator for a function that takes a job's request and `JobStatus` when that changes.

        One job's calls come in order, in one process at a time, and `min_interval` apart, so some
        changes come as one. The final state always comes, without that wait. A call that raises is
        repeated, unless it raises `Reject`. The handler is named `"<name>.changes"`.
        """
        if not isinstance(router, Router):
            raise ArgumentTypeError("on_change needs the router: write @jobs.on_change(router)")
        interval = check_duration("min_interval", min_interval, allow_zero=True)

        def register(func: F) -> F:
            changes = Changes(func, self._store, self._describe, self._lease, interval)
            router.add_handler(
                name := f"{self._name}.changes",
                changes,
                topic=self._name,
                group=name,
                subscriber=Source(self._bus, changes.subscribed),
                publisher=self._bus,
                concurrency=CONCURRENCY,
            )
            return func

        return register

    async def submit(
        self,
        request: object,
        *,
        job_id: str | None = None,
        ttl: float | None = None,
        key: str | None = None,
        priority: int = 0,
        owner: str | int | None = None,
        delay: float | timedelta | None = None,
    ) -> str:
        """Queue a job and return its id. Raises `IntakePaused` while intake is paused.

        Args:
            request: Anything that goes into JSON.
            job_id: An id that is already known is not run again, so a submit is safe to repeat.
            ttl: The job expires if it has not started within this many seconds, after any delay.
            key: Jobs that share a key run one at a time, in order, as messages do.
                That outranks priorities and owners.
            priority: A higher one starts first. From -1,000,000 to 1,000,000.
            owner: Within one priority, owners take turns. Jobs with none count as one owner's.
            delay: Seconds until the job joins the queue. Until then it holds up no key.
        """
        job_id = str(uuid4()) if job_id is None else _checked_id(job_id)
        if ttl is not None:
            check_seconds("ttl", ttl)
        if check_count("priority", priority, minimum=-TOP_PRIORITY) > TOP_PRIORITY:
            raise ArgumentError(f"priority must be {TOP_PRIORITY} or less, not {priority}")
        wait = 0 if delay is None else check_duration("delay", delay, allow_zero=True)
        message = Message.of(request, metadata={JOB_ID: job_id}, key=key)
        await self._send(message, _checked_owner(owner), priority, wait, ttl or 0)
        return job_id

    async def retry(self, job_id: str) -> str:
        """Submit a failed, cancelled or expired job again, and return the new job's id.

        It has the same request, key, owner and priority. The old job stays as it is.
        """
        job, request = await self._store.take(("read", _checked_id(job_id)), ("request", job_id))
        if not job:
            raise self._unknown(job_id)
        if job["state"] not in FINAL_STATES - {"done"}:
            raise ArgumentError(
                f"job {job_id!r} is {job['state']}: only a failed, cancelled or expired job can "
                "be retried"
            )
        if not request:
            raise ArgumentError(
                f"the request of job {job_id!r} was not stored, so submit it again; that of a "
                f"failed job is in the topic '{self._name}.failed'"
            )
        old = stored_message(request)
        metadata = old.metadata | {JOB_ID: (new_id := str(uuid4()))}
        message = Message(old.payload, metadata=metadata, key=old.key)
        await self._send(message, job["owner"], job["priority"], 0, 0)
        return new_id

    async def status(self, job_id: str) -> JobStatus:
        """The job at this moment. Raises `UnknownJob`."""
        return self._describe(*await self._read(job_id))

    def watch(self, job_id: str) -> AsyncGenerator[JobStatus, None]:
        """The job's status now, and after each change up to a final state.

        Changes that follow each other quickly may come as one.
        """
        return self._follow(job_id, positions=True)

    @overload
    async def result(self, job_id: str, *, type: type[T]) -> T: ...
    @overload
    async def result(self, job_id: str, *, type: Any = None) -> Any: ...
    async def result(self, job_id: str, *, type: Any = None) -> Any:
        """Wait for the job's end, and return its result or raise `JobError`.

        The result is decoded as `type`, and `Reject` is raised if it is not one. By default it has
        the worker's return type if this process has declared the worker, and is plain JSON data
        otherwise.
        """
        status = [each async for each in self._follow(job_id, positions=False, type=type)][-1]
        if status.state != "done":
            raise JobError(status)
        return status.result

    async def cancel(self, job_id: str) -> bool:
        """End a job, interrupting it if it is running. False if it had already ended."""
        if not (reply := (await self._store.take(("cancel", _checked_id(job_id))))[0]):
            raise self._unknown(job_id)
        return bool(reply[0])

    async def list(
        self, owner: str | int | None = None, state: State | None = None, limit: int = 100
    ) -> list[JobStatus]:
        """The newest jobs, newest first: all, or only those of one owner or in one state."""
        states: tuple[str, ...] = get_args(State)
        if state is not None and state not in states:
            raise ArgumentError(f"state must be one of {', '.join(states)}, not {state!r}")
        states = (*((state,) if state else states), *(["delayed"] * (state in (None, "queued"))))
        limit, owner = min(check_count("limit", limit), 2**31 - 1), _checked_owner(owner)
        sets = [f"owner:{each}:{owner}" if owner else f"state:{each}" for each in states]
        tally, *found = await self._store.take(("tally",), *[("newest", s, limit) for s in sets])
        jobs = sorted(chain(*found), key=itemgetter("since", "number"), reverse=True)
        return [self._describe(job, tally) for job in jobs[:limit]]

    async def stats(self) -> JobStats:
        """How the queue is doing, over all processes."""
        overview, sums = await self._store.take(("overview",), ("tally",))
        tally = Counter(sums or {})
        started, ended = tally["started"], tally["ended"]
        return JobStats(
            queued=overview["queued"],
            running=overview["running"],
            waiting_time=tally["waited"] / 1000 / started if started else None,
            failed_share=tally["failed"] / ended if ended else None,
            retries_per_job=max(tally["attempts"] / ended - 1, 0.0) if ended else None,
            paused=overview["paused"] or None,
        )

    async def pause_intake(self, reason: str) -> None:
        """Have `submit` raise `IntakePaused` in every process. Queued jobs still run."""
        await self._store.take(("pause", valid_text(check_name("reason", reason))))

    async def resume_intake(self) -> None:
        """Undo `pause_intake`."""
        await self._store.take(("pause", ""))

    async def aclose(self) -> None:
        """Drop the connections that `redis=` made. The bus stays open."""
        await self._store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _send(
        self, message: Message, owner: str, priority: int, delay: float, ttl: float
    ) -> None:
        times = milliseconds(delay), milliseconds(ttl)
        [is_new] = await self._store.take(
            ("create", message.metadata[JOB_ID], owner, priority, *times)
        )
        if isinstance(is_new, str):
            raise IntakePaused(is_new)
        if is_new:
            await self._bus.publish(self._name, message)
            with suppress(BrokerError):  # The job is on its way, and a worker will admit it.
                await self._store.take(admission(message, from_topic=False))

    async def _backlog(self) -> Backlog:
        [counts] = await self._store.take(("overview",))
        oldest = counts["oldest"] / 1000 if counts["queued"] else None
        return Backlog(counts["queued"], counts["running"], oldest)

    async def _follow(
        self, job_id: str, *, positions: bool, type: Any = None
    ) -> AsyncGenerator[JobStatus, None]:
        previous, read = None, partial(self._read, job_id)
        async with self._watchers.watching(_checked_id(job_id)) as watch:
            while True:
                watch.reset()
                if previous is None:
                    job, tally = await read()
                else:  # Once it has begun, a watch outlasts an outage.
                    job, tally = await retry(read, lambda *_: None, _OUTAGE_RETRY)
                status = self._describe(job, tally, type)
                if (current := replace(status, eta=None)) != previous:
                    previous = current
                    yield status
                if status.state in FINAL_STATES:
                    return
                in_line = positions and status.position is not None
                await watch.wait(job["check_in"] / 1000 or None, positions=in_line)

    async def _read(self, job_id: str) -> tuple[dict[str, Any], Any]:
        job, tally = await self._store.take(("read", _checked_id(job_id)), ("tally",))
        if not job:
            raise self._unknown(job_id)
        return job, tally

    def _describe(self, job: dict[str, Any], tally: Any, type: Any = None) -> JobStatus:
        return JobStatus(
            id=job["id"],
            state=job["state"],
            stage=job["stage"] or None,
            attempts=job["attempts"],
            position=None if job["position"] < 0 else job["position"],
            eta=_estimate(job, Counter(tally or {})),
            result=self._decoded(job["result"], type) if job["result"] else None,
            error=job["error"] or None,
            owner=job["owner"] or None,
            priority=job["priority"],
        )

    def _decoded(self, result: str, type: Any) -> Any:
        if type is not None:
            return Message(result).json(type)
        # If the annotation is wrong, or has changed since, the data is still good.
        with suppress(Reject, ArgumentTypeError):
            return Message(result).json(self._result_type)
        return Message(result).json()

    def _unknown(self, job_id: str) -> UnknownJob:
        return UnknownJob(
            f"queue {self._name!r} has no job {job_id!r}: it was never submitted, or it ended "
            "longer ago than keep_for"
        )


def _estimate(job: dict[str, Any], tally: Counter[str]) -> float | None:
    if job["state"] in FINAL_STATES or not (ended := tally["ended"]):
        return None
    duration = tally["ran"] / ended
    if job["state"] == "running":
        return float(max(duration - job["ran_for"], 0) / 1000)
    # Idle time is left out of the rate, or a quiet hour would make every burst look endless.
    return float((max(job["position"] * tally["busy"] / ended, job["due_in"]) + duration) / 1000)


def _checked_owner(owner: object) -> str:
    if isinstance(owner, int) and not isinstance(owner, bool):
        return str(owner)
    return "" if owner is None else valid_text(check_name("owner", owner))


def _checked_id(job_id: object) -> str:
    if not (text := check_name("job_id", job_id)).isprintable():
        raise ArgumentError(f"job_id must be printable text, not {text!r}")
    return text


def _store_for(name: str, bus: object, redis: "str | Redis | None", keep_for: int) -> Store:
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
