"""The handler function that turns a message into one attempt at a job."""

import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from headrace import (
    BrokerError,
    HandlerInfo,
    Message,
    Observer,
    Reject,
    RetryLater,
)
from headrace.backend import release, retry
from headrace.jobs._job import Job
from headrace.jobs._member import Member, Settings, Taken
from headrace.jobs._reading import Reader
from headrace.jobs._requests import JOB_ID, stored_message, valid_text
from headrace.jobs._status import FINAL_STATES
from headrace.jobs._store import LARGEST_REQUEST, Command, milliseconds
from headrace.lowlevel import (
    Function,
    HandlerContext,
    Steps,
    delivery_of,
    describe,
    is_hopeless,
    traceback_of,
)

_LONGEST_TEXT = 2000  # characters of an error or a stage
_LONGEST_TRACEBACK = 8000
_INTERRUPTED = "it timed out, or was interrupted"


class Worker(Observer):
    """Claims a job, runs the function, and records how that went before the message is acked.

    It observes its handler, to learn of a pause and of calls that middleware ends in its place.
    """

    context: HandlerContext

    def __init__(self, func: Callable[..., Any], settings: Settings, reader: Reader) -> None:
        self.function = Function(func, reads="json", second=Job)
        self.handler_functions = getattr(func, "handler_functions", [self.function])
        self._settings, self._reader = settings, reader
        self._member: Member

    async def __aenter__(self) -> None:
        self._call = self.function.caller(threads=self._settings.concurrency)
        if isinstance(func := self.function.func, AbstractAsyncContextManager):
            await func.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> None:
        if isinstance(func := self.function.func, AbstractAsyncContextManager):
            await func.__aexit__(*exc_info)

    @asynccontextmanager
    async def subscribed(self) -> AsyncIterator[Member]:
        """The handler's subscription."""
        self._member = Member(self._settings, self.context)
        async with self._member.opened():
            yield self._member

    async def __call__(self, message: Message) -> None:
        member = self._member
        if (taken := message.receipt) is None:  # Middleware has made a copy.
            job_id = message.metadata.get(JOB_ID)
            taken = next((each for each in member.lease.held if each.id == job_id), None)
        if taken not in member.lease.held:
            return
        started, taken.started = taken.started, None
        run = taken.ticket if started else secrets.token_hex(8)
        member.begin_call(taken, job := Job(taken.id, partial(self._progress, taken.id, run)))
        try:
            if started is None:
                claim = "claim", taken.id, taken.ticket, run, self._settings.max_attempts
                if not (reply := await self._record(taken, claim)):
                    return
                started = reply[1], reply[3]
            job.attempt, waited = started
            if waited is not False:
                member.measured("job_wait", waited / 1000)
            if job.attempt > 1:
                member.measured("job_retries")
            await self._attempt(taken, job, run, message)
        except anyio.get_cancelled_exc_class() as error:
            # A shutdown or a lost lease spends no attempt: the store uncounts it with the lease.
            if job.attempt and not (self.context.stopping or taken.message.withdrawn):
                await release(partial(self._fail, taken, job, run, error))
                if taken not in member.lease.held:
                    taken.message.withdraw()
            raise
        finally:
            member.end_call(taken)

    def steps_for(self, message: Message) -> Steps:
        steps = self._settings.store.steps_of(message)
        if message.receipt is not None:
            message.receipt.steps = steps
        return steps

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        if (taken := message.receipt) is not None and taken.call is None:
            self._member.free_slot(taken)

    def state_changed(self, handler: HandlerInfo, state: str) -> None:
        if hasattr(self, "_member"):
            self._member.pause(state == "paused")

    async def _attempt(self, taken: Taken, job: Job, run: str, message: Message) -> None:
        """Returns once the job has ended, has a result, or is another's. Raises to be retried."""
        try:
            if taken.inputs or taken.superseded:
                await retry(partial(self._read_others, taken, job), self._cannot_reach)
            function = self.function
            result = function.encode(await self._call(function.decode(message), job, message))
            if len(result) > LARGEST_REQUEST:
                raise Reject(f"the result cannot be stored: it has over {LARGEST_REQUEST:,} bytes")
            taken.result = result.decode()
        except (Exception, SystemExit) as error:
            if isinstance(error, RetryLater) and not error.counts:
                wait = milliseconds(error.seconds)
                await self._record(taken, ("postpone", taken.id, taken.ticket, wait))
                raise
            if await self._fail(taken, job, run, error):
                raise
        else:
            if message.acked is False:
                taken.result = None
            elif not self._member.is_plain:
                await self._record(taken, ("finish", taken.id, taken.result, taken.ticket))

    async def _read_others(self, taken: Taken, job: Job) -> None:
        job.inputs = await self._reader.inputs(taken.id, taken.inputs)
        if taken.superseded:
            [lines] = await self._settings.store.run(("part", taken.id, "superseded"))
            messages = [stored_message(line, taken.id) for line in lines.split("\n") if line]
            job.superseded = [self._reader.request_in(message) for message in messages]

    async def _progress(self, job_id: str, run: str, stage: str) -> None:
        with suppress(BrokerError):
            await self._settings.store.run(
                ("progress", job_id, run, valid_text(stage[:_LONGEST_TEXT]))
            )

    async def _fail(self, taken: Taken, job: Job, run: str, error: BaseException) -> bool:
        """Record a failed attempt, and return whether another follows."""
        left = 0 if is_hopeless(error) else self._settings.max_attempts - job.attempt
        is_raised = isinstance(error, Exception | SystemExit)
        reason = describe(error)[:_LONGEST_TEXT] if is_raised else _INTERRUPTED
        if len(trace := traceback_of(error)) > _LONGEST_TRACEBACK:
            trace = f"{trace[: _LONGEST_TRACEBACK // 2]}\n...\n{trace[-_LONGEST_TRACEBACK // 2 :]}"
        delivery = delivery_of(taken.message)
        goes_on = await self._record(
            taken, ("fail", job.id, trace, taken.ticket, run, reason, left < 1)
        )
        if left < 1 and not taken.message.withdrawn:
            self.context.log.error("job failed", error, job_id=job.id, attempts=job.attempt)
        if delivery is not None:
            delivery.failure = "job_failed" if left < 1 else ""
            if left < 1 and isinstance(error, Exception):
                delivery.last_error = error
            delivery.outlook = f"job {job.id} has {left} attempt{'s' * (left != 1)} left"
        return bool(goes_on)

    async def _record(self, taken: Taken, command: Command) -> Any:
        """The command's reply if the job goes on here, else None.

        It is repeated through an outage, which so costs neither an attempt nor finished work.
        """
        failed = self._cannot_claim if command[0] == "claim" else self._cannot_reach
        taken.is_recording = True
        try:
            [reply] = await retry(partial(self._settings.store.run, command), failed)
        finally:
            taken.is_recording = False
        if not reply:
            self._member.drop(taken)
        elif reply[0] in FINAL_STATES:
            self._member.ended(taken, reply)
        else:
            return reply
        return None

    def _cannot_claim(self, error: BrokerError, failures: int) -> None:
        if self.context.stopping:
            raise RetryLater(0) from None
        self._cannot_reach(error, failures)

    def _cannot_reach(self, error: BrokerError, _failures: int) -> None:
        self.context.log.warning("cannot record a job's state; trying again", error=str(error))
