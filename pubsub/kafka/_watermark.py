"""How far a partition may be committed, when its records finish in any order."""

import re
from collections import deque
from itertools import pairwise
from typing import Generic, TypeVar

T = TypeVar("T")

_NOTE = re.compile(r"headrace/1 ([0-9]{1,19})((?: [0-9]{1,19}\+[0-9]{1,19})+)")
_LONGEST_NOTE = 4000  # Brokers take 4,096 characters by default.


class Watermark(Generic[T]):
    """Tracks the offsets that were handed out. They rise, but need not be consecutive.

    Kafka stores one offset for a partition, and a little text beside it. That text, the note,
    lists what is finished above the offset, so that the next reader does not repeat it.

    `headrace/1 5 1+4 2+3` is a note of version 1, for offset 5. Each further word passes over some
    offsets and then counts finished ones: 6 to 9, and 12 to 14. Notes outlive a release, so any
    change of meaning needs a new version.

    Attributes:
        position: Every record below it has been handed out or passed over.
        unfinished: What was handed out and is not finished, by rising offset.
    """

    def __init__(self, offset: int, note: str = "") -> None:
        self.position = offset
        self.unfinished: dict[int, T] = {}
        self._uncommittable: deque[int] = deque()  # from the lowest unfinished offset on
        self._finished_ahead = deque(_ranges_in(note, offset))

    @property
    def offset(self) -> int:
        """The offset to commit: nothing below it is unfinished."""
        return self._uncommittable[0] if self._uncommittable else self.position

    @property
    def held_back(self) -> int:
        """How many finished records lie above an unfinished one."""
        return len(self._uncommittable) - len(self.unfinished)

    @property
    def finished_ahead(self) -> int:
        """How many offsets from the position on were finished by an earlier reader."""
        return sum(end - max(start, self.position) for start, end in self._finished_ahead)

    def open(self, items: dict[int, T], position: int) -> dict[int, T]:
        """Move on to `position`, over `items`. Returns those that no earlier reader finished."""
        if self._finished_ahead:
            items = {offset: item for offset, item in items.items() if self._is_due(offset)}
            self._is_due(position)
        self.unfinished.update(items)
        self._uncommittable.extend(items)
        self.position = position
        return items

    def finish(self, items: dict[int, T]) -> None:
        """Mark items as done. One that is not the very item that was handed out is ignored."""
        unfinished, uncommittable = self.unfinished, self._uncommittable
        for offset, item in items.items():
            if unfinished.get(offset) is item:
                del unfinished[offset]
        if not unfinished:
            uncommittable.clear()
        while uncommittable and uncommittable[0] not in unfinished:
            uncommittable.popleft()

    def finish_all(self) -> None:
        """Mark everything that was handed out as done."""
        self.unfinished.clear()
        self._uncommittable.clear()

    def note(self) -> str:
        """The text to commit with the offset. What does not fit is left out, and so repeated."""
        ranges = [(max(start, self.position), end) for start, end in self._finished_ahead]
        if self.position - self.offset > len(self.unfinished):
            between = pairwise([*self.unfinished, self.position])
            ranges[:0] = [(low + 1, high) for low, high in between if high > low + 1]
        if not ranges:
            return ""
        reached = self.offset
        words = [f"headrace/1 {reached}"]
        for start, end in ranges:
            words.append(f"{start - reached}+{end - start}")
            reached = end
        note = " ".join(words)
        return note if len(note) <= _LONGEST_NOTE else note[:_LONGEST_NOTE].rpartition(" ")[0]

    def _is_due(self, offset: int) -> bool:
        ahead = self._finished_ahead
        while ahead and ahead[0][1] <= offset:
            ahead.popleft()
        return not ahead or offset < ahead[0][0]


def _ranges_in(note: str, offset: int) -> list[tuple[int, int]]:
    """A note's finished ranges. None if it is of another kind, or the offset was moved."""
    if not (parts := _NOTE.fullmatch(note)) or int(parts[1]) != offset:
        return []
    ranges = []
    for word in parts[2].split():
        gap, length = map(int, word.split("+"))
        start, offset = offset + gap, offset + gap + length
        ranges.append((start, offset))
    return ranges
