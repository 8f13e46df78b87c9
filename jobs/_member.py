"""One worker's share of a queue: a subscription whose messages are the store's next jobs.

It takes a job only when a call can start, so that what comes later with a higher priority is not
kept waiting, and holds it under a lease until its end has been published. Each renewal says what
the store thinks that it holds. That one comparison finds cancels, a lost lease and lost replies.
"""

import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import anyio
import msgspec

from headrace import BrokerError, EarlierError, Message
from headrace.backend import HandBack, Lease, release
from headrace.jobs._announcer import Announcer, Holding
from headrace.jobs._job import Job
from headrace.jobs._requests import JOB_ID, stored_message, stored_request, valid_text
from headrace.jobs._source import Poller
from headrace.jobs._status import FINAL_STATES
from headrace.jobs._store import Command, JobStore, milliseconds
from headrace.lowlevel import REQUEUED_FOR, HandlerContext, Notifier, Steps, background

_LONGEST_UNCHECKED = 4.0
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 0.25
_RECONNECTING = 3.0  # After an outage, the others get this long to renew their leases.
_FULL_ROUND, _MOST_UNANNOUNCED = 200, 2000
_SMALL_BATCH = 16
_SLOW_STORE = 0.003
_LONGEST_GATHERING = 0.05


@dataclass(frozen=True, slots=True)
class Settings:
    """A queue, and how its worker is to run."""

    bus: Any
    store: JobStore
    lease: float
    concurrency: int
    max_attempts: int
    max_per_owner: int


@dataclass(slots=True, eq=False)
class Taken:
    """A job that this member holds. It is the `receipt` of its message.

    Attributes:
        is_exclusive: Whether a key or its owner's limit forbids it to run on without the lease.
        inputs: How many jobs it was to run after.
        superseded: Whether it has taken over other jobs' requests.
        started: The attempt that taking it began, and the job's wait, until a call makes it.
        call: What the function is given, while a call is in the worker.
        result: What is to be stored with the ack.
        steps: Its steps' results, if a call here has had any.
        is_recording: Whether its call waits for the store, whose reply will say if it has ended.
        acked: Whether its message has been committed.
    """

    id: str
    ticket: str
    message: Message
    is_exclusive: bool
    inputs: int
    superseded: bool
    started: tuple[int, Any] | None
    call: Job | None = None
    result: str | None = None
    steps: Steps | None = None
    is_recording: bool = False
    acked: bool = False


