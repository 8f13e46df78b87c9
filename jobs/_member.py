"""One worker's share of a queue: a subscription whose messages are the store's next jobs.

It takes a job only when a call can start, so that what comes later with a higher priority is not
kept waiting, and holds it under a lease until its end has been published. Each renewal says what
the store thinks that it holds. That one comparison finds cancels, a lost lease and lost replies.
"""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import anyio

from headrace import BrokerError, EarlierError, Message, PublishError
from headrace.backend import HandBack, derived_uuid, release
from headrace.jobs._intake import Intake
from headrace.jobs._source import Taker
from headrace.jobs._store import JOB_ID, Step, Store, milliseconds, stored_message
from headrace.lowlevel import HandlerContext, Notifier, background

_RENEWAL_INTERVAL = 1.0
_SHORTEST_INTERVAL = 0.02
_RECONNECTING = 3.0  # After an outage, the others get this long to renew their leases.


@dataclass(frozen=True, slots=True)
class Settings:
    """A queue, and how its worker is to run."""

    queue: str
    bus: Any
    store: Store
    lease: float
    concurrency: int
    max_attempts: int
    max_per_owner: int


@dataclass(slots=True, eq=False)
class Taken:
    """A job that this member holds. It is the `receipt` of its message.

    Attributes:
        started: The attempt that taking it began, and the job's wait, until a call makes it.
        scope: Interrupts the function, while a call is in the worker.
        result: What is to be stored with the ack.
        ending: The final state, attempts and error, once the store has given them.
        announced: Whether a call has returned the messages that say so.
        acked: Whether its message has been committed.
    """

    id: str
    ticket: str
    message: Message
    started: tuple[int, Any] | None = None
    scope: anyio.CancelScope | None = None
    result: str | None = None
    ending: list[Any] | None = None
    announced: bool = False
    acked: bool = False


