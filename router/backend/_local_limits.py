"""The records of limits that count one process, in bounded memory however many keys they have.

Forgetting a record early would let its key past the limit, and sharing one would let a key delay
another. So the least recently used records move to a temporary file, until they expire.
"""

import os
from collections import OrderedDict
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from headrace._loops import fork_safe_lock
from headrace.backend._reservations import Reservation, Verdict

if TYPE_CHECKING:
    from headrace.backend._record_file import RecordFile

_MOST_IN_MEMORY = 20_000
_MOVED_AT_ONCE = 200

_Record = tuple[bytes, float]  # a value, and when it expires

_lock = fork_safe_lock()


class LocalLimits:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._recent: OrderedDict[str, _Record] = OrderedDict()
        self._file: RecordFile | None = None

    def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """As `Store.reserve`."""
        with _lock:
            self._make_room(now := monotonic())
            found = {key: self._find(f"{space}\0{key}") for key in reservation.keys}
            values = {key: record[0] for key, record in found.items() if record}
            verdict, changed = reservation.apply(values, now)
            for key, record in changed.items():
                self._recent[name := f"{space}\0{key}"] = record
                self._recent.move_to_end(name)
            return verdict

    def _find(self, name: str) -> _Record | None:
        if (record := self._recent.get(name)) is None and self._file is not None:
            return self._file.find(name)
        return record

    def _make_room(self, now: float) -> None:
        recent = self._recent
        if self._file is not None and (self._file.expires <= now or self._file.pid != os.getpid()):
            self._file = None
        if self._file is None:  # Otherwise an expired record may be hiding an older one there.
            for _ in range(_MOVED_AT_ONCE):
                if not recent or next(iter(recent.values()))[1] > now:
                    break
                recent.popitem(last=False)
        if len(recent) >= _MOST_IN_MEMORY:
            # Imported late, since Python can be built without SQLite.
            from headrace.backend._record_file import RecordFile

            oldest = dict(islice(recent.items(), _MOVED_AT_ONCE))
            self._file = self._file or RecordFile()
            self._file.add(oldest, now)
            for name in oldest:
                del recent[name]
