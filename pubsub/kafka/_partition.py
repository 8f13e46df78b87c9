"""One partition's records, from being read to the offset that may be committed. No I/O.

Records are given out in order from a buffer, up to the `position`. One whose key cannot go on,
because it was handed back or holds its share of the window, goes to that key's `Lane` instead. What
does not fit there is passed over, and the lane remembers only from which offset. When the key moves
again, `catch_up` is fed that range a second time, until the lane has reached the position.

So all below the position is finished, except what is `held` and what is in a lane. `mark` puts that
into an offset and a note, from which the next reader's `Partition` is made.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from headrace import Message
from headrace.pubsub.kafka import _notes
from headrace.pubsub.kafka._lane import Lane
from headrace.pubsub.kafka._notes import Behind, Note, Wait, digest_of
from headrace.pubsub.kafka._wire import Page, size_of

MAX_LANES = 100  # which is what a note is sure to hold
MAX_UNNOTED = 10_000

# A full lane stops the partition for this long, for each lane that is not asleep. The more keys
# are busy, the less is gained by reading on, and the more is read twice.
_PATIENCE = 0.05
_WORTH_A_WORD = 3  # held records of one key, from which a note is shorter if it names the key


@dataclass(slots=True)
class Limits:
    """What a subscription's partitions have in common.

    Attributes:
        key_of: The key that a message is ordered by, if any.
        share: How many messages of one key may be held.
        lane_bytes: How much of a lane is kept in memory.
    """

    key_of: Callable[[Message], str | None] | None = None
    share: float = math.inf
    lane_bytes: int = 0


class Partition:
    """Offsets rise, but need not be consecutive. Times are in epoch seconds.

    Attributes:
        wanted: The offset to read next.
        buffered: The bytes of what was read and is not yet passed.
        position: Every record below it has been given out, finished or left to a lane.
        held: What is given out and not finished, by offset.
        lanes: By a key's digest, or by the offset of a record that waits alone.
        paused: Whether so much is finished that no note records, that it gives out nothing new.
        blocked_until: While the next record has no place to go: when to try again at the latest.
    """

    def __init__(self, number: int, limits: Limits, offset: int, note: str = "") -> None:
        self.number = number
        self.wanted = self.position = offset
        self.buffered = 0
        self.held: dict[int, Message] = {}
        self.lanes: dict[str | int, Lane] = {}
        self.paused = False
        self.blocked_until: float | None = None
        self._limits = limits
        self._pages: deque[Page] = deque()
        self._key_at: dict[int, str | int] = {}
        self._held_by_key: dict[str | int, list[int]] = {}
        self._finished, behind = _notes.read(offset, note)  # by an earlier reader
        for start, digest, records, wait in behind:
            lane = self.lanes[digest or start] = Lane(None if digest else start, 0.0)
            lane.unread, lane.records, lane.first, lane.wait = start, records, start, wait
        self.receive([Page([], offset, 0)])

    @property
    def has_records(self) -> bool:
        """Whether any are in memory, or wait in a lane."""
        return bool(self._pages or self.lanes)

    def receive(self, pages: list[Page]) -> None:
        """Buffer what was read from `wanted` on."""
        for page in pages:
            if self._finished:
                page.messages[:] = [m for m in page.messages if not self._run_at(m.receipt.offset)]
            self._pages.append(page)
            self.buffered += page.size
            self.wanted = page.end
        while run := self._run_at(self.wanted):
            self.wanted = run.stop
            self._pages.append(Page([], run.stop, 0))
        self._pass_empty_pages()

    def shrink(self) -> None:
        """Keep only the next record in the buffer. The others will be read again."""
        if self._pages:
            first = self._pages[0].messages[0]
            self.wanted, self.buffered = first.receipt.offset + 1, size_of(first)
            self._pages = deque([Page([first], self.wanted, self.buffered)])

    def take(self, limit: int, now: float) -> list[Message]:
        """Up to `limit` messages, which are held from now on. Half may come from the lanes."""
        taken = self._take_from_lanes((limit + 1) // 2, now) if self.lanes else []
        self.blocked_until = None
        while self._pages and len(taken) < limit and not (self.paused or self.blocked_until):
            messages = self._pages[0].messages
            del messages[: self._sort(messages[: limit - len(taken)], taken, now)]
            self._pass_empty_pages()
        if self.lanes:
            taken += self._take_from_lanes(limit - len(taken), now)
        return taken

    def finish(self, messages: Iterable[Message]) -> None:
        """Mark messages as done. One that is not the very one that is held is ignored."""
        held, key_at = self.held, self._key_at
        for message in messages:
            if held.get(offset := message.receipt.offset) is message:
                del held[offset]
                if (key := key_at.pop(offset, None)) is not None:
                    (offsets := self._held_by_key[key]).remove(offset)
                    if not offsets:
                        del self._held_by_key[key]
        self._drop_empty_lanes()

    def hand_back(self, message: Message, key: str | None, wait: Wait, now: float) -> list[Message]:
        """Move a held message and the later ones of its key to a lane, and return them.

        Returns none if there is no room for another lane.
        """
        first = message.receipt.offset
        name = first if key is None else digest_of(key)
        is_full = name not in self.lanes and len(self.lanes) >= MAX_LANES
        if is_full or self.held.get(first) is not message:
            return []
        later = [offset for offset in self._held_by_key.get(key or "", ()) if offset > first]
        messages = [self.held[offset] for offset in (first, *later)]
        lane = self.lanes.setdefault(name, Lane(None, now))
        lane.put_back(messages, self._limits.lane_bytes)
        lane.key, lane.first, lane.wait = key or first, first, wait
        self.finish(messages)
        return messages

    def next_due(self, now: float) -> float:
        """When `take` may have something although nothing else has changed."""
        dues = [lane.wait.due for lane in self.lanes.values() if lane.wait and lane.wait.due > now]
        return min([*dues, self.blocked_until or math.inf])

    def has_sleepers(self, now: float) -> bool:
        """Whether any lane waits for its time."""
        return any(lane.wait and lane.wait.due > now for lane in self.lanes.values())

    def make_due(self, offset: int, now: float) -> None:
        """End the wait of the record at `offset`, if it has one."""
        for lane in self.lanes.values():
            if lane.wait is not None and lane.first == offset:
                lane.wait = lane.wait._replace(due=min(lane.wait.due, now))

    def lagging(self, now: float) -> list[int]:
        """The offsets from which lanes are ready to catch up."""
        return [
            lane.unread
            for lane in self.lanes.values()
            if lane.unread is not None and lane.unread < self.position and self._has_room(lane, now)
        ]

    def has_surplus(self, now: float) -> bool:
        """Whether a lane has more than fits, which a `take` would relieve it of."""
        capacity = self._limits.lane_bytes
        return any(x.size > capacity and self._places(x, now) > 0 for x in self.lanes.values())

    def catch_up(self, offset: int, pages: list[Page], now: float) -> None:
        """Give the lanes their records, out of what was read again from `offset` on."""
        end = min(pages[-1].end, self.position)
        lanes = {
            name: lane
            for name, lane in self.lanes.items()
            if lane.unread is not None and offset <= lane.unread < end and self._has_room(lane, now)
        }
        for message in (message for page in pages for message in page.messages):
            if (at := message.receipt.offset) >= end or not lanes:
                break
            lane = lanes.get(name := self._lane_name(message))
            if lane is None or at < (lane.unread or 0) or at in self.held:
                continue
            lane.key = lane.key if name == at else message.key
            needed = len(lane.queue) < self._places(lane, now)
            if not lane.add(message, self._limits.lane_bytes, needed=needed):
                lanes.pop(name).unread = at
        for name, lane in lanes.items():
            lane.unread = None if isinstance(name, int) else end
        self._drop_empty_lanes()

    def mark(self, *, with_note: bool = True) -> tuple[int, str]:
        """The offset to commit, below which nothing is unfinished, and its note."""
        behind = {lane.key or name: self._behind(name, lane) for name, lane in self.lanes.items()}
        offset = min(self.position, min(self.held, default=self.position))
        offset = min([offset, *(each.offset for each in behind.values())])
        note = self._note(offset, behind)
        text, runs = _notes.write(offset, note) if with_note else ("", 0)
        if with_note and runs < len(note.finished):
            busiest = sorted(self._held_by_key.items(), key=lambda each: -len(each[1]))
            for key, offsets in busiest[: MAX_LANES - len(behind)]:
                if isinstance(key, str) and len(offsets) >= _WORTH_A_WORD:
                    behind.setdefault(key, Behind(offsets[0], digest_of(key), len(offsets)))
            text, runs = _notes.write(offset, note := self._note(offset, behind))
        unnoted = note.finished[runs:]
        self.paused = sum(len(r) for r in unnoted if r.start < self.position) >= MAX_UNNOTED
        return offset, text

    def _note(self, offset: int, behind: dict[str | int, Behind]) -> Note:
        gaps: Iterable[int] = self.held
        if behind:
            gaps = [at for at in self.held if self._key_at.get(at) not in behind]
        runs = []
        if behind or self.position - offset > len(self.held):
            between = pairwise([offset - 1, *sorted(gaps), self.position])
            runs = [range(low + 1, high) for low, high in between if high > low + 1]
        runs += [range(max(run.start, self.position), run.stop) for run in self._finished]
        return Note(runs, list(behind.values()))

    def _behind(self, name: str | int, lane: Lane) -> Behind:
        held = self._held_of(lane)
        start = held[0] if held else lane.start
        assert start is not None
        digest = name if isinstance(name, str) else ""
        wait = lane.wait if start == lane.first else None
        return Behind(start, digest, max(lane.records + len(held), 1), wait)

    def _sort(self, messages: list[Message], taken: list[Message], now: float) -> int:
        """Give out each message or leave it to its lane. Returns how many found a place."""
        held, key_at, by_key, lanes = self.held, self._key_at, self._held_by_key, self.lanes
        key_of, share = self._limits.key_of, self._limits.share
        for index, message in enumerate(messages):
            offset = message.receipt.offset
            key = key_of(message) if key_of and message.key else None
            lane = lanes.get(self._lane_name(message)) if lanes else None
            if lane is None and key in by_key and len(by_key[key]) >= share:
                if len(lanes) >= MAX_LANES:
                    self.blocked_until = math.inf
                    return index
                lane = lanes[digest_of(key)] = Lane(key, now)
            if lane is not None and offset >= (lane.unread or 0):
                if not self._leave_to(lane, message, now):
                    return index
                continue
            held[offset] = message
            taken.append(message)
            if key is not None:
                key_at[offset] = key
                by_key.setdefault(key, []).append(offset)
        return len(messages)

    def _leave_to(self, lane: Lane, message: Message, now: float) -> bool:
        if lane.unread is None and not lane.add(message, self._limits.lane_bytes):
            awake = sum(each.wait is None for each in self.lanes.values())
            until = lane.moved_at + _PATIENCE * awake
            if lane.queue and lane.wait is None and now < until:
                self.blocked_until = until
                return False
            lane.unread = message.receipt.offset
        lane.records += 1
        return True

    def _take_from_lanes(self, limit: int, now: float) -> list[Message]:
        taken: list[Message] = []
        for name, lane in list(self.lanes.items()):
            if not lane.queue or len(taken) >= limit:
                continue
            for _ in range(int(min(self._places(lane, now), len(lane.queue), limit - len(taken)))):
                taken.append(message := lane.pop(self._limits.lane_bytes, now))
                assert lane.key is not None
                self.held[offset := message.receipt.offset] = message
                self._key_at[offset] = lane.key
                self._held_by_key.setdefault(lane.key, []).append(offset)
            self.lanes[name] = self.lanes.pop(name)  # Lanes take turns.
        return taken

    def _places(self, lane: Lane, now: float) -> float:
        """How many more the lane may give out. One that failed comes alone: it may fail again."""
        if lane.wait is None:
            return self._limits.share - len(self._held_of(lane))
        return now >= lane.wait.due and not self._held_of(lane)

    def _has_room(self, lane: Lane, now: float) -> bool:
        if lane.wait is None and not lane.full:
            return True
        return not lane.queue and self._places(lane, now) > 0

    def _held_of(self, lane: Lane) -> list[int]:
        return [] if lane.key is None else self._held_by_key.get(lane.key, [])

    def _lane_name(self, message: Message) -> str | int:
        offset: int = message.receipt.offset
        return digest_of(message.key) if message.key and offset not in self.lanes else offset

    def _drop_empty_lanes(self) -> None:
        for name, lane in list(self.lanes.items()):
            # A lane from a note still has records in the runs that are yet to be passed over.
            if lane.unread is not None and lane.unread >= self.position and not self._finished:
                lane.unread, lane.records = None, len(lane.queue)
            held = self._held_of(lane)
            start = held[0] if held else lane.start
            if start is None or start > lane.first:
                lane.wait = None
            if lane.start is None and lane.wait is None:
                del self.lanes[name]

    def _pass_empty_pages(self) -> None:
        pages = self._pages
        while pages and not pages[0].messages:
            self.buffered -= pages.popleft().size
        self.position = pages[0].messages[0].receipt.offset if pages else self.wanted
        if self._finished and self._finished[0].stop <= self.position:
            self._finished = [run for run in self._finished if run.stop > self.position]

    def _run_at(self, offset: int) -> range | None:
        """The run of an earlier reader's finished records that the offset lies in, if any."""
        index = bisect_right(self._finished, offset, key=lambda run: run.start)
        return self._finished[index - 1] if index and offset in self._finished[index - 1] else None
