"""Choosing the messages that a member gets in one fetch. `_group.py` explains lanes and turns."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from math import ceil

from headrace import EarlierError, Message
from headrace.backend import decode_text
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._driver import Row
from headrace.pubsub.sql._group import LANE, THESE, Group, lane_of

_MOST_READS = 8  # in one step, however much is set aside


@dataclass(slots=True)
class Claim:
    """What a member asks for, and what it gets.

    Attributes:
        held: How many messages it has of each lane, with those that it gets.
        new_first: Whether new messages go ahead of lanes whose turn has come.
        taken: The messages that it gets.
        lanes: The lane of each of those that has one, by position.
        has_more: Whether another claim might get something at once.
    """

    limit: int
    key_of: Callable[[Message], str | None]
    share: int
    held: Counter[str]
    new_first: bool
    taken: list[Message] = field(default_factory=list)
    lanes: dict[int, str] = field(default_factory=dict)
    has_more: bool = False
    _room: int = _log.BATCH_BYTES

    def fill(self, group: Group) -> None:
        """Give the member what it may have."""
        group.evict_expired()
        if group.first_to_move is not None and group.written - group.seen < self.limit:
            group.written, self.has_more = _log.empty_outbox(group.sql, group.seat.topic)
        # What a member has left behind is older than anything new, and so goes first.
        if self.new_first and group.next_turn != 0:
            self._take_new(group)
            self._take_turns(group)
        else:
            self._take_turns(group)
            self._take_new(group)
        self.has_more |= group.seen < group.written or group.first_to_move is not None

    @property
    def _wanted(self) -> int:
        return self.limit - len(self.taken) if self._room > 0 else 0

    def _take_new(self, group: Group) -> None:
        """Go on in the log, and set aside what cannot be given out."""
        me, taken, held = group.seat.member, self.taken, self.held
        rows: list[Row] = []
        is_open: dict[str, bool] = {}
        for _ in range(_MOST_READS):
            if not self._wanted or group.seen == group.written:
                break
            # The more has been set aside, the further it looks ahead.
            ahead = max(self._wanted, min(4 * len(rows), _log.BATCH_ROWS))
            last, had = min(group.seen + ahead, group.written), len(taken)
            messages = _log.read_range(group.sql, group.topic, group.seen, last, self._room)
            keys = list(map(self.key_of, messages))
            lanes = {key: lane_of(group.id, key) for key in {*keys} if key}
            for found, holder in _last_holders(group, {*lanes.values()} - is_open.keys()):
                is_open[found] = holder in (None, me)
                if holder is None:  # The member may count some that it is about to find lost.
                    held[found] = 0
            for message, key in zip(messages, keys, strict=True):
                if key and not (is_open[lane := lanes[key]] and held[lane] < self.share):
                    rows.append((message.receipt, lane, None))
                elif len(taken) == self.limit:
                    break
                elif key:
                    rows.append((message.receipt, lane, me))
                    self._add(message, lane)
                else:
                    group.runs.add(message.receipt)
                    taken.append(message)
                last = message.receipt
            group.seen, group.changed = last, True
            self._count_bytes(taken[had:])
        group.sql.insert("pending", "position, lane, member", rows, group_id=group.id)

    def _take_turns(self, group: Group) -> None:
        """Take from each lane whose turn has come, the longest waiting first."""
        if group.next_turn is None or group.next_turn > group.now:
            return
        self.has_more = True
        if not self._wanted:
            return
        firsts = group.sql(
            """SELECT position, lane FROM {pending} WHERE group_id = :group AND turn <= :now
               ORDER BY turn, position LIMIT :most""",
            group=group.id,
            most=self._wanted,
        )
        if 1 < len(firsts) < self._wanted:  # Of a few lanes, each member takes only its part.
            statement = "SELECT count(*) FROM {members} WHERE group_id = :group"
            [(members,)] = group.sql(statement, group=group.id)
            del firsts[ceil(len(firsts) / members) :]
        positions = {position for position, _ in firsts}
        if (length := min(self._wanted // max(len(firsts), 1), self.share)) > 1:
            positions.update(_first_in(group, [lane for _, lane in firsts if lane], length))
        self._take_waiting(group, list(positions))

    def _take_waiting(self, group: Group, positions: list[int]) -> None:
        messages = _log.read_these(group.sql, group.topic, positions, self._room)
        rows = group.sql(
            f"""UPDATE {{pending}} SET member = :member, turn = NULL WHERE {THESE}
                RETURNING position, lane, crashes, attempt, hopeless, error""",
            group=group.id,
            member=group.seat.member,
            positions=[message.receipt for message in messages],
        )
        for message, row in zip(messages, sorted(rows), strict=True):
            _, lane, crashes, message.attempt, hopeless, error = row
            message.deliveries = crashes + 1
            if hopeless is not None:
                message.last_error = EarlierError(decode_text(error), hopeless=bool(hopeless))
            self._add(message, lane)
        self._count_bytes(messages)
        group.changed = True

    def _count_bytes(self, messages: list[Message]) -> None:
        if self._wanted:  # Otherwise it takes no more anyway.
            for message in messages:
                self._room -= len(message.payload) + len(message.key or "")
                self._room -= sum(map(len, message.metadata.values()))

    def _add(self, message: Message, lane: str | None) -> None:
        self.taken.append(message)
        if lane is not None:
            self.lanes[message.receipt] = lane
            self.held[lane] += 1


def _last_holders(group: Group, lanes: Collection[str]) -> list[Row]:
    """Each lane, with who holds its last row: -1 if that waits, and None if there is none."""
    statement = f"""SELECT value, (SELECT coalesce(member, -1) {LANE} DESC LIMIT 1)
                    FROM unnest(:lanes) AS given (value)"""
    return group.sql(statement, lanes=list(lanes), done=group.done) if lanes else []


def _first_in(group: Group, lanes: list[str], length: int) -> Iterable[int]:
    """The first positions of each lane, short of any message that has been put off.

    Such a message comes alone, as it may well go back again.
    """
    found = group.sql(
        f"""SELECT (SELECT string_agg(CAST(p AS text), ',') FROM (
                SELECT CASE WHEN not_before = 0 THEN position ELSE 0 END AS p {LANE} LIMIT :n
            ) AS run) FROM unnest(:lanes) AS given (value)""",
        lanes=lanes,
        done=group.done,
        n=length,
    )
    for (positions,) in found:
        yield from takewhile(bool, map(int, positions.split(",")))
