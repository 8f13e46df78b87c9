"""A group's state, and the steps that change it. They take turns, under the group's lock.

The group has looked at its topic up to the position `seen`. Each message up to there that is not
acked has a `pending` row, which names the member that holds it, or none if it waits.

The rows of one key form a lane. A lane's held rows come first, and are all one member's. So a new
message may be given out if its lane is empty, or ends in a row of the member that asks. When nobody
holds any of a lane, its first row has a `turn`, the time from which anybody may take it. A waiting
row with no lane has a turn of its own.

Everything up to the position `done` is acked. Lookups begin there, since Postgres keeps deleted
rows in its indexes for as long as any older transaction is open.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from math import ceil

from headrace import EarlierError, Message
from headrace.backend import Start
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._rows import raw, text_of

_MOST_READS = 8  # in one step, however much is set aside

_LANE = "FROM {pending} p WHERE p.lane = given.value AND p.position > :done ORDER BY p.position"
_THESE = "AMONG({pending}, group_id = :group)"

NEXT_TURN = """(
    SELECT turn FROM {pending} WHERE group_id = g.id AND turn IS NOT NULL ORDER BY turn LIMIT 1
)"""
NEXT_EXPIRY = "(SELECT min(expires) FROM {members} WHERE group_id = g.id)"
"""Both are for a statement in which `g` is a group."""


@dataclass(slots=True)
class Seat:
    """Who a member is.

    Attributes:
        suspect: The one position that a crash counts against; 0 for none, and None for all.
    """

    topic: bytes
    group: bytes
    start: Start
    lease: float
    member: int
    suspect: int | None = None


@dataclass(slots=True)
class Claim:
    """What a member asks for, and what it gets.

    Attributes:
        held: How many messages it has of each lane, with those that it gets.
        new_first: Whether new messages go ahead of lanes whose turn has come.
        more: For lanes that it holds, how many of their waiting messages it wants now.
        taken: Each message that it gets, with its lane.
        has_more: Whether another claim might get something at once.
    """

    limit: int
    key_of: Callable[[Message], str | None]
    share: int
    held: Counter[str]
    new_first: bool
    more: dict[str, int] = field(default_factory=dict)
    taken: list[tuple[Message, str | None]] = field(default_factory=list)
    room: int = _log.BATCH_BYTES
    has_more: bool = False

    @property
    def wanted(self) -> int:
        """How many more messages it can take."""
        return self.limit - len(self.taken) if self.room > 0 else 0

    def add(self, message: Message, lane: str | None) -> None:
        self.taken.append((message, lane))
        if lane is not None:
            self.held[lane] += 1
        self.room -= len(message.payload) + len(message.key or "")
        if message.metadata:
            self.room -= sum(map(len, message.metadata.values()))


@dataclass(frozen=True, slots=True)
class Leaving:
    """A message that is handed back, with the positions that are held behind it in its lane."""

    position: int
    behind: list[int]
    wait: float | None
    attempt: int
    error: EarlierError | None


class Group:
    """A group as one member sees it, during one transaction.

    Attributes:
        is_newcomer: Whether the member has only now joined, or joined again after it was evicted.
        history: If that made the group, how many older messages it begins with.
    """

    def __init__(self, sql: Sql, seat: Seat) -> None:
        self._sql = sql
        self._seat = seat
        self.is_newcomer = False
        self.history = 0
        while not (found := self._look()):
            self.is_newcomer = True
            self._join()
        self.id, self._topic, self._done, self._seen, self._written, *rest = found[0]
        self._first_to_move, self._next_turn, self._next_expiry, self._now = rest

    def renew(self) -> None:
        """Begin a new lease."""
        self._sql(
            """UPDATE {members} SET expires = :now + :lease, suspect = :suspect
               WHERE group_id = :group AND id = :member""",
            group=self.id,
            member=self._seat.member,
            lease=self._seat.lease,
            suspect=self._seat.suspect,
        )

    def claim(self, claim: Claim) -> None:
        """Give the member what it may have."""
        if self._next_expiry <= self._now:
            self._evict_expired()
        if self._first_to_move is not None and self._written - self._seen < claim.limit:
            self._written, claim.has_more = _log.empty_outbox(self._sql, self._seat.topic)
        for lane, count in claim.more.items():
            self._take_more(claim, lane, min(count, claim.wanted))
        # What a member has left behind is older than anything new, and so goes first.
        if claim.new_first and self._next_turn != 0:
            self._take_new(claim)
            self._take_turns(claim)
        else:
            self._take_turns(claim)
            self._take_new(claim)
        claim.has_more |= self._seen < self._written or self._first_to_move is not None

    def ack(self, positions: list[int]) -> tuple[set[int], bool]:
        """Ack those that are still the member's. Returns them, and whether that frees a lane."""
        rows = self._remove(positions, "position, lane")
        freed = self._give_turns((lane for _, lane in rows), self._now)
        self._sql(
            """UPDATE {groups} SET done = coalesce((
                   SELECT position - 1 FROM {pending} WHERE group_id = :group AND position > :done
                   ORDER BY position LIMIT 1
               ), seen) WHERE id = :group""",
            group=self.id,
            done=self._done,
        )
        return {position for position, _ in rows}, freed

    def hand_back(self, leaving: Sequence[Leaving]) -> None:
        """Make the messages wait, with their attempts and errors."""
        by_position = {each.position: each for each in leaving}
        rows: list[Row] = []
        # Out and in again, which takes two statements for any number of rows.
        for position, lane, crashes in self._remove(list(by_position), "position, lane, crashes"):
            each = by_position[position]
            due = 0.0 if each.wait is None else self._now + each.wait
            turn = None if lane else max(due, self._now)
            error = (int(each.error.hopeless), raw(str(each.error))) if each.error else (None, b"")
            rows.append((position, lane, crashes, due, turn, each.attempt, *error))
        columns = "position, lane, crashes, not_before, turn, attempt, hopeless, error"
        self._sql.insert("pending", columns, rows, group_id=self.id)
        if behind := [position for each in leaving for position in each.behind]:
            self._let_go(self._seat.member, behind)
        self._give_turns((row[1] for row in rows), self._now)

    def keep_only(self, positions: Collection[int]) -> set[int]:
        """Release the member's other rows, and return those of `positions` that it has."""
        listed = self._positions_of(self._seat.member)
        self._release(self._seat.member, listed.difference(positions))
        return listed.intersection(positions)

    def leave(self) -> None:
        """Release all that the member has, and forget it."""
        self._dismiss(self._seat.member, suspect=0)

    def _look(self) -> list[Row]:
        return self._sql(
            f"""SELECT g.id, t.id, g.done, g.seen, t.written,
                    {_log.FIRST_TO_MOVE}, {NEXT_TURN}, {NEXT_EXPIRY}, :now
                FROM {{topics}} t JOIN {{groups}} g ON g.topic = t.id
                WHERE t.name = :topic AND g.name = :group
                AND (SELECT id FROM {{members}} WHERE group_id = g.id AND id = :member) > 0""",
            topic=self._seat.topic,
            group=self._seat.group,
            member=self._seat.member,
        )

    def _join(self) -> None:
        seat = self._seat
        topic, trimmed, written = _log.lock_topic(self._sql, seat.topic)
        if made := self._sql(
            """INSERT INTO {groups} (topic, name, done, seen) VALUES (:topic, :name, :start, :start)
               ON CONFLICT DO NOTHING RETURNING seen""",
            topic=topic,
            name=seat.group,
            start=trimmed if seat.start == "earliest" else written,
        ):
            self.history = written - made[0][0]
        self._sql(
            """INSERT INTO {members} (group_id, id, expires, suspect) VALUES (
                   (SELECT id FROM {groups} WHERE topic = :topic AND name = :name),
                   :member, :now + :lease, :suspect
               )""",
            topic=topic,
            name=seat.group,
            member=seat.member,
            lease=seat.lease,
            suspect=seat.suspect,
        )

    def _take_new(self, claim: Claim) -> None:
        """Go on in the log, and set aside what cannot be given out."""
        me, began_at = self._seat.member, self._seen
        rows: list[Row] = []
        is_open: dict[str, bool] = {}
        for _ in range(_MOST_READS):
            if not claim.wanted or self._seen == self._written:
                break
            # The more has been set aside, the further it looks ahead.
            ahead = max(claim.wanted, min(4 * len(rows), _log.BATCH_ROWS))
            last = min(self._seen + ahead, self._written)
            messages = _log.read_range(self._sql, self._topic, self._seen, last, claim.room)
            lanes = self._lanes_of(messages, claim.key_of)
            for lane, holder in self._last_holders({*lanes} - {None, *is_open}):
                is_open[lane] = holder in (None, me)
                if holder is None:  # The member may count some that it is about to find lost.
                    claim.held[lane] = 0
            for message, lane in zip(messages, lanes, strict=True):
                if lane is not None and not (is_open[lane] and claim.held[lane] < claim.share):
                    rows.append((message.receipt, lane, None))
                elif len(claim.taken) < claim.limit:
                    rows.append((message.receipt, lane, me))
                    claim.add(message, lane)
                else:
                    break
            self._seen = rows[-1][0] if messages else last
        if self._seen > began_at:
            self._sql.insert("pending", "position, lane, member", rows, group_id=self.id)
            self._sql("UPDATE {groups} SET seen = :n WHERE id = :id", id=self.id, n=self._seen)

    def _lanes_of(
        self, messages: list[Message], key_of: Callable[[Message], str | None]
    ) -> list[str | None]:
        keys = list(map(key_of, messages))
        lanes = {key: lane_of(self.id, raw(key)) for key in {*keys} if key}
        return [lanes[key] if key else None for key in keys]

    def _last_holders(self, lanes: Collection[str | None]) -> list[Row]:
        """Each lane, with who holds its last row: -1 if that waits, and None if there is none."""
        statement = f"""SELECT value, (SELECT coalesce(member, -1) {_LANE} DESC LIMIT 1)
                        FROM unnest(:lanes) AS given (value)"""
        return self._sql(statement, lanes=list(lanes), done=self._done) if lanes else []

    def _take_turns(self, claim: Claim) -> None:
        """Take from each lane whose turn has come, the longest waiting first."""
        if self._next_turn is None or self._next_turn > self._now:
            return
        claim.has_more = True
        if not claim.wanted:
            return
        firsts = self._sql(
            """SELECT position, lane FROM {pending} WHERE group_id = :group AND turn <= :now
               ORDER BY turn, position LIMIT :most""",
            group=self.id,
            most=claim.wanted,
        )
        if 1 < len(firsts) < claim.wanted:  # Of a few lanes, each member takes only its part.
            statement = "SELECT count(*) FROM {members} WHERE group_id = :group"
            [(members,)] = self._sql(statement, group=self.id)
            del firsts[ceil(len(firsts) / members) :]
        positions = {position for position, _ in firsts}
        if (length := min(claim.wanted // max(len(firsts), 1), claim.share)) > 1:
            positions.update(self._runs([lane for _, lane in firsts if lane], length))
        self._take(claim, list(positions))

    def _take_more(self, claim: Claim, lane: str, count: int) -> None:
        rows = self._sql(
            """SELECT position, member FROM {pending} WHERE lane = :lane AND position > :done
               ORDER BY position LIMIT :most""",
            lane=lane,
            done=self._done,
            most=claim.held[lane] + count,
        )
        waiting = [position for position, member in rows if member is None][:count]
        if waiting and rows[0][1] == self._seat.member:
            self._take(claim, waiting)

    def _take(self, claim: Claim, positions: list[int]) -> None:
        messages = _log.read_these(self._sql, self._topic, positions, claim.room)
        rows = self._sql(
            f"""UPDATE {{pending}} SET member = :member, turn = NULL WHERE {_THESE}
                RETURNING position, lane, crashes, attempt, hopeless, error""",
            group=self.id,
            member=self._seat.member,
            positions=[message.receipt for message in messages],
        )
        for message, row in zip(messages, sorted(rows), strict=True):
            _, lane, crashes, message.attempt, hopeless, error = row
            message.deliveries = crashes + 1
            if hopeless is not None:
                message.last_error = EarlierError(text_of(error), hopeless=bool(hopeless))
            claim.add(message, lane)

    def _runs(self, lanes: list[str], length: int) -> Iterable[int]:
        """The first positions of each lane, short of any message that has been put off.

        Such a one comes alone, as it may well go back again.
        """
        runs = self._sql(
            f"""SELECT (SELECT string_agg(CAST(p AS text), ',') FROM (
                    SELECT CASE WHEN not_before = 0 THEN position ELSE 0 END AS p {_LANE} LIMIT :n
                ) AS run) FROM unnest(:lanes) AS given (value)""",
            lanes=lanes,
            done=self._done,
            n=length,
        )
        for (run,) in runs:
            yield from takewhile(bool, map(int, run.split(",")))

    def _give_turns(self, lanes: Iterable[str | None], turn: float) -> bool:
        """Give a turn to each of the lanes that nobody holds. Returns whether there was one."""
        if not (distinct := list({*lanes} - {None})):
            return False
        firsts = self._sql(
            f"""SELECT (SELECT CASE WHEN member IS NULL THEN position END {_LANE} LIMIT 1)
                FROM unnest(:lanes) AS given (value)""",
            lanes=distinct,
            done=self._done,
        )
        if positions := [position for (position,) in firsts if position]:
            self._sql(
                f"""UPDATE {{pending}}
                    SET turn = CASE WHEN not_before > :turn THEN not_before ELSE :turn END
                    WHERE {_THESE}""",
                group=self.id,
                positions=positions,
                turn=float(turn),
            )
        return bool(positions)

    def _evict_expired(self) -> None:
        for member, suspect in self._sql(
            """SELECT id, suspect FROM {members}
               WHERE group_id = :group AND expires <= :now AND id <> :member""",
            group=self.id,
            member=self._seat.member,
        ):
            self._dismiss(member, suspect)

    def _dismiss(self, member: int, suspect: int | None) -> None:
        positions = self._positions_of(member)
        if blamed := positions if suspect is None else positions & {suspect}:
            statement = f"UPDATE {{pending}} SET crashes = crashes + 1 WHERE {_THESE}"
            self._sql(statement, group=self.id, positions=list(blamed))
        self._release(member, positions)
        statement = "DELETE FROM {members} WHERE group_id = :group AND id = :member"
        self._sql(statement, group=self.id, member=member)

    def _release(self, member: int, positions: Collection[int]) -> None:
        if positions:
            self._give_turns(self._let_go(member, list(positions)), 0)
            self._next_turn = 0

    def _let_go(self, member: int, positions: list[int]) -> list[str | None]:
        """Make the member's rows wait, and return their lanes."""
        rows = self._sql(
            f"""UPDATE {{pending}} SET member = NULL, turn = CASE WHEN lane IS NULL THEN 0 END
                WHERE {_THESE} AND member = :member RETURNING lane""",
            group=self.id,
            member=member,
            positions=positions,
        )
        return [lane for (lane,) in rows]

    def _remove(self, positions: list[int], returning: str) -> list[Row]:
        return self._sql(
            f"DELETE FROM {{pending}} WHERE {_THESE} AND member = :member RETURNING {returning}",
            group=self.id,
            member=self._seat.member,
            positions=positions,
        )

    def _positions_of(self, member: int) -> set[int]:
        rows = self._sql(
            """SELECT position FROM {pending}
               WHERE group_id = :group AND position > :done AND member = :member""",
            group=self.id,
            member=member,
            done=self._done,
        )
        return {position for (position,) in rows}


def lane_of(group: int, key: bytes) -> str:
    """The name of a key's lane in the group with this id."""
    return blake2b(key, digest_size=12, salt=group.to_bytes(8)).hexdigest()


def lock_of(topic: bytes, group: bytes) -> bytes:
    """The lock that every step on the group needs."""
    return b"group %d %s%s" % (len(topic), topic, group)