class Member:
    """Use it through `opened`.

    Attributes:
        is_plain: Whether the handler has no middleware. Then a result is stored with its ack, and
            in a backlog taking a job starts it, so that a quick job waits for no round trip.
    """

    def __init__(self, settings: Settings, context: HandlerContext) -> None:
        self.is_plain = not context.middlewares
        self.jobs: dict[str, Taken] = {}
        self._settings, self._context, self._store = settings, context, settings.store
        self._lease = milliseconds(settings.lease)
        self._taker = Taker()
        self._taking: set[str] = set()
        self._active: set[Taken] = set()
        self._paused = self._awaited = self._renew_now = self._unannounced = False
        self._in_backlog = False
        self._failure: Exception | None = None
        self._changed = Notifier()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Member"]:
        await self._store.take(("overview",))  # So that a store out of reach fails the start.
        queue, log = self._settings.queue, self._context.log
        async with self._settings.bus.subscribe(queue, group=f"{queue}.workers") as subscription:
            self._intake = intake = Intake(subscription, self._store, log, self._is_in_hurry)
            loops = intake.keep_reading, intake.keep_acking, self._keep_lease, self._keep_announcing
            try:
                async with (
                    self._store.listening("work", self._on_event),
                    background(*(partial(self._until_failure, loop) for loop in loops)) as tasks,
                ):
                    self._tasks = tasks
                    yield self
            finally:
                await release(self._leave)

    async def fetch(self, limit: int) -> list[Message]:
        def room() -> int:
            if self._failure is not None:
                raise self._failure
            free = 0 if self._paused else self._settings.concurrency - len(self._active)
            return min(free, limit)

        taken: list[Taken] = await self._taker.next_batch(room, self._take)
        self._active.update(taken)
        return [job.message for job in taken]

    async def commit(self, messages: Sequence[Message]) -> None:
        jobs: list[Taken] = [message.receipt for message in messages]
        for job in jobs:
            job.acked = True
        await self._conclude([job for job in jobs if job.scope is None])

    def order_by(self, key_of: object, share: object) -> None:
        """The store keeps keys in order in any case."""

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        steps = []
        for each in keys:
            job, error = each.message.receipt, each.last_error
            note = json.dumps([each.attempt, error and str(error), error and error.hopeless])
            wait = milliseconds(max(each.due - monotonic(), 0))
            steps.append(("hand_back", job.id, job.ticket, wait, note))
        await self._store.take(*steps)
        for each in keys:
            self.drop(each.message.receipt)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._taker.changed.notify()

    def begin_call(self, job: Taken) -> anyio.CancelScope:
        """Returns the scope that is cancelled if the job ends meanwhile."""
        self._active.add(job)
        job.scope = anyio.CancelScope()
        return job.scope

    def end_call(self, job: Taken) -> None:
        job.scope = None
        self.free_slot(job)
        if job.acked:  # by middleware, ahead of the call's end
            self._tasks.start_soon(self._conclude_or_drop, [job])

    def free_slot(self, job: Taken) -> None:
        self._active.discard(job)
        self._taker.changed.notify()

    def drop(self, job: Taken) -> None:
        """Stop working on a job. If the store still has it as ours, a renewal gives it back."""
        if self.jobs.get(job.id) is job:
            del self.jobs[job.id]
        job.message.withdraw(cancel=True)
        self.free_slot(job)

    def endings(self, job: Taken) -> list[Message]:
        """The messages that tell of a job's end."""
        assert job.ending is not None
        (state, attempts, error, _), queue, source = job.ending, self._settings.queue, job.message
        ending = {JOB_ID: job.id, "state": state, "attempts": attempts, "error": error or None}
        outputs = [Message.of(ending, to=f"{queue}.finished")]
        if state == "failed":
            details = {JOB_ID: job.id, "attempts": str(attempts), "error": error}
            outputs.append(Message(source.payload, metadata=details, to=f"{queue}.failed"))
        for output in outputs:
            output.uuid, output.key = derived_uuid(f"{output.to}\0{source.uuid}"), source.key
        return outputs

    def tell(self, event: str, *details: object) -> None:
        """Call a method of each observer."""
        for observer in self._context.observers:
            try:
                getattr(observer, event)(self._context.info, *details)
            except Exception as error:
                self._context.log.error("an observer failed", error)

    async def _take(self, limit: int) -> tuple[list[Taken], int]:
        attempts = self._settings.max_attempts if self.is_plain and self._in_backlog else 0
        self._taking.add(ticket := self._taker.ticket())
        try:
            step = "take", self._taker.name, self._lease, ticket, limit
            [(rows, wait)] = await self._store.take((*step, self._settings.max_per_owner, attempts))
        finally:
            self._taking.remove(ticket)
        self._in_backlog = len(rows) == limit
        if not self._in_backlog:
            self._intake.check(())
        return [self._hold(ticket, *row) for row in rows], wait

    def _hold(self, ticket: str, job_id: str, request: str, *details: Any) -> Taken:
        since, attempts, crashes, handed_back, started, waited = details
        if earlier := self.jobs.get(job_id):
            self.drop(earlier)
        message = stored_message(request)
        message.receipt = self.jobs[job_id] = job = Taken(job_id, ticket, message)
        message.published_at, message.deliveries = since / 1000, crashes + 1
        job.started = (attempts, waited) if started else None
        if handed_back:
            message.attempt, error, hopeless = json.loads(handed_back)
            message.last_error = None if error is None else EarlierError(error, hopeless=hopeless)
        return job

    async def _conclude(self, jobs: list[Taken]) -> None:
        """End the jobs that no call has ended, publish what none has, and let go of them."""
        if unrecorded := [job for job in jobs if job.ending is None]:
            endings = await self._store.take(*map(_last_step, unrecorded))
            for job, ending in zip(unrecorded, endings, strict=True):
                job.ending = ending or None
        await self._announce([job for job in jobs if job.ending and not job.announced])
        if done := [job for job in jobs if job.announced]:
            await self._store.take(*[("release", job.id, job.ticket) for job in done])
            self._intake.check([job.id for job in done])
        for job in jobs:
            job.message.receipt = None  # Breaks the cycle.
            if self.jobs.get(job.id) is job:
                del self.jobs[job.id]

    async def _conclude_or_drop(self, jobs: list[Taken]) -> None:
        try:
            await self._conclude(jobs)
        except BrokerError:
            for job in jobs:
                self.drop(job)

    async def _announce(self, jobs: list[Taken]) -> None:
        """Those that cannot be published now are left to `_keep_announcing`."""
        endings, unsent = [self.endings(job) for job in jobs], set[Message]()
        for index in (0, 1):
            if outputs := [each[index] for each in endings if len(each) > index]:
                try:
                    await self._settings.bus.publish(outputs[0].to, *outputs)
                except Exception as error:
                    unsent.update((isinstance(error, PublishError) and error.unsent) or outputs)
                    self._context.log.warning("cannot announce a job's end yet", error=str(error))
        for job, outputs in zip(jobs, endings, strict=True):
            if job.ending and unsent.isdisjoint(outputs):
                job.announced = True
                self.tell("job_ended", job.ending[0], None)

    async def _keep_announcing(self) -> None:
        while True:
            await self._changed.until(lambda: self._unannounced)
            self._unannounced, jobs = False, []
            self._taking.add(ticket := self._taker.ticket())
            with suppress(BrokerError):
                [rows] = await self._store.take(
                    ("take_ended", self._taker.name, self._lease, ticket)
                )
                jobs = [self._hold(ticket, *row) for row in rows]
            self._taking.remove(ticket)
            for job in jobs:
                job.acked = True
            await self._conclude_or_drop(jobs)
            self._unannounced |= any(job.announced for job in jobs)
            await anyio.lowlevel.checkpoint()

    async def _keep_lease(self) -> None:
        lease, in_touch_since = self._settings.lease, monotonic()
        while True:
            self._renew_now = False
            try:
                await self._renew(evict=monotonic() - in_touch_since > min(lease, _RECONNECTING))
            except BrokerError as error:
                if error.permanent:
                    raise
                in_touch_since = monotonic()
            await anyio.sleep(_SHORTEST_INTERVAL)
            with anyio.move_on_after(min(lease / 3, _RENEWAL_INTERVAL)):
                await self._changed.until(lambda: self._renew_now)

    async def _renew(self, *, evict: bool) -> None:
        before, renewal = list(self.jobs.values()), ("renew", self._taker.name, self._lease, evict)
        held, overview = await self._store.take(renewal, ("overview",))
        has_ended = {(job_id, ticket): ended for job_id, ticket, ended in held}
        for job in before:
            if (job.acked and job.scope is None) or job.ending or job.result is not None:
                continue
            if (ended := has_ended.get((job.id, job.ticket))) and job.scope is not None:
                job.scope.cancel()
            elif ended is not False:
                self.drop(job)
        ours = {(job.id, job.ticket) for job in self.jobs.values()}
        if strays := [each for each in has_ended.keys() - ours if each[1] not in self._taking]:
            await self._store.take(*[("hand_back", *each, 0, "") for each in strays])
        self._awaited = overview["awaited"]
        self._unannounced |= overview["unannounced"] or bool(strays)
        self._changed.notify()
        self._intake.check()
        counts = {name: overview[name] for name in ("queued", "running", "delayed")}
        counts |= {"oldest": overview["oldest"] / 1000, "paused": int(bool(overview["paused"]))}
        self.tell("jobs_counted", counts)

    async def _leave(self) -> None:
        await self._store.take(("leave", self._taker.name, False))
        with suppress(anyio.EndOfStream):
            await self._intake.ack_ended()

    async def _until_failure(self, loop: Callable[[], Awaitable[None]]) -> None:
        """The next fetch raises what ends a loop. After an error that may pass, it goes on."""
        while self._failure is None:
            try:
                await loop()
            except (BrokerError, anyio.EndOfStream) as error:
                self._failure = error
                self._taker.changed.notify()
            except Exception as error:
                self._context.log.error("reading the queue failed; trying again", error)
                await anyio.sleep(_RENEWAL_INTERVAL)

    def _is_in_hurry(self) -> bool:
        return self._awaited or (self._taker.found_none and not self._paused)

    def _on_event(self, event: str | None) -> None:
        if event != "ended":
            self._taker.look_now()
        if event != "ready":
            self._renew_now = True
            self._changed.notify()


def _last_step(job: Taken) -> Step:
    if job.result is not None:
        return "finish", job.id, job.result, "done", job.ticket, job.ticket
    return "claim", job.id, job.ticket, "none", 0  # With no attempt allowed, it ends.
