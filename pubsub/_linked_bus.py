"""Publishing and closing, for a backend whose connections are `Link`s."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import ClassVar, Generic, Self, TypeVar

from headrace import BrokerError, Message, PublishError, Subscription
from headrace.backend import Merger, check_outgoing, in_chunks
from headrace.lowlevel import check_duration
from headrace.pubsub._connections import PerLoop
from headrace.pubsub._headers import Outgoing, encode
from headrace.pubsub._link import Connection, Link
from headrace.pubsub._linked_subscription import LinkedSubscription

C = TypeVar("C", bound=Connection)
T = TypeVar("T")

_BATCH_MESSAGES, _BATCH_BYTES = 500, 4 * 1024 * 1024


class LinkedBus(ABC, Generic[C]):
    """Has a connection for each event loop, on which concurrent publishes share batches."""

    merges_publishes = True
    _broker: ClassVar[str]
    _max_headers: ClassVar[int]

    def __init__(
        self, address: str, connection: Callable[[], C], timeout: float | timedelta
    ) -> None:
        self.server_address = address
        server, timeout = f"{self._broker} at {address}", check_duration("timeout", timeout)
        self._new_link: Callable[[], Link[C]] = partial(Link, server, connection, timeout)
        self._links: PerLoop[Link[C]] = PerLoop(type(self).__name__, self._new_link, Link.aclose)
        self._merger = Merger(self._send_chunks, lambda chunk: sum(map(_share, chunk)))
        self._subscriptions: set[LinkedSubscription[C]] = set()

    async def publish(self, topic: str, *messages: Message) -> None:
        """Return once the broker has confirmed the messages. It makes the topic if need be."""
        self.check_topic_name(topic)
        check_outgoing(messages)
        self._links.get()  # It refuses any event loop but asyncio's.
        encoded, confirmed = [encode(message, self._fits) for message in messages], 0
        try:
            _check_sizes(messages, encoded, await self._max_size(topic), self._max_headers)
            for chunk in in_chunks(encoded, _share):
                await self._merger.call(topic, chunk)
                confirmed += len(chunk)
        except BrokerError as error:
            reason, unsent = f"cannot publish to {topic!r}: {error}", messages[confirmed:]
            raise PublishError(reason, unsent=unsent, permanent=error.permanent) from None

    async def check_connection(self) -> None:
        """Raise `BrokerError` if the broker is out of reach or refuses the login."""
        await self._run(lambda connection: connection.ping())

    async def aclose(self) -> None:
        """Finish the publishes under way, end every fetch, and disconnect."""
        for subscription in list(self._subscriptions):
            subscription.end()
        try:
            await self._merger.wait_idle()
        finally:
            await self._links.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.server_address}>"

    @abstractmethod
    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` if the broker cannot have such a topic."""

    @staticmethod
    @abstractmethod
    def _fits(name: str, value: str) -> bool:
        """Whether the broker would pass this header on untouched."""

    @abstractmethod
    async def _max_size(self, topic: str) -> int:
        """The most bytes that a message may have, with its headers."""

    @abstractmethod
    async def _send(self, topic: str, batch: list[Outgoing], connection: C) -> None:
        """Return once the broker has confirmed them all."""

    async def _run(self, step: Callable[[C], Awaitable[T]]) -> T:
        return await self._links.get().run(step)

    @asynccontextmanager
    async def _subscribed(
        self, make: Callable[[Link[C]], LinkedSubscription[C]]
    ) -> AsyncIterator[Subscription]:
        async with make(self._links.get()).opened() as subscription:
            self._subscriptions.add(subscription)
            try:
                yield subscription
            finally:
                self._subscriptions.remove(subscription)

    async def _send_chunks(self, topic: str, chunks: list[list[Outgoing]]) -> list[None]:
        await self._run(partial(self._send, topic, [each for chunk in chunks for each in chunk]))
        return [None] * len(chunks)


def _share(message: Outgoing) -> float:
    return max(1 / _BATCH_MESSAGES, message.size / _BATCH_BYTES)


def _check_sizes(
    messages: Sequence[Message], encoded: Sequence[Outgoing], max_size: int, max_headers: int
) -> None:
    """Refuse them all if one is too large, since a broker would close the connection over it."""
    for message, each in zip(messages, encoded, strict=True):
        if each.size > max_size:
            problem = f"is {each.size:,} bytes, and the limit is {max_size:,}"
        elif each.headers_size > max_headers:
            problem = f"has {each.headers_size:,} bytes of metadata; the limit is {max_headers:,}"
        else:
            continue
        raise BrokerError(f"message {message.uuid!r} {problem}", permanent=True)
