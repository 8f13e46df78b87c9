"""Waiting for the memory backend's readers, and moving its clock past them, for tests."""

import math
from collections.abc import Callable
from typing import Protocol

import anyio
import anyio.lowlevel

from headrace import BrokerError
from headrace.lowlevel import Notifier
from headrace.pubsub._memory_topic import Clock, Group, Topic, lock

_PATIENCE = 2.0  # of `advance`, with a call that does not end
_LOOK_INTERVAL, _LOOKED_AT_A_SECOND = 0.001, 50_000  # of `join`, for messages that keep failing


class Work(Protocol):
    """What `advance` and `join` wait for: a group, or something else that goes by the bus's clock.

    Attributes:
        finished: A count that rises whenever it makes progress.
    """

    finished: int

    def next_due(self) -> float:
        """When it next has something to do, by the bus's clock; or infinity."""

    def is_busy(self) -> bool:
        """Whether it has something to do now."""

    def wake(self) -> None:
        """The clock has moved."""


class OtherWork(Work, Protocol):
    """Work that is no group's."""

    def has_retries(self) -> bool:
        """Whether something that failed waits for its next attempt. `join` waits for that too."""


class Activity:
    """All that one bus's readers have to do.

    Attributes:
        others: Work that is no group's, by name.
    """

    def __init__(self, topics: dict[str, Topic], clock: Clock, progress: Notifier) -> None:
        self.others: dict[str, OtherWork] = {}
        self._topics = topics
        self._clock = clock
        self._progress = progress

    async def advance(self, seconds: float) -> None:
        """As `MemoryPubSub.advance`."""
        clock = self._clock
        skipped = clock.skipped + seconds
        stuck: dict[Work, int] = {}
        while clock.skipped < skipped:
            await self._let_handlers_work(stuck)
            with lock:
                now, times = clock.now(), [work.next_due() for work in self._attended()]
                step = min([due - now for due in times if due > now], default=math.inf)
                # Another call may have moved the clock further meanwhile.
                clock.skipped = max(min(clock.skipped + step + 1e-6, skipped), clock.skipped)
            for work in self._attended():
                work.wake()

    async def join(self, max_failures: int, is_closed: Callable[[], bool]) -> None:
        """As `MemoryPubSub.join`."""

        def is_idle() -> bool:
            with lock:
                self._attended()
                if any(group.unacked or group.has_unread for group in self._groups()):
                    if is_closed():
                        reason = "the MemoryPubSub closed with messages unacked"
                        raise BrokerError(reason, permanent=True)
                    return False
                return not any(
                    each.is_busy() or each.has_retries() for each in self.others.values()
                )

        await anyio.lowlevel.checkpoint()
        while True:  # Nothing tells a backend of a failed attempt, so this looks again and again.
            with lock:
                for group in self._groups():
                    group.raise_if_failing(max_failures)
                held = sum(len(group.deliveries) for group in self._groups())
            with anyio.move_on_after(_LOOK_INTERVAL + held / _LOOKED_AT_A_SECOND):
                await self._progress.until(is_idle)
                return

    def _groups(self) -> list[Group]:
        return [g for log in list(self._topics.values()) for g in list(log.groups.values())]

    def _attended(self) -> list[Work]:
        """The groups that have members, and other work. As in a broker, due messages join those."""
        attended = [group for group in self._groups() if group.members]
        for group in attended:
            group.topic.add_due()
        return [*attended, *self.others.values()]

    async def _let_handlers_work(self, stuck: dict[Work, int]) -> None:
        """Wait until nothing is busy. `stuck` has the work given up on, and its `finished`."""

        def working() -> dict[Work, int]:
            with lock:
                busy = [work for work in self._attended() if work.is_busy()]
                return {work: work.finished for work in busy if stuck.get(work) != work.finished}

        await anyio.lowlevel.checkpoint()
        while before := working():
            with anyio.move_on_after(_PATIENCE) as waiting:
                await self._progress.until(lambda: working() != before)
            if waiting.cancelled_caught:
                stuck.update(before)
