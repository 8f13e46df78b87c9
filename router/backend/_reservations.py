"""The arithmetic of a rate limit's record, which a store does in one atomic step. No I/O.

`Limiter` turns rates, bursts and priorities into these numbers. A store that can run Python under a
lock calls `Reservation.apply`. Redis has the same sums in Lua, and the conformance suite holds the
two equal.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

_SLICES = 100  # Amounts that end in the same hundredth of a period are added up.
_LONGEST_CLAIM = 1.0  # so that the claim of a caller that has gone soon lapses
_GRACE = 0.25  # in which a claim's caller wakes and asks again
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.05


class Use(NamedTuple):
    """What a reservation takes from one record.

    Attributes:
        limit: The most that the amounts which count may add up to. None checks nothing.
        period: The limit's period in seconds, which sets the precision.
        amount: What is added. A negative one gives back what was added at `since`.
        lasts: For how many seconds the amount counts.
        since: When it began to count, if not now.
        lane: Uses of one lane are spaced from each other.
        spacing: By how many seconds the lane's next due time moves.
        ahead: How many seconds before that due time the use is allowed.
    """

    key: str
    limit: int | None
    period: float
    amount: int
    lasts: float
    since: float | None = None
    lane: int = 0
    spacing: float = 0.0
    ahead: float = 0.0


class Verdict(NamedTuple):
    """The answer to a reservation.

    Attributes:
        now: The server's time.
        wait: 0 if it was granted, or else the seconds after which to ask again.
        key: The first record that refused it.
    """

    now: float
    wait: float = 0.0
    key: str | None = None


class Reservation(NamedTuple):
    """Uses that are granted together, or not at all.

    Attributes:
        rank: A record refuses it while a higher rank has a claim there.
        claim: The rank of the claim that it leaves on the record that refuses it.
        patience: It leaves no claim if the wait is longer than this.
    """

    uses: list[Use]
    rank: float = 0.0
    claim: float = 0.0
    patience: float = 0.0

    @property
    def keys(self) -> list[str]:
        """The records that it reads and writes."""
        return [use.key for use in self.uses]

    def apply(
        self, values: Mapping[str, bytes], now: float
    ) -> tuple[Verdict, dict[str, tuple[bytes, float]]]:
        """Given the records that exist: the verdict, and each key's new value and expiry time."""
        meters = {key: _Meter.load(values.get(key), now) for key in self.keys}
        for meter in meters.values():
            meter.claims = [each for each in meter.claims if each[0] != self.claim]
        if not (verdict := self._check(meters, now)).wait:
            for use in self.uses:
                meters[use.key].spend(use)
        return verdict, {key: meter.stored() for key, meter in meters.items()}

    def _check(self, meters: dict[str, "_Meter"], now: float) -> Verdict:
        for use in self.uses:
            meter = meters[use.key]
            if (wait := meter.allowed_at(use, self.rank) - now) > 0:
                if wait <= self.patience:
                    meter.claims.append((self.claim, now + min(wait, _LONGEST_CLAIM) + _GRACE))
                return Verdict(now, wait, use.key)
        return Verdict(now)


class _Meter(msgspec.Struct, array_like=True):
    """A record: when it was written, and pairs of an amount, a lane or a rank, and when it ends."""

    now: float
    spent: list[tuple[int, float]] = []
    due: list[tuple[int, float]] = []
    claims: list[tuple[float, float]] = []

    @staticmethod
    def load(value: bytes | None, now: float) -> "_Meter":
        if value is None:
            return _Meter(now)
        meter = _decode(value)
        shift = min(now - meter.now, 0.0)  # A clock that was set back must not lengthen a wait.
        return _Meter(
            now,
            [(amount, end + shift) for amount, end in meter.spent if end + shift > now],
            [(lane, end + shift) for lane, end in meter.due if end + shift > now],
            [(rank, end + shift) for rank, end in meter.claims if end + shift > now],
        )

    def stored(self) -> tuple[bytes, float]:
        ends = [end for _, end in (*self.spent, *self.due, *self.claims)]
        return msgspec.msgpack.encode(self), max(ends, default=self.now)

    def allowed_at(self, use: Use, rank: float) -> float:
        if use.limit is None:
            return self.now
        start, total = self.now, use.amount
        for amount, end in reversed(self.spent):
            if (total := total + amount) > use.limit:
                start = end
                break
        if use.spacing:
            start = max(start, dict(self.due).get(use.lane, self.now) - use.ahead)
        if ahead := [end - _GRACE for claimed, end in self.claims if claimed > rank]:
            poll = min(max(use.period / use.limit, _SHORTEST_POLL), _LONGEST_POLL)
            start = max(start, *ahead) + poll
        return start

    def spend(self, use: Use) -> None:
        if use.spacing:
            due = dict(self.due)
            due[use.lane] = due.get(use.lane, self.now) + use.spacing
            self.due = list(due.items())

        def slice_of(time: float) -> int:
            return math.floor(time / (use.period / _SLICES))

        amount, end = use.amount, (self.now if use.since is None else use.since) + use.lasts
        index = len(self.spent)
        while index and slice_of(self.spent[index - 1][1]) >= slice_of(end):
            index -= 1
        if index < len(self.spent) and slice_of(self.spent[index][1]) == slice_of(end):
            earlier, its_end = self.spent.pop(index)
            amount, end = amount + earlier, max(end, its_end)
        if amount > 0:
            self.spent.insert(index, (amount, end))


_decode = msgspec.msgpack.Decoder(_Meter).decode
