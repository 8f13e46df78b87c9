"""A subscription that is a member of a group.

It takes one step at a time, so that what it holds changes here in the same order as in the
database. After a step that failed or was cancelled, it cannot know whether that was carried out.
Its next step then begins by comparing: the database releases what is not held here, and what is not
listed there is withdrawn.

Each step that changes something leaves a higher stamp in the member's row. A lower stamp than the
last confirmed one shows that the database has gone back in time, so that a position may now be
another message's. The member then lets go of everything.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from time import monotonic
from typing import Self, TypeVar

import anyio

from headrace import Message, Publisher
from headrace.backend import HandBack, Lease, Start, release
from headrace.lowlevel import Log
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._claim import Claim
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._group import Group, Leaving, Seat, lock_of
from headrace.pubsub.sql._rows import rows_of, stored_name
from headrace.pubsub.sql._topics import Topics
from headrace.pubsub.sql._watcher import MemberState, Watch

T = TypeVar("T")

# A transaction costs as much as fifty messages. With other work at hand, let acks gather.
_SMALL_COMMIT, _COMMIT_PAUSE = 16, 0.02


class Member:
    """Holds fetched messages under a lease."""

    def __init__(
        self,
        topics: Topics,
        names: tuple[str, str],
        start: Start,
        lease: float,
        same_database: Callable[[object], bool],
    ) -> None:
        topic, group = stored_name("topic", names[0]), stored_name("group", names[1])
        self._seat = Seat(topic, group, start, lease, member=secrets.randbits(62) + 1)
        self._topics = topics
        self._same_database = same_database
        self._log = Log(topic=names[0], group=names[1])
        self._watch = Watch(topic)
        self._key_of: Callable[[Message], str | None] = lambda _: None
        self._share: Callable[[], int] = lambda: 1
        self._lane_at: dict[int, str] = {}
        self._lanes: Counter[str] = Counter()
        self._lease: Lease[int] = Lease(lease, self._gave_up, self._lane_at.__contains__)
        self.withdraw_expired = self._lease.withdraw_expired
        self._turn = anyio.Lock(fast_acquire=True)
        self._stamps, self._stamp = count(1), 0
        self._in_doubt = self._lost_all = self._new_first = self._fetch_failed = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Join, and at the end of the block leave."""
        self._topics.database.check_usable()
        if self._seat.start == "latest":
            await self._topics.catch_up(self._seat.topic)
        if await self._step(lambda group: group.history):
            self._log.info("a new group reads its topic's history")
        try:
            with self._topics.watching(self._watch):
                async with self._lease.kept(self._renew):
                    yield self
        finally:
            if error := await release(lambda: self._step(Group.leave)):
                self._log.warning("could not leave; its lease will run out", error=str(error))

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        self._key_of, self._share = key_of, share

    async def fetch(self, limit: int) -> Sequence[Message]:
        while True:
            await self._topics.wait_for(self._watch)
            has_failed, self._fetch_failed = self._fetch_failed, False
            try:
                messages = await self._claim(limit)
            except BaseException as error:
                self._fetch_failed = isinstance(error, Exception)
                self._watch.wake()
                raise
            if messages or has_failed:
                return messages

    async def commit(self, messages: Sequence[Message]) -> None:
        await self._commit(messages, [])
        if len(messages) < min(len(self._lease.held), _SMALL_COMMIT):
            await anyio.sleep(_COMMIT_PAUSE)

    def can_commit_with(self, publisher: Publisher) -> bool:
        return self._same_database(publisher)

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        outputs = [
            (message, stored_name("to", output.to or ""), rows_of([output])[0])
            for message, its_outputs in batch
            for output in its_outputs
        ]
        await self._commit([message for message, _ in batch], outputs)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        async with self._turn:
            leaving = [
                Leaving(
                    each.message.receipt,
                    self._positions_held(each.behind()),
                    max(each.due - monotonic(), 0) if each.due else None,
                    each.attempt,
                    each.last_error,
                )
                for each in keys
                if self._holds(each.message)
            ]
            await self._run(lambda group: group.hand_back(leaving))
            gone = [position for each in leaving for position in (each.position, *each.behind)]
            self._forget_lanes(self._lease.withdraw(gone))
        self._watch.wake()

    async def blame(self, message: Message | None) -> None:
        self._seat.suspect = 0 if message is None else message.receipt
        await self._renew()

    async def _claim(self, limit: int) -> list[Message]:
        self._new_first = not self._new_first
        async with self._turn:
            claim = Claim(limit, self._key_of, self._share(), self._lanes.copy(), self._new_first)
            await self._run(claim.fill)
            if claim.has_more:
                self._watch.wake()
            if self._in_doubt:  # Earlier ones of their keys were given up meanwhile.
                return []
            self._lease.held.update({message.receipt: message for message in claim.taken})
            self._lane_at.update(claim.lanes)
            self._lanes.update(claim.lanes.values())
            return claim.taken

    async def _commit(
        self, messages: Sequence[Message], outputs: list[tuple[Message, bytes, Row]]
    ) -> None:
        def commit(group: Group) -> bool:
            acked, freed = group.ack(positions)
            by_topic: defaultdict[bytes, list[Row]] = defaultdict(list)
            for message, topic, row in outputs:
                if message.receipt in acked:
                    by_topic[topic].append(row)
            for topic in sorted(by_topic):  # in one order everywhere, so that none deadlock
                _log.append(group.sql, topic, by_topic[topic])
            if freed:  # An idle member's poll would mostly come after a busy one's next fetch.
                group.sql.announce(self._seat.topic)
            return freed

        async with self._turn:
            outputs = [output for output in outputs if self._holds(output[0])]
            if positions := self._positions_held(messages):
                if await self._run(commit):
                    self._topics.published(self._seat.topic)
                    self._watch.wake()
                for position in positions:
                    self._lease.held.pop(position, None)
                self._forget_lanes(positions)
        for topic in {topic for _, topic, _ in outputs}:
            self._topics.published(topic)

    def _holds(self, message: Message) -> bool:
        """The position of a message that was withdrawn may be held again, as another message."""
        return message.receipt in self._lease.held and not message.withdrawn

    def _positions_held(self, messages: Iterable[Message]) -> list[int]:
        return [message.receipt for message in messages if self._holds(message)]

    async def _renew(self) -> None:
        async with self._turn:
            await self._run(lambda _: None, renew=True)

    async def _step(self, action: Callable[[Group], T]) -> T:
        async with self._turn:
            return await self._run(action)

    async def _run(self, action: Callable[[Group], T], *, renew: bool = False) -> T:
        seat, lease, asked_at = self._seat, self._lease, monotonic()
        confirmed, stamp = self._stamp, next(self._stamps)
        renew |= lease.remaining < seat.lease / 2
        held = set(lease.held) if self._in_doubt else None
        self._in_doubt = False

        def step(sql: Sql) -> tuple[Group, set[int] | None, T]:
            group = Group(sql, seat)
            # Noted at once, since this step may refill the positions and then lose its reply.
            self._lost_all |= group.stamp is None or group.stamp < confirmed
            if self._lost_all:
                kept: set[int] | None = group.keep_only(())
            else:
                kept = None if held is None else group.keep_only(held)
            result = action(group)
            group.changed |= renew
            if group.changed:
                group.save(stamp)
            return group, kept, result

        try:
            lock = lock_of(seat.topic, seat.group)
            group, kept, result = await self._topics.database.write(step, lock)
        except BaseException:
            self._in_doubt = True
            raise
        if group.changed:
            self._stamp = stamp
            lease.renewed(asked_at)
        self._watch.state = MemberState(group.id, seat.member, self._stamp)
        if kept is not None:
            self._lost_all = False
            self._keep_only(kept, group.stamp, confirmed)
        return result

    def _keep_only(self, kept: set[int], found: int | None, confirmed: int) -> None:
        """Withdraw what the database does not list. `found` is the stamp that it had."""
        lost = self._lease.withdraw(self._lease.held.keys() - kept, cancel=True)
        self._forget_lanes(lost)
        self._watch.wake()
        if found is not None and found < confirmed:
            self._log.warning(
                "the database went back in time, as after a failover or a restore",
                withdrawn=len(lost),
            )
        elif lost or (found is None and confirmed):
            self._log.warning(
                "withdrew messages that are no longer ours",
                messages=len(lost),
                hint="the lease ran out, the group was deleted, or the database went back in time",
            )

    def _gave_up(self, messages: dict[int, Message]) -> None:
        self._forget_lanes(messages)
        self._in_doubt = True
        self._watch.wake()

    def _forget_lanes(self, positions: Iterable[int]) -> None:
        for position in self._lane_at.keys() & positions:
            self._lanes[lane := self._lane_at.pop(position)] -= 1
            if not self._lanes[lane]:
                del self._lanes[lane]
