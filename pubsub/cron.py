"""Schedules, as a subscriber whose topic is a cron expression.

A group's schedule is a topic in the store, with one message at a time. That message is delayed
until the next tick. Before it is committed, the one after it is published together with the record
`last`, which accepts only a later tick. So there is no leader, and a crash can repeat a call but
not a tick.

The message names the first tick that has not been handled, and its `published_at` is when the store
let it out. Those two say which ticks were missed, by the store's clock and alike in every replica.
"""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import partial
from typing import Any, Literal
from uuid import uuid4
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import anyio

from headrace import ArgumentError, ArgumentTypeError, BrokerError, Message, Subscription
from headrace.backend import (
    Backlog,
    Change,
    DelaysMessages,
    ListsTopics,
    ReportsBacklog,
    Share,
    SharesKeys,
    Start,
    Store,
    TrimsTopics,
    Wrapper,
    check_subscription,
    derived_uuid,
    encode_text,
)
from headrace.lowlevel import (
    REQUEUED_FOR,
    Log,
    background,
    check_backend,
    check_name,
    handler_context,
)
from headrace.pubsub._crontab import Crontab
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.memory import MemoryPubSub

__all__ = ["Cron"]

Missed = Literal["latest", "all", "none"]

_KEY = "tick"
_ON_TIME = timedelta(seconds=10)
_TOLERATED_STEP = timedelta(minutes=2)  # A clock that goes back by less repeats no tick.
_REPAIR_INTERVAL = 5.0


