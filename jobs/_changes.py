"""`on_change`: a handler whose messages are the jobs that have changed.

The store lists those, and lends each to one process at a time, so a job's changes are shown in
order. A job stays listed until the call is acked, and each call sees the job as it then is.
"""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from headrace import Backoff, Message
from headrace.backend import keep_lease, release
from headrace.jobs._source import Taker
from headrace.jobs._status import JobStatus
from headrace.jobs._store import Step, Store, milliseconds, stored_message
from headrace.lowlevel import Function, is_hopeless

CONCURRENCY = 100
RETRY = Backoff(initial=0.5, maximum=300.0)

_SHORTEST_REFRESH = 1.0
_NEAR_THE_FRONT = 50  # Further back, a position is refreshed less often, or a long line would cost.


@dataclass(slots=True, eq=False)
class _News:
    status: JobStatus
    ticket: str
    shown: list[Any] | None
    failures: int
    message: Message

    @property
    def now(self) -> list[Any]:
        return [self.status.state, self.status.stage, self.status.position, self.status.attempts]


class Changes:
    """The handler's function, and its subscription."""

    def __init__(
        self,
        func: Callable[..., Any],
        store: Store,
        describe: Callable[[dict[str, Any], Any], JobStatus],
        lease: float,
        min_interval: float,
    ) -> None:
        self._function = Function(func, reads="json", second=JobStatus)
        self.handler_functions = [self._function]
        self._store, self._describe = store, describe
        self._lease, self._interval = lease, min_interval
        self._taker = Taker()
        self._held: dict[str, _News] = {}  # by uuid
        self._unsent: list[Step] = []

    async def __aenter__(self) -> None:
        self._call = self._function.caller(threads=CONCURRENCY)

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def __call__(self, message: Message) -> list[Message]:
        news = message.receipt or self._held[message.uuid]
        await self._call(self._function.decode(message), news.status, message)
        return []

    @asynccontextmanager
    async def subscribed(self) -> AsyncIterator["Changes"]:
        await self._store.take(("overview",))  # So that a store out of reach fails the start.
        try:
            async with (
                self._store.listening("changes", lambda _: self._taker.look_now()),
                keep_lease(self._renew, self._lease),
            ):
                yield self
        finally:
            steps = [
                _told(news, news.shown, news.failures, 0, 0.001) for news in self._held.values()
            ]
            await release(partial(self._store.take, *self._unsent, *steps))

    async def fetch(self, limit: int) -> list[Message]:
        return await self._taker.next_batch(
            lambda: min(limit, CONCURRENCY - len(self._held)), self._take
        )

    async def commit(self, messages: Sequence[Message]) -> None:
        await self._store.take(*[self._shown(message.receipt) for message in messages])
        for message in messages:
            self._held.pop(message.uuid, None)
        self._taker.look_now()

    def failed(self, message: Message, error: Exception | None, **_details: Any) -> None:
        """The wait is spent in the store, so that the next call gets the job as it is by then."""
        news = self._held.pop(message.uuid)
        message.withdraw()
        if is_hopeless(error):
            self._unsent.append(self._shown(news))
        else:
            wait = RETRY.delay(news.failures + 1)
            self._unsent.append(_told(news, news.shown, news.failures + 1, wait, wait))
        self._taker.look_now()

    async def _take(self, limit: int) -> tuple[list[Message], int]:
        ticket, unsent, lease = self._taker.ticket(), self._unsent[:], milliseconds(self._lease)
        step = "take_news", ticket, lease, limit
        *_, (rows, wait), tally = await self._store.take(*unsent, step, ("tally",))
        del self._unsent[: len(unsent)]
        messages = []
        for view, request, note in rows:
            shown, failures = json.loads(note or "[null, 0]")
            message = stored_message(request)
            message.uuid, message.key, message.attempt = str(uuid4()), None, failures + 1
            message.receipt = news = _News(
                self._describe(view, tally), ticket, shown, failures, message
            )
            if news.now == shown:
                self._unsent.append(self._shown(news, quiet=False))
            else:
                self._held[message.uuid] = news
                messages.append(message)
        # Look again within a lease, in case the process that is lent a job next should die.
        return messages, 1 if self._unsent else min(wait or lease, lease)

    def _shown(self, news: _News, *, quiet: bool = True) -> Step:
        again = 0.0
        if (position := news.status.position) is not None:
            again = max(self._interval, _SHORTEST_REFRESH) * max(position / _NEAR_THE_FRONT, 1)
        return _told(news, news.now, 0, self._interval if quiet else 0, again)

    async def _renew(self) -> None:
        held, lease = list(self._held.values()), milliseconds(self._lease)
        steps = [("keep_news", news.status.id, news.ticket, lease) for news in held]
        for news, kept in zip(held, await self._store.take(*steps) if held else (), strict=True):
            if not kept and self._held.pop(news.message.uuid, None) is not None:
                news.message.withdraw(cancel=True)
                self._taker.look_now()


def _told(news: _News, shown: object, failures: int, quiet: float, again: float) -> Step:
    note = json.dumps([shown, failures])
    return "told", news.status.id, news.ticket, note, milliseconds(quiet), milliseconds(again)
