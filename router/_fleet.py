"""What replicas report of themselves, and what operators ask of them, both through the store.

Every few seconds a router reads the orders and writes its report, in a task of its own. If the
store fails, the last orders stand and the handlers go on.
"""

import inspect
import os
import socket
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

import anyio
import msgspec

from headrace._context import HandlerFunc
from headrace._errors import describe
from headrace._handler import Handler
from headrace._log import Log
from headrace._message import Message, delivery_of
from headrace._tasks import background
from headrace._text import escaped, printable
from headrace._uuids import derived_uuid, random_uuid
from headrace.backend import Change, CreatesStorage, Store

T = TypeVar("T")

_REPORTS, _PAUSES, _MOVES = "headrace:replicas:v1", "pause:", "move:"
_ORDERS = "headrace:orders:v1"
_INTERVAL = 3.0
_MISSING_AFTER = 20.0
_REPORT_TTL = 900.0
_MOVE_TTL = 3600.0
_MOST_DELAY = 1.0  # that a slow store adds to a start or a close
_CALLS_REPORTED = 3


class Call(msgspec.Struct, frozen=True):
    """A call in progress, and for how many seconds it has run."""

    uuid: str
    key: str | None
    seconds: float


class HandlerReport(msgspec.Struct, frozen=True):
    """One handler of a replica. `calls` are its longest, longest first."""

    name: str
    topic: str
    group: str | None
    state: str
    running: int
    waiting: int
    acked: int
    nacked: int
    calls: list[Call]


class Replica(msgspec.Struct):
    """A router as it last reported itself. Times are in epoch seconds, by the store's clock.

    Its `state` is running, closing, or missing if it has stopped reporting without a close.
    """

    id: str
    router: str
    host: str
    pid: int
    version: str
    state: str
    started_at: float
    reported_at: float
    handlers: list[HandlerReport]


class Move(msgspec.Struct, frozen=True):
    """An order to publish a stuck message to the topic `to` with more metadata, and to ack it.

    `topic`, `group` and `position` are the backend's. `handler` is the topic and the group as the
    handler has them, which differ if its subscriber reads from a spool.
    """

    topic: str
    group: str
    position: str
    handler: tuple[str, str]
    to: str
    metadata: dict[str, str]


