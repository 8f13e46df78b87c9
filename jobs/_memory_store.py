"""Job state in this process, by the memory bus's clock."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

from headrace.jobs._commands import Commands
from headrace.jobs._entries import QueueEntry
from headrace.jobs._store import Call, Channel, JobStore, Listener
from headrace.lowlevel import fork_safe_lock

_lock = fork_safe_lock()  # Only threads contend for it, since no command awaits.


class MemoryStore(JobStore):
    """Two of one name on one bus are the same queue, as they are on Redis."""

    async def queues(self) -> list[str]:
        return sorted(name for name, rows in self._shared.queues.items() if rows.queue.number)

    @asynccontextmanager
    async def listening(self, channel: Channel, listener: Listener) -> AsyncIterator[None]:
        (rows := self._shared.queues[self.queue]).listeners[channel].append(listener)
        try:
            yield
        finally:
            rows.listeners[channel].remove(listener)
            rows.has_on_change &= bool(rows.listeners["changes"])

    @property
    def _shared(self) -> "_Queues":
        return self.backend.keep_work("jobs", _Queues)  # type: ignore[no-any-return]

    async def _call(self, call: Call) -> list[Any]:
        shared = self._shared
        with _lock:
            rows = shared.queues[self.queue]
            rows.is_behind_clock, rows.now = False, int(self.backend.now() * 1000)
            rows.has_on_change |= any(command[0] == "take_changed" for command in call[1])
            commands = Commands(rows, rows.now, self.keep_for)
            replies = commands.run(call[1])
            shared.finished += len(commands.events["changes"])
        for channel, events in commands.events.items():
            for listener in list(rows.listeners[channel]):
                for event in events:
                    listener(event)
        shared.changed()
        return replies


class _Queues:
    """One bus's queues, as its `advance` and `join` see them."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.queues: defaultdict[str, MemoryRows] = defaultdict(MemoryRows)
        self.changed = changed
        self.finished = 0

    def next_due(self) -> float:
        times = [rows.queue.next_check / 1000 for rows in self._attended()]
        return min(filter(None, times), default=math.inf)

    def wake(self) -> None:
        for rows in list(self.queues.values()):
            rows.is_behind_clock = True
            for listener in [*rows.listeners["work"], *rows.listeners["changes"]]:
                listener(None)

    def is_busy(self) -> bool:
        has_news = any(rows.has_news() for rows in list(self.queues.values()))
        return has_news or any(rows.has_work() for rows in self._attended())

    def has_retries(self) -> bool:
        return any(
            rows.rank("state:queued", "~") > rows.rank("ready", "~") + rows.rank("blocked", "~")
            for rows in self._attended()
        )

    def _attended(self) -> list["MemoryRows"]:
        return [rows for rows in list(self.queues.values()) if rows.listeners["work"]]


class MemoryRows:
    """`Rows` in dicts and sorted lists."""

    def __init__(self) -> None:
        self.queue = QueueEntry()
        self.listeners: dict[Channel, list[Listener]] = {"changes": [], "work": []}
        self.is_behind_clock = self.has_on_change = False
        self.now = 0
        self._values: dict[tuple[str, str], Any] = {}
        self._sets: dict[str, list[tuple[str, str]]] = {}

    def has_work(self) -> bool:
        names = "ready", "ended", *(f"member:{name}" for name in list(self.queue.members))
        is_due = self.is_behind_clock or self.queue.next_check == 1
        return is_due or any(name in self._sets for name in names)

    def has_news(self) -> bool:
        """Whether `on_change` has a call to make or to end. A job that it is lent sorts last."""
        lent = (self.get("job", each) for each in self.first("news", 1, "~", reverse=True))
        is_due = self.rank("news", f"{self.now + 1:014}") > 0
        return self.has_on_change and (is_due or any(job and job.notifier_lease for job in lent))

    def get(self, kind: str, name: str) -> Any:
        return self._values.get((kind, name))

    def put(self, kind: str, name: str, value: object) -> None:
        if value is None:
            self._values.pop((kind, name), None)
        else:
            self._values[kind, name] = value

    def load(self, keys: Iterable[tuple[str, str]]) -> None:
        pass

    def add(self, name: str, sort: str, job_id: str) -> None:
        insort(self._sets.setdefault(name, []), (sort, job_id))

    def remove(self, name: str, sort: str) -> None:
        entries = self._sets[name]
        del entries[bisect_left(entries, (sort,))]
        if not entries:
            del self._sets[name]

    def first(self, name: str, count: int, before: str, reverse: bool) -> list[str]:
        entries, end = self._sets.get(name, []), self.rank(name, before)
        found = entries[max(end - count, 0) : end][::-1] if reverse else entries[: min(count, end)]
        return [job_id for _, job_id in found]

    def rank(self, name: str, sort: str) -> int:
        return bisect_left(self._sets.get(name, []), (sort,))
