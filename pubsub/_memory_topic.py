"""The memory backend's topics, their groups, and who in a group has which key."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count

import anyio
import anyio.lowlevel

from headrace import HeadraceError, Message
from headrace.backend import HandBack
from headrace.lowlevel import Log, Notifier, delivery_of, fork_safe_lock
from headrace.pubsub._memory_delays import Delayed

lock = fork_safe_lock()  # over every topic's log and groups, and never held over an await

Lane = str | int
"""Messages that go in order: a key, or the offset of one that goes alone."""

_LONGEST_SLEEP = 60.0  # The system's clock may be set meanwhile.


class Clock:
    """Epoch seconds, plus what a test has skipped."""

    def __init__(self) -> None:
        self.skipped = 0.0

    def now(self) -> float:
        return time.time() + self.skipped


class Group:
    """A group's place in a topic.

    Attributes:
        next: The first offset that no member has looked at.
        unacked: The offsets before it that are held or waiting.
        owners: The member that holds messages of each lane.
        waiting: For each lane, a heap of the offsets that no member holds.
        due: A heap of the waiting lanes that have no owner, by when they may go on.
        handed_back: What was stored with each message that was handed back.
        deliveries: By offset, the fetched messages that are held or were handed back.
        finished: How many times a member has let go of a message.
    """

    def __init__(self, topic: "Topic", position: int) -> None:
        self.topic = topic
        self.next = position
        self.unacked: set[int] = set()
        self.owners: dict[Lane, Member] = {}
        self.waiting: dict[Lane, list[int]] = {}
        self.due: list[tuple[float, int, Lane]] = []
        self.handed_back: dict[int, tuple[float, int, Exception | None]] = {}
        self.failures: dict[int, tuple[int, bool, Exception | None]] = {}
        self.deliveries: dict[int, Message] = {}
        self.members = self.finished = 0
        self.ended = False
        self._looked_at = 0.0
        self._turns = count()

    @property
    def has_unread(self) -> bool:
        return self.next < self.topic.end

    def now(self) -> float:
        """The bus's time. If its clock was set back, every wait is moved back with it."""
        if (step := (now := self.topic.clock.now()) - self._looked_at) < 0:
            self.due = [(due + step, turn, lane) for due, turn, lane in self.due]
            self.handed_back = {o: (s[0] + step, *s[1:]) for o, s in self.handed_back.items()}
        self._looked_at = now
        return now

    def next_turn(self) -> float:
        return self.due[0][0] if self.due else math.inf

    def next_due(self) -> float:
        """When a delayed message or a lane that is not due yet is next due."""
        now, times = self.topic.clock.now(), (self.next_turn(), self.topic.next_due())
        return min([due for due in times if due > now], default=math.inf)

    def is_busy(self) -> bool:
        is_held = len(self.unacked) > sum(map(len, self.waiting.values()))
        return is_held or self.has_unread or self.next_turn() <= self.topic.clock.now()

    def wake(self) -> None:
        self.topic.changed.notify()

    def raise_if_failing(self, max_failures: int) -> None:
        """Raise the error of a message that is hopeless, or has failed so many times."""
        for message in self.deliveries.values():
            self.note_failures(message)
        for offset, (failures, hopeless, error) in self.failures.items():
            if hopeless or failures >= max_failures:
                uuid = self.topic.read(offset).uuid
                raise error or HeadraceError(f"message {uuid} was nacked {failures} times")

    def note_failures(self, message: Message) -> None:
        """Keep what the router knows of a message's failures, which a hand-back would lose."""
        if (each := delivery_of(message)) and each.failures and message.receipt in self.unacked:
            self.failures[message.receipt] = each.failures, each.hopeless, each.last_error

    def set_aside(self, offset: int, lane: Lane, due: float) -> None:
        if lane not in self.waiting and lane not in self.owners:
            self.schedule(lane, due)
        heappush(self.waiting.setdefault(lane, []), offset)

    def free(self, lane: Lane, due: float) -> None:
        del self.owners[lane]
        if lane in self.waiting:
            self.schedule(lane, due)

    def schedule(self, lane: Lane, due: float) -> None:
        heappush(self.due, (due, next(self._turns), lane))


