"""Schedules, as a subscriber whose topic is a cron expression.

A group's schedule is a topic in the store, with one message at a time. That message is delayed
until the next tick. Before it is committed, the one after it is stored under a higher number, which
the store accepts only once. So there is no leader, and a crash can repeat a call but not a tick.

The message names the first tick that has not been handled, and its `published_at` is when the store
let it out. Those two say which ticks were missed, by the store's clock and alike in every replica.
"""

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
    KeepsSchedules,
    SharesKeys,
    Start,
    check_subscription,
    derived_uuid,
)
from headrace.lowlevel import REQUEUED_FOR, Log, background, check_backend, check_name, needs_extra
from headrace.pubsub._schemes import PubSub
from headrace.pubsub.memory import MemoryPubSub

with needs_extra("cron"):
    from cronsim import CronSim, CronSimError

__all__ = ["Cron"]

Missed = Literal["latest", "all", "none"]

_KEY = "tick"
_ON_TIME = timedelta(seconds=10)
_SECOND = timedelta(seconds=1)
_REPAIR_INTERVAL = 10.0


class Cron:
    """Gives a group each tick once, as a message whose payload is its time.

    The topic has five fields, or six with seconds first. A tick does not overlap the one before.

    Args:
        store: A memory, Redis or SQL backend. Closing this closes it.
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
        if not isinstance(store, KeepsSchedules):
            raise ArgumentTypeError(
                f"{type(store).__name__} cannot keep a schedule: use memory, Redis or SQL"
            )
        if missed not in ("latest", "all", "none"):
            raise ArgumentError(f"missed must be 'latest', 'all' or 'none', not {missed!r}")
        self._store: PubSub = store
        self.tz = _checked_zone(tz)
        self._missed = missed

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` unless it is a cron expression that will tick."""
        try:
            next(CronSim(topic, datetime.now(self.tz)))
        except (CronSimError, StopIteration) as error:
            raise ArgumentError(
                f"{topic!r} is no schedule ({str(error) or 'it never ticks'}): write minute, hour, "
                "day, month and weekday, as in '0 2 * * *', and optionally seconds before them"
            ) from None

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Follow a schedule. A new group starts now; with None, this subscription ticks alone."""
        check_subscription(topic, group, start)
        self.check_topic_name(topic)
        return self._subscribed(topic, group)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's tick that is due and unfinished, or None if there is no such group."""
        return await self._store.backlog(self._stored_topic(topic, group), group)

    async def aclose(self) -> None:
        """Close the store."""
        await self._store.aclose()

    def __repr__(self) -> str:
        return f"<Cron in {self.tz}, on {self._store!r}>"

    def _stored_topic(self, expression: str, group: str) -> str:
        return f"headrace.cron.v1:{group}:{self.tz}:{' '.join(expression.split())}"

    @asynccontextmanager
    async def _subscribed(self, expression: str, group: str | None) -> AsyncIterator[Any]:
        store: Any = self._store
        if group is None and not isinstance(store, MemoryPubSub):  # whose clock a test may move
            store = MemoryPubSub(capacity=10)
        topic = self._stored_topic(expression, group or str(uuid4()))
        async with store.subscribe(topic, group=group, start="earliest") as inner:
            ticks = _Ticks(store, topic, inner, _Schedule(expression, self.tz, self._missed))
            await ticks.begin()
            async with background(partial(ticks.keep_alive, group)):
                yield ticks


