"""Pulling messages from a consumer, and reading them as Go's watermill-nats writes them."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

import anyio
import msgspec
from nats.aio.msg import Msg

from headrace import Message
from headrace.backend import derived_uuid
from headrace.lowlevel import Notifier
from headrace.pubsub._headers import decode
from headrace.pubsub._link import Link
from headrace.pubsub.nats._connection import SECOND, Connection

T = TypeVar("T")

_PULL_BYTES = 4 * 1024 * 1024
_POLL = 0.25
_HEADER_NAME = re.compile(r"(?!(?i:nats-))[!#$%&'*+.^`|~\w-]+", re.ASCII)
_UNFIT_IN_VALUE = re.compile("[\r\n\ud800-\udfff]|^\\s|\\s$")


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """A delivery.

    Attributes:
        subject: Where to ack it.
        count: How often the message has been delivered.
        sequence: The message's place in its stream.
        delivery: Counts all the consumer's deliveries, so a gap shows that one went elsewhere.
        time: When the message was stored, in epoch nanoseconds.
    """

    subject: str
    count: int
    sequence: int
    delivery: int
    time: int

    def uuid(self) -> str:
        """For a message that has none. Every group derives the same."""
        return derived_uuid(f"{self.sequence}\0{self.time}")


def fits(name: str, value: str) -> bool:
    """Whether a header would arrive as it is, and not be taken for an order to the server."""
    return bool(_HEADER_NAME.fullmatch(name)) and not _UNFIT_IN_VALUE.search(value)


class Pulls:
    """A subscription's steps and pulls, one at a time. A pull outlives a cancelled fetch."""

    def __init__(
        self, link: Link[Connection], receive: Callable[[Message], None], seconds: float
    ) -> None:
        self._link = link
        self._receive = receive
        self._seconds = seconds
        self._one_step = asyncio.Lock()
        self._changed = Notifier()
        self._inboxes: dict[Connection, Any] = {}  # at most one
        self._owed, self._due = 0, 0.0
        self._has_ended = self._has_failed = False

    @property
    def is_open(self) -> bool:
        """Whether more messages may come. The server does not always say that none will."""
        return self._owed > 0 and monotonic() < self._due

    async def step(self, step: Callable[[Connection], Awaitable[T]]) -> T:
        """Run a step, after the subscription's earlier ones."""

        async def alone(connection: Connection) -> T:
            async with self._one_step:
                return await step(connection)

        return await self._link.run(alone)

    async def until(
        self, is_ready: Callable[[], object], pull: Callable[[Connection], Awaitable[object]]
    ) -> bool:
        """Keep a pull open until `is_ready()`. Returns False early, at the end of an outage.

        The step `pull` calls `ask` if it can. If it returns True, it is repeated after a pause.
        """
        while not self._has_ended:
            if is_ready():
                return True
            if self.is_open:
                with anyio.move_on_after(self._due - monotonic()):
                    await self._changed.until(lambda: is_ready() or not self.is_open)
                continue
            had_failed, self._has_failed = self._has_failed, False
            try:
                must_wait = await self.step(pull)
            except Exception:
                self._has_failed = True
                raise
            if had_failed:
                return False
            await anyio.sleep(_POLL if must_wait else 0)
        raise anyio.EndOfStream

    async def ask(self, connection: Connection, consumer: str, count: int) -> None:
        """Open a pull for up to `count` messages. `consumer` is `stream.name`."""
        client = connection.client
        if connection not in self._inboxes:
            self._inboxes = {connection: await client.subscribe(client.new_inbox(), cb=self._take)}
            self._link.on_drop.add(self.forget)
        size = max(_PULL_BYTES, 2 * client.max_payload)
        request = {"batch": count, "max_bytes": size, "expires": int(self._seconds * SECOND)}
        self._owed, self._due = count, monotonic() + self._seconds * 1.5
        inbox, body = self._inboxes[connection].subject, msgspec.json.encode(request)
        await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{consumer}", body, inbox)

    def forget(self, _reason: str = "") -> None:
        """Expect nothing more of the open pull."""
        self._owed = 0
        self._changed.notify()
        if self._link.current not in self._inboxes:
            self._link.on_drop.discard(self.forget)

    def end(self) -> None:
        """Have `until` raise `EndOfStream`. It may be called from any thread."""
        self._has_ended, self._due = True, 0.0
        self._changed.notify()

    async def aclose(self, connection: Connection) -> None:
        """Take what is on its way, and then no more."""
        if connection in self._inboxes:
            with anyio.move_on_after(0.05):  # One sent as the inbox closes waits out its lease.
                await self._changed.until(lambda: not self.is_open)
            await self._inboxes.pop(connection).drain()
            self.forget()

    async def _take(self, delivery: Msg) -> None:
        if not delivery.reply:  # The server's word that the pull is over.
            self.forget()
            return
        self._owed -= 1
        tokens = delivery.reply.split(".")
        first = 4 if len(tokens) == 9 else 6  # The longer form also names a domain and an account.
        receipt = Receipt(delivery.reply, *map(int, tokens[first : first + 4]))
        message = decode(delivery.data, delivery.headers or {}, receipt, receipt.uuid)
        message.published_at, message.deliveries = receipt.time / SECOND, receipt.count
        self._receive(message)
        self._changed.notify()
