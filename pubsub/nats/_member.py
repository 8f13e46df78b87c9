"""A subscription that is a member of a group.

JetStream gives any message to any member, and an unacked one again only after its lease. So a
member that keeps keys in order pulls only while it has the group's turn. Whenever a message may
have gone elsewhere, it also gives nothing out until it holds all that the consumer has pending.

An ack names only a sequence number, which a stream that is made again reuses. So each step begins
by checking that the stream is still the one from which the held messages came.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic
from typing import Any, Self

from headrace import Message
from headrace.backend import HandBack, Lease, release
from headrace.lowlevel import Log
from headrace.pubsub._deliveries import Deliveries
from headrace.pubsub._link import Link
from headrace.pubsub.nats._connection import FOREVER, Connection
from headrace.pubsub.nats._group import Group, Turn
from headrace.pubsub.nats._pulls import Pulls


class Member:
    """Holds messages under a lease, from when they arrive."""

    def __init__(self, group: Group, lease: float, at_end: bool, link: Link[Connection]) -> None:
        self._group = group
        self._at_end = at_end
        self._log = Log(topic=group.topic, group=group.name)
        self._pulls = Pulls(link, self._receive, min(lease / 3, 5.0))
        self._lease: Lease[int] = Lease(lease, self._lost, lambda _: self._turn is not None)
        self._deliveries = Deliveries(link.run, group.read_deliveries, group.write_deliveries)
        self.end, self.blame = self._pulls.end, self._deliveries.blame
        self.withdraw_expired = self._lease.withdraw_expired
        self._buffer: list[Message] = []
        self._checked: tuple[Connection, str] | None = None  # and when the consumer was made
        self._presence: dict[Connection | None, Any] = {}  # at most one
        self._turn: Turn | None = None
        self._next_delivery = 0  # 0 while a pending message may be missing
        self._next_probe, self._last_was_new = 0.0, False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Join, and at the end of the block leave."""
        try:
            await self._pulls.step(self._renew)
            async with self._lease.kept(partial(self._pulls.step, self._renew)):
                yield self
        finally:
            if self._checked and (error := await release(self._leave)):
                self._log.warning("could not leave; its lease will run out", error=str(error))

    def order_by(self, key_of: Callable[[Message], str | None], share: Callable[[], int]) -> None:
        self._turn = Turn(self._group, self._lease.seconds)

    async def hand_back(self, keys: Sequence[HandBack]) -> None:
        """A consumer has no room for a key that waits, so each stays in the window."""

    async def fetch(self, limit: int) -> Sequence[Message]:
        while await self._pulls.until(self._is_ready, partial(self._pull, limit)):
            await self._deliveries.correct(batch := self._buffer[:limit])
            if self._is_ready() and self._buffer[: len(batch)] == batch:
                del self._buffer[: len(batch)]
                return batch
        return []

    async def commit(self, messages: Sequence[Message]) -> None:
        async def ack(connection: Connection) -> None:
            await self._check(connection)
            ours = [m.receipt.sequence for m in messages if held.get(m.receipt.sequence) is m]
            await self._answer(connection, ours, b"")
            for sequence in ours:
                held.pop(sequence, None)

        held = self._lease.held
        await self._pulls.step(ack)

    def _is_ready(self) -> bool:
        return bool(self._buffer and (self._turn is None or self._next_delivery))

    async def _check(self, connection: Connection) -> Any:
        """The consumer's description, once all that is no longer in its stream is withdrawn."""
        group, held = self._group, self._lease.held
        found = await group.find(connection)
        if found is None or self._checked != (connection, found["created"]):
            found = await group.join(connection, self._lease.seconds, self._at_end)
            self._at_end = False  # If it has to be made again, it must skip nothing.
            newest = held[max(held)].receipt if held else None
            if newest and await connection.time_at(group.stream, newest.sequence) != newest.time:
                self._log.warning("withdrew messages that are gone", messages=len(held))
                self._lease.give_up(held)
            if connection not in self._presence:
                self._presence = {connection: await group.be_present(connection)}
            self._checked, self._next_delivery = (connection, found["created"]), 0
            self._pulls.forget()
        return found

    async def _renew(self, connection: Connection) -> None:
        asked_at = monotonic()
        await self._check(connection)
        if self._turn is None:
            self._lease.withdraw_expired()
        elif self._turn.is_ours and not await self._turn.take(connection):
            self._lease.give_up(self._lease.held)
            self._next_delivery = 0
        await self._answer(connection, list(self._lease.held), b"+WPI")
        self._lease.renewed(asked_at)

    async def _pull(self, count: int, connection: Connection) -> bool:
        if self._lease.remaining < self._lease.seconds / 3:
            await self._renew(connection)
        if self._turn and not (self._turn.is_ours or await self._turn.take(connection)):
            return True
        found = await self._check(connection)
        if self._pulls.is_open:
            return False
        if self._turn and (sent := found["delivered"])["consumer_seq"] + 1 != self._next_delivery:
            held = sum(sequence <= sent["stream_seq"] for sequence in self._lease.held)
            if (missing := found["num_ack_pending"] - held) <= 0:
                self._buffer.sort(key=lambda message: message.receipt.sequence)
                self._next_delivery, self._last_was_new = sent["consumer_seq"] + 1, False
                return False
            self._next_delivery = 0
            # Until the missing messages' leases end, a pull brings new ones. So ask seldom.
            if self._last_was_new and monotonic() < self._next_probe:
                return True
            count = 1 if self._last_was_new else missing
            self._next_probe = monotonic() + self._lease.seconds / 10
        await self._pulls.ask(connection, self._group.consumer, count)
        return False

    async def _leave(self) -> None:
        async def stop(connection: Connection) -> None:
            await self._pulls.aclose(connection)
            await self._check(connection)  # It also has the server forget the closed pull.
            await self._presence.pop(connection).unsubscribe()

        async def hand_back(connection: Connection) -> None:
            if self._checked and self._checked[0] is connection:
                # They are delivered again in the order of these answers.
                await self._answer(connection, sorted(self._lease.held), b"-NAK")
            if self._turn is not None:
                await self._turn.give_up(connection)

        await self._pulls.step(stop)
        await self._deliveries.excuse(self._lease.held.values())
        await self._pulls.step(hand_back)

    async def _answer(self, connection: Connection, sequences: list[int], word: bytes) -> None:
        """Ack, renew or hand back. The server takes them in order, so one reply confirms all."""
        if subjects := [self._lease.held[each].receipt.subject for each in sequences]:
            for subject in subjects[:-1]:
                await connection.client.publish(subject, word)
            await connection.client.request(subjects[-1], word, FOREVER)

    def _receive(self, message: Message) -> None:
        receipt = message.receipt
        self._next_delivery = receipt.delivery + 1 if receipt.delivery == self._next_delivery else 0
        self._last_was_new = receipt.count == 1
        may_hold = self._turn is None or self._turn.is_ours
        if may_hold and self._lease.held.setdefault(receipt.sequence, message) is message:
            self._buffer.append(message)

    def _lost(self, _: dict[int, Message]) -> None:
        self._buffer = [message for message in self._buffer if not message.withdrawn]
        self._next_delivery = 0
