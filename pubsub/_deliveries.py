"""Counting only crashes, on a broker that counts every delivery.

Such a broker raises the count of all that a member held, whether it crashed or left in good order.
A few deploys, or one message that kills the process, would then poison innocent messages. So each
group has one small record that says which deliveries not to count. The last writer wins, which at
worst has a message run alone once more.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from zlib import crc32

import msgspec

from headrace import Message
from headrace.backend import encode_text

C = TypeVar("C")

_MOST_EXCUSED = 5000
_NOBODY = -1


class _Record(msgspec.Struct):
    excused: dict[int, int] = {}  # for each message, how many deliveries were no crash of its own
    suspect: int | None = None  # None until the group first blames a message
    version: int = 1


class Deliveries:
    """One member's view of its group's record. A message's `receipt.count` is the broker's count.

    Args:
        run: Runs a step on a connection, as `Link.run` does.
        read: A step that gives the stored record, or nothing if there is none.
        write: A step that replaces it.
    """

    def __init__(
        self,
        run: Callable[[Callable[[C], Awaitable[Any]]], Awaitable[Any]],
        read: Callable[[C], Awaitable[bytes]],
        write: Callable[[bytes, C], Awaitable[object]],
    ) -> None:
        self._read = partial(run, read)
        self._write: Callable[[bytes], Awaitable[object]] = lambda data: run(partial(write, data))
        self._record = _Record()

    async def correct(self, messages: Sequence[Message]) -> None:
        """Lower `deliveries` on these, before they are given out."""
        if repeated := [message for message in messages if message.receipt.count > 1]:
            record = await self._load()
            for message in repeated:
                name = _name_of(message)
                count = max(message.receipt.count - record.excused.get(name, 0), 1)
                # 2 is enough to have it run alone, and so be blamed for a crash of its own.
                message.deliveries = count if record.suspect in (None, name) else min(count, 2)

    async def blame(self, message: Message | None) -> None:
        """From now on, a crash counts against this message only."""
        suspect = _NOBODY if message is None else _name_of(message)
        if message is not None or self._record.suspect not in (None, _NOBODY):
            if message is not None:
                self._excuse(message, message.receipt.count - (message.deliveries or 1))
            self._record.suspect = suspect
            await self._write(msgspec.msgpack.encode(self._record))

    async def excuse(self, held: Iterable[Message]) -> None:
        """Do not count the next delivery of these, which the member is about to hand back."""
        if messages := list(held):
            excused = (await self._load()).excused
            for message in messages:
                count = message.receipt.count
                before = min(excused.get(_name_of(message), 0), count - 1)
                self._excuse(message, max(before, count - (message.deliveries or 1)) + 1)
            self._record.excused = dict(list(excused.items())[-_MOST_EXCUSED:])
            await self._write(msgspec.msgpack.encode(self._record))

    def _excuse(self, message: Message, count: int) -> None:
        self._record.excused.pop(name := _name_of(message), None)  # The newest go last.
        self._record.excused[name] = count

    async def _load(self) -> _Record:
        with suppress(msgspec.DecodeError):
            self._record = msgspec.msgpack.decode(await self._read(), type=_Record)
        return self._record


def _name_of(message: Message) -> int:
    return crc32(encode_text(message.uuid))