class Member:
    """Use it through `opened`.

    Attributes:
        is_plain: Whether the handler has no middleware. Then a result is stored with its ack, and
            in a backlog taking a job starts it, so that a quick job waits for no round trip.
    """

    def __init__(self, settings: Settings, context: HandlerContext) -> None:
        self.is_plain = not context.middlewares
        self.lease = Lease[Taken](
            settings.lease, self._gave_up, lambda job: job.is_exclusive and job.result is None
        )
        self.withdraw_expired = self.lease.withdraw_expired
        self._settings, self._context, self._store = settings, context, settings.store
        self._poller = Poller(context.log)
        self._name = valid_text(f"{socket.gethostname()}:{os.getpid()}/{self._poller.name}")
        self._identity = self._name, milliseconds(settings.lease)
        self._announcer = Announcer(
            settings.bus, self._store, context, self._announced, self._disown
        )
        self._owned: set[Holding] = set()  # A renewal gives back any other that the store lists.
        self._taking: set[str] = set()
        self._active: set[Taken] = set()
        self._finished: dict[Taken, None] = {}  # Their ends have yet to be stored.
        self._concluding = anyio.Lock(fast_acquire=True)
        self._latency = 0.0
        # With many slots, half of them work while the store fills the other half.
        self._batch = min(max(-(-settings.concurrency // 2), _SMALL_BATCH), settings.concurrency)
        self._releases: list[Command] = []  # They go with the next request.
        self._paused = self._renew_now = self._unannounced = False
        self._in_touch_since = monotonic()
        self._changed = Notifier()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Member"]:
        queue, poller = self._store.queue, self._poller
        async with self._settings.bus.subscribe(queue, group=f"{queue}.workers") as subscription:
            await self._renew()  # So that a store out of reach fails the start.
            loops = [partial(poller.keep_running, f) for f in (self._check, self._announce)]
            read = partial(poller.read_topic, subscription, self._receive)
            try:
                async with (
                    self._store.listening("work", self._on_event),
                    self.lease.kept(self._renew),
                    background(read, *loops) as self._tasks,
                ):
                    yield self
            finally:
                await release(self._leave)

    async def fetch(self, limit: int) -> list[Message]:
        limit = min(limit, self._batch)

        def room() -> int:
            is_held_up = self._paused or len(self._announcer.waiting) > _MOST_UNANNOUNCED
            return 0 if is_held_up else min(self._settings.concurrency - len(self._active), limit)

        return await self._poller.next_batch(room, self._take, self._gather)

    async def commit(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if (job := message.receipt) in self.lease.held:
                job.acked = True
                if job.call is None:
                    self._finished[job] = None

        def are_stored() -> bool:
            return not any(message.receipt in self._finished for message in messages)

        while not are_stored():
            if not (self._poller.is_idle or self._context.stopping):
                # In a backlog the next request for work is about to go, and takes them along.
                with anyio.move_on_after(_SHORTEST_INTERVAL):
                    await self._poller.changed.until(are_stored)
                if are_stored() or self._concluding.locked():
                    continue
            await self._conclude()

    def order_by(self, key_of: object, share: object) -> None:
        """The store keeps keys in order in any case."""

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        commands = []
        for each in keys:
            job, error = each.message.receipt, each.last_error
            note = msgspec.json.encode(
                [each.attempt, error and str(error), error and error.hopeless]
            )
            wait = milliseconds(max(each.due - monotonic(), 0))
            commands.append(("hand_back", job.id, job.ticket, wait, note.decode()))
        await self._store.run(*commands)
        for each in keys:
            self.drop(each.message.receipt)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._poller.changed.notify()

    def begin_call(self, job: Taken, call: Job) -> None:
        job.call, job.result = call, None
        self._active.add(job)

    def end_call(self, job: Taken) -> None:
        job.call = None
        self.free_slot(job)
        if job.message.withdrawn and job.message.receipt:
            self._disown((job.id, job.ticket))
            self._on_event("ended")
        elif job in self.lease.held and (job.acked or (self.is_plain and job.result is not None)):
            self._finished[job] = None
            if job.acked:  # by middleware, ahead of the call's end
                self._tasks.start_soon(self._try_to_conclude)

    def free_slot(self, job: Taken) -> None:
        self._active.discard(job)
        self._poller.changed.notify()

    def drop(self, job: Taken, *, cancel: bool = False) -> None:
        """Stop working on a job. Once its call has ended, a renewal gives it back."""
        self._gave_up(self.lease.withdraw([job], cancel=cancel))

    def ended(self, job: Taken, ending: list[Any]) -> None:
        """Have a job's end published, as the store has given it."""
        if self.lease.held.pop(job, None) is not None:
            job.message.receipt = None  # Breaks the cycle.
            self._announcer.add((job.id, job.ticket), job.message, ending, job.steps)
            self._changed.notify()

    def measured(self, name: str, value: float = 1) -> None:
        for observer in self._context.observers:
            try:
                observer.measured(self._context.info, name, value)
            except Exception as error:
                self._context.log.error("an observer failed", error)

    async def _take(self, limit: int) -> tuple[list[Message], int]:
        settings, asked_at = self._settings, monotonic()
        attempts = settings.max_attempts if self.is_plain and not self._poller.is_idle else 0
        self._taking.add(ticket := self._poller.ticket())
        command = "take", *self._identity, ticket, limit, settings.max_per_owner, attempts
        try:
            if self._active or self._batch == settings.concurrency or self._poller.is_idle:
                with self._due_releases() as releases:
                    rows, wait = await self._conclude(*releases, command)
            else:  # The results go with the request for the other half, while this half works.
                [(rows, wait)] = await self._store.ask(command)
        finally:
            self._taking.remove(ticket)
        self._latency = 0 if self._poller.is_idle else monotonic() - asked_at
        if not self.lease.held:  # Any that were held may have been lost before this request.
            self.lease.renewed(asked_at)
        return [self._hold(ticket, *row) for row in rows], wait

    def _hold(self, ticket: str, job_id: str, request: str, *details: Any) -> Message:
        since, attempts, crashes, handed_back, has_owner, inputs, superseded, start = details
        message = stored_message(request, job_id)
        is_exclusive = bool(message.key or (has_owner and self._settings.max_per_owner))
        started = (attempts, start[0]) if start else None
        job = Taken(job_id, ticket, message, is_exclusive, inputs, superseded, started)
        message.receipt, message.published_at, message.deliveries = job, since / 1000, crashes + 1
        if handed_back:
            message.attempt, error, hopeless = msgspec.json.decode(handed_back)
            message.last_error = None if error is None else EarlierError(error, hopeless=hopeless)
        self.lease.held[job] = message
        self._owned.add((job_id, ticket))
        self._active.add(job)
        return message

    async def _receive(self, messages: list[Message]) -> None:
        group, calls = self._context.info.group, []
        for message in messages:
            if message.metadata.get(REQUEUED_FOR, group) == group:
                job_id = valid_text(message.metadata.get(JOB_ID) or message.uuid)
                calls.append(
                    ("receive", job_id, stored_request(message), valid_text(message.key or ""))
                )
        await self._store.ask(*calls)

    async def _gather(self) -> None:
        """If the store is slow, give the other calls a moment to end, and so to share a request."""
        if self._latency > _SLOW_STORE:
            most = self._settings.concurrency - self._batch
            with anyio.move_on_after(min(self._latency, _LONGEST_GATHERING)):
                await self._poller.changed.until(lambda: len(self._active) <= most)

    async def _conclude(self, *others: Command) -> Any:
        """Store the results, and run other commands in the same call. Returns the last reply.

        A job that was acked with no result is allowed no attempt, and so fails.
        """
        async with self._concluding:
            jobs = list(self._finished)
            commands = [
                ("claim", job.id, job.ticket, "none", 0)
                if job.result is None
                else ("finish", job.id, job.result, job.ticket)
                for job in jobs
            ]
            send = self._store.ask if others else self._store.run
            replies = await send(*commands, *others) if jobs or others else [None]
            for job, ending in zip(jobs, replies, strict=False):
                del self._finished[job]
                if ending:
                    self.ended(job, ending)
                else:
                    self.drop(job)
        self._poller.changed.notify()
        return replies[-1]

    async def _try_to_conclude(self) -> None:
        with suppress(BrokerError):  # The next commit, request for work or renewal tries again.
            await self._conclude()

    async def _announce(self) -> None:
        """One round. To share a publish, rounds are spaced: more so in a slow store's backlog."""
        await self._changed.until(lambda: self._announcer.waiting or self._unannounced)
        if self._unannounced:
            self._unannounced = False
            self._taking.add(ticket := self._poller.ticket())
            with suppress(BrokerError):
                [rows] = await self._store.run(("take_ended", *self._identity, ticket))
                for job_id, request, ending in rows:
                    self._owned.add((job_id, ticket))
                    message = stored_message(request, job_id)
                    steps = self._store.steps_of(message)
                    self._announcer.add((job_id, ticket), message, ending, steps)
            self._taking.remove(ticket)
        await self._announcer.publish()
        self._poller.changed.notify()
        if self._poller.is_idle or self._paused:
            self._on_event("ended")
        await anyio.sleep(_SHORTEST_INTERVAL)
        with anyio.move_on_after(min(30 * self._latency, _LONGEST_INTERVAL)):
            await self._changed.until(
                lambda: self._poller.is_idle or len(self._announcer.waiting) >= _FULL_ROUND
            )

    def _announced(self, holding: Holding, state: str) -> None:
        self._releases.append(("release", *holding))
        self.measured(f"jobs_{state}")

    @contextmanager
    def _due_releases(self) -> Iterator[list[Command]]:
        """If they get lost, a renewal gives the jobs back, and their ends are published again."""
        releases, self._releases = self._releases, []
        try:
            yield releases
        finally:
            self._owned.difference_update([release[1:] for release in releases])

    async def _check(self) -> None:
        """Renew at each event, and each second unless that would cost a slow store dear."""
        with anyio.move_on_after(min(max(200 * self._latency, 1.0), _LONGEST_UNCHECKED)):
            await self._changed.until(lambda: self._renew_now)
        self._renew_now = False
        try:
            await self._renew()
        except BrokerError as error:
            if error.permanent:
                raise
        if self._finished and not self._concluding.locked():
            self._tasks.start_soon(self._try_to_conclude)
        await anyio.sleep(_SHORTEST_INTERVAL)

    async def _renew(self) -> None:
        before, asked_at = list(self.lease.held), monotonic()
        evict = asked_at - self._in_touch_since > min(self._settings.lease, _RECONNECTING)
        try:
            with self._due_releases() as releases:
                *_, held = await self._store.run(*releases, ("renew", *self._identity, evict))
        except BrokerError:
            self._in_touch_since = monotonic()
            raise
        states = {(job_id, ticket): state for job_id, ticket, state in held}
        for job in before:
            state = states.get((job.id, job.ticket))
            is_reporting = job.is_recording or job.result is not None or job in self._finished
            if (state is None or state in FINAL_STATES) and not is_reporting:
                if job.call is not None:
                    job.call.cancelled = state == "cancelled"
                self.drop(job, cancel=True)
        self.lease.renewed(asked_at)
        if strays := [each for each in states.keys() - self._owned if each[1] not in self._taking]:
            await self._store.run(*[("hand_back", *each, 0, "") for each in strays])
        [overview] = await self._store.run(("overview",))  # Apart, since it needs no lock.
        self._unannounced |= overview["unannounced"]
        self._changed.notify()
        overview |= {"oldest": overview["oldest"] / 1000, "paused": bool(overview["paused"])}
        for name in ("queued", "running", "delayed", "oldest", "paused"):
            self.measured(f"jobs_{name}", overview[name])

    async def _leave(self) -> None:
        # Unfinished jobs first, in case the bus is down and uses up the time.
        unfinished = [("hand_back", job.id, job.ticket, 0, "") for job in self.lease.held]
        if unfinished and self._announcer.waiting:
            await self._store.run(*unfinished)
        await self._announcer.publish()
        await self._store.run(*self._releases, ("leave", self._name, False))

    def _gave_up(self, jobs: dict[Taken, Message]) -> None:
        for job in jobs:
            if job.call is None:  # Otherwise its key must stay ours until the call has ended.
                self._disown((job.id, job.ticket))
                self.free_slot(job)

    def _disown(self, holding: Holding) -> None:
        self._owned.discard(holding)

    def _on_event(self, event: str | None) -> None:
        if event != "ended":
            self._poller.look_now()
        if event != "ready":
            self._renew_now = True
            self._changed.notify()