class Fleet:
    """The routers that share a store, as an operator sees them."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def replicas(self) -> list[Replica]:
        """Those that run, and those that went missing in the last quarter of an hour."""
        found = await self._store.read_records(_REPORTS)
        replicas = _decoded(found.values, "", Replica)
        for replica in replicas:
            if found.now - replica.reported_at > _MISSING_AFTER:
                replica.state = "missing"
        return sorted(replicas, key=lambda each: (each.router, each.host, each.pid))

    async def paused(self) -> list[str]:
        """The groups that are paused."""
        return sorted(_decoded((await self._store.read_records(_ORDERS)).values, _PAUSES, str))

    async def set_paused(self, group: str, paused: bool) -> None:
        """Pause or resume a group, in every replica, also those that start later."""
        group = escaped(group)  # as in a report
        await self._set(_PAUSES + derived_uuid(group), group if paused else None)

    async def set_move(self, move: Move, ordered: bool) -> None:
        """Give the order, which lasts an hour, or take it back."""
        key = _MOVES + derived_uuid(f"{move.topic}\0{move.group}\0{move.position}")
        await self._set(key, move if ordered else None, _MOVE_TTL)

    async def _set(self, key: str, order: object, ttl: float | None = None) -> None:
        put = Change(put={key: msgspec.json.encode(order)}, ttl=ttl)
        await self._store.write_records(_ORDERS, Change(delete=[key]) if order is None else put)


class Reporter:
    """One router's side. None of its methods raises.

    Args:
        find_store: The store, if there is one, and whether it may be given its file or tables.
    """

    def __init__(
        self,
        router: str,
        handlers: Collection[Handler],
        find_store: Callable[[], tuple[Store | None, bool]],
        log: Log,
    ) -> None:
        self._router, self._handlers, self._find_store, self._log = (
            router,
            handlers,
            find_store,
            log,
        )
        self._id = random_uuid()
        self._store: Store | None = None
        self._orders: dict[str, bytes] = {}
        self._started_at: float | None = None
        self._is_failing = self._has_reported = False
        self._started = anyio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Report from the first `prepare` until the block ends, and then take the report away."""
        try:
            async with background(self._keep_reporting):
                yield
        finally:
            if self._store is not None and self._has_reported:
                with anyio.move_on_after(_MOST_DELAY, shield=True), suppress(Exception):
                    await self._store.write_records(_REPORTS, Change(delete=[self._id]))

    async def prepare(self) -> None:
        """Pause the handlers of paused groups, before they fetch."""
        if not self._started.is_set():
            with anyio.move_on_after(_MOST_DELAY), suppress(Exception):
                await self._read_orders()
            self._started.set()
        self._pause()

    async def _keep_reporting(self) -> None:
        await self._started.wait()
        while True:
            try:
                if (now := await self._read_orders()) is not None:
                    self._pause()
                    await self._report(now)
                    await self._prepare_moves()
                self._is_failing = False
            except Exception as error:
                if not self._is_failing:
                    self._log.info("cannot report to the store", error=describe(error))
                self._is_failing = True
            await anyio.sleep(_INTERVAL)

    async def _read_orders(self) -> float | None:
        """Returns the store's time, or None if there is no store."""
        if self._store is None:
            store, may_create = self._find_store()
            if store is None or not (may_create or await _exists(store)):
                return None
            self._store = store
        found = await self._store.read_records(_ORDERS)
        self._orders = found.values
        return found.now

    def _pause(self) -> None:
        paused = _decoded(self._orders, _PAUSES, str)
        for handler in list(self._handlers):
            handler._pause_group(escaped(handler._context.group or "") in paused)

    async def _report(self, now: float) -> None:
        assert self._store is not None
        self._started_at = self._started_at or now
        handlers = list(map(_report_of, self._handlers))
        is_closing = bool(handlers) and all(each._stopping for each in self._handlers)
        state = "closing" if is_closing else "running"
        names = self._id, escaped(self._router), escaped(socket.gethostname())
        replica = Replica(*names, os.getpid(), _version(), state, self._started_at, now, handlers)
        self._has_reported = True
        change = Change(put={self._id: msgspec.json.encode(replica)}, ttl=_REPORT_TTL)
        await self._store.write_records(_REPORTS, change)

    async def _prepare_moves(self) -> None:
        """Each replica makes the message due, so in the end one that has the order gets it."""
        moves = _decoded(self._orders, _MOVES, Move)
        for handler in [each for each in self._handlers if each._flow is not None]:
            context = handler._context
            ours = {m.position: m for m in moves if m.handler == (context.topic, context.group)}
            bus: Any = getattr(context.subscriber, "store", context.subscriber)
            handler._workers.divert(partial(_move, ours, bus, context.log) if ours else None)
            for move in ours.values():
                await bus.retry_now(move.topic, move.group, move.position)


async def _move(
    moves: dict[str, Move], bus: Any, log: Log, handle: HandlerFunc, message: Message
) -> Sequence[Message]:
    held = delivery_of(message)
    assert held is not None
    move = moves.get(bus.position_of(held.fetched))
    # After a seek it has lost its failures, and is no longer the stuck message that was meant.
    if move is None or (message.attempt == 1 and move.metadata.get("attempts_poisoned") != "0"):
        return await handle(message)
    entry = held.fetched.copy()
    entry.metadata |= move.metadata
    await bus.publish(move.to, entry)
    held.poisoned = True
    log.warning("message poisoned by an operator", uuid=message.uuid, moved_to=move.to)
    return ()


def _report_of(handler: Handler) -> HandlerReport:
    context, stats = handler._context, handler.stats()
    calls = [] if handler._flow is None else handler._workers.longest_calls(_CALLS_REPORTED)
    names = escaped(context.name), escaped(context.topic), context.group and escaped(context.group)
    longest = [Call(_brief(m.uuid), m.key and _brief(m.key), round(age, 3)) for m, age in calls]
    return HandlerReport(
        *names, handler.state, stats.running, stats.waiting, stats.acked, stats.nacked, longest
    )


def _brief(text: str) -> str:
    return printable(text)[:200]


async def _exists(store: object) -> bool:
    with suppress(Exception):
        if isinstance(store := inspect.unwrap(store), CreatesStorage):  # type: ignore[arg-type]
            await store.check_storage()
        return True
    return False


def _decoded(records: dict[str, bytes], prefix: str, kind: type[T]) -> list[T]:
    found = []
    for key, value in records.items():
        if key.startswith(prefix):
            with suppress(msgspec.DecodeError):  # It is a later release's, or nobody's.
                found.append(msgspec.json.decode(value, type=kind))
    return found


@cache
def _version() -> str:
    with suppress(PackageNotFoundError):
        return version("headrace")
    return "unknown"