class _Schedule:
    """An expression's ticks. They are in UTC, since times of one zone compare by the wall clock."""

    def __init__(self, expression: str, zone: tzinfo, missed: Missed) -> None:
        self.zone = zone
        self._expression = expression
        self._missed = missed

    def after(self, time: datetime) -> datetime:
        # In the hour that a change of the clocks repeats, cronsim can go back in time.
        ticks = CronSim(self._expression, time.astimezone(self.zone))
        return next(utc for tick in ticks if (utc := tick.astimezone(UTC)) > time)

    def to_give(self, first: datetime, now: datetime) -> tuple[datetime, bool]:
        """The last tick that a message for `first` accounts for, and whether it is delivered."""
        if self._missed == "all":
            return first, True
        # By halves, since an outage can miss millions. The latest tick is after `low`, if any is.
        low, high = first, now
        while high - low > _SECOND:
            middle = low + (high - low) / 2
            low, high = (middle, high) if self.after(middle) <= now else (low, middle)
        latest = tick if (tick := self.after(low)) <= now else first
        return latest, self._missed == "latest" or now - latest <= _ON_TIME


class _Ticks:
    """The store's subscription, with all its abilities, and its messages turned into ticks."""

    def __init__(self, store: Any, topic: str, inner: Subscription, schedule: _Schedule) -> None:
        self._store = store
        self._topic = topic
        self._inner = inner
        self._schedule = schedule
        self._skipped: list[Message] = []
        for name in dir(inner):
            if not (name.startswith("_") or hasattr(self, name)) and callable(getattr(inner, name)):
                setattr(self, name, getattr(inner, name))
        if hasattr(inner, "commit_with"):
            self.commit_with = partial(self._commit_with, inner.commit_with)
        if isinstance(inner, SharesKeys):
            # The store alone knows the key. On a tick, every output would inherit it.
            inner.order_by(lambda _: _KEY, lambda: 1)
            self.order_by = lambda _key_of, _share: None
            self.hand_back = lambda keys: inner.hand_back([replace(k, key=_KEY) for k in keys])

    async def begin(self) -> None:
        """Unless the schedule exists, store a message with no tick, to learn the store's time."""
        await self._store.publish_next(self._topic, 0, Message(key=_KEY, delay=0))

    async def keep_alive(self, group: str | None) -> None:
        """A Redis that restarts may have forgotten the schedule, or its message may be deleted."""
        is_lost = False
        while True:
            await anyio.sleep(_REPAIR_INTERVAL)
            with suppress(BrokerError):
                await self.begin()
                was_lost, is_lost = is_lost, group is not None and await self._is_lost(group)
                if is_lost and not was_lost:
                    Log().error("a schedule's next tick was deleted", topic=self._topic)
                if is_lost:  # That tick's number is spent, so this works once its time has passed.
                    await self._store.publish(self._topic, Message(key=_KEY))

    async def _is_lost(self, group: str) -> bool:
        """Whether it has no message. One that moves between the looks changes `written`."""
        store, topic = self._store, self._topic
        if await store.count_delayed(topic):
            return False
        written, backlog = await store.written(topic), await store.backlog(topic, group)
        if backlog is None or backlog.waiting or backlog.pending:
            return False
        return not await store.count_delayed(topic) and await store.written(topic) == written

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
        if message.key != _KEY:
            Log().warning("dropped a message that is no tick", topic=self._topic, uuid=message.uuid)
            message.payload = b""
            return False
        if REQUEUED_FOR in message.metadata:  # It keeps its time, however late it is.
            message.key = None
            return True
        tick = now = datetime.fromtimestamp(message.published_at or 0, UTC)
        if is_given := bool(message.payload):
            tick, is_given = self._schedule.to_give(message.json(datetime).astimezone(UTC), now)
        message.payload = Message.of(tick.astimezone(self._schedule.zone)).payload
        message.uuid, message.key = self._uuid_of(tick), None
        return is_given

    async def _store_next(self, messages: Sequence[Message]) -> None:
        for message in (each for each in messages if each.payload):
            tick = self._schedule.after(message.json(datetime).astimezone(UTC))
            following = Message.of(tick, uuid=self._uuid_of(tick), key=_KEY, deliver_at=tick)
            await self._store.publish_next(self._topic, int(tick.timestamp()), following)

    def _uuid_of(self, tick: datetime) -> str:
        return derived_uuid(f"{self._topic}\0{tick.isoformat()}")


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
