"""One partition's records, from being read to the offset that may be committed. No I/O.

Records are given out in order from a buffer, up to the `position`. One whose key cannot go on,
because it was handed back or holds its share of the window, goes to that key's `Lane` instead. What
does not fit there is passed over, and the lane remembers only from which offset. When the key moves
again, `catch_up` is fed that range a second time, until the lane has reached the position.

So all below the position is finished, except what is `held` and what is in a lane. `mark` puts that
into a note, from which the next reader's `Partition` is made. The partition gives out no record and
opens no lane unless the note has room for it, so that whatever finishes is recorded.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from headrace import Message
from headrace.pubsub.kafka import _notes
from headrace.pubsub.kafka._lane import Lane
from headrace.pubsub.kafka._notes import KEY_SIZE, Behind, Note, Wait, digest_of, spell
from headrace.pubsub.kafka._wire import Page, size_of

_ROOM_PER_LANE = 40  # which leaves a quarter of the note to held records, when all lanes are open
_BIG_WINDOW = 3000  # more than a partition holds unless `prefetch` or `concurrency` asks for it
_MOST_UNNOTED = 10_000  # records past the committed offset, on a broker that takes no notes

# A full lane stops the partition for this long, for each lane that is not asleep. The more keys
# are busy, the less is gained by reading on, and the more is read twice.
_PATIENCE = 0.05


@dataclass(slots=True)
class Limits:
    """What a subscription's partitions have in common.

    Attributes:
        key_of: The key that a message is ordered by, if any.
        share: How many messages of one key may be held.
        lane_bytes: How much of a lane is kept in memory.
        note_room: How many characters a note may have. None if nothing is committed.
    """

    key_of: Callable[[Message], str | None] | None = None
    share: float = math.inf
    lane_bytes: int = 0
    note_room: int | None = None

    @property
    def lanes(self) -> int:
        """How many lanes a partition may have."""
        return (self.note_room or 0) // _ROOM_PER_LANE


class Partition:
    """Offsets rise, but need not be consecutive. Times are in epoch seconds.

    Attributes:
        wanted: The offset to read next.
        buffered: The bytes of what was read and is not yet passed.
        position: Every record below it has been given out, finished or left to a lane.
        held: What is given out and not finished, by offset.
        lanes: By a key's digest, or by the offset of a record that waits alone.
        origin: Which log the offsets belong to.
        blocked_until: While the next record has no place to go: when to try again at the latest.
    """

    def __init__(self, number: int, limits: Limits, note: Note) -> None:
        self.number = number
        self.origin = note.origin
        self.wanted = self.position = note.offset
        self.buffered = 0
        self.held: dict[int, Message] = {}
        self.lanes: dict[str | int, Lane] = {}
        self.blocked_until: float | None = None
        self._limits = limits
        self._pages: deque[Page] = deque()
        self._key_at: dict[int, str | int] = {}
        self._held_by_key: dict[str | int, list[int]] = {}
        self._earlier = note  # what an earlier reader has finished
        self._spare = math.inf  # characters that the note has left
        self._last_gap = note.offset
        self._newest_finished = note.end - 1
        for start, digest, records, wait in note.behind:
            lane = self.lanes[digest or start] = Lane(None if digest else start, 0.0)
            lane.unread, lane.records, lane.first, lane.wait = start, records, start, wait
        self.receive([])
        self.mark()

    @property
    def has_records(self) -> bool:
        """Whether any are in memory, or wait in a lane."""
        return bool(self._pages or self.lanes)

    def receive(self, pages: list[Page]) -> None:
        """Buffer what was read from `wanted` on."""
        _, _, end, gaps, _ = self._earlier
        unfinished = set(gaps) if self.wanted < end else ()
        for page in pages:
            if self.wanted < end:
                page.messages[:] = [
                    m for m in page.messages if (at := m.receipt.offset) >= end or at in unfinished
                ]
            self._pages.append(page)
            self.buffered += page.size
            self.wanted = page.end
        if self.wanted < end:
            self.wanted = [*gaps, end][bisect_left(gaps, self.wanted)]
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
        while self._pages and len(taken) < limit and not self.blocked_until:
            messages = self._pages[0].messages
            del messages[: self._sort(messages[: limit - len(taken)], taken, now)]
            self._pass_empty_pages()
        if self.lanes:
            taken += self._take_from_lanes(limit - len(taken), now)
        return taken

    def finish(self, messages: Iterable[Message]) -> None:
        """Mark messages as done. One that is not the very one that is held is ignored."""
        held, key_at, newest = self.held, self._key_at, self._newest_finished
        for message in messages:
            if held.get(offset := message.receipt.offset) is message:
                del held[offset]
                newest = offset if offset > newest else newest
                if key_at and (key := key_at.pop(offset, None)) is not None:
                    (offsets := self._held_by_key[key]).remove(offset)
                    if not offsets:
                        del self._held_by_key[key]
        self._newest_finished = newest
        self._drop_empty_lanes()

    def hand_back(self, message: Message, key: str | None, wait: Wait, now: float) -> list[Message]:
        """Move a held message and the later ones of its key to a lane, and return them.

        Returns none if there is no room for another lane.
        """
        first = message.receipt.offset
        name = first if key is None else digest_of(key)
        if self.held.get(first) is not message or not (lane := self._open_lane(name, now)):
            return []
        later = [offset for offset in self._held_by_key.get(key or "", ()) if offset > first]
        messages = [self.held[offset] for offset in (first, *later)]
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

    def mark(self) -> tuple[int, str]:
        """The offset to commit, below which nothing is unfinished, and its note."""
        behind = {lane.key or name: self._behind(name, lane) for name, lane in self.lanes.items()}
        position, (_, _, end, earlier_gaps, _) = self.position, self._earlier
        gaps = sorted(
            [at for at in self.held if self._key_at.get(at) not in behind] if behind else self.held
        )
        gaps += earlier_gaps[bisect_left(earlier_gaps, position) :]
        offset = min([position, *gaps[:1], *(each.offset for each in behind.values())])
        # The gaps that reach up to the end take no room until a later record finishes.
        end, count = max(position, end), len(gaps)
        listed = bisect_left(range(count), end - count, key=lambda index: gaps[index] - index)
        end -= count - listed
        note = Note(offset, self.origin, end, gaps[:listed], list(behind.values()))
        size = len(_notes.spell_steps(offset, [*note.gaps, end])) + count - listed
        self._last_gap = gaps[-1] if gaps else offset
        if room := self._limits.note_room:
            self._spare = room - _notes.HEAD_SIZE - size - KEY_SIZE * len(behind)
        elif room is not None:
            self._spare = _MOST_UNNOTED - (position - offset)
        return offset, _notes.write(note, room) if room else ""

    def _open_lane(self, name: str | int, now: float) -> Lane | None:
        """The lane of that name, unless it would be new and the note has no room for it."""
        has_room = len(self.lanes) < self._limits.lanes and self._spare >= KEY_SIZE
        if name not in self.lanes and has_room:
            self.lanes[name] = Lane(None, now)
            self._spare -= KEY_SIZE
        return self.lanes.get(name)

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
        noted, reserve = self._earlier.end, self._reserve()
        for index, message in enumerate(messages):
            offset = message.receipt.offset
            key = key_of(message) if key_of and message.key else None
            lane = lanes.get(self._lane_name(message)) if lanes else None
            if lane is None and key in by_key and len(by_key[key]) >= share:
                if (lane := self._open_lane(digest_of(key), now)) is None:
                    self.blocked_until = math.inf
                    return index
                lane.key = key
            if lane is not None and offset >= (lane.unread or 0):
                if not self._leave_to(lane, message, now):
                    return index
                continue
            if offset >= noted:
                size = 1 if (step := offset - self._last_gap) < 32 else len(spell(step))
                if self._spare - size < reserve and not self._is_one_big_batch():
                    self.blocked_until = math.inf
                    return index
                self._spare, self._last_gap = self._spare - size, offset
            held[offset] = message
            taken.append(message)
            if key is not None:
                key_at[offset] = key
                by_key.setdefault(key, []).append(offset)
        return len(messages)

    def _reserve(self) -> int:
        """The room that held records leave in the note, so that a key that fails can get a lane."""
        most = self._limits.lanes
        return KEY_SIZE * min(most // 10, max(most - len(self.lanes), 0))

    def _is_one_big_batch(self) -> bool:
        """Whether the caller may be gathering more than a note can list, to finish it together."""
        held = self.held
        is_big = len(held) > _BIG_WINDOW and not self.lanes
        return is_big and self._newest_finished < next(iter(held))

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
            # A lane from a note has records up to the note's end.
            if lane.unread is not None and lane.unread >= self.position >= self._earlier.end:
                lane.unread, lane.records = None, len(lane.queue)
            held = self._held_of(lane)
            start = held[0] if held else lane.start
            if start is None or start > lane.first:
                lane.wait = None
            # Without its lane, each held record needs its own place in the note.
            growth = _notes.GAP_SIZE * len(held) - KEY_SIZE
            if lane.start is None and lane.wait is None and growth <= max(self._spare, 0):
                del self.lanes[name]
                self._spare -= growth

    def _pass_empty_pages(self) -> None:
        pages = self._pages
        while pages and not pages[0].messages:
            self.buffered -= pages.popleft().size
        self.position = pages[0].messages[0].receipt.offset if pages else self.wanted
