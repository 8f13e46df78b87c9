"""A subscription that is a member of a consumer group.

    assigned -> take over -> read and commit -> revoked -> hand over -> assigned ...

If no commit gets through for a whole session, it hands over at once, and takes the same partitions
over again if they prove to be still its own.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from time import monotonic, time

import anyio

from headrace import BrokerError, Message
from headrace.backend import HandBack
from headrace.lowlevel import Log, Notifier, background, handler_context
from headrace.pubsub.kafka import _inventory
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._cluster import RETRY
from headrace.pubsub.kafka._consumer import Consumer, Want
from headrace.pubsub.kafka._membership import Assignment, Membership
from headrace.pubsub.kafka._notes import Note, Origin, Wait
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._reader import Reader
from headrace.pubsub.kafka._stuck import answer_retries

_LANES_BYTES, _FEWEST_LANES = 8 * 1024 * 1024, 8
_CATCH_UP_FETCH, _CATCH_UP_BYTES = 256 * 1024, 4 * 1024 * 1024
_PLENTY, _COMMIT_INTERVAL = 200, 0.01
_RETRY_PAUSE, _TEND_INTERVAL = 0.25, 3.0
_SHORTEST_GRACE = 10.0
_HAND_OVER_POLL = 0.01


class Member(Reader):
    """Reads the partitions that the group gives it, and sets aside the keys that wait."""

    def __init__(self, client: Client, topic: str, log: Log, group: str) -> None:
        super().__init__(client, topic, log)
        self._group = group
        if (grace := client.options.rebalance_grace) is None:
            grace = max(handler_context().close_timeout, _SHORTEST_GRACE)
        self._grace = grace
        self._first_notes: dict[int, Note] = {}
        self._membership: Membership | None = None
        self._assignment: Assignment | None = None  # the one that `_partitions` belong to
        self._rebalanced, self._handed_back = Notifier(), Notifier()
        self._has_joined = self._reading = False
        self._share: Callable[[], int] | None = None

    @property
    def pending(self) -> int:
        """How many messages are given out and unfinished."""
        return sum(len(partition.held) for partition in self._partitions.values())

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        """Give out at most `share()` messages of one key. Partitions keep keys with one member."""
        self._limits.key_of, self._share = key_of, share

    async def commit(self, messages: Sequence[Message]) -> None:
        """Commit each partition up to its lowest unfinished offset. Late acks are ignored."""
        if self._assignment is not None:
            held = self._assignment.lease.held
            for message in messages:
                held.pop(message, None)
        await self._store(self._finish(messages))
        # A commit costs as much as fifty calls. With plenty in hand, and no key that waits for its
        # acks, the next one is left to gather more.
        has_plenty = self.pending >= _PLENTY + 4 * len(messages)
        if has_plenty and not any(partition.lanes for partition in self._partitions.values()):
            await anyio.sleep(_COMMIT_INTERVAL)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """Set the keys aside, as far as the notes have room for them. The others stay held."""
        if (assignment := self._assignment) is None:
            return
        for each in keys:
            if (partition := self._partitions.get(each.message.receipt.partition)) is not None:
                self._size_lanes()
                now = time()
                wait = Wait(each.attempt, now + max(each.due - monotonic(), 0), each.last_error)
                assignment.lease.withdraw(partition.hand_back(each.message, each.key, wait, now))
        self._changed.notify()
        self._handed_back.notify()
        await self._store({each.message.receipt.partition for each in keys})

    def withdraw_expired(self) -> None:
        """Start nothing more if the partitions are passing to others, or may have."""
        if (assignment := self._assignment) is None:
            return
        if assignment.trusted_for <= 0:
            self._reading = False
            assignment.lease.give_up(assignment.lease.held)
        elif assignment.revoked and self._reading:
            # In one step with the withdrawal, or a message could start ahead of an earlier one.
            self._reading = False
            self._withdraw_unstarted(assignment)

    async def _prepare(self, since: float) -> None:
        stored = await _inventory.spans(self._client, self._topic)
        if await self._client.call(self._cluster.marks, self._group, self._topic, stored):
            return
        history = sum(map(len, stored.values()))
        if since == math.inf:
            origin = Origin(self._layout.topic_id)
            self._first_notes = {n: Note(span.stop, origin) for n, span in stored.items()}
            self._log.info(
                "a new group starts at the end of its topic",
                skipped=history,
                hint="a group is new again once it has been down for offsets.retention.minutes",
            )
        elif history:
            self._log.info("a new group reads its topic's history", messages=history)

    async def _wait_until_ready(self) -> None:
        with anyio.move_on_after(self._client.options.timeout):
            await self._changed.until(lambda: self._has_joined or self._errors)
        if self._has_joined:
            return
        if error := self._error():
            raise error
        self._log.info(
            "waiting for the group to rebalance",
            hint="a member that died keeps its partitions until its session_timeout has passed",
        )

    async def _serve(self) -> None:
        where = self._client, self._topic, self._group
        membership = Membership(*where, self._grace, self._rebalanced.notify)
        async with membership.opened():
            self._membership = membership
            try:
                async with background(membership.take_part, self._keep_probing):
                    while True:
                        assignment = await self._rebalanced.until(lambda: membership.assignment)
                        await self._serve_assignment(membership, assignment)
            finally:
                membership.is_cut_off = bool(self._errors)
                self._let_go()
                self._membership = None

    async def _serve_assignment(self, membership: Membership, assignment: Assignment) -> None:
        self._recovered("consumer")
        if await self._take_over(membership, assignment):
            read_ahead = partial(self._read_ahead, membership)
            where = self._client, self._topic, self._group, self._partitions
            answer = partial(answer_retries, *where, self._handed_back, self._changed.notify)
            async with background(read_ahead, self._catch_up, self._tend, answer):
                while self._reading:
                    with anyio.move_on_after(assignment.trusted_for):
                        await self._rebalanced.until(lambda: assignment.revoked or assignment.lost)
                    self.withdraw_expired()
            await self._hand_over(assignment)
        self._let_go()
        if assignment.revoked or assignment.lost:
            await membership.release(assignment)
        for activity in ("read", "catch up", "commit"):
            self._recovered(activity)

    async def _take_over(self, membership: Membership, assignment: Assignment) -> bool:
        failures = count(1)
        while not (assignment.revoked or assignment.lost):
            try:
                self._partitions = await self._claim(membership, assignment)
            except BrokerError as error:
                self._failing("commit", error)
                await anyio.sleep(RETRY.delay(next(failures)))
                continue
            self._assignment, self._has_joined, self._reading = assignment, True, True
            self._log.info("partitions assigned", partitions=assignment.numbers)
            self._recovered("commit")
            self._changed.notify()
            return True
        return False

    async def _claim(self, membership: Membership, assignment: Assignment) -> dict[int, Partition]:
        """Commit at once, so that a new group keeps its place even if it never gets a message."""
        numbers = assignment.numbers
        notes = self._first_notes | await _inventory.notes(
            self._client, self._topic, self._group, numbers
        )
        new = [number for number in numbers if number not in notes]
        starts = await self._client.call(self._cluster.starts, self._topic, new)
        notes |= {number: Note(offset) for number, offset in starts.items()}
        while True:
            self._limits.note_room = room = membership.note_room
            partitions = {number: self._partition(number, notes[number]) for number in numbers}
            marks = {number: partition.mark() for number, partition in partitions.items()}
            # One note is padded, to find the broker's limit before anything depends on it.
            marks |= {n: (marks[n][0], marks[n][1].ljust(room)) for n in numbers[:1]}
            await membership.commit(assignment, marks)
            if room == membership.note_room:
                return partitions

    async def _hand_over(self, assignment: Assignment) -> None:
        """Give running calls a bounded time, and commit what is finished by then."""
        if assignment.trusted_for <= 0:
            self._log.warning(
                "the group may have moved on; some messages will be repeated",
                hint="Kafka was out of reach, or the process was frozen, for a session_timeout",
            )
        with anyio.move_on_after(self._grace):
            # Over and over, because a call that fails now must not be retried here.
            while self._withdraw_unstarted(assignment):
                await anyio.sleep(_HAND_OVER_POLL)
                self.withdraw_expired()
        if overdue := self._withdraw_unstarted(assignment):
            self._log.warning(
                "calls outlasted a rebalance, and are cancelled; their messages will come again",
                calls=overdue,
                hint="if calls take this long, raise rebalance_grace",
            )
        assignment.lease.give_up(assignment.lease.held)
        while not await self._try_to_store():
            await anyio.sleep(_RETRY_PAUSE)

    def _let_go(self) -> None:
        if self._assignment is not None:
            self._assignment.lease.give_up(self._assignment.lease.held)
        self._partitions, self._assignment, self._reading = {}, None, False

    def _withdraw_unstarted(self, assignment: Assignment) -> int:
        """Count the rest, which are running or on their way to `commit` or `hand_back`."""
        lease = assignment.lease
        lease.withdraw([message for message in lease.held if message.withdraw(unless_started=True)])
        return len(lease.held)

    async def _tend(self) -> None:
        """Commit progress that no ack brought, as over a transaction's marker."""
        while True:
            await anyio.sleep(_TEND_INTERVAL)
            await self._try_to_store()

    async def _try_to_store(self) -> bool:
        try:
            await self._store(self._partitions)
        except BrokerError as error:
            self._failing("commit", error)
            return False
        self._recovered("commit")
        return True

    async def _store(self, numbers: Iterable[int]) -> None:
        if (assignment := self._assignment) is None or (membership := self._membership) is None:
            return
        self._limits.note_room = membership.note_room
        marks = {n: self._partitions[n].mark() for n in numbers if n in self._partitions}
        if not (
            marks.items() <= assignment.stored.items()
            and marks.items() <= assignment.wanted.items()
        ):
            await membership.commit(assignment, marks)

    async def _catch_up(self) -> None:
        """Read again for the lanes that are behind, with a second consumer while there are any."""
        while True:
            await self._taken.until(self._lagging)
            try:
                async with Consumer(self._client, self._topic, _CATCH_UP_FETCH).opened() as second:
                    await self._serve_lanes(second)
            except BrokerError as error:
                self._failing("catch up", error)
                await anyio.sleep(RETRY.maximum)
            self._recovered("catch up")

    async def _serve_lanes(self, consumer: Consumer) -> None:
        for turn in count():
            with anyio.move_on_after(self._client.options.timeout) as idle:
                lagging = await self._taken.until(self._lagging)
            if idle.cancelled_caught:
                return
            # Every other page is for the lane that is furthest behind, so that lanes come to be
            # read together. The pages between keep it from holding up the others.
            partition, offsets = lagging[turn // 2 % len(lagging)]
            offset = offsets[turn // 2 // len(lagging) % len(offsets) if turn % 2 else 0]
            wants = {partition.number: Want(offset, _CATCH_UP_BYTES)}
            read = await self._read(consumer, wants, _CATCH_UP_BYTES, "catch up")
            if pages := read.get(partition):
                partition.catch_up(offset, pages, time())
                self._changed.notify()

    def _lagging(self) -> list[tuple[Partition, list[int]]]:
        now, free = time(), self._free()
        partitions = [p for p in self._giving() if p.lanes and self._allowance(p, free) > 0]
        if any(partition.has_surplus(now) for partition in partitions):
            return []
        return [(p, sorted(offsets)) for p in partitions if (offsets := p.lagging(now))]

    def _take(self, limit: int, now: float) -> list[Message]:
        self.withdraw_expired()
        self._size_lanes()
        if self._share is not None:
            self._limits.share = self._share()
        messages = super()._take(limit, now)
        if self._assignment is not None:
            self._assignment.lease.held.update(zip(messages, messages, strict=True))
        return messages

    def _size_lanes(self) -> None:
        lanes = sum(len(partition.lanes) for partition in self._partitions.values())
        self._limits.lane_bytes = _LANES_BYTES // max(lanes, _FEWEST_LANES)

    def _giving(self) -> Iterable[Partition]:
        return self._partitions.values() if self._reading else ()

    async def _on_new_partitions(self) -> None:
        # The leader watches the topic, but a static member that has restarted no longer knows that
        # it leads.
        if self._membership is not None and self._client.options.instance_id:
            await self._membership.rejoin()

    def _on_deleted(self) -> None:
        self._first_notes = {}

    def _withdraw_all_of(self, partition: Partition) -> None:
        if self._assignment is not None:
            self._assignment.lease.withdraw(partition.held.values())
