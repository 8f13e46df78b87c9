"""The handler function that turns a message into one attempt at a job."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    BrokerError,
    HandlerInfo,
    Message,
    Observer,
    Publisher,
    Reject,
    RetryLater,
)
from headrace.backend import derived_uuid, release, retry
from headrace.jobs._status import FINAL_STATES
from headrace.jobs._store import Outcome, Record, Store
from headrace.lowlevel import (
    Function,
    HandlerContext,
    Log,
    Notifier,
    background,
    check_name,
    describe,
    task_group,
)

T = TypeVar("T")

JOB_ID = "job_id"

_LONGEST_ERROR = 2000


class Job:
    """What a worker function knows of its job. The queue makes it.

    Attributes:
        id: What `submit` returned.
        attempt: 1 for the first, crashes included.
    """

    __slots__ = ("id", "attempt", "_report")

    def __init__(self, job_id: str, report: Callable[[str], Awaitable[None]]) -> None:
        self.id = job_id
        self.attempt = 0
        self._report = report

    async def progress(self, stage: str) -> None:
        """Tell those who wait what is being done now. In an outage, the job just goes on."""
        check_name("stage", stage)
        with suppress(BrokerError):
            await self._report(stage)


class _Run(Job):
    """One attempt, under the name by which the store knows it."""

    __slots__ = ("name", "scope")

    def __init__(self, message: Message, store: Store) -> None:
        job_id = (message.metadata.get(JOB_ID) or message.uuid).encode(errors="backslashreplace")
        self.name, self.scope = secrets.token_hex(8), anyio.CancelScope()
        super().__init__(job_id.decode(), partial(store.progress, job_id.decode(), self.name))


class Worker(Observer):
    """Claims a job, runs the function, and records how that went before the message is acked.

    It observes its handler, to end the jobs whose messages middleware acks in its place.
    """

    context: HandlerContext

    def __init__(
        self,
        func: Callable[..., Any],
        queue: str,
        bus: Publisher,
        store: Store,
        concurrency: int,
        max_attempts: int,
    ) -> None:
        if hasattr(func, "handler_defaults"):
            raise ArgumentTypeError(
                "a job's function cannot be wrapped: add worker processes instead"
            )
        self.function = Function(func, reads="json", second=Job)
        self.handler_functions = [self.function]
        self._queue = queue
        self._bus = bus
        self._store = store
        self._concurrency = concurrency
        self._max_attempts = max_attempts
        self._running: dict[str, set[_Run]] = {}
        self._to_check: set[str] = set()
        self._interrupted = Notifier()
        self._ended_here: set[Message] = set()
        self._log = Log(queue=queue)

    async def __aenter__(self) -> None:
        self._call = self.function.caller(threads=self._concurrency)
        await self._store.overview()  # So that a store out of reach fails the start.
        self._exits = AsyncExitStack()
        await self._exits.enter_async_context(
            self._store.listening("interrupts", self._on_interrupt)
        )
        await self._exits.enter_async_context(background(self._interrupt_ended_jobs))
        self._tasks = await self._exits.enter_async_context(task_group())

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._exits.__aexit__(*exc_info)

    async def __call__(self, message: Message) -> list[Message]:
        job = _Run(message, self._store)
        runs = self._running.setdefault(job.id, set())
        runs.add(job)
        try:
            record = await self._attempt(job, message)
        except anyio.get_cancelled_exc_class():
            await self._note_interruption(job, message)
            raise
        finally:
            runs.remove(job)
            if not runs:
                del self._running[job.id]
        if message.acked is None:
            self._ended_here.add(message)
        return [] if record is None else self._endings(job, message, record)

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        if message in self._ended_here:
            self._ended_here.remove(message)
        elif acked:
            self._tasks.start_soon(self._end_dropped_job, message)

    async def _end_dropped_job(self, message: Message) -> None:
        job = _Run(message, self._store)
        if job.id in self._running:  # It was acked early, and will end by itself.
            return
        claim = partial(self._store.claim, job.id, message.uuid, job.name, max_attempts=0)
        try:
            if (record := await self._keep_trying(claim)) is not None:
                for ending in self._endings(job, message, record):
                    await self._bus.publish(ending.to or "", ending)
        except BrokerError as error:
            self._log.error("could not announce a job's end", job_id=job.id, error=str(error))

    async def _attempt(self, job: _Run, message: Message) -> Record | None:
        """The job's final state, or None if this message is a spare copy. Raises to be retried."""
        claim = partial(self._store.claim, job.id, message.uuid, job.name, self._max_attempts)
        record = await self._keep_trying(claim, even_if_stopping=False)
        if record is None or record.state != "running":
            return record
        job.attempt = record.attempts
        try:
            with job.scope:
                return await self._finish(job, "done", await self._result_of(job, message))
        except RetryLater:
            record = await self._finish(job, "refund", b"")
            if record is None or record.state not in FINAL_STATES:
                raise
        except Exception as error:
            record = await self._fail(job, describe(error), isinstance(error, Reject))
            if record is None or record.state not in FINAL_STATES:
                raise
            if record.state == "failed":
                self._log.error("job failed", error, job_id=job.id, attempts=job.attempt)
        else:  # It was interrupted because it has ended; a claim says how.
            record = await self._keep_trying(claim)
        return record

    async def _result_of(self, job: _Run, message: Message) -> bytes:
        await anyio.lowlevel.checkpoint_if_cancelled()
        result = await self._call(self.function.decode(message), job, message)
        try:
            return Message.of(result).payload
        except (ArgumentError, ArgumentTypeError) as error:
            raise Reject(f"the job's result cannot be stored: {error}") from None

    async def _fail(self, job: _Run, reason: str, hopeless: bool) -> Record | None:
        detail = reason[:_LONGEST_ERROR].encode(errors="replace")
        is_last = hopeless or job.attempt >= self._max_attempts
        return await self._finish(job, "failed" if is_last else "retry", detail)

    async def _note_interruption(self, job: _Run, message: Message) -> None:
        if self.context.stopping or message.withdrawn or not job.attempt:
            await release(partial(self._finish, job, "refund", b""))
        else:
            await release(partial(self._fail, job, "it timed out, or was interrupted", False))

    async def _finish(self, job: _Run, outcome: Outcome, detail: bytes) -> Record | None:
        return await self._keep_trying(
            partial(self._store.finish, job.id, job.name, outcome, detail)
        )

    async def _keep_trying(
        self, step: Callable[[], Awaitable[T]], *, even_if_stopping: bool = True
    ) -> T:
        """Repeat a step through an outage, which so costs neither an attempt nor finished work."""

        def failed(error: BrokerError, _failures: int) -> None:
            if self.context.stopping and not even_if_stopping:
                raise RetryLater(0) from None
            self._log.warning("cannot record a job's state; trying again", error=str(error))

        return await retry(step, failed)

    def _endings(self, job: _Run, message: Message, record: Record) -> list[Message]:
        ending = {JOB_ID: job.id, "state": record.state, "attempts": record.attempts}
        outputs = [Message.of(ending | {"error": record.error}, to=f"{self._queue}.finished")]
        if record.state == "failed":
            details = {
                JOB_ID: job.id,
                "attempts": str(record.attempts),
                "error": record.error or "",
            }
            outputs.append(Message(message.payload, metadata=details, to=f"{self._queue}.failed"))
        for output in outputs:
            output.uuid = derived_uuid(f"{output.to}\0{message.uuid}")
        return outputs

    def _on_interrupt(self, job_id: str | None) -> None:
        self._to_check.update(self._running if job_id is None else self._running.keys() & {job_id})
        self._interrupted.notify()

    async def _interrupt_ended_jobs(self) -> None:
        while True:
            await self._interrupted.until(lambda: self._to_check)
            job_id = self._to_check.pop()
            found = await self._keep_trying(partial(self._store.read, job_id))
            if found is not None and found[0].state in FINAL_STATES:
                for job in self._running.get(job_id, ()):
                    job.scope.cancel()
