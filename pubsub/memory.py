"""A backend in this process's memory, for tests and for programs that need no broker."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar, cast

import anyio
import anyio.lowlevel

from headrace import (
    AlreadyHandled,
    ArgumentTypeError,
    BrokerError,
    Message,
    PublishError,
    Subscription,
)
from headrace.backend import (
    Backlog,
    Change,
    LocalStore,
    Records,
    Reservation,
    Start,
    Verdict,
    check_outgoing,
    check_subscription,
    when_blocking,
)
from headrace.lowlevel import (
    Log,
    Notifier,
    check_count,
    check_duration,
    check_name,
    marking,
)
from headrace.pubsub._delays import check_cancel, is_delayed
from headrace.pubsub._memory_activity import Activity, OtherWork
from headrace.pubsub._memory_boxes import on_commit
from headrace.pubsub._memory_topic import Clock, Group, Member, Topic, lock
from headrace.pubsub._seeking import epoch_of, period_of

__all__ = ["MemoryPubSub"]

W = TypeVar("W", bound=OtherWork)


class MemoryPubSub:
    """Each topic is a log of its newest `capacity` messages.

    `publish` waits, for up to `publish_timeout` seconds, rather than evict a message that a group
    has yet to ack. Any thread or event loop may use it. Nothing outlives the process.
    """

    merges_publishes = True
    needs_one_process: str | None = (
        "each worker has its own memory backend and sees no other's messages"
    )

    def __init__(
        self, capacity: int = 10_000, *, publish_timeout: float | timedelta = 30.0
    ) -> None:
        self._capacity = check_count("capacity", capacity)
        self._publish_timeout = check_duration("publish_timeout", publish_timeout)
        self._topics: dict[str, Topic] = {}
        self._progress = Notifier()
        self._clock = Clock()
        self._records = LocalStore(self._clock.now)
        self._activity = Activity(self._topics, self._clock, self._progress)
        self._handled: set[tuple[str, str, str]] = set()
        self._log = Log()
        self._closed = False

    async def publish(self, topic: str, *messages: Message) -> None:
        """Append copies of the messages to the topic."""
        log = self._topic(topic)
        check_outgoing(messages, can_delay=True)
        await anyio.lowlevel.checkpoint()
        stored = 0

        def store_more() -> bool:
            nonlocal stored
            with lock:
                stored = self._store(topic, messages, stored)
            return stored == len(messages)

        if not store_more():
            with anyio.move_on_after(self._publish_timeout):
                await self._progress.until(store_more)
        if stored < len(messages):
            raise PublishError(
                f"topic {topic!r} stayed full for {self._publish_timeout:g} s, {log.why_full()}",
                unsent=messages[stored:],
            )

    def _publish_in_here(self, transaction: Any, topic: str, *messages: Message) -> None:
        check_name("topic", topic)
        check_outgoing(messages, can_delay=True)
        copies = [message.copy() for message in messages]
        on_commit(transaction, lambda: self._store_all(topic, copies))

    @when_blocking(_publish_in_here)
    async def publish_in(self, transaction: Any, topic: str, *messages: Message) -> None:
        """For tests of code that has an outbox: publish the messages when `transaction` commits.

        It follows a SQLAlchemy session or Django's connection. With anything else, they are
        published when the running call is acked, or outside a handler at once.
        """
        self._publish_in_here(transaction, topic, *messages)

    def _mark_handled_here(self, transaction: Any, message: Message) -> None:
        if not isinstance(message, Message):
            raise ArgumentTypeError(f"mark_handled takes the Message, not {type(message).__name__}")
        if (mark := marking(message)) in self._handled:
            raise AlreadyHandled(message)
        on_commit(transaction, lambda: self._handled.add(mark))

    @when_blocking(_mark_handled_here)
    async def mark_handled(self, transaction: Any, message: Message) -> None:
        """Raise `AlreadyHandled`, or else record the message when `publish_in` would publish."""
        self._mark_handled_here(transaction, message)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a group, or with None read privately."""
        check_subscription(topic, group, start)
        return self._subscribed(topic, group, start or ("latest" if group is None else "earliest"))

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group."""
        log = self._topic(topic)
        if (cursor := log.groups.get(group)) is None:
            return None
        with lock:
            oldest = log.entries.get(min(cursor.unacked, default=cursor.next))
            set_aside = sum(map(len, cursor.waiting.values()))
            return Backlog(
                waiting=log.end - cursor.next + set_aside,
                pending=len(cursor.unacked) - set_aside,
                set_aside=set_aside,
                oldest_age=None if oldest is None else max(self._clock.now() - oldest[1], 0.0),
            )

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group, and so stop keeping messages for it. Its subscriptions end."""
        self._topic(topic).drop(group)
        self._progress.notify()

    async def cancel_delayed(
        self, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> bool:
        """Drop a message that is still delayed. True means that it will never be delivered."""
        check_cancel(uuid, timer)
        with lock:
            return self._topic(topic).delayed.cancel(uuid, timer)

    async def count_delayed(self, topic: str) -> int:
        """How many messages have yet to join the topic."""
        return len(self._topic(topic).delayed)

    async def list_delayed(
        self, topic: str, *, after: str | None = None, limit: int = 100
    ) -> list[Message]:
        """Messages that have yet to join the topic, soonest first, past the `receipt` `after`."""
        with lock:
            return self._topic(topic).delayed.page(after, check_count("limit", limit))

    async def read_records(
        self, space: str, keys: Sequence[str] | None = None, *, prefix: str = ""
    ) -> Records:
        """The records with these keys, or without `keys`, all whose keys begin with `prefix`."""
        await anyio.lowlevel.checkpoint()
        return self._records.read(check_name("space", space), keys, prefix)

    async def write_records(self, space: str, change: Change) -> bool:
        """Make the change, or return False if a record is not as it expects."""
        check_outgoing(change.publish, can_delay=True)
        await anyio.lowlevel.checkpoint()
        with lock:
            publish = partial(self._store_all, space)
            return self._records.write(check_name("space", space), change, publish)

    async def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """Take from rate limits' records, or say how long to wait."""
        await anyio.lowlevel.checkpoint()
        return self._records.reserve(check_name("space", space), reservation)

    def now(self) -> float:
        """This bus's time in epoch seconds, with what `advance` has skipped."""
        return self._clock.now()

    def keep_work(self, name: str, make: Callable[[Callable[[], None]], W]) -> W:
        """The one `Work` of that name. `make` gets a function to call whenever that changes."""
        with lock:
            if name not in self._activity.others:
                self._activity.others[name] = make(self._progress.notify)
            return cast(W, self._activity.others[name])

    async def groups(self, topic: str) -> list[str]:
        """The topic's groups, in order of name."""
        return sorted(name for name in list(self._topic(topic).groups) if isinstance(name, str))

    async def copy_group(self, topic: str, source: str, new: str) -> None:
        """Unless the group `new` exists, make it with all that `source` has yet to ack."""
        self._topic(topic).copy_group(source, check_name("new", new))

    async def advance(self, seconds: float | timedelta) -> None:
        """Move this bus's clock forward, for tests. Follow it with `join`.

        It stops at each time at which a delayed message, a tick or a retry is due, and lets the
        running handlers work. If they finish nothing for two seconds, it goes on without them.
        """
        await self._activity.advance(check_duration("seconds", seconds, allow_zero=True))

    async def join(self, *, max_failures: int = 5) -> None:
        """Wait until every group has acked everything, knock-on messages included.

        It skips messages that are still delayed, and future ticks. So as not to hang, it raises a
        handler's error once one message has failed `max_failures` times or was rejected.
        """
        await self._activity.join(check_count("max_failures", max_failures), lambda: self._closed)

    def messages(self, topic: str) -> list[Message]:
        """Copies of the messages in the topic's log, oldest first. It works after a close too."""
        log = self._topic(topic)
        with lock:
            return [log.read(offset) for offset in log.entries]

    async def aclose(self) -> None:
        """Refuse further publishes, and end every subscription."""
        self._closed = True
        self._progress.notify()
        for log in list(self._topics.values()):
            log.end_readers()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups."""
        return {
            topic: sorted(name for name in list(log.groups) if isinstance(name, str))
            for topic, log in sorted(self._topics.items())
        }

    async def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""
        first, end = period_of(since, until)
        yield [m for m in self.messages(topic) if first <= (m.published_at or 0) < end]

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later."""
        return self._subscribed(topic, None, "latest", epoch_of("since", since))

    def position_of(self, message: Message) -> str:
        """The message's offset in its topic."""
        return str(message.receipt)

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""
        return self._topic(topic).end

    def _topic(self, name: str) -> Topic:
        if (log := self._topics.get(name)) is None:
            new = Topic(check_name("topic", name), self._capacity, self._clock, self._log)
            log = self._topics.setdefault(name, new)
        log.add_due()
        return log

    def _store(self, topic: str, messages: Sequence[Message], stored: int) -> int:
        """Store as many more as fit, and return how many are stored in all."""
        if self._closed:
            raise PublishError("this MemoryPubSub is closed", unsent=messages[stored:])
        log, now = self._topics[topic], self._clock.now()
        while stored < len(messages):
            if is_delayed(message := messages[stored]):
                log.delayed.add(message, now)
            elif log.is_full:
                break
            else:
                log.append(message, now)
            stored += 1
        log.changed.notify()
        return stored

    def _store_all(self, topic: str, messages: Sequence[Message]) -> None:
        """Store them now, or if the topic is too full, none."""
        with lock:
            if not (log := self._topic(topic)).has_room(sum(not is_delayed(m) for m in messages)):
                raise PublishError(f"topic {topic!r} is full, {log.why_full()}", unsent=messages)
            self._store(topic, messages, 0)

    @asynccontextmanager
    async def _subscribed(
        self, topic: str, group: str | None, start: Start, since: float = math.inf
    ) -> AsyncIterator[Subscription]:
        if self._closed:
            raise BrokerError("this MemoryPubSub is closed: make a new one", permanent=True)
        log = self._topic(topic)
        name = object() if group is None else group
        with lock:
            first = log.first if start == "earliest" else log.end
            while first > log.first and log.entries[first - 1][1] >= since:
                first -= 1
            new = Group(log, first)
            cursor = log.groups.setdefault(name, new)
        if cursor is new and group is not None and cursor.next < log.end:
            self._log.info("a new group reads its topic's history", topic=topic, group=group)
        reader = Member(log, cursor, self._progress)
        try:
            yield reader
        finally:
            reader.release()
            if group is None:
                log.drop(name)
                self._progress.notify()


def _from_url(_url: str, **options: Any) -> MemoryPubSub:
    return MemoryPubSub(**options)
