"""Finding a topic's newest messages, although a topic can only be read forwards.

It reads periods that go back in time and grow. A period that is crowded is halved, so that a page
of a burst costs no more than a page of a trickle.
"""

import heapq
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from headrace import Message
from headrace.admin._broker import reading

_CROWDED = 1000
_SHORTEST = 0.002


class Search:
    """The newest `wanted` messages that match. `found` and `read` grow while it runs.

    Attributes:
        found: Newest first.
        read: How many messages it has looked at.
    """

    def __init__(
        self,
        bus: object,
        topic: str,
        wanted: int,
        key: str | None,
        uuid: str | None,
        after_batch: Callable[[], Awaitable[None]],
    ) -> None:
        self.found: list[Message] = []
        self.read = 0
        self._bus, self._topic, self._wanted, self._key, self._uuid = bus, topic, wanted, key, uuid
        self._after_batch = after_batch

    async def run(self, since: float = 0.0, until: float = math.inf) -> None:
        """Search from `until` back to `since`, in epoch seconds."""
        end, top, width = until, min(until, time.time()), 1.0
        crowded_since: float | None = None
        reads_all = self._key is not None or self._uuid is not None
        while len(self.found) < self._wanted and end > since:
            start = max(top - width if crowded_since is None else (crowded_since + top) / 2, since)
            newest = await self._newest(start, end, reads_all or top - start <= _SHORTEST)
            if newest is None:
                crowded_since = start
                continue
            self.found += newest
            end = top = start
            width *= 16
            if crowded_since is not None and top - crowded_since <= _SHORTEST:
                crowded_since, width = None, _SHORTEST

    async def _newest(self, start: float, end: float, reads_all: bool) -> list[Message] | None:
        """What is still wanted of that period, or None if it is crowded."""
        best: list[tuple[float, int, Message]] = []
        first, key, uuid = self.read, self._key, self._uuid
        async with reading(self._bus, self._topic, moment(start), moment(end)) as batches:
            async for batch in batches:
                best += [
                    (message.published_at or 0, number, message)
                    for number, message in enumerate(batch, self.read)
                    if key in (None, message.key) and (uuid is None or uuid == message.uuid)
                ]
                best = heapq.nlargest(self._wanted - len(self.found), best)
                self.read += len(batch)
                if self.read - first >= _CROWDED + self._wanted and not reads_all:
                    return None
                await self._after_batch()
        return [message for _, _, message in best]


def moment(epoch: float) -> datetime | None:
    """A bound for `history`. The ends of time are none."""
    return datetime.fromtimestamp(epoch, UTC) if 0 < epoch < math.inf else None