class Cron:
    """Gives a group each tick once, as a message whose payload is its time.

    The topic has five fields, or six with seconds first. A tick does not overlap the one before.

    A daily tick comes once on the days when daylight saving time starts and ends. If its time is
    skipped, it comes at the end of the skipped hour.

    If the broker's clock goes back, the schedule waits for it to catch up. If it goes back by more
    than two minutes plus one interval, the schedule restarts from the new time, and a tick that
    comes again has the same uuid. If the next tick is deleted, the replicas log an error and go on
    with the one after. A handler that changes back to an earlier expression or zone starts from
    now.

    Args:
        store: A bus that can delay and has a store. It closes with its last user.
        tz: The zone in which expressions are read, such as "Europe/Berlin".
        missed: Which to give of the ticks that passed while no replica ran, or while the one before
            was unfinished. With "none", a tick is dropped once it is ten seconds late.

    Attributes:
        tz: That zone.
    """

    def __init__(
        self, store: PubSub, *, tz: str | ZoneInfo | timezone = "UTC", missed: Missed = "latest"
    ) -> None:
        check_backend("store", store, "subscribe")
        if not (isinstance(store, Store) and isinstance(store, DelaysMessages)):
            raise ArgumentTypeError(
                f"{type(store).__name__} cannot keep a schedule: give Cron store= with a Redis, "
                "SQLite or Postgres bus"
            )
        if missed not in ("latest", "all", "none"):
            raise ArgumentError(f"missed must be 'latest', 'all' or 'none', not {missed!r}")
        self._store: PubSub = store
        self._share: Share | None = None
        self.tz = _checked_zone(tz)
        self._missed = missed

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` unless it is a cron expression that will tick."""
        Crontab(topic, self.tz)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Follow a schedule. A new group starts now; with None, this subscription ticks alone."""
        check_subscription(topic, group, start)
        self._share = self._share or Share(self._store)
        return self._subscribed(topic, Crontab(topic, self.tz), group)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's tick that is due and unfinished, or None if there is no such group."""
        return await self._store.backlog(self._stored_topic(topic, group), group)

    async def aclose(self) -> None:
        """Close the store, unless something else still uses it."""
        share, self._share = self._share or Share(self._store), None
        await share.aclose()

    def __repr__(self) -> str:
        return f"<Cron in {self.tz}, on {self._store!r}>"

    def _stored_topic(self, expression: str, group: str) -> str:
        return f"headrace.cron.v1:{group}:{self.tz}:{' '.join(expression.split())}"

    @asynccontextmanager
    async def _subscribed(
        self, expression: str, crontab: Crontab, group: str | None
    ) -> AsyncIterator[Any]:
        bus: Any = self._store
        if group is None and not hasattr(bus, "advance"):  # A test may move that one's clock.
            bus = MemoryPubSub(capacity=10)
        topic = self._stored_topic(expression, group or str(uuid4()))
        schedule = _Schedule(bus, topic, crontab)
        async with bus.subscribe(topic, group=group, start="earliest") as inner:
            if group is not None and (handler := handler_context()).subscriber is not None:
                await schedule.note_deploy(group, handler.info.name)
            await schedule.repair()
            async with background(partial(schedule.keep_alive, group)):
                yield _Ticks(inner, schedule, self._missed)


class _Schedule:
    """A group's schedule in the store: its one message, and its records.

    Attributes:
        since: No tick up to this time is delivered, since another expression was deployed then.
    """

    def __init__(self, bus: Any, topic: str, crontab: Crontab) -> None:
        self.crontab = crontab
        self.since = _time_of(0)
        self.log = Log(topic=topic)
        self._bus = bus
        self._store: Store = bus
        self._topic = topic

    def uuid_of(self, tick: datetime) -> str:
        return derived_uuid(f"{self._topic}\0{tick.isoformat()}")

    async def note_deploy(self, group: str, handler: str) -> None:
        """Start from now, if the handler's last start was with another expression or zone."""
        space, topic = f"headrace.cron.v1:{group}", encode_text(self._topic)
        found = await self._store.read_records(space, [handler])
        if (before := found.values.get(handler)) != topic:
            if before is not None:
                await self._store.write_records(
                    self._topic, Change(put={"since": b"%d" % found.now})
                )
            await self._store.write_records(space, Change(put={handler: topic}))

    async def store_after(self, moment: datetime) -> None:
        """Publish the tick that follows `moment`, unless that or a later one has been."""
        tick = self.crontab.after(moment)
        while (last := (await self._read())[0]) is None or last < tick:
            await self._replace(last, tick)
        if isinstance(self._bus, TrimsTopics):
            await self._bus.trim(self._topic, 0)

    async def repair(self) -> datetime:
        """Begin a schedule that is new or forgotten, or whose clock went back. Returns the time."""
        (last, now), after = await self._read(), self.crontab.after
        if last is None:
            await self._replace(None, after(now))
        elif last > after(after(now + _TOLERATED_STEP)):
            self.log.warning("the store's clock went back: a schedule resumes", was_due=str(last))
            await self._bus.cancel_delayed(self._topic, self.uuid_of(last))
            await self._replace(last, after(now))
        return now

    async def keep_alive(self, group: str | None) -> None:
        """A Redis that restarts may have forgotten the schedule, or its message may be deleted."""
        is_lost = False
        while True:
            await anyio.sleep(_REPAIR_INTERVAL)
            with suppress(BrokerError):
                now = await self.repair()
                was_lost, is_lost = is_lost, group is not None and await self._is_lost(group)
                if is_lost and not was_lost:
                    self.log.error("a schedule's next tick was deleted")
                if is_lost:  # That tick has been published, so this works once its time has passed.
                    await self.store_after(now)

    async def _read(self) -> tuple[datetime | None, datetime]:
        """The last tick that was published, and the store's time."""
        found = await self._store.read_records(self._topic, ["last", "since"])
        times = {key: _time_of(int(value)) for key, value in found.values.items()}
        now = _time_of(found.now)
        self.since = min(times.get("since", self.since), now)
        if times.get("since", now) > now:  # It was noted while the clock was ahead.
            await self._store.write_records(self._topic, Change(delete=["since"]))
        return times.get("last"), now

    async def _replace(self, last: datetime | None, tick: datetime) -> None:
        change = Change(
            expect={"last": None if last is None else b"%d" % last.timestamp()},
            put={"last": b"%d" % tick.timestamp()},
            publish=[Message.of(tick, uuid=self.uuid_of(tick), key=_KEY, deliver_at=tick)],
        )
        await self._store.write_records(self._topic, change)

    async def _is_lost(self, group: str) -> bool:
        """Whether it has no message. One that moves between the looks changes `written`."""
        bus, topic = self._bus, self._topic
        can_tell = isinstance(bus, ListsTopics) and isinstance(bus, ReportsBacklog)
        if not can_tell or await bus.count_delayed(topic):
            return False
        written, backlog = await bus.written(topic), await bus.backlog(topic, group)
        if backlog is None or backlog.waiting or backlog.pending:
            return False
        return not await bus.count_delayed(topic) and await bus.written(topic) == written


class _Ticks(Wrapper):
    """The store's subscription, with its messages turned into ticks."""

    def __init__(self, inner: Subscription, schedule: _Schedule, missed: Missed) -> None:
        super().__init__(inner)
        self._inner = inner
        self._schedule = schedule
        self._missed = missed
        self._skipped: list[Message] = []
        if hasattr(inner, "commit_with"):
            self.commit_with = partial(self._commit_with, inner.commit_with)
        if isinstance(inner, SharesKeys):
            # The store alone knows the key. On a tick, every output would inherit it.
            inner.order_by(lambda _: _KEY, lambda: 1)
            self.order_by = lambda _key_of, _share: None
            self.hand_back = lambda keys: inner.hand_back([replace(k, key=_KEY) for k in keys])

    async def fetch(self, limit: int) -> Sequence[Message]:
        while True:
            if self._skipped:  # They are kept, in case this fails or is cancelled.
                await self.commit([m for m in self._skipped if not m.withdrawn])
                self._skipped = []
            fetched = await self._inner.fetch(limit)
            self._skipped = [message for message in fetched if not self._make_tick(message)]
            if len(self._skipped) < len(fetched) or not fetched:
                return [message for message in fetched if message not in self._skipped]

    async def commit(self, messages: Sequence[Message]) -> None:
        await self._store_next(messages)
        await self._inner.commit(messages)

    async def _commit_with(self, commit: Any, batch: Sequence[tuple[Message, object]]) -> None:
        await self._store_next([message for message, _ in batch])
        await commit(batch)

    def _make_tick(self, message: Message) -> bool:
        """Put in the message the last tick that it accounts for. Returns whether to deliver it."""
        schedule = self._schedule
        if message.key != _KEY:
            schedule.log.warning("dropped a message that is no tick", uuid=message.uuid)
            message.payload = b""
            return False
        if REQUEUED_FOR in message.metadata:  # It keeps its time, however late it is.
            message.key = None
            return True
        now = _time_of(message.published_at or time.time())
        # Release 0.1 began a schedule with a message that has no tick.
        first = message.json(datetime).astimezone(UTC) if message.payload else None
        if first is None or first <= schedule.since:
            tick, is_given = now if first is None else schedule.since, False
        else:
            tick, is_given = self._choose(first, now)
        message.payload = Message.of(tick.astimezone(schedule.crontab.zone)).payload
        message.uuid, message.key = schedule.uuid_of(tick), None
        return is_given

    def _choose(self, first: datetime, now: datetime) -> tuple[datetime, bool]:
        """The last tick that a message for `first` accounts for, and whether it is delivered."""
        if self._missed == "all":
            return first, True
        crontab = self._schedule.crontab
        latest = crontab.latest(first, now)
        is_given = self._missed == "latest" or now - latest <= _ON_TIME
        if latest > first or not is_given:
            count, is_exact = crontab.count(first, latest)
            self._schedule.log.warning(
                "a schedule skipped ticks that were missed",
                **{"count" if is_exact else "at_least": count - is_given},
                first=str(first),
                missed=self._missed,
            )
        return latest, is_given

    async def _store_next(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.payload:
                await self._schedule.store_after(message.json(datetime).astimezone(UTC))


def _time_of(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _checked_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, timezone) or (isinstance(zone, ZoneInfo) and zone.key):
        return zone
    if isinstance(zone, tzinfo):  # Its text names the schedule, and may differ between replicas.
        raise ArgumentTypeError(
            f"tz must name a zone, such as 'Europe/Berlin', and not be a {type(zone).__name__}"
        )
    name = check_name("tz", zone)
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ArgumentError(f"tz must name a zone, such as 'Europe/Berlin', not {name!r}") from None
