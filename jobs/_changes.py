"""`on_change`: a handler whose messages are the jobs that have changed.

The store lists those, and lends each to one process at a time, so a job's changes are shown in
order. A job stays listed until the call is acked, and each call sees the job as it then is.

The handler's topic carries two rare kinds of message. One that was requeued from a poison topic has
its job shown again. A marker stands for a job whose calls fail: it is handed back for as long as
they do, so that the job is listed as stuck.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any
from uuid import uuid4

import msgspec

from headrace import Backoff, BrokerError, EarlierError, HandlerInfo, Message, Observer, RetryLater
from headrace.backend import HandBack, Lease, SharesKeys, Subscription, release
from headrace.jobs._reading import Reader
from headrace.jobs._requests import JOB_ID, stored_message, valid_text
from headrace.jobs._source import Poller
from headrace.jobs._status import JobStatus
from headrace.jobs._store import Command, JobStore, milliseconds
from headrace.lowlevel import (
    Function,
    HandlerContext,
    background,
    delivery_of,
    describe,
    is_hopeless,
)

CONCURRENCY = 100
RETRY = Backoff(initial=0.5, maximum=300.0)

_SHORTEST_REFRESH = 1.0
_NEAR_THE_FRONT = 50  # Further back, a position is refreshed less often.
_MARKER = "_headrace_job_marker"
_MARKER_CHECKS = Backoff(initial=1.0, maximum=60.0)
_LONGEST_ERROR = 500


class _Note(msgspec.Struct, array_like=True):
    """What the function last took in, and the calls that have failed since. It is stored."""

    shown: list[Any] | None = None
    failures: int = 0
    error: str = ""


@dataclass(slots=True, eq=False)
class _Change:
    status: JobStatus
    ticket: str
    note: _Note
    error: Exception | None = None

    @property
    def now(self) -> list[Any]:
        return [self.status.state, self.status.stage, self.status.position, self.status.attempts]


class Changes(Observer):
    """The handler's function, its subscription, and the observer of its failures."""

    context: HandlerContext

    def __init__(
        self,
        func: Callable[..., Any],
        bus: Any,
        store: JobStore,
        reader: Reader,
        lease: float,
        min_interval: float,
    ) -> None:
        self._function = Function(func, reads="json", second=JobStatus)
        self.handler_functions = [self._function]
        self._bus, self._store, self._reader, self._interval = bus, store, reader, min_interval
        self._topic = f"{store.queue}.changes"
        self._lease = Lease[_Change](lease, self._gave_up)
        self._unsent: list[Command] = []

    async def __aenter__(self) -> None:
        self._call = self._function.caller(threads=CONCURRENCY)

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def __call__(self, message: Message) -> None:
        held = self._lease.held
        change = message.receipt or next(each for each in held if held[each].uuid == message.uuid)
        try:
            await self._call(self._function.decode(message), change.status, message)
        except Exception as error:
            change.error = error
            raise

    @asynccontextmanager
    async def subscribed(self) -> AsyncIterator["Changes"]:
        self._poller = poller = Poller(self.context.log)
        async with self._bus.subscribe(self._topic, group=self._topic) as topic:
            await self._store.run(("overview",))  # So that a store out of reach fails the start.
            read = partial(poller.read_topic, topic, partial(self._receive, topic))
            try:
                async with (
                    self._store.listening("changes", lambda _: poller.look_now()),
                    self._lease.kept(self._renew),
                    background(read) as self._tasks,
                ):
                    yield self
            finally:
                self._gave_up(self._lease.held)
                await release(partial(self._store.run, *self._unsent))

    async def fetch(self, limit: int) -> list[Message]:
        return await self._poller.next_batch(
            lambda: min(limit, CONCURRENCY - len(self._lease.held)), self._take
        )

    async def commit(self, messages: Sequence[Message]) -> None:
        commands = []
        for message in messages:
            if (delivery := delivery_of(message)) is not None and delivery.poisoned:
                commands.append(self._failed(message.receipt, again=0))
            else:
                commands.append(self._shown(message.receipt))
        await self._store.run(*commands)
        for message in messages:
            self._lease.held.pop(message.receipt, None)
        self._poller.look_now()

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        """The wait after a failure is spent in the store, so the next call gets a fresh status."""
        if acked or not self._lease.withdraw([change := message.receipt]):
            return
        if is_hopeless(error := change.error):
            self._unsent.append(self._shown(change))
        elif isinstance(error, RetryLater) and not error.counts:
            self._unsent.append(
                _notified(change, change.note, error.seconds, error.seconds or 0.001)
            )
        elif self.context.stopping and error is None:
            self._gave_up({change: message})
        else:
            wait = error.seconds if isinstance(error, RetryLater) else None
            self._unsent.append(self._failed(change, wait or RETRY.delay(message.attempt)))
        self._poller.look_now()

    async def _take(self, limit: int) -> tuple[list[Message], int]:
        ticket, unsent, asked_at = self._poller.ticket(), self._unsent[:], monotonic()
        lease = milliseconds(self._lease.seconds)
        command = "take_changed", ticket, lease, limit
        *_, (rows, wait), totals = await self._store.ask(*unsent, command, ("totals",))
        del self._unsent[: len(unsent)]
        if not self._lease.held:
            self._lease.renewed(asked_at)
        messages = []
        for view, note in rows:
            change = _Change(self._reader.describe(view, totals), ticket, _note_in(note))
            if change.now == change.note.shown:
                self._unsent.append(self._shown(change, quiet=False))
                continue
            message = self._lease.held[change] = stored_message(view["request"], view["id"])
            message.uuid, message.key, message.receipt = str(uuid4()), None, change
            message.attempt = change.note.failures + 1
            messages.append(message)
        # Look again within a lease, in case the process that is lent a job next should die.
        return messages, 1 if self._unsent else min(wait or lease, lease)

    def _shown(self, change: _Change, *, quiet: bool = True) -> Command:
        again = 0.0
        if (position := change.status.position) is not None:
            again = max(self._interval, _SHORTEST_REFRESH) * max(position / _NEAR_THE_FRONT, 1)
        return _notified(change, _Note(change.now), self._interval if quiet else 0, again)

    def _failed(self, change: _Change, again: float) -> Command:
        error = describe(change.error)[:_LONGEST_ERROR] if change.error else "it was not acked"
        if not change.note.failures:
            self._tasks.start_soon(self._mark, change.status.id)
        return _notified(change, _Note(None, change.note.failures + 1, error), again, again)

    async def _mark(self, job_id: str) -> None:
        marker = Message(key=job_id, metadata={JOB_ID: job_id, _MARKER: "1"})
        with suppress(BrokerError):  # It only informs.
            await self._bus.publish(self._topic, marker)

    async def _receive(self, topic: Subscription, messages: list[Message]) -> None:
        commands = [
            ("last_notified", valid_text(m.metadata.get(JOB_ID, "")), _MARKER not in m.metadata)
            for m in messages
        ]
        failing = []
        for message, stored in zip(messages, await self._store.run(*commands), strict=True):
            # A new marker may come before its failure is stored, so it waits once in any case.
            is_new = _MARKER in message.metadata and message.attempt == 1
            if (note := _note_in(stored)).failures or is_new:
                attempt = max(note.failures + 1, 2)
                due = monotonic() + _MARKER_CHECKS.delay(max(note.failures, 1))
                failing.append(
                    HandBack(message, message.key, due, attempt, EarlierError(note.error))
                )
        if failing and isinstance(topic, SharesKeys):
            await topic.hand_back(failing)

    async def _renew(self) -> None:
        held, lease = list(self._lease.held), milliseconds(self._lease.seconds)
        commands = [("keep_notifying", change.status.id, change.ticket, lease) for change in held]
        kept = await self._store.run(*commands) if held else []
        self._lease.give_up(each for each, is_kept in zip(held, kept, strict=True) if not is_kept)

    def _gave_up(self, changes: dict[_Change, Message]) -> None:
        self._unsent += [_notified(change, change.note, 0, 0.001) for change in changes]
        self._poller.look_now()


def _note_in(stored: str) -> _Note:
    return msgspec.json.decode(stored or "[]", type=_Note)


def _notified(change: _Change, note: _Note, quiet: float, again: float) -> Command:
    text, times = msgspec.json.encode(note).decode(), (milliseconds(quiet), milliseconds(again))
    return "notified", change.status.id, change.ticket, text, *times
