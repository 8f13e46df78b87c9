"""The handler function that turns a message into one attempt at a job."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    BrokerError,
    HandlerInfo,
    Message,
    Observer,
    Reject,
    RetryLater,
)
from headrace.backend import release, retry
from headrace.jobs._member import Member, Settings, Taken
from headrace.jobs._status import FINAL_STATES
from headrace.jobs._store import Step, job_id_of, valid_text
from headrace.lowlevel import Function, HandlerContext, Log, check_name, describe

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


class Worker(Observer):
    """Claims a job, runs the function, and records how that went before the message is acked.

    It observes its handler, to learn of a pause and of calls that middleware ends in its place.
    """

    context: HandlerContext

    def __init__(self, func: Callable[..., Any], settings: Settings) -> None:
        if hasattr(func, "handler_defaults"):
            raise ArgumentTypeError(
                "a job's function cannot be wrapped: add worker processes instead"
            )
        self.function = Function(func, reads="json", second=Job)
        self.handler_functions = [self.function]
        self._settings = settings
        self._member: Member
        self._log = Log(queue=settings.queue)

    async def __aenter__(self) -> None:
        self._call = self.function.caller(threads=self._settings.concurrency)

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    @asynccontextmanager
    async def subscribed(self) -> AsyncIterator[Member]:
        """The handler's subscription."""
        self._member = Member(self._settings, self.context)
        async with self._member.opened():
            yield self._member

    async def __call__(self, message: Message) -> list[Message]:
        member = self._member
        if (taken := message.receipt or member.jobs.get(job_id_of(message))) is None:
            raise Reject("middleware gave the worker a message that is not one of its jobs")
        scope = member.begin_call(taken)
        try:
            await self._attempt(taken, message, scope)
        finally:
            member.end_call(taken)
        if taken.ending is None or taken.acked or message.acked:
            return []
        if not taken.announced:
            taken.announced = True
            member.tell("job_ended", taken.ending[0], message)
        return member.endings(taken)

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        if (taken := message.receipt) is not None and taken.scope is None:
            self._member.free_slot(taken)

    def state_changed(self, handler: HandlerInfo, state: str) -> None:
        if hasattr(self, "_member"):
            self._member.pause(state == "paused")

    async def _attempt(self, taken: Taken, message: Message, scope: anyio.CancelScope) -> None:
        """Returns once the job has ended, has a result, or is another's. Raises to be retried."""
        started, taken.started = taken.started, None
        run = taken.ticket if started else secrets.token_hex(8)
        claim = "claim", taken.id, taken.ticket, run, self._settings.max_attempts
        job = Job(taken.id, partial(self._progress, taken.id, run))
        try:
            if started is None:
                if not (reply := await self._record(taken, claim, even_if_stopping=False)):
                    return
                started = reply[1], reply[3]
            job.attempt, waited = started
            self._member.tell(
                "job_started", job.attempt, None if waited is False else waited / 1000
            )
            result = None
            try:
                with scope:
                    result = await self._result_of(job, message)
            except RetryLater:
                if await self._record(taken, _finish(taken, run, "refund", "")):
                    raise
            except Exception as error:
                step = self._failure(taken, run, job, describe(error), isinstance(error, Reject))
                if await self._record(taken, step):
                    raise
                if taken.ending and taken.ending[0] == "failed":
                    self._log.error("job failed", error, job_id=job.id, attempts=job.attempt)
            else:
                if result is None:  # It was interrupted because it has ended; a claim says how.
                    await self._record(taken, claim)
                elif self._member.is_plain:
                    taken.result = result
                else:
                    await self._record(taken, _finish(taken, run, "done", result))
        except anyio.get_cancelled_exc_class():
            if self.context.stopping or message.withdrawn or not job.attempt:
                step = _finish(taken, run, "refund", "")
            else:
                step = self._failure(taken, run, job, "it timed out, or was interrupted", False)
            await release(partial(self._take, step))
            raise

    async def _result_of(self, job: Job, message: Message) -> str:
        result = await self._call(self.function.decode(message), job, message)
        try:
            return Message.of(result).payload.decode()
        except (ArgumentError, ArgumentTypeError, UnicodeError) as error:
            raise Reject(f"the job's result cannot be stored: {error}") from None

    async def _progress(self, job_id: str, run: str, stage: str) -> None:
        await self._settings.store.take(("progress", job_id, run, valid_text(stage)))

    def _failure(self, taken: Taken, run: str, job: Job, reason: str, hopeless: bool) -> Step:
        is_last = hopeless or job.attempt >= self._settings.max_attempts
        detail = reason[:_LONGEST_ERROR].encode(errors="replace").decode()
        return _finish(taken, run, "failed" if is_last else "retry", detail)

    async def _record(self, taken: Taken, step: Step, *, even_if_stopping: bool = True) -> Any:
        """The step's reply if the job goes on here, else None."""
        if not (reply := await self._take(step, even_if_stopping=even_if_stopping)):
            self._member.drop(taken)
        elif reply[0] in FINAL_STATES:
            taken.ending = reply
        else:
            return reply
        return None

    async def _take(self, step: Step, *, even_if_stopping: bool = True) -> Any:
        """Repeat a step through an outage, which so costs neither an attempt nor finished work."""

        def failed(error: BrokerError, _failures: int) -> None:
            if self.context.stopping and not even_if_stopping:
                raise RetryLater(0) from None
            self._log.warning("cannot record a job's state; trying again", error=str(error))

        return (await retry(partial(self._settings.store.take, step), failed))[0]


def _finish(taken: Taken, run: str, outcome: str, detail: str) -> Step:
    return "finish", taken.id, detail, outcome, taken.ticket, run
