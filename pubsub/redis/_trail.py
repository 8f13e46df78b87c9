"""What a reader has read, by which it notices that its stream has gone back in time.

A promoted replica, a restored backup and a stream that is made again can each give an old id to a
new entry. So an id proves nothing alone. A *witness* is an id with a digest of its entry: if the
stream still has that entry, it also has the history that led up to it.
"""

import hashlib
from collections.abc import Sequence
from time import monotonic
from typing import Any

from headrace.pubsub.redis._scripts import lua, pack
from headrace.pubsub.redis._server import Server

_BEGINNING = b"0-0"
_MOST_WITNESSES = 512


def witness_of(entry: Sequence[Any]) -> bytes:
    """As _witness.lua makes it. It has the whole uuid, and the ends of any long value."""
    ends = b"".join([text[:100] + text[-30:] for text in entry[1]])
    return b"%b %b" % (entry[0], hashlib.sha1(ends, usedforsecurity=False).hexdigest().encode())


class Trail:
    """The witnesses of what one reader has read: the latest ones, and ever fewer of the older.

    Attributes:
        checked_at: The `time.monotonic()` at which the last of them was known to hold.
    """

    def __init__(self, server: Server, topic: str) -> None:
        self.checked_at = 0.0
        self._server = server
        self._topic = topic
        self._witnesses: list[bytes] = []
        self._first = b""

    @property
    def witness(self) -> bytes:
        """That of the last entry read."""
        return self._witnesses[-1] if self._witnesses else _BEGINNING

    @property
    def position(self) -> bytes:
        """The id of the last entry read."""
        return self.witness.partition(b" ")[0]

    def extend(self, entries: Sequence[Any]) -> None:
        """Note that these have just been read."""
        witnesses, self.checked_at = self._witnesses, monotonic()
        witnesses += map(witness_of, entries)
        if len(witnesses) > _MOST_WITNESSES:
            del witnesses[1 : _MOST_WITNESSES // 2 : 2]

    async def begin_after(self, entry_id: bytes) -> None:
        """Take the stream up to this id as read. With `+`, that is all of it."""
        asked_at = monotonic()
        known = pack([self._witnesses, self._first, round(1000 * (asked_at - self.checked_at))])
        reply = await self._server.run(lua("trail"), [self._topic], entry_id, known)
        (self._first, self._witnesses), self.checked_at = reply, asked_at

    async def retrace(self) -> None:
        """Go back to the last entry that the stream shares with what was read."""
        await self.begin_after(self.position)
