"""The job queue's public face."""

from __future__ import annotations

import builtins
import inspect
import math
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, get_args, overload

import anyio

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    Backoff,
    Message,
    Middleware,
    Router,
    blocking,
)
from headrace.backend import Backlog, link_store, when_blocking
from headrace.jobs._changes import CONCURRENCY, RETRY, Changes
from headrace.jobs._entries import JobEntry
from headrace.jobs._errors import IntakePaused, JobError
from headrace.jobs._member import Settings
from headrace.jobs._memory_store import MemoryStore
from headrace.jobs._reading import Reader
from headrace.jobs._redis_store import RedisStore
from headrace.jobs._requests import JOB_ID, stored_message, valid_text
from headrace.jobs._source import Source
from headrace.jobs._sql_store import Run, SqlStore
from headrace.jobs._status import FINAL_STATES, JobStats, JobStatus, State
from headrace.jobs._store import FOR_EVER, JobStore, milliseconds
from headrace.jobs._submitting import (
    SharedOptions,
    Submission,
    checked_id,
    checked_owner,
    listed,
    pages_of,
    submission_of,
)
from headrace.jobs._worker import Worker
from headrace.lowlevel import (
    check_backend,
    check_count,
    check_duration,
    check_name,
    handler_context,
)

if TYPE_CHECKING:
    from redis.asyncio import Redis

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_BACKOFF = Backoff(initial=1.0, maximum=300.0, factor=3.0)  # Five attempts span over 30 seconds.
_STORES = {"run_script": RedisStore, "run_transaction": SqlStore, "keep_work": MemoryStore}


