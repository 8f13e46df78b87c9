"""A subscription that is a member of a group.

It takes one step at a time, so that what it holds changes here in the same order as in the
database. After a step that failed or was cancelled, it cannot know whether that was carried out.
Its next step then begins by comparing: the database releases what is not held here, and what is not
listed there is withdrawn.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Self, TypeVar

import anyio

from headrace import BrokerError, Message, Publisher
from headrace.backend import HandBack, Start, keep_lease, release
from headrace.lowlevel import Log
from headrace.pubsub.sql import _log
from headrace.pubsub.sql._driver import Row, Sql
from headrace.pubsub.sql._group import Claim, Group, Leaving, Seat, lock_of
from headrace.pubsub.sql._rows import rows_of, stored_name
from headrace.pubsub.sql._topics import Topics
from headrace.pubsub.sql._watcher import Watch

T = TypeVar("T")

_TRUSTED_SHARE = 0.9  # of a lease; the rest allows for clocks that tick at different rates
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
        self._held: dict[int, tuple[Message, str | None]] = {}
        self._lanes: Counter[str] = Counter()
        self._more: dict[str, int] = {}
        self._turn = anyio.Lock(fast_acquire=True)
        self._trusted_until = 0.0
        self._in_doubt = self._new_first = self._fetch_failed = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Join, and at the end of the block leave."""
        self._topics.database.check_usable()
        if self._seat.start == "latest":
            await self._topics.catch_up(self._seat.topic)
        if await self._step(lambda group, _: group.history):
            self._log.info("a new group reads its topic's history")
        try:
            with self._topics.watching(self._watch):
                async with keep_lease(self._renew, self._seat.lease):
                    yield self
        finally:
            if error := await release(lambda: self._step(lambda group, _: group.leave())):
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

    async def want_more(self, message: Message, count: int) -> None:
        """Have the next fetch give up to `count` more of a held message's key, if they wait."""
        if lane := self._held.get(message.receipt, (None, None))[1]:
            self._more[lane] = count
            self._watch.wake()

    async def commit(self, messages: Sequence[Message]) -> None:
        await self.commit_with([(message, ()) for message in messages])
        if len(messages) < min(len(self._held), _SMALL_COMMIT):
            await anyio.sleep(_COMMIT_PAUSE)

    def can_commit_with(self, publisher: Publisher) -> bool:
        return self._same_database(publisher)

    async def commit_with(self, batch: Sequence[tuple[Message, Sequence[Message]]]) -> None:
        outputs = [
            (message.receipt, stored_name("to", output.to or ""), rows_of([output])[0])
            for message, its_outputs in batch
            for output in its_outputs
        ]

        def commit(group: Group, sql: Sql) -> bool:
            acked, freed = group.ack(positions)
            by_topic: defaultdict[bytes, list[Row]] = defaultdict(list)
            for position, topic, row in outputs:
                if position in acked:
                    by_topic[topic].append(row)
            for topic in sorted(by_topic):  # in one order everywhere, so that none deadlock
                _log.append(sql, topic, by_topic[topic])
            if freed:  # An idle member's poll would mostly come after a busy one's next fetch.
                sql.announce(self._seat.topic)
            return freed

        async with self._turn:
            # One that was withdrawn may be held again by now, as another message.
            held = self._held
            if positions := [m.receipt for m, _ in batch if m.receipt in held and not m.withdrawn]:
                if await self._run(commit):
                    self._topics.published(self._seat.topic)
                    self._watch.wake()
                self._drop(positions)
        for topic in {topic for _, topic, _ in outputs}:
            self._topics.published(topic)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        async with self._turn:
            by_lane = defaultdict(list)
            for position, (_, lane) in self._held.items():
                by_lane[lane].append(position)
            leaving = []
            for each in keys:
                message, lane = self._held.get(first := each.message.receipt, (None, None))
                if message is each.message:
                    behind = [p for p in by_lane[lane] if p > first] if lane else []
                    wait = max(each.due - monotonic(), 0) if each.due else None
                    leaving.append(Leaving(first, behind, wait, each.attempt, each.last_error))
            await self._run(lambda group, _: group.hand_back(leaving))
            self._withdraw([p for each in leaving for p in (each.position, *each.behind)])
        self._watch.wake()

    def withdraw_expired(self) -> None:
        if monotonic() > self._trusted_until:
            held = list(self._held.items())
            self._give_up([p for p, (m, _) in held if m.withdraw(unless_started=True)])

    async def blame(self, message: Message | None) -> None:
        self._seat.suspect = 0 if message is None else message.receipt
        await self._step(lambda group, _: group.renew())

    async def _claim(self, limit: int) -> list[Message]:
        self._new_first = not self._new_first
        async with self._turn:
            claim = Claim(limit, self._key_of, self._share(), self._lanes.copy(), self._new_first)
            claim.more, self._more = self._more, {}
            await self._run(lambda group, _: group.claim(claim))
            if claim.has_more:
                self._watch.wake()
            if self._in_doubt:  # Earlier ones of their keys were given up meanwhile.
                return []
            for each in claim.taken:
                self._held[each[0].receipt] = each
            self._lanes.update([lane for _, lane in claim.taken if lane])
            return [message for message, _ in claim.taken]

    async def _renew(self) -> None:
        lease = self._seat.lease
        try:
            with anyio.fail_after(max(self._trusted_until - monotonic(), lease / 10)):
                await self._step(lambda _group, _sql: None, renew=True)
        except (BrokerError, TimeoutError):
            # The next renewal would be too late, and no call may go on beside another of its key.
            if monotonic() + lease / 3 > self._trusted_until:
                self._give_up([position for position, (_, lane) in self._held.items() if lane])

    async def _step(self, action: Callable[[Group, Sql], T], *, renew: bool = False) -> T:
        async with self._turn:
            return await self._run(action, renew=renew)

    async def _run(self, action: Callable[[Group, Sql], T], *, renew: bool = False) -> T:
        seat, asked_at = self._seat, monotonic()
        renew |= asked_at > self._trusted_until - seat.lease / 2
        held = set(self._held) if self._in_doubt else None
        self._in_doubt = False

        def step(sql: Sql) -> tuple[int, set[int] | None, T]:
            group = Group(sql, seat)
            if renew:
                group.renew()
            kept = set() if group.is_newcomer else None if held is None else group.keep_only(held)
            return group.id, kept, action(group, sql)

        try:
            lock = lock_of(seat.topic, seat.group)
            self._watch.group, kept, result = await self._topics.database.write(step, lock)
        except BaseException:
            self._in_doubt = True
            raise
        if renew:
            self._trusted_until = asked_at + seat.lease * _TRUSTED_SHARE
        if kept is not None and (lost := self._held.keys() - kept):
            self._log.warning("withdrew messages that are no longer ours", messages=len(lost))
            self._withdraw(lost, cancel=True)
        return result

    def _give_up(self, positions: list[int]) -> None:
        """Withdraw messages that the database may still list for this member."""
        if positions:
            self._withdraw(positions, cancel=True)
            self._in_doubt = True
            self._watch.wake()

    def _withdraw(self, positions: Iterable[int], *, cancel: bool = False) -> None:
        for position in (positions := self._held.keys() & positions):
            self._held[position][0].withdraw(cancel=cancel)
        self._drop(positions)

    def _drop(self, positions: Iterable[int]) -> None:
        held, lanes = self._held, self._lanes
        for position in positions:
            if (found := held.pop(position, None)) and (lane := found[1]):
                lanes[lane] -= 1
                if not lanes[lane]:
                    del lanes[lane]
