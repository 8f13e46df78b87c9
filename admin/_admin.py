"""The operator's view of one bus. Jobs and the page are imported on use, for a quick start."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress
from datetime import datetime, timedelta
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from headrace import ArgumentError, Codec, HeadraceError, Message
from headrace.admin import _stuck
from headrace.admin._broker import UnableError, able_to, groups_of, reading, topics_of
from headrace.admin._meter import GroupStats, Meter
from headrace.admin._poison import PoisonTopic
from headrace.admin._routes import spooled
from headrace.admin._stuck import Stuck
from headrace.backend import (
    ChecksConnection,
    CreatesStorage,
    DelaysMessages,
    ListsDelayed,
    ListsTopics,
    ReadsHistory,
    SeekResult,
    SeeksGroups,
    Start,
    Store,
    Subscription,
    link_store,
)
from headrace.lowlevel import (
    Fleet,
    Replica,
    check_backend,
    check_count,
    check_duration,
    check_name,
    escaped,
    needs_extra,
)

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp

    from headrace.admin._retries import Retries
    from headrace.jobs import JobQueue

Access = Literal["read", "write"] | None


class Admin:
    """Everything that the command and the page do. What a backend cannot do is an `ArgumentError`.

    Args:
        bus: It stays its maker's to close.
        store: The routers' and job queues' `store=`, a bus or a URL. By default `bus`.
        codec: For showing payloads that are not JSON.
    """

    def __init__(self, bus: Any, store: Store | str | None = None, *, codec: Codec | None = None):
        check_backend("bus", bus, "subscribe")
        self.bus = bus
        self.codec = codec
        self._link = link_store("Admin", store, default=bus)
        self._meter = Meter(bus)

    async def check(self, *, create: bool = False) -> None:
        """Raise `BrokerError` unless bus and store answer. Only `create` makes a file or tables."""
        store = self._link.get() if self._link else self.bus
        for backend in [self.bus] if store is self.bus else [self.bus, store]:
            if isinstance(backend, CreatesStorage) and not create:
                await backend.check_storage()
            if isinstance(backend, ChecksConnection):
                await backend.check_connection()

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups."""
        return await topics_of(self.bus)

    async def lacks_topic(self, topic: str) -> bool:
        """Whether the topic is known not to exist."""
        return isinstance(self.bus, ListsTopics) and topic not in await self.topics()

    async def stats(self, topics: Collection[str] = ()) -> list[GroupStats]:
        """A row for each group of `topics`, or of all. Rates are since the previous call."""
        return await self._meter.read(await self.topics(), topics)

    async def publish(self, topic: str, *messages: Message) -> None:
        """Publish, after checking that the bus can delay those that ask for it."""
        if any(each.delay is not None or each.deliver_at is not None for each in messages):
            able_to("delay messages", DelaysMessages, self.bus)
        await self.bus.publish(topic, *messages)

    def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[list[Message]]]:
        """What the topic holds now, in batches."""
        return reading(self.bus, topic, since, until)

    def follow(
        self, topic: str, start: Start | datetime = "latest"
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read the topic privately, so that no group is disturbed."""
        if isinstance(start, datetime):
            return able_to("read from a time", ReadsHistory, self.bus).subscribe_since(topic, start)
        opening: AbstractAsyncContextManager[Subscription] = self.bus.subscribe(topic, start=start)
        return opening

    async def decoded(self, message: Message, topic: str) -> bytes | None:
        """The payload as JSON, if there is a codec and it can read it."""
        if self.codec is not None:
            with suppress(Exception):  # A payload that does not decode is shown as it is.
                value = await self.codec.decode(message, Any, topic)
                return msgspec.json.encode(value, enc_hook=str)
        return None

    async def seek(
        self,
        topic: str,
        group: str,
        to: Start | datetime,
        *,
        dry_run: bool = False,
        create: bool = False,
    ) -> SeekResult:
        """Move a stopped group. Only with `create` is a missing one made."""
        seeker = able_to("move a group", SeeksGroups, self.bus)
        if isinstance(self.bus, ListsTopics):
            await groups_of(self.bus, topic, None if create else group)
        return await seeker.seek(topic, group, to, dry_run=dry_run)

    async def stuck(
        self, topic: str | None = None, group: str | None = None, *, limit: int = 100
    ) -> list[Stuck]:
        """The keys that wait for another attempt, up to `limit` for each group, oldest first."""
        return await _stuck.listed(self.bus, topic, group, check_count("limit", limit))

    async def find_stuck(self, topic: str, key: str, group: str | None = None) -> list[Stuck]:
        """That key, or else that position, in each group where it is stuck. Raises if in none."""
        return await _stuck.named(self.bus, topic, key, group)

    async def retry_stuck(self, stuck: Stuck) -> bool:
        """End its wait. False if it is no longer stuck."""
        return await _stuck.retry(self.bus, stuck)

    async def poison_stuck(
        self, stuck: Stuck, to: str | None = None, *, timeout: float | timedelta = 15.0
    ) -> bool:
        """Have a replica move it to the topic `to`, by default `<topic>.poison`, and go on.

        Returns False if it is still stuck after `timeout`. The order then stands for an hour.
        """
        to = f"{stuck.topic}.poison" if to is None else check_name("to", to)
        seconds = check_duration("timeout", timeout, allow_zero=True)
        return await _stuck.poison(self.bus, self._fleet(), stuck, to, seconds)

    async def delayed(
        self, topic: str, *, after: str | None = None, limit: int = 100
    ) -> list[Message]:
        """A page of delayed messages, soonest first. `after` is the last one's `receipt`."""
        lister = able_to("list delayed messages", ListsDelayed, self.bus)
        return await lister.list_delayed(topic, after=after, limit=limit)

    async def cancel_delayed(
        self, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> bool:
        """Drop a message that is still delayed. False if there is none."""
        delayer = able_to("delay messages", DelaysMessages, self.bus)
        return await delayer.cancel_delayed(topic, uuid, timer=timer)

    def poison(self, topic: str) -> PoisonTopic:
        """A poison topic, whose entries can be listed, requeued and dropped."""
        return PoisonTopic(self.bus, topic)

    async def replicas(self) -> list[Replica]:
        """The routers that report to the store, with their handlers and longest calls."""
        return await self._fleet().replicas()

    async def paused(self) -> list[str]:
        """The groups that are paused."""
        return await self._fleet().paused()

    async def pause(self, group: str) -> int:
        """Have the group start no call until `resume`, even after a restart.

        Returns how many replicas run it. Raises if neither they nor the bus know the group.
        """
        group = await self._as_handlers_name(group)
        running = sum(
            any(handler.group == group for handler in replica.handlers)
            for replica in await self.replicas()
            if replica.state != "missing"
        )
        if not running and isinstance(self.bus, ListsTopics):
            known = {escaped(each) for gs in (await self.topics()).values() for each in gs}
            if group not in known:
                raise HeadraceError(f"there is no group {group!r}")
        await self._fleet().set_paused(group, True)
        return running

    async def resume(self, group: str) -> bool:
        """Undo `pause`. False if the group was not paused."""
        group = await self._as_handlers_name(group)
        was_paused = group in await self.paused()
        await self._fleet().set_paused(group, False)
        return was_paused

    async def queues(self) -> list[str]:
        """The names of the job queues."""
        from headrace.jobs import queues

        try:
            return await queues(self.bus, self._store())
        except ArgumentError as error:  # Not every store can keep jobs.
            raise UnableError(str(error)) from None

    def queue(self, name: str) -> JobQueue:
        """A job queue, to list, cancel and pause. Use it in `async with`."""
        from headrace.jobs import JobQueue

        return JobQueue(name, self.bus, self._store())

    def retries(self, queue: JobQueue) -> Retries:
        """Retries the queue's jobs, and remembers which."""
        from headrace.admin._retries import Retries

        return Retries(queue, self._store())

    def app(self, *, authorize: Callable[[Request], Access | Awaitable[Access]]) -> ASGIApp:
        """The web page, to mount in any ASGI application that runs on asyncio.

        `authorize` is called with every request, and returns "read", "write", or None to refuse.
        """
        with needs_extra("ui"):  # The page is a layer above this one.
            site: ASGIApp = import_module("headrace.admin._web").Site(self, authorize)
        return site

    async def aclose(self) -> None:
        """Close a store that was opened from a URL."""
        await self._link.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _as_handlers_name(self, group: str) -> str:
        """The group as replicas report it. A spool lists it under a longer name."""
        names = {
            spooled(handler.topic, handler.group): handler.group
            for replica in await self.replicas()
            for handler in replica.handlers
            if handler.group
        }
        return names.get(group := escaped(group), group)

    def _store(self) -> Store:
        if not self._link:
            raise UnableError(
                "this needs a store, and the bus has none: give --store, or Admin store=, as the "
                "routers and job queues have it"
            )
        return self._link.get()

    def _fleet(self) -> Fleet:
        return Fleet(self._store())
