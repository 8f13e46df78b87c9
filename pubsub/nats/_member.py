"""A subscription that is a member of a group.

JetStream gives any message to any member, and an unacked one again only after its lease. So a
member that keeps keys in order pulls only while it has the group's turn. Whenever a message may
have gone elsewhere, it also gives nothing out until it holds all that the consumer has pending.

An ack names only a sequence number, which a stream that is made again reuses. So each step begins
by checking that the stream is still the one from which the held messages came.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import anyio

from headrace import Message
from headrace.lowlevel import Log
from headrace.pubsub._deliveries import Deliveries
from headrace.pubsub._link import Link
from headrace.pubsub.nats._connection import FOREVER, Connection
from headrace.pubsub.nats._group import Group, Turn
from headrace.pubsub.nats._wire import Puller

T = TypeVar("T")

_POLL = 0.25


class Member(Puller):
    """Pulls as many messages as a fetch asks for, and renews each until it is acked."""

    def __init__(self, group: Group, lease: float, at_end: bool, link: Link[Connection]) -> None:
        deliveries = Deliveries(link.run, group.read_deliveries, group.write_deliveries)
        super().__init__(link, lease, deliveries, Log(topic=group.topic, group=group.name))
        self._group, self._at_end = group, at_end
        self._turn = Turn(group, lease)
        self._one_step = asyncio.Lock()
        self._checked: tuple[Connection, str] | None = None  # and when the consumer was made
        self._presence: dict[Connection, Any] = {}  # at most one
        self._next_delivery = 0  # 0 while a pending message may be missing
        self._next_probe, self._last_was_new = 0.0, False

    async def commit(self, messages: Sequence[Message]) -> None:
        async def ack(connection: Connection, _: Any) -> None:
            held = self.lease.held
            ours = [m.receipt.sequence for m in messages if held.get(m.receipt.sequence) is m]
            await self._answer(connection, ours, b"")
            for sequence in ours:
                held.pop(sequence, None)

        await self._step(ack)

    async def _step(self, step: Callable[[Connection, Any], Awaitable[T]]) -> T:
        """Run a step after the earlier ones, and give it the consumer's description."""

        async def alone(connection: Connection) -> T:
            async with self._one_step:
                return await step(connection, await self._check(connection))

        return await self._link.run(alone)

    async def _check(self, connection: Connection) -> Any:
        """The consumer's description, once all that is no longer in its stream is withdrawn."""
        group, held = self._group, self.lease.held
        found = await group.find(connection)
        if found is None or self._checked != (connection, found["created"]):
            found = await group.join(connection, self.lease.seconds, self._at_end)
            self._at_end = False  # If it has to be made again, it must skip nothing.
            newest = held[max(held)].receipt if held else None
            if newest and await connection.time_at(group.stream, newest.sequence) != newest.time:
                self._log.warning("withdrew messages that are gone", messages=len(held))
                self.lease.give_up(held)
            if connection not in self._presence:
                self._presence = {connection: await group.be_present(connection)}
            self._checked, self._next_delivery = (connection, found["created"]), 0
        return found

    def _renewing(self) -> AbstractAsyncContextManager[object]:
        return self.lease.kept(self._join)

    async def _join(self) -> None:
        """Renew the turn and all that is held. The step's check makes what is missing."""

        async def renew(connection: Connection, _: Any) -> None:
            if not self._takes_turns:
                self.lease.withdraw_expired()
            elif self._turn.is_ours and not await self._turn.take(connection):
                self.lease.give_up(self.lease.held)
                self._next_delivery = 0
            await self._answer(connection, list(self.lease.held), b"+WPI")
            self.lease.renewed(asked_at)

        asked_at = monotonic()
        await self._step(renew)

    async def _fill(self, wanted: int, connection: Connection) -> None:
        if self.lease.remaining < self.lease.seconds / 3:
            await self._join()
        if count := await self._step(partial(self._count_to_pull, wanted)):
            await self._pull(connection, self._group.consumer, count)
        elif not self._is_ready():
            with anyio.move_on_after(_POLL):
                await self._changed.until(lambda: self._has_ended)

    async def _count_to_pull(self, wanted: int, connection: Connection, found: Any) -> int:
        if self._takes_turns and not self._turn.is_ours:
            if not await self._turn.take(connection):
                return 0
            found = await self._check(connection)  # The last holder may have just been at work.
        sent = found["delivered"]
        if not self._takes_turns or sent["consumer_seq"] + 1 == self._next_delivery:
            return wanted
        held = sum(sequence <= sent["stream_seq"] for sequence in self.lease.held)
        if (missing := found["num_ack_pending"] - held) <= 0:
            self._buffer = deque(sorted(self._buffer, key=lambda m: m.receipt.sequence))
            self._next_delivery, self._last_was_new = sent["consumer_seq"] + 1, False
            return 0 if self._buffer else wanted
        self._next_delivery = 0
        # Until the missing messages' leases end, a pull brings new ones. So ask seldom.
        if self._last_was_new and monotonic() < self._next_probe:
            return 0
        self._next_probe = monotonic() + self.lease.seconds / 10
        return 1 if self._last_was_new else int(missing)

    async def _leave(self) -> None:
        async def hand_back(connection: Connection, _: Any) -> None:
            await self._presence.pop(connection).unsubscribe()
            # They are delivered again in the order of these answers.
            await self._answer(connection, sorted(self.lease.held), b"-NAK")
            if self._takes_turns:
                await self._turn.give_up(connection)

        if self._checked:
            await self._stop_pulling()
            await self._excuse_held()
            await self._step(hand_back)  # Its check also has the server forget the closed pull.

    async def _answer(self, connection: Connection, sequences: list[int], word: bytes) -> None:
        """Ack, renew or hand back. The server takes them in order, so one reply confirms all."""
        if subjects := [self.lease.held[each].receipt.subject for each in sequences]:
            for subject in subjects[:-1]:
                await connection.client.publish(subject, word)
            await connection.client.request(subjects[-1], word, FOREVER)

    def _receive(self, message: Message) -> None:
        receipt = message.receipt
        self._next_delivery = receipt.delivery + 1 if receipt.delivery == self._next_delivery else 0
        self._last_was_new = receipt.count == 1
        may_hold = self._turn.is_ours or not self._takes_turns
        if may_hold and self.lease.held.setdefault(receipt.sequence, message) is message:
            self._buffer.append(message)

    def _is_ready(self) -> bool:
        return bool(self._buffer and (self._next_delivery or not self._takes_turns))

    def _gave_up(self, messages: dict[int, Message]) -> None:
        super()._gave_up(messages)
        self._next_delivery = 0
