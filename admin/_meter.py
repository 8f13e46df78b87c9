"""How far behind each group is, and how fast it moves."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from headrace.admin._broker import able_to
from headrace.backend import Backlog, DelaysMessages, ReportsBacklog


@dataclass(slots=True)
class GroupStats:
    """A group, or a topic that has none. What is not known is None.

    Attributes:
        waiting: As in `Backlog`, like `pending`, `oldest_age` and `set_aside`.
        publish_rate: Messages a second, since the previous reading.
        ack_rate: That, less the growth of the group's backlog.
        delayed: The topic's delayed messages.
    """

    topic: str
    group: str | None = None
    waiting: int | None = None
    pending: int | None = None
    oldest_age: float | None = None
    publish_rate: float | None = None
    ack_rate: float | None = None
    delayed: int | None = None
    set_aside: int | None = None


@dataclass(frozen=True, slots=True)
class _Reading:
    """One topic's counters at one moment."""

    written: int
    delayed: int | None
    backlogs: dict[str, Backlog]
    at: float = field(default_factory=time.monotonic)


class Meter:
    """Remembers each topic's last reading, from which the next gets its rates."""

    def __init__(self, bus: Any) -> None:
        self._bus = bus
        self._last: dict[str, _Reading] = {}

    async def read(
        self, listed: dict[str, list[str]], topics: Collection[str] = ()
    ) -> list[GroupStats]:
        """A row for each listed group of `topics`, or of all."""
        bus, readings = self._bus, {}
        able_to("report backlogs", ReportsBacklog, bus)
        for topic, groups in listed.items():
            if topic in topics or not topics:
                backlogs = {g: backlog for g in groups if (backlog := await bus.backlog(topic, g))}
                has_delays = isinstance(bus, DelaysMessages)
                delayed = await bus.count_delayed(topic) if has_delays else None
                readings[topic] = _Reading(await bus.written(topic), delayed, backlogs)
        rows = [row for topic, now in readings.items() for row in self._rows(topic, now)]
        self._last = {t: each for t, each in self._last.items() if t in listed} | readings
        return rows

    def _rows(self, topic: str, now: _Reading) -> Iterator[GroupStats]:
        def rate(since: _Reading, growth: int = 0) -> float:
            """A second's worth of what was published, less what stayed behind."""
            seconds = max(now.at - since.at, 1e-6)
            return round(max(now.written - since.written - growth, 0) / seconds, 1)

        then = self._last.get(topic)
        publish_rate = None if then is None else rate(then)
        if not now.backlogs:
            yield GroupStats(topic, publish_rate=publish_rate, delayed=now.delayed)
        for group, backlog in now.backlogs.items():
            pending = backlog.pending if getattr(self._bus, "counts_pending", True) else None
            row = GroupStats(topic, group, backlog.waiting, pending, backlog.oldest_age)
            row.publish_rate, row.delayed = publish_rate, now.delayed
            row.set_aside = backlog.set_aside
            if then is not None and (before := then.backlogs.get(group)):
                growth = backlog.waiting + backlog.pending - before.waiting - before.pending
                row.ack_rate = rate(then, growth)
            yield row
