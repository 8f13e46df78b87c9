"""Sending and pulling messages, as Go's watermill-nats writes them."""

import asyncio
import re
from abc import abstractmethod
from typing import Any

import anyio
import msgspec
from nats.aio.msg import Msg

from headrace import BrokerError, Message
from headrace.backend import derived_uuid
from headrace.pubsub._headers import Outgoing, decode
from headrace.pubsub._linked_subscription import LinkedSubscription
from headrace.pubsub.nats._connection import SECOND, Connection

_PULL_BYTES = 4 * 1024 * 1024
_HEADER_NAME = re.compile(r"(?!(?i:nats-))[!#$%&'*+.^`|~\w-]+", re.ASCII)
_UNFIT_IN_VALUE = re.compile("[\r\n\ud800-\udfff]|^\\s|\\s$")


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """A delivery, as the subject for its ack describes it."""

    subject: str
    count: int  # how often the message has been delivered
    sequence: int  # the message's place in its stream
    delivery: int  # counts all the consumer's deliveries, so a gap shows that one went elsewhere
    time: int  # when the message was stored, in epoch nanoseconds

    def uuid(self) -> str:
        """For a message that has none. Every group derives the same."""
        return derived_uuid(f"{self.sequence}\0{self.time}")


def fits(name: str, value: str) -> bool:
    """Whether a header would arrive as it is, and not be taken for an order to the server."""
    return bool(_HEADER_NAME.fullmatch(name)) and not _UNFIT_IN_VALUE.search(value)


async def send(topic: str, batch: list[Outgoing], connection: Connection) -> None:
    """Return once JetStream has confirmed each message."""
    client, replies = connection.client, asyncio.Queue[Msg]()
    inbox = await client.subscribe(client.new_inbox(), cb=replies.put)
    for each in batch:
        await client.publish(topic, each.payload, inbox.subject, each.headers)
    unconfirmed, problem = len(batch), None
    while unconfirmed and not problem:
        reply = await replies.get()
        unconfirmed -= reply.data.startswith(b'{"stream"')  # A plain subscriber may reply too.
        if reply.data.startswith(b'{"error"'):
            problem = msgspec.json.decode(reply.data)["error"].get("description")
        elif reply.headers and reply.headers.get("Status") == "503":
            problem = "its stream has been deleted, or has no leader"
    await inbox.unsubscribe()
    if problem:
        connection.sizes.pop(topic, None)
        raise BrokerError(problem)


class Puller(LinkedSubscription[Connection]):
    """Makes its own pull requests, since the client's `fetch` has no limit on bytes."""

    @abstractmethod
    def _receive(self, message: Message) -> None:
        """Add the message to the buffer, if it is needed."""

    async def _pull(self, connection: Connection, consumer: str, count: int) -> None:
        """Receive up to `count` messages. `consumer` is `stream.name`."""

        async def take(delivery: Msg) -> None:
            nonlocal count
            if delivery.reply:
                self._receive(_decode(delivery))
            count = count - 1 if delivery.reply else 0  # Otherwise it says that the pull is over.
            self._changed.notify()

        client, seconds = connection.client, min(self.lease.seconds / 3, 5.0)
        size = max(_PULL_BYTES, 2 * client.max_payload)
        request = {"batch": count, "max_bytes": size, "expires": int(seconds * SECOND)}
        inbox: Any = await client.subscribe(client.new_inbox(), cb=take)  # `drain` has no types.
        if not self._has_ended:
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{consumer}"
            await client.publish(subject, msgspec.json.encode(request), inbox.subject)
        with anyio.move_on_after(seconds * 1.5):  # The server does not always end a pull.
            await self._changed.until(lambda: not count or self._has_ended)
        await (inbox.drain() if count else inbox.unsubscribe())

    async def _stop_pulling(self) -> None:
        """Take what is on its way: a message that is sent as the inbox closes waits out a lease."""
        if self._filling:
            await asyncio.wait([self._filling], timeout=0.05)
            self.end()
            await asyncio.wait([self._filling])


def _decode(delivery: Msg) -> Message:
    tokens = delivery.reply.split(".")
    first = 4 if len(tokens) == 9 else 6  # The longer form also names a domain and an account.
    receipt = Receipt(delivery.reply, *map(int, tokens[first : first + 4]))
    message = decode(delivery.data, delivery.headers or {}, receipt, receipt.uuid)
    message.published_at, message.deliveries = receipt.time / SECOND, receipt.count
    return message