class JobQueue:
    """Slow work, with a state that can be watched.

    Args:
        name: Also a topic, whose messages become jobs. Endings go to `"<name>.finished"`, and
            failures to `"<name>.failed"` too.
        bus: The backend that has those topics.
        store: A bus or URL of Redis, SQLite, Postgres or memory, for the jobs. By default `bus`.
        keep_for: For how long an ended job is remembered.
        redis: In place of `store`, a Redis URL or client.
    """

    def __init__(
        self,
        name: str,
        bus: Any,
        store: Any = None,
        keep_for: float | timedelta = 86400.0,
        *,
        redis: str | Redis | None = None,
    ) -> None:
        self._name = check_name("the queue's name", name)
        check_backend("bus", bus, "publish")
        self._bus = bus
        self._store = _store_for(name, bus, store, redis, check_duration("keep_for", keep_for))
        self._reader = Reader(self._store)
        # In memory nothing outlives a worker, and `advance` must end no lease.
        lease = getattr(self._store.backend, "lease", None)
        self._lease: float = FOR_EVER if lease is None else getattr(bus, "lease", lease)

    @property
    def name(self) -> str:
        """The name that it was given."""
        return self._name

    def worker(
        self,
        router: Router,
        *,
        concurrency: int | None = None,
        max_attempts: int = 5,
        middlewares: Iterable[Middleware] = (),
        backoff: Backoff = _BACKOFF,
        max_per_owner: int | None = None,
    ) -> Callable[[F], F]:
        """A decorator that adds a function to `router` as a handler named after this queue.

        The function takes the request, decoded as its first annotation says, and if it likes a
        `Job`. Its result must go into JSON. `middlewares` run before a job counts as started.
        `backoff` spaces a job's attempts. No owner has more than `max_per_owner` jobs with workers
        at once, over all processes. `concurrency` is by default 4, or what a wrapper suggests.
        """
        if not isinstance(router, Router):
            raise ArgumentTypeError("worker needs the router: write @jobs.worker(router)")
        if concurrency is not None:
            check_count("concurrency", concurrency)
        check_count("max_attempts", max_attempts)
        if max_per_owner is not None:
            check_count("max_per_owner", max_per_owner)
        if not isinstance(backoff, Backoff):
            raise ArgumentTypeError(f"backoff must be a Backoff(initial, maximum), not {backoff!r}")

        def register(func: F) -> F:
            slots = concurrency or getattr(func, "handler_defaults", {}).get("concurrency", 4)
            settings = Settings(
                self._bus, self._store, self._lease, slots, max_attempts, max_per_owner or 0
            )
            worker = Worker(func, settings, self._reader)
            handler = router.add_handler(
                self._name,
                worker,
                topic=self._name,
                group=f"{self._name}.workers",
                subscriber=Source(self._bus, worker.subscribed, self._backlog),
                publisher=self._bus,
                concurrency=slots,
                redelivery=backoff,
                middlewares=middlewares,
            )
            worker.context = handler_context(handler)
            worker.context.observers.append(worker)
            worker.context.steps_for = worker.steps_for
            self._reader.function = worker.function
            return func

        return register

    def on_change(
        self, router: Router, *, min_interval: float | timedelta = 1.0
    ) -> Callable[[F], F]:
        """A decorator for a function that takes a job's request and `JobStatus` when that changes.

        One job's calls come in order, in one process at a time, and `min_interval` apart, so some
        changes come as one. The final state always comes, without that wait. A call that raises is
        repeated, unless it raises `Reject`. The handler is named `"<name>.changes"`.

        The final state comes for as long as the job is kept, and after a crash perhaps twice. A
        change of position comes at most once a second, and less often beyond position 50.

        The router's middlewares wrap the function. A call that a `Filter` drops is not made again.
        One that a `PoisonQueue` takes stays listed as stuck until it is requeued.
        """
        if not isinstance(router, Router):
            raise ArgumentTypeError("on_change needs the router: write @jobs.on_change(router)")
        interval = check_duration("min_interval", min_interval, allow_zero=True)

        def register(func: F) -> F:
            changes = Changes(func, self._bus, self._store, self._reader, self._lease, interval)
            handler = router.add_handler(
                name := f"{self._name}.changes",
                changes,
                topic=name,
                group=name,
                subscriber=Source(self._bus, changes.subscribed),
                publisher=self._bus,
                concurrency=CONCURRENCY,
                redelivery=RETRY,
            )
            changes.context = handler_context(handler)
            changes.context.observers.append(changes)
            return func

        return register

    async def submit(
        self, request: object, *, job_id: str | None = None, **options: Unpack[SharedOptions]
    ) -> str:
        """Queue a job and return its id. Raises `IntakePaused` while intake is paused.

        Args:
            request: Anything that goes into JSON, of up to 16 MiB.
            job_id: An id that is already known is not run again, so a submit is safe to repeat.

        Other Args:
            ttl (float | timedelta): It expires unless it starts within this long, after any delay.
            key (str): Jobs that share a key run one at a time, in order, as messages do.
                That outranks priorities and owners.
            priority (int): A higher one starts first. From -1,000,000 to 1,000,000.
            owner (str | int): Within one priority, owners take turns. Jobs with none share a turn.
            delay (float | timedelta): How long until it joins the queue, and can hold up its key.
            after (list[str]): Ids of this queue's jobs. It joins once all are done, and fails if
                one ends otherwise.
            supersede (bool): Cancel the unfinished jobs of `key`, and take over their requests.
        """
        return (await self._send(submission_of([request], job_id, **options)))[0]

    async def submit_many(
        self, requests: Iterable[object], **options: Unpack[SharedOptions]
    ) -> builtins.list[str]:
        """As `submit`, for jobs that share their options. Returns their ids, in order.

        If one is refused, all are. After a `BrokerError`, the first ones may have been stored.

        On Redis, the next reader or worker waits while they are sorted into the queue.
        """
        return await self._send(submission_of(listed("requests", requests), None, **options))

    def _submit_in_here(
        self, transaction: Any, request: object, *, job_id: str | None = None, **options: Any
    ) -> str:
        if isinstance(self._store, MemoryStore):
            return str(blocking(self).submit(request, job_id=job_id, **options))

        async def run(*statement: object) -> Any:
            return blocking(self._store.backend).run_in(transaction, *statement)

        try:  # It waits for no event loop, and so ends at its first step.
            self._send_in(run, submission_of([request], job_id, **options)).send(None)
        except StopIteration as returned:
            return str(returned.value)
        raise AssertionError("a blocking call waited for an event loop")

    @when_blocking(_submit_in_here)
    async def submit_in(
        self,
        transaction: Any,
        request: object,
        *,
        job_id: str | None = None,
        **options: Unpack[SharedOptions],
    ) -> str:
        """As `submit`, but the job exists if and only if `transaction` commits.

        That is any transaction that `publish_in` takes, on the database that keeps the jobs. In
        memory, the job is submitted at once.
        """
        submission = submission_of([request], job_id, **options)
        if isinstance(self._store, MemoryStore):
            return (await self._send(submission))[0]

        async def run(*statement: object) -> Any:
            return await self._store.backend.run_in(transaction, *statement)

        return await self._send_in(run, submission)

    async def retry(self, job_id: str) -> str:
        """Submit a failed, cancelled or expired job again, and return the new job's id.

        It has the same request, key, owner, priority, inputs and steps. The old job is unchanged.
        """
        job, _ = await self._reader.read(checked_id(job_id))
        if job["state"] not in FINAL_STATES - {"done"}:
            raise ArgumentError(
                f"job {job_id!r} is {job['state']}: only a failed, cancelled or expired job can "
                "be retried"
            )
        if not job["request"]:
            raise ArgumentError(
                f"the request of job {job_id!r} was not stored, so submit it again; that of a "
                f"failed job is in the topic '{self._name}.failed'"
            )
        after = await self.after(job_id) if job["inputs"] else []
        owner, old = job["owner"] or None, stored_message(job["request"], job_id)
        again = submission_of([], None, owner=owner, priority=job["priority"], after=after)
        del old.metadata[JOB_ID]
        again.messages = [message := Message(old.payload, metadata=old.metadata, key=old.key)]
        again.ids = [message.uuid]
        if job["superseded"]:
            [again.options.superseded] = await self._store.run(("part", job_id, "superseded"))
        await self._store.steps_of(message).copy_from(self._store.steps_of(old))
        return (await self._send(again))[0]

    async def status(self, job_id: str) -> JobStatus:
        """The job at this moment. Raises `UnknownJob`."""
        return self._reader.describe(*await self._reader.read(checked_id(job_id)))

    async def after(self, job_id: str) -> builtins.list[str]:
        """The ids that the job was given as `after`."""
        job, _ = await self._reader.read(checked_id(job_id), 0)
        return [each for page in await self._reader.after(job_id, job["inputs"]) for each in page]

    async def steps(self, job_id: str) -> dict[str, bytes]:
        """The stored result of each of the job's steps, as JSON."""
        if not (request := (await self._reader.read(checked_id(job_id)))[0]["request"]):
            return {}
        return await self._store.steps_of(stored_message(request, job_id)).results()

    def watch(self, job_id: str) -> AsyncGenerator[JobStatus, None]:
        """The job's status now, and after each change up to a final state.

        Changes that follow each other quickly may come as one.
        """
        return self._reader.follow(checked_id(job_id), in_full=True)

    @overload
    async def result(
        self, job_id: str, timeout: float | timedelta | None = None, *, type: type[T]
    ) -> T: ...
    @overload
    async def result(
        self, job_id: str, timeout: float | timedelta | None = None, *, type: Any = None
    ) -> Any: ...
    async def result(
        self, job_id: str, timeout: float | timedelta | None = None, *, type: Any = None
    ) -> Any:
        """Wait for the job's end, and return its result or raise `JobError`.

        The result is decoded as `type`, and `Reject` is raised if it is not one. By default it has
        the worker's return type if this process has declared the worker, and is plain JSON data
        otherwise. After `timeout` it raises `TimeoutError`, and the job goes on.
        """
        seconds = None if timeout is None else check_duration("timeout", timeout, allow_zero=True)
        status, changes = None, self._reader.follow(checked_id(job_id), in_full=False, type=type)
        deadline = math.inf if seconds is None else anyio.current_time() + seconds
        with anyio.CancelScope() as waiting:
            async for status in changes:  # noqa: B007
                waiting.deadline = deadline  # only now, so that even 0 gets one look
        if status is None or status.state not in FINAL_STATES:
            raise TimeoutError(f"job {job_id} has not ended within {seconds:g} s")
        if status.state != "done":
            raise JobError(status)
        return status.result

    async def cancel(self, job_id: str) -> bool:
        """End a job, interrupting it if it is running. False if it had already ended."""
        if not (reply := (await self._store.ask(("cancel", checked_id(job_id))))[0]):
            raise self._reader.unknown(job_id)
        return bool(reply[0])

    async def cancel_all(self, key: str | None = None, owner: str | int | None = None) -> int:
        """Cancel the unfinished jobs of a key, of an owner, of both, or all. Returns how many."""
        owner, cancelled = checked_owner(owner), 0
        if key is None:
            sets = _sets_of(owner, ["delayed", "queued", "running"])
        else:
            sets = [f"{kind}:{valid_text(check_name('key', key))}" for kind in ("later", "key")]
        for name in sets * 2:  # Meanwhile a job may move to a set that has been passed.
            before = "~"
            while before:
                [(count, before)] = await self._store.ask(("cancel_page", name, before, owner))
                cancelled += count
        return cancelled

    async def list(
        self,
        owner: str | int | None = None,
        state: State | None = None,
        limit: int = 100,
        *,
        before: str | None = None,
    ) -> builtins.list[JobStatus]:
        """The newest jobs, newest first: all, or only those of one owner or in one state.

        For the next page, pass the last job's id as `before`.

        A job that is not due yet is dated by when it will be.
        """
        states: tuple[str, ...] = get_args(State)
        if state is not None and state not in states:
            raise ArgumentError(f"state must be one of {', '.join(states)}, not {state!r}")
        states = (*((state,) if state else states), *(["delayed"] * (state in (None, "queued"))))
        sets, before = (
            _sets_of(checked_owner(owner), states),
            before and checked_id(before, "before"),
        )
        return await self._reader.newest(sets, check_count("limit", limit), before)

    async def counts(self, owner: str | int | None = None) -> dict[State, int]:
        """How many jobs are kept in each state: all, or one owner's."""
        sets = _sets_of(checked_owner(owner), ["delayed", *get_args(State)])
        delayed, *counts = await self._store.ask(*[("count", name) for name in sets])
        return dict(zip(get_args(State), [counts[0] + delayed, *counts[1:]], strict=True))

    async def stats(self) -> JobStats:
        """How the queue is doing, over all processes."""
        overview, sums = await self._store.ask(("overview",), ("totals",))
        totals = Counter(sums or {})
        started, ended = totals["started"], totals["ended"]
        return JobStats(
            queued=overview["queued"],
            running=overview["running"],
            waiting_time=totals["waited"] / 1000 / started if started else None,
            failed_share=totals["failed"] / ended if ended else None,
            retries_per_job=max(totals["attempts"] / ended - 1, 0.0) if ended else None,
            paused=overview["paused"] or None,
        )

    async def pause_intake(self, reason: str) -> None:
        """Have `submit` raise `IntakePaused` in every process. Queued jobs still run."""
        await self._store.run(("pause", valid_text(check_name("reason", reason))))

    async def resume_intake(self) -> None:
        """Undo `pause_intake`."""
        await self._store.run(("pause", ""))

    async def aclose(self) -> None:
        """Drop the connections that were opened from a URL. The bus stays open."""
        await self._store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _send(self, submission: Submission) -> builtins.list[str]:
        store = self._store
        for page in pages_of(submission.after):
            if unknown := (await store.ask(("unknown", page)))[0]:
                raise self._reader.unknown(unknown)
        with self._sending(submission):
            for text, count in submission.texts():
                [paused] = await store.ask(("submit", text, count))
                if paused and (await store.ask(("unknown", submission.ids[-1:])))[0]:
                    raise IntakePaused(paused)
        return submission.ids

    async def _send_in(self, run: Run, submission: Submission) -> str:
        if not isinstance(store := self._store, SqlStore):
            raise ArgumentError("submit_in needs the jobs in SQLite or Postgres: pass it as store=")
        options, key = submission.options, valid_text(submission.messages[0].key or "")
        summary = JobEntry(
            submission.ids[0], 0, 0, "queued", "", options.priority, options.owner, key
        )
        with self._sending(submission):
            [(text, _)] = submission.texts()
            paused, unknown = await store.submit_in(run, text, summary, submission.after)
        if paused or unknown:
            raise self._reader.unknown(unknown) if unknown else IntakePaused(paused)
        return summary.id

    def _sending(self, submission: Submission) -> AbstractContextManager[object]:
        """A traced bus makes its spans for jobs too, though they are not published."""
        sending = getattr(self._bus, "sending", None)
        return nullcontext() if sending is None else sending(self._name, submission.messages)

    async def _backlog(self) -> Backlog:
        [counts] = await self._store.ask(("overview",))
        oldest = counts["oldest"] / 1000 if counts["queued"] else None
        return Backlog(counts["queued"], counts["running"], oldest)


async def queues(bus: Any, store: Any = None) -> list[str]:
    """The names of the job queues that a bus, or its `store`, has."""
    found = _store_for("", bus, store, None, 0)
    try:
        return await found.queues()
    finally:
        await found.aclose()


def _sets_of(owner: str, states: Iterable[str]) -> list[str]:
    return [f"owner:{state}:{owner}" if owner else f"state:{state}" for state in states]


def _store_for(name: str, bus: Any, store: Any, redis: Any, keep_for: float) -> JobStore:
    link = link_store("a JobQueue", store, redis=redis, default=bus)
    backend = inspect.unwrap(link.get())  # type: ignore[arg-type]
    for method, kind in _STORES.items():
        if hasattr(backend, method):
            return kind(link, name, milliseconds(keep_for))
    raise ArgumentError("this backend cannot keep jobs: pass Redis, SQLite or Postgres as store=")
