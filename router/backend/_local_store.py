"""A store's records in this process's memory."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic

from headrace._loops import fork_safe_lock
from headrace._message import Message
from headrace.backend._reservations import Reservation, Verdict
from headrace.backend._store import Change, Records

_EXPIRY = struct.Struct("d")  # before each value, as a tuple would double a small record's size
_MOST_SWEPT = 1000

_lock = fork_safe_lock()


class LocalStore:
    """Records that any thread may use. Each write deletes some that have expired."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._spaces: dict[str, dict[str, bytes]] = {}
        self._unswept: Iterator[tuple[str, str]] = iter(())

    def read(self, space: str, keys: Sequence[str] | None = None, prefix: str = "") -> Records:
        """As `Store.read_records`."""
        with _lock:
            if keys is None:
                keys = [key for key in self._spaces.get(space, ()) if key.startswith(prefix)]
            return Records(self._values(space, keys, now := self._clock()), now)

    def write(
        self, space: str, change: Change, publish: Callable[[Sequence[Message]], object]
    ) -> bool:
        """As `Store.write_records`. If `publish` raises, no record changes."""
        with _lock:
            found = self._values(space, change.expect, now := self._clock())
            if any(found.get(key) != value for key, value in change.expect.items()):
                return False
            if change.publish:
                publish(change.publish)
            for key in change.delete:
                self._delete(space, key)
            expires = math.inf if change.ttl is None else now + change.ttl
            self._put(space, {key: (value, expires) for key, value in change.put.items()}, now)
            return True

    def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """As `Store.reserve`."""
        with _lock:
            found = self._values(space, reservation.keys, now := self._clock())
            verdict, changed = reservation.apply(found, now)
            self._put(space, changed, now)
            return verdict

    def _values(self, space: str, keys: Iterable[str], now: float) -> dict[str, bytes]:
        records = self._spaces.get(space, {})
        return {
            key: stored[_EXPIRY.size :]
            for key in keys
            if (stored := records.get(key)) and _EXPIRY.unpack_from(stored)[0] > now
        }

    def _put(self, space: str, records: dict[str, tuple[bytes, float]], now: float) -> None:
        for key, (value, expires) in records.items():
            self._spaces.setdefault(space, {})[key] = _EXPIRY.pack(expires) + value
        self._sweep(2 * len(records), now)

    def _delete(self, space: str, key: str) -> None:
        if (records := self._spaces.get(space)) and records.pop(key, None) and not records:
            del self._spaces[space]

    def _sweep(self, live: int, now: float) -> None:
        """Go on through the records until `live` of them were found not to have expired."""
        for _ in range(live + _MOST_SWEPT):
            if not live:
                return
            if (found := next(self._unswept, None)) is None:
                spaces = self._spaces
                self._unswept = ((s, key) for s in list(spaces) for key in list(spaces.get(s, ())))
                return
            stored = self._spaces.get(found[0], {}).get(found[1])
            if stored and _EXPIRY.unpack_from(stored)[0] > now:
                live -= 1
            else:
                self._delete(*found)