class Topic:
    """A log, and the groups that read it. A private reader is a group under a unique name."""

    def __init__(self, name: str, capacity: int, clock: Clock, log: Log) -> None:
        self.clock = clock
        self.delayed = Delayed()
        self.entries: dict[int, tuple[Message, float]] = {}
        self.first = self.end = self.read_up_to = 0
        self.groups: dict[object, Group] = {}
        self.changed = Notifier()
        self._name = name
        self._capacity = capacity
        self._log = log

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= self._capacity and any(self.holding_back())

    def has_room(self, count: int) -> bool:
        """Whether so many more messages would evict none that a group needs."""
        needed = [min(group.unacked, default=group.next) for group in list(self.groups.values())]
        return not count or not needed or self.end + count - min(needed) <= self._capacity

    def why_full(self) -> str:
        return (
            f"because {', '.join(self.holding_back()) or 'a group'} has not acked its oldest "
            "message: run or delete that group, or raise capacity"
        )

    def append(self, message: Message, now: float) -> None:
        """Add a copy. Unless the topic `is_full`, that evicts no message that a group needs."""
        if len(self.entries) >= self._capacity:
            del self.entries[self.first]
            self.first += 1
            if self.first > self.read_up_to:
                self._log.warning("a full topic dropped a message nobody read", topic=self._name)
        self.entries[self.end] = (message.copy(), now)
        self.end += 1

    def next_due(self) -> float:
        """When a delayed message can next join."""
        return self.delayed.next_due() if self.delayed and not self.is_full else math.inf

    def add_due(self) -> None:
        """Let the delayed messages that are due join. Whoever looks at the topic calls this."""
        with lock:
            end, now = self.end, self.clock.now()
            while self.next_due() <= now:
                self.append(self.delayed.pop(), now)
        if self.end != end:
            self.changed.notify()

    def read(self, offset: int) -> Message:
        stored, published_at = self.entries[offset]
        return Message.received(
            stored.payload,
            uuid=stored.uuid,
            metadata=stored.metadata.copy(),
            key=stored.key or None,
            receipt=offset,
            published_at=published_at,
            deliveries=1,
        )

    def holding_back(self) -> Iterator[str]:
        """Who still needs the oldest message."""
        for name, group in list(self.groups.items()):
            if group.next <= self.first or self.first in group.unacked:
                yield f"group {name!r}" if isinstance(name, str) else "a private reader"

    def copy_group(self, source: str, new: str) -> None:
        """Make a group that has yet to do what `source` has."""
        with lock:
            if (old := self.groups.get(source)) is None or new in self.groups:
                return
            self.groups[new] = group = Group(self, old.next)
            group.unacked = old.unacked.copy()
            for offset in sorted(old.unacked):
                group.set_aside(offset, self.entries[offset][0].key or offset, 0)

    def drop(self, name: object) -> None:
        with lock:
            if (group := self.groups.pop(name, None)) is not None:
                group.ended = True
        self.changed.notify()

    def end_readers(self) -> None:
        for group in list(self.groups.values()):
            group.ended = True
        self.changed.notify()


