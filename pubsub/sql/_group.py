"""A group's state, and the steps that change it. They take turns, under the group's lock.

The group has looked at its topic up to the position `seen`. Each message up to there that is not
acked has a `pending` row, which names the member that holds it, or none if it waits. The exception
is a message with no key that is out for the first time. It is only listed in its member's `runs`,
which saves writing and deleting a row.

The rows of one key form a lane. A lane's held rows come first, and are all one member's. So a new
message may be given out if its lane is empty, or ends in a row of the member that asks. When nobody
holds any of a lane, its first row has a `turn`, the time from which anybody may take it. A waiting
row with no lane has a turn of its own.

Everything up to the position `done` is acked. Lookups begin there, since Postgres keeps deleted
rows in its indexes for as long as any older transaction is open.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from math import inf
from time import monotonic

from headrace import EarlierError
from headrace.backend import Start, encode_text
from headrace.pubsub.sql import _log, _runs
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._released import for_digest
from headrace.pubsub.sql._seeking import last_before

LANE = "FROM {pending} p WHERE p.lane = given.value AND p.position > :done ORDER BY p.position"
THESE = "AMONG({pending}, group_id = :group)"

# A clock that is set ahead must not end a lease, and an uptime means nothing after a reboot.
_EXPIRED = "expires <= :now AND expires - booted NOT BETWEEN :uptime AND :uptime + lease + 1"
_CLOCK_SLACK = 1.0

NEXT_TURN = """(
    SELECT turn FROM {pending} WHERE group_id = g.id AND turn IS NOT NULL ORDER BY turn LIMIT 1
)"""
ANY_EXPIRED = f"EXISTS (SELECT 1 FROM {{members}} WHERE group_id = g.id AND {_EXPIRED})"
CLOCK_WENT_BACK = f"g.clock > :now + {_CLOCK_SLACK}"
"""These three are for a statement in which `g` is a group."""


@dataclass(slots=True)
class Seat:
    """Who a member is, and what its steps remember.

    Attributes:
        suspect: The one position that a crash counts against; 0 for none, and None for all.
        looked_at: The database's time at its last step.
        clock_lead: At most how far that clock was then ahead of `time.monotonic()`.
        patient_until: The `time.monotonic()` before which it evicts nobody.
    """

    topic: bytes
    group: bytes
    start: Start
    lease: float
    member: int
    suspect: int | None = None
    looked_at: float | None = None
    clock_lead: float = inf
    patient_until: float = 0.0


@dataclass(frozen=True, slots=True)
class Leaving:
    """A message that is handed back, with the positions that are held behind it in its lane."""

    position: int
    behind: list[int]
    wait: float | None
    attempt: int
    error: EarlierError | None


class Group:
    """A group as one member sees it, during one transaction. End that with `save`.

    Attributes:
        stamp: What the member last saved. None if it has only now joined, or joined again.
        history: If that made the group, how many older messages it begins with.
        runs: The positions that the member holds without a row.
        changed: Whether there is something to save.
    """

    def __init__(self, sql: Sql, seat: Seat) -> None:
        self.sql, self.seat = sql, seat
        self.history, self.changed, asked_at = 0, False, monotonic()
        while not (found := self._look()):
            self._join()
        self.id, self.topic, self.done, self.seen, self.written, self.now, *rest = found[0]
        self.first_to_move, self.next_turn, self._any_expired, clock, stamp, runs = rest
        self.stamp: int | None = None if self.changed else stamp
        self.runs = _runs.positions_of(runs)
        if self.now - monotonic() > seat.clock_lead + seat.lease / 20:
            seat.patient_until = asked_at + seat.lease  # The clock has jumped: let all renew.
        seat.looked_at, seat.clock_lead = self.now, self.now - asked_at
        if clock > self.now + _CLOCK_SLACK:
            self._set_times_back(clock - self.now)

    def save(self, stamp: int) -> None:
        """Store what has changed, and begin a new lease."""
        seat = self.seat
        self.sql.defer(
            """UPDATE {members} SET stamp = :stamp, suspect = :suspect,
                   expires = :now + :lease, lease = :lease, booted = :now - :uptime,
                   runs = :runs, runs_start = :start, runs_size = :size
               WHERE group_id = :group AND id = :member""",
            group=self.id,
            member=seat.member,
            stamp=stamp,
            suspect=seat.suspect,
            lease=seat.lease,
            runs=_runs.stored(self.runs),
            start=min(self.runs, default=None),
            size=len(self.runs),
        )
        self.sql.defer(
            """UPDATE {groups} SET seen = :seen, clock = :now, done = coalesce((
                   SELECT min(position) - 1 FROM (
                       SELECT (
                           SELECT position FROM {pending}
                           WHERE group_id = :group AND position > :done ORDER BY position LIMIT 1
                       ) AS position
                       UNION ALL SELECT runs_start FROM {members} WHERE group_id = :group
                   ) AS unacked
               ), :seen) WHERE id = :group""",
            group=self.id,
            seen=self.seen,
            done=self.done,
        )

    def ack(self, positions: list[int]) -> tuple[set[int], bool]:
        """Ack those that are still the member's. Returns them, and whether that frees a lane."""
        acked = self.runs.intersection(positions)
        self.runs -= acked
        rows = self._remove([p for p in positions if p not in acked], "position, lane")
        freed = self._give_turns((lane for _, lane in rows), self.now)
        return acked.union([position for position, _ in rows]), freed

    def hand_back(self, leaving: Sequence[Leaving]) -> None:
        """Make the messages wait, with their attempts and errors."""
        by_position = {each.position: each for each in leaving}
        self._write_rows(self.runs.intersection(by_position))
        rows: list[Row] = []
        # Out and in again, which takes two statements for any number of rows.
        for position, lane, crashes in self._remove(list(by_position), "position, lane, crashes"):
            each = by_position[position]
            due = 0.0 if each.wait is None else self.now + each.wait
            turn = None if lane else max(due, self.now)
            hopeless = each.error and int(each.error.hopeless)
            error = encode_text(str(each.error or ""))
            rows.append((position, lane, crashes, due, turn, each.attempt, hopeless, error))
        columns = "position, lane, crashes, not_before, turn, attempt, hopeless, error"
        self.sql.insert("pending", columns, rows, group_id=self.id)
        if behind := [position for each in leaving for position in each.behind]:
            self._let_go(self.seat.member, behind)
        self._give_turns((row[1] for row in rows), self.now)

    def keep_only(self, positions: Collection[int]) -> set[int]:
        """Release the member's other messages, and return those of `positions` that it has."""
        self._write_rows(set(self.runs))
        listed = self._positions_of(self.seat.member)
        self._release(self.seat.member, listed.difference(positions))
        return listed.intersection(positions)

    def leave(self) -> None:
        """Release all that the member has, and forget it."""
        self._dismiss(self.seat.member, self.runs, suspect=0)

    def evict_expired(self) -> None:
        """Release what the members have whose leases have run out."""
        if self._any_expired and monotonic() >= self.seat.patient_until:
            for member, runs, suspect in self.sql(
                f"""SELECT id, runs, suspect FROM {{members}}
                    WHERE group_id = :group AND {_EXPIRED}""",
                group=self.id,
            ):
                self.changed = True
                if member != self.seat.member:
                    self._dismiss(member, _runs.positions_of(runs), suspect)

    def _look(self) -> list[Row]:
        return self.sql(
            f"""SELECT g.id, t.id, g.done, g.seen, t.written, :now, {_log.FIRST_TO_MOVE},
                    {NEXT_TURN}, {ANY_EXPIRED}, g.clock, m.stamp, m.runs
                FROM {{topics}} t JOIN {{groups}} g ON g.topic = t.id
                JOIN {{members}} m ON m.group_id = g.id AND m.id = :member
                WHERE t.name = :topic AND g.name = :group""",
            topic=self.seat.topic,
            group=self.seat.group,
            member=self.seat.member,
        )

    def _join(self) -> None:
        seat, self.changed = self.seat, True
        topic, _, written = _log.lock_topic(self.sql, seat.topic)
        # If the group has vanished under a member, nothing that came since then may be skipped.
        time = -inf if seat.start == "earliest" else seat.looked_at or inf
        if made := self.sql(
            """INSERT INTO {groups} (topic, name, done, seen) VALUES (:topic, :name, :start, :start)
               ON CONFLICT DO NOTHING RETURNING seen""",
            topic=topic,
            name=seat.group,
            start=last_before(self.sql, seat.topic, time),
        ):
            self.history = written - made[0][0]
        self.sql(
            """INSERT INTO {members} (group_id, id, expires) VALUES (
                   (SELECT id FROM {groups} WHERE topic = :topic AND name = :name),
                   :member, :now + :lease
               )""",
            topic=topic,
            name=seat.group,
            member=seat.member,
            lease=seat.lease,
        )

    def _set_times_back(self, seconds: float) -> None:
        """Move back with the clock what was timed while it was ahead."""
        values = {"group": self.id, "seconds": seconds, "late": self.now + seconds / 2}
        for column in ("turn", "not_before"):
            self.sql(
                f"""UPDATE {{pending}} SET {column} = {column} - :seconds
                    WHERE group_id = :group AND {column} > :late""",
                **values,
            )
        self.sql(
            """UPDATE {members} SET expires = :now + lease, booted = :now - :uptime
               WHERE group_id = :group AND expires > :now + lease""",
            group=self.id,
        )
        self.changed = True

    def _give_turns(self, lanes: Iterable[str | None], turn: float) -> bool:
        """Give a turn to each of the lanes that nobody holds. Returns whether there was one."""
        if not (distinct := list({*lanes} - {None})):
            return False
        firsts = self.sql(
            f"""SELECT (SELECT CASE WHEN member IS NULL THEN position END {LANE} LIMIT 1)
                FROM unnest(:lanes) AS given (value)""",
            lanes=distinct,
            done=self.done,
        )
        if positions := [position for (position,) in firsts if position]:
            self.sql.defer(
                f"""UPDATE {{pending}}
                    SET turn = CASE WHEN not_before > :turn THEN not_before ELSE :turn END
                    WHERE {THESE}""",
                group=self.id,
                positions=positions,
                turn=float(turn),
            )
        return bool(positions)

    def _write_rows(self, positions: set[int]) -> None:
        """Turn some of the member's runs into rows."""
        self.runs -= positions
        self._insert_held(self.seat.member, positions)

    def _insert_held(self, member: int, positions: set[int]) -> None:
        rows = [(position,) for position in sorted(positions)]
        self.sql.insert("pending", "position", rows, group_id=self.id, member=member)

    def _dismiss(self, member: int, runs: set[int], suspect: int | None) -> None:
        self._insert_held(member, runs)
        positions = self._positions_of(member)
        if blamed := positions if suspect is None else positions & {suspect}:
            statement = f"UPDATE {{pending}} SET crashes = crashes + 1 WHERE {THESE}"
            self.sql(statement, group=self.id, positions=list(blamed))
        self._release(member, positions)
        statement = "DELETE FROM {members} WHERE group_id = :group AND id = :member"
        self.sql(statement, group=self.id, member=member)

    def _release(self, member: int, positions: Collection[int]) -> None:
        self.changed = True
        if positions:
            self._give_turns(self._let_go(member, list(positions)), 0)
            self.next_turn = 0

    def _let_go(self, member: int, positions: list[int]) -> list[str | None]:
        """Make the member's rows wait, and return their lanes."""
        rows = self.sql(
            f"""UPDATE {{pending}} SET member = NULL, turn = CASE WHEN lane IS NULL THEN 0 END
                WHERE {THESE} AND member = :member RETURNING lane""",
            group=self.id,
            member=member,
            positions=positions,
        )
        return [lane for (lane,) in rows]

    def _remove(self, positions: list[int], returning: str) -> list[Row]:
        self.changed = True
        if not positions:
            return []
        return self.sql(
            f"DELETE FROM {{pending}} WHERE {THESE} AND member = :member RETURNING {returning}",
            group=self.id,
            member=self.seat.member,
            positions=positions,
        )

    def _positions_of(self, member: int) -> set[int]:
        rows = self.sql(
            """SELECT position FROM {pending}
               WHERE group_id = :group AND position > :done AND member = :member""",
            group=self.id,
            member=member,
            done=self.done,
        )
        return {position for (position,) in rows}


def lane_of(group: int, key: str) -> str:
    """The name of a key's lane in the group with this id."""
    return blake2b(for_digest(key), digest_size=12, salt=group.to_bytes(8)).hexdigest()


def lock_of(topic: bytes, group: bytes) -> bytes:
    """The lock that every step on the group needs."""
    return b"group %d %s%s" % (len(topic), topic, group)
