"""Gathering the parts of an album, which Telegram sends as so many updates.

The parts share their chat's key, so the later ones wait behind the call for the first, and that
call handles them all. Nothing marks the last part. An album is taken to be whole when it is full,
when something else follows it, or when no part has come for a while.

A bus may keep the rest of a key back until the first is acked, so the spool also has each part as a
record. A part that was handled from its record is marked, and is skipped when it is delivered.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import takewhile

import anyio

from headrace import Message
from headrace.backend import Change, Store
from headrace.lowlevel import Delivery, delivery_of, handler_context, name_part
from headrace.pubsub.telegram._spool import topic_of
from headrace.pubsub.telegram._updates import Update, read_update

_MOST_BEHIND = 9
# Counting checks, not seconds, leaves a busy event loop the time to fetch.
_INTERVAL = 0.1
_QUIET_CHECKS = 8
_KEEP_MARKS = 7 * 86400.0


async def with_album(message: Message, handle: Callable[[Message], Awaitable[None]]) -> None:
    """Handle an update, and side by side with it the later parts of its album, if it has one."""
    first = read_update(message.payload) if b"media_group_id" in message.payload else None
    if first is None or first.album is None or (delivery := delivery_of(message)) is None:
        return await handle(message)
    records = _Records(message, first)
    if await records.take_mark():
        return None
    held, kept_back = await _gather(delivery, first, records)

    async def handle_later(part: Message) -> None:
        name_part(part.uuid)
        await handle(part)

    parts = [handle(message), *map(handle_later, held + kept_back)]
    # One part's failure must not cancel the others halfway.
    for outcome in await asyncio.gather(*parts, return_exceptions=True):
        if outcome is not None:
            raise outcome
    await records.mark(kept_back)
    delivery.includes = len(held)
    return None


class _Records:
    """One album's records, for the running handler. There are none if it reads from no spool."""

    def __init__(self, message: Message, first: Update) -> None:
        context = handler_context()
        self._store: Store | None = getattr(context.subscriber, "store", None)
        self._bot = message.uuid.partition(":")[0]
        self._space = topic_of(self._bot)
        self._reader = context.info.group or f"{context.info.name}:{id(context.subscription)}"
        self._message = message
        self._first = first

    async def later_parts(self) -> list[Message]:
        if self._store is None:
            return []
        found = await self._store.read_records(self._space, prefix=f"album:{self._first.album}:")
        parts = sorted((int(key.rpartition(":")[2]), part) for key, part in found.values.items())
        return [
            Message(part, uuid=f"{self._bot}:{number}", key=self._message.key)
            for number, part in parts
            if number > self._first.id
        ]

    async def mark(self, parts: list[Message]) -> None:
        if self._store is not None and parts:
            marks = dict.fromkeys(map(self._mark_of, parts), b"")
            await self._store.write_records(self._space, Change(put=marks, ttl=_KEEP_MARKS))

    async def take_mark(self) -> bool:
        key = self._mark_of(self._message)
        change = Change(expect={key: b""}, delete=[key])
        return self._store is not None and await self._store.write_records(self._space, change)

    def _mark_of(self, part: Message) -> str:
        return f"handled:{part.uuid}:{self._reader}"


async def _gather(
    delivery: Delivery, first: Update, records: _Records
) -> tuple[list[Message], list[Message]]:
    """The later parts that this process holds, and those that the bus keeps back."""

    def is_part(message: Message) -> bool:
        return (update := read_update(message.payload)) is not None and update.album == first.album

    count = quiet = 0
    # A handler that is stopping fetches no more, so it leaves the whole album to the next one.
    with handler_context().unless_stopping():
        while True:
            stored, behind = await records.later_parts(), delivery.behind()
            held = list(takewhile(is_part, behind))
            if len(held) < len(behind):
                return held, []
            uuids = {part.uuid for part in held}
            kept_back = [part for part in stored if part.uuid not in uuids]
            before, count = count, len(held) + len(kept_back)
            quiet = quiet + 1 if count == before else 0
            if count >= _MOST_BEHIND or quiet > _QUIET_CHECKS:
                return held, kept_back
            await anyio.sleep(_INTERVAL)
