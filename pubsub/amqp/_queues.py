"""The exchanges and queues that stand for topics and groups.

A topic is a fanout exchange, and a group is a quorum queue that is bound to it. RabbitMQ drops what
no queue takes, so a publisher puts that in the topic's unread queue. The topic's first group reads
the unread queue, ahead of its own.

A private reader's queue would take those messages and leave the group none. So until the topic has
a group, the reader also has them copied to the unread queue, for as long as its own queue exists.
"""

import re
import secrets
from functools import partial
from operator import methodcaller
from time import monotonic
from typing import Any, NamedTuple

from aiormq import Channel, spec

from headrace.lowlevel import Log
from headrace.pubsub._addresses import escape_name
from headrace.pubsub.amqp._connection import Connection

UNREAD = ":#unread"  # ends the name of the queue for what an exchange could not route
# By default, holding a message for 30 minutes closes the channel.
_PATIENT: dict[str, Any] = {"x-consumer-timeout": 365 * 86_400_000}
# By default a message is deleted at its 21st delivery. -1 would send returned ones to the back.
_QUORUM = _PATIENT | {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_ONE_MESSAGE = _QUORUM | {"x-max-length": 1}
_UNFIT_IN_TOPIC = re.compile(r"[^\w.:@,/+ -]|^a(?=mq\.)", re.ASCII)
_UNFIT_IN_GROUP = re.compile(r"[^\w.@,/+ -]", re.ASCII)
_LONGEST_NAME = 120  # The client allows 127 characters for an exchange, suffix included.
_MOST_DOUBT = 2.0  # seconds; it may be the network that is slow


class Counts(NamedTuple):
    """What RabbitMQ tells of a queue. `waiting` leaves out what consumers hold."""

    waiting: int
    consumers: int
    exists: bool


def exchange_of(topic: str) -> str:
    """The name of the topic's exchange."""
    return escape_name("topic", topic, _UNFIT_IN_TOPIC, "#", _LONGEST_NAME)


async def declare_exchange(connection: Connection, name: str) -> None:
    """Make the exchange, as Watermill does."""
    await connection.do(lambda on: on.exchange_declare(name, exchange_type="fanout", durable=True))
    connection.exchanges.add(name)


async def declare_queue(
    connection: Connection, name: str, arguments: dict[str, Any] = _QUORUM
) -> None:
    """Make the queue. One that somebody made with other settings is used as it is."""
    await connection.ask(lambda on: on.queue_declare(name, durable=True, arguments=arguments))


async def inspect(queue: str, connection: Connection) -> Counts:
    """The queue's counts. RabbitMQ gives zeros if a queue takes 250 ms, so a late 0 is checked."""
    began = asked_at = monotonic()
    while reply := await connection.ask(lambda on: on.queue_declare(queue, passive=True)):
        counts = Counts(reply.message_count or 0, reply.consumer_count or 0, exists=True)
        if any(counts[:2]) or monotonic() - asked_at < 0.25 or asked_at - began > _MOST_DOUBT:
            return counts
        asked_at = monotonic()
    return Counts(0, 0, exists=False)


class Queues:
    """A group's queues, or with no group a private reader's.

    Attributes:
        own: Gets the topic's messages.
        turn: Holds one token, which RabbitMQ gives to one member at a time.
        notes: Holds the record of deliveries.
    """

    def __init__(self, topic: str, group: str | None) -> None:
        self.exchange = exchange_of(topic)
        self.is_private = group is None
        name = f"#private-{secrets.token_hex(8)}"
        if group is not None:
            name = escape_name("group", group, _UNFIT_IN_GROUP, "#", _LONGEST_NAME)
        self.own, self.unread = f"{self.exchange}:{name}", self.exchange + UNREAD
        self.turn, self.notes = f"{self.own}:#turn", f"{self.own}:#notes"
        self.log, self._claim = Log(topic=topic, group=group), f"{self.exchange}:#first"
        self._is_claimed = partial(self._declare_claim, passive=True)
        self._kept, self._copier = f"{self.exchange}:#kept", f"{self.exchange[:100]}:{name}"
        self._is_for_replies = topic.endswith(".replies")  # No group will ever come for those.

    async def declare(self, lease: float, from_start: bool, connection: Connection) -> list[str]:
        """Make and bind what is missing. Returns the queues to read, in order."""
        # A private reader's queue outlasts a lost connection, but not its reader.
        private = _PATIENT | {"x-queue-type": "classic", "x-expires": int(max(lease, 30) * 2000)}
        await declare_queue(connection, self.own, private if self.is_private else _QUORUM)
        if self.is_private:
            if not self._is_for_replies:
                await self.keep_everything(connection, while_reading=True)
            await self.bind(connection)
            return [self.own]
        await declare_queue(connection, self.unread)
        await declare_queue(connection, self.notes, _ONE_MESSAGE)
        await self.bind(connection)
        if from_start and await self._claim_unread(connection):
            await self._stop_keeping(connection)  # A private reader may have just begun.
            return [self.unread, self.own]
        if from_start and (missed := (await inspect(self.unread, connection)).waiting):
            self.log.warning("only the first group gets what came before it", messages=missed)
        return [self.own]

    async def bind(self, connection: Connection) -> None:
        """Have the queue get the topic's messages, even if the exchange has been deleted."""
        await declare_exchange(connection, self.exchange)
        await connection.do(lambda on: on.queue_bind(self.own, self.exchange))
        if not self.is_private:
            await self._stop_keeping(connection)

    async def keep_everything(self, connection: Connection, while_reading: bool = False) -> None:
        """Until the topic has a group, copy each message to the unread queue."""
        await declare_exchange(connection, self.exchange)
        if await self._is_claimed(connection):
            return
        await declare_queue(connection, self.unread)
        await declare_exchange(connection, self._kept)
        await connection.ask(lambda on: on.queue_bind(self.unread, self._kept))
        entry = await self._declare_copier(connection) if while_reading else self._kept
        await connection.ask(lambda on: on.exchange_bind(entry, self.exchange))
        if await self._is_claimed(connection):  # That group would get each message twice.
            await self._stop_keeping(connection)

    async def offer_turn(self, connection: Connection) -> None:
        """See that the turn queue has its token."""
        await declare_queue(
            connection, self.turn, _ONE_MESSAGE | {"x-single-active-consumer": True}
        )
        # Only if need be: during a memory or disk alarm, RabbitMQ blocks whoever publishes.
        counts = await inspect(self.turn, connection)
        if not (counts.waiting or counts.consumers):
            await _put(connection, self.turn, b"")

    async def read_notes(self, connection: Connection) -> bytes:
        """The record, or nothing if there is none or another member is reading it."""

        async def peek(channel: Channel) -> bytes:
            if (found := await channel.basic_get(self.notes)).delivery_tag:
                await channel.basic_reject(found.delivery_tag)
            return found.body

        return await connection.ask(peek) or b""

    async def write_notes(self, record: bytes, connection: Connection) -> None:
        """Replace the record."""
        await _put(connection, self.notes, record)

    async def waiting(self, connection: Connection) -> int | None:
        """How many messages no member has been given, or None if there is no such group."""
        if not (own := await inspect(self.own, connection)).exists:
            return None
        unread = (await inspect(self.unread, connection)).waiting
        return own.waiting + (unread if unread and await self._reads_unread(connection) else 0)

    async def delete(self, connection: Connection) -> None:
        """Delete the queues, with their messages."""
        queues = [self.own] if self.is_private else [self.own, self.turn, self.notes]
        is_first = not self.is_private and await self._reads_unread(connection)
        for queue in [*queues, self.unread] if is_first else queues:
            await connection.do(methodcaller("queue_delete", queue))
        if is_first:
            await connection.do(lambda on: on.exchange_delete(self._claim))

    async def _declare_copier(self, connection: Connection) -> str:
        # Its one binding matches nothing, so it passes all on to its alternate. RabbitMQ deletes it
        # with the reader's queue, even after a crash. Or a topic that only Go reads would pile up.
        how: dict[str, Any] = {"auto_delete": True, "arguments": {"alternate-exchange": self._kept}}
        await connection.do(lambda on: on.exchange_declare(self._copier, durable=True, **how))
        await connection.do(lambda on: on.queue_bind(self.own, self._copier, self.own))
        return self._copier

    async def _stop_keeping(self, connection: Connection) -> None:
        await connection.do(lambda on: on.exchange_delete(self._kept))

    async def _reads_unread(self, connection: Connection) -> bool:
        return await self._is_claimed(connection) and await self._claim_unread(connection)

    async def _claim_unread(self, connection: Connection) -> bool:
        # The exchange routes nothing. RabbitMQ compares this argument at each declare, so the
        # first group to declare it succeeds for good, and every other is refused.
        owner = {"alternate-exchange": self.own}
        return await self._declare_claim(connection, durable=True, internal=True, arguments=owner)

    async def _declare_claim(self, connection: Connection, **how: Any) -> bool:
        return await connection.ask(lambda on: on.exchange_declare(self._claim, **how)) is not None


async def _put(connection: Connection, queue: str, body: bytes) -> None:
    persistent = spec.Basic.Properties(delivery_mode=2)
    await connection.do(lambda on: on.basic_publish(body, routing_key=queue, properties=persistent))
