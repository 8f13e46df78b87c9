"""A subscription that is a member of a consumer group.

    assigned -> take over -> read and commit -> revoked -> hand over -> assigned ...

If no commit gets through for a whole session, it hands over at once, and takes the same partitions
over again if they prove to be still its own.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from time import monotonic, time

import anyio

from headrace import BrokerError, Message
from headrace.backend import HandBack, Start
from headrace.lowlevel import Log, Notifier, background
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._cluster import RETRY
from headrace.pubsub.kafka._consumer import Consumer, Want
from headrace.pubsub.kafka._membership import Assignment, Membership
from headrace.pubsub.kafka._notes import Wait
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._reader import Reader
from headrace.pubsub.kafka._stuck import answer_retries

_LANES_BYTES, _FEWEST_LANES = 8 * 1024 * 1024, 8
_CATCH_UP_FETCH, _CATCH_UP_BYTES = 256 * 1024, 4 * 1024 * 1024
_PLENTY, _COMMIT_INTERVAL = 200, 0.01
_BEAT = 0.25
_HAND_OVER_POLL = 0.01


class Member(Reader):
    """Reads the partitions that the group gives it, and sets aside the keys that wait."""

    def __init__(self, client: Client, topic: str, log: Log, group: str) -> None:
        super().__init__(client, topic, log)
        self._group = group
        self._first_offsets: dict[int, int] = {}
        self._membership: Membership | None = None
        self._assignment: Assignment | None = None  # the one that `_partitions` belong to
        self._rebalanced = Notifier()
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
        await self._store(self._finish(messages))
        # A commit costs as much as fifty calls. With plenty in hand, and no key that waits for its
        # acks, the next one is left to gather more.
        has_plenty = self.pending >= _PLENTY + 4 * len(messages)
        if has_plenty and not any(partition.lanes for partition in self._partitions.values()):
            await anyio.sleep(_COMMIT_INTERVAL)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """Set the keys aside, as far as the notes have room for them. The others stay held."""
        now, membership = time(), self._membership
        for each in keys if membership and membership.takes_notes else ():
            if (partition := self._partitions.get(each.message.receipt.partition)) is not None:
                self._size_lanes()
                wait = Wait(each.attempt, now + max(each.due - monotonic(), 0), each.last_error)
                for message in partition.hand_back(each.message, each.key, wait, now):
                    message.withdraw()
        self._changed.notify()
        await self._store({each.message.receipt.partition for each in keys})

    def withdraw_expired(self) -> None:
        """Start nothing more if the partitions are passing to others, or may have."""
        if (assignment := self._assignment) is None:
            return
        is_lost = assignment.lost or monotonic() > assignment.expires_at
        if is_lost or (assignment.revoked and self._reading):
            # In one step with the withdrawal, or a message could start ahead of an earlier one.
            self._reading = False
            self._withdraw(unless_started=not is_lost)

    async def _prepare(self, start: Start | None) -> None:
        call, cluster, where = self._client.call, self._cluster, (self._topic, self._numbers)
        if await call(cluster.marks, self._group, *where):
            return
        ends = await call(cluster.ends, *where)
        if start == "latest":
            self._first_offsets = ends
        elif history := sum(ends.values()) - sum((await call(cluster.starts, *where)).values()):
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
        membership = Membership(self._client, self._topic, self._group, self._rebalanced.notify)
        async with membership.opened(), self._as_member(membership):
            async with background(membership.take_part, self._keep_probing):
                while True:
                    assignment = await self._rebalanced.until(lambda: membership.assignment)
                    await self._serve_assignment(membership, assignment)

    @asynccontextmanager
    async def _as_member(self, membership: Membership) -> AsyncIterator[None]:
        self._membership = membership
        try:
            yield
        finally:
            membership.is_cut_off = bool(self._errors)
            self._let_go()
            self._membership = None

    async def _serve_assignment(self, membership: Membership, assignment: Assignment) -> None:
        self._recovered("consumer")
        if await self._take_over(assignment):
            read_ahead = partial(self._read_ahead, membership)
            where = self._client, self._topic, self._group, self._partitions
            answer = partial(answer_retries, *where, self._changed.notify)
            async with background(read_ahead, self._catch_up, self._tend, answer):
                while self._reading:
                    with anyio.move_on_after(_BEAT):
                        await self._rebalanced.until(lambda: assignment.revoked or assignment.lost)
                    self.withdraw_expired()
            await self._hand_over(assignment)
        self._let_go()
        if assignment.revoked or assignment.lost:
            await membership.release(assignment)
        for activity in ("read", "catch up", "commit"):
            self._recovered(activity)

    async def _take_over(self, assignment: Assignment) -> bool:
        call, numbers, failures = self._client.call, assignment.numbers, count(1)
        while not (assignment.revoked or assignment.lost):
            try:
                marks = {number: (at, "") for number, at in self._first_offsets.items()}
                marks |= await call(self._cluster.marks, self._group, self._topic, numbers)
                unmarked = [number for number in numbers if number not in marks]
                starts = await call(self._cluster.starts, self._topic, unmarked)
                marks |= {number: (at, "") for number, at in starts.items()}
                assert self._membership is not None
                # At once, so that a new group keeps its place even if it never gets a message.
                await self._membership.commit(assignment, {n: marks[n] for n in numbers})
            except BrokerError as error:
                self._failing("commit", error)
                await anyio.sleep(RETRY.delay(next(failures)))
                continue
            self._partitions = {n: Partition(n, self._limits, *marks[n]) for n in numbers}
            self._assignment, self._has_joined, self._reading = assignment, True, True
            self._log.info("partitions assigned", partitions=numbers)
            self._recovered("commit")
            self._changed.notify()
            return True
        return False

    async def _hand_over(self, assignment: Assignment) -> None:
        """Give running calls a bounded time, and commit what is finished by then."""
        if assignment.lost or monotonic() > assignment.expires_at:
            self._log.warning(
                "the group may have moved on; some messages will be repeated",
                hint="Kafka was out of reach, or the process was frozen, for a session_timeout",
            )
        with anyio.move_on_after(self._client.options.rebalance_grace):
            # Over and over, because a call that fails now must not be retried here.
            while self._withdraw(unless_started=True):
                await anyio.sleep(_HAND_OVER_POLL)
                self.withdraw_expired()
        if overdue := self._withdraw(unless_started=True):
            self._log.warning(
                "calls outlasted a rebalance, and are cancelled; their messages will come again",
                calls=overdue,
                hint="if calls take this long, raise rebalance_grace",
            )
        self._withdraw(unless_started=False)
        while not await self._try_to_store():
            await anyio.sleep(_BEAT)

    def _let_go(self) -> None:
        self._withdraw(unless_started=False)
        self._partitions, self._assignment, self._reading = {}, None, False

    def _withdraw(self, *, unless_started: bool) -> int:
        """Withdraw the held messages, and count those that were spared."""
        return sum(
            not message.withdraw(unless_started=unless_started, cancel=True)
            for partition in self._partitions.values()
            for message in partition.held.values()
        )

    async def _tend(self) -> None:
        """Commit progress that no ack brought, as over a transaction's marker."""
        while True:
            await anyio.sleep(4 * _BEAT)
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
        partitions = [self._partitions[n] for n in numbers if n in self._partitions]
        was_paused = any(partition.paused for partition in partitions)
        marks = {p.number: p.mark(with_note=membership.takes_notes) for p in partitions}
        if was_paused:
            self._changed.notify()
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
        return super()._take(limit, now)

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
        self._first_offsets = {}

    def _replace(self, partition: Partition, offset: int) -> None:
        for message in partition.held.values():
            message.withdraw()
        super()._replace(partition, offset)
