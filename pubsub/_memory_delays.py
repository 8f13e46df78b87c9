"""The memory backend's messages that have yet to join their topic."""

import math
from datetime import UTC, datetime
from heapq import heapify, heappop, heappush, nsmallest
from itertools import count

from headrace import ArgumentError, Message
from headrace.pubsub._delays import due_time, with_delay_keys

_Entry = tuple[float, int, Message]
"""When the message is due, and a serial number that settles ties."""

_Name = tuple[str, str]
"""What a later message replaces an entry by: its timer, or if it has none, its uuid."""


class Delayed:
    """One topic's delayed messages."""

    def __init__(self) -> None:
        self._entries: dict[_Name, _Entry] = {}
        self._names_by_uuid: dict[str, set[_Name]] = {}
        self._heap: list[_Entry] = []  # also has those that were cancelled
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, message: Message, now: float) -> None:
        """Keep a copy, in place of any message of the same name."""
        self._remove(name := _name_of(message))
        entry = (due_time(message, now), next(self._serials), with_delay_keys(message, now))
        self._entries[name] = entry
        self._names_by_uuid.setdefault(message.uuid, set()).add(name)
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self):
            heapify(heap := list(self._entries.values()))
            self._heap = heap

    def cancel(self, uuid: str | None, timer: str | None) -> bool:
        """Drop the timer's message, or all with the uuid. Returns whether there was any."""
        names = [("timer", timer)] if timer else list(self._names_by_uuid.get(uuid or "", ()))
        return sum(map(self._remove, names)) > 0

    def next_due(self) -> float:
        """When the first is due."""
        while self._heap and self._entries.get(_name_of(self._heap[0][2])) is not self._heap[0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop(self) -> Message:
        """The first one. Call `next_due` before."""
        message = heappop(self._heap)[2]
        self._remove(_name_of(message))
        return message

    def page(self, after: str | None, limit: int) -> list[Message]:
        """Copies of the first messages past the cursor."""
        try:
            time, serial = map(float, ("0 0" if after is None else str(after)).split())
        except ValueError:
            raise ArgumentError(
                f"after must be a listed message's receipt, not {after!r}"
            ) from None
        later = (entry for entry in self._entries.values() if entry[:2] > (time, serial))
        return [_listed(*entry) for entry in nsmallest(limit, later)]

    def _remove(self, name: _Name) -> bool:
        if (entry := self._entries.pop(name, None)) is not None:
            names = self._names_by_uuid[uuid := entry[2].uuid]
            names.remove(name)
            if not names:
                del self._names_by_uuid[uuid]
        return entry is not None


def _name_of(message: Message) -> _Name:
    return ("timer", message.timer) if message.timer else ("uuid", message.uuid)


def _listed(due: float, serial: int, stored: Message) -> Message:
    message = stored.copy()
    message.to = message.delay = None
    message.deliver_at, message.receipt = datetime.fromtimestamp(due, UTC), f"{due!r} {serial}"
    return message