class Member:
    """One subscription."""

    def __init__(self, topic: Topic, group: Group, progress: Notifier) -> None:
        self._topic = topic
        self._group = group
        self._progress = progress
        self._held: dict[int, tuple[Message, Lane | None]] = {}
        self._lanes: dict[Lane, deque[int]] = {}
        self._key_of: Callable[[Message], str | None] = lambda _: None
        self._share: Callable[[], float] = lambda: math.inf
        self._new_first = False
        self._now = group.now
        with lock:
            group.members += 1

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        self._key_of, self._share = key_of, share

    async def fetch(self, limit: int) -> Sequence[Message]:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while True:
            # Wait for a message, or for another time at which one is due, or for that time.
            due = self._next_change()
            with anyio.move_on_after(min(max(due - time.time(), 0), _LONGEST_SLEEP)):
                found = await self._topic.changed.until(
                    lambda due=due: self._take(limit) or self._next_change() != due  # type: ignore[misc]
                )
                if isinstance(found, list):
                    return found

    async def commit(self, messages: Sequence[Message]) -> None:
        with lock:
            group, now = self._group, self._now()
            for message in messages:
                if self._held.get(offset := message.receipt):
                    self._let_go(offset, now)
                    group.unacked.remove(offset)
                    group.deliveries.pop(offset, None)
                    group.handed_back.pop(offset, None)
                    group.failures.pop(offset, None)
        self._progress.notify()
        if group.due or self._topic.delayed:
            self._topic.changed.notify()

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        with lock:
            for each in keys:
                first, due = each.message.receipt, self._now() + each.due - time.monotonic()
                self._group.note_failures(each.message)
                self._group.handed_back[first] = (due, each.attempt, each.last_error)
                for offset in [first, *(message.receipt for message in each.behind())]:
                    self._group.set_aside(offset, each.key or offset, due)
                    self._let_go(offset, due).withdraw()
        self._topic.changed.notify()
        self._progress.notify()

    def release(self) -> None:
        """Give all that is held to the other members, ahead of anything else."""
        with lock:
            self._group.members -= 1
            for offset, (_, lane) in sorted(self._held.items()):
                self._group.set_aside(offset, offset if lane is None else lane, 0)
                self._let_go(offset, 0)
                self._group.deliveries.pop(offset, None)
                self._group.failures.pop(offset, None)
        self._topic.changed.notify()

    def _next_change(self) -> float:
        """When a lane or a delayed message is next due, by the system's clock."""
        with lock:
            return min(self._group.next_turn(), self._topic.next_due()) - self._topic.clock.skipped

    def _take(self, limit: int) -> list[Message]:
        """Lanes that are due and new messages take turns to go first."""
        self._topic.add_due()
        with lock:
            if self._group.ended:
                raise anyio.EndOfStream
            self._new_first = not self._new_first and self._group.next_turn() > 0
            taken = self._take_new(limit) if self._new_first else []
            taken += self._take_due(limit - len(taken))
            return taken + self._take_new(limit - len(taken))

    def _take_new(self, limit: int) -> list[Message]:
        topic, group, share = self._topic, self._group, self._share()
        taken: list[Message] = []
        while len(taken) < limit and group.next < topic.end:
            message = topic.read(offset := group.next)
            group.next += 1
            group.unacked.add(offset)
            if (key := self._key_of(message)) is not None and (
                key in group.waiting
                or group.owners.get(key, self) is not self
                or len(self._lanes.get(key, ())) >= share
            ):
                group.set_aside(offset, key, 0)
            else:
                taken.append(self._hold(message, key))
        topic.read_up_to = max(topic.read_up_to, group.next)
        return taken

    def _take_due(self, limit: int) -> list[Message]:
        group, now = self._group, self._now()
        taken: list[Message] = []
        run = min(limit // max(len(group.due), 1) or 1, self._share())
        while len(taken) < limit and self._group.next_turn() <= now:
            offsets = group.waiting[lane := heappop(group.due)[2]]
            if (stored := group.handed_back.get(offsets[0])) and stored[0] > now:
                group.schedule(lane, stored[0])
                continue
            # One that has failed before comes alone, as it may well go back again.
            taken += self._take_run(lane, 1 if stored else int(min(run, limit - len(taken))))
        return taken

    def _take_run(self, lane: Lane, count: int) -> list[Message]:
        offsets, taken = self._group.waiting[lane], []
        for _ in range(min(count, len(offsets))):
            taken.append(message := self._hold(self._topic.read(heappop(offsets)), lane))
            if stored := self._group.handed_back.get(message.receipt):
                _, message.attempt, message.last_error = stored
        if not offsets:
            del self._group.waiting[lane]
        return taken

    def _hold(self, message: Message, lane: Lane | None) -> Message:
        self._held[message.receipt] = (message, lane)
        self._group.deliveries[message.receipt] = message
        if lane is not None:
            self._group.owners[lane] = self
            self._lanes.setdefault(lane, deque()).append(message.receipt)
        return message

    def _let_go(self, offset: int, due: float) -> Message:
        message, lane = self._held.pop(offset)
        self._group.finished += 1
        if lane is not None:
            self._lanes[lane].remove(offset)
            if not self._lanes[lane]:
                del self._lanes[lane]
                self._group.free(lane, due)
        return message
