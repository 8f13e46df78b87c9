"""A connection to RabbitMQ, and its channels.

aio-pika connects. Messages use the channels underneath it, without a wrapper around each.
"""

from collections.abc import Awaitable, Callable
from ssl import SSLContext
from typing import TypeVar, cast

import aio_pika
from aiormq import Channel
from aiormq.exceptions import AMQPChannelError, ChannelNotFoundEntity, ChannelPreconditionFailed

from headrace import BrokerError
from headrace.lowlevel import describe

T = TypeVar("T")


class Connection:
    """Lends channels, since RabbitMQ closes one for each request that it refuses.

    Attributes:
        exchanges: Those that are known to exist.
        routed: The topics whose last publish reached a queue.
    """

    def __init__(self, url: str, heartbeat: int, ssl_context: SSLContext | None) -> None:
        self.exchanges: set[str] = set()
        self.routed: set[str] = set()
        self._url = aio_pika.connection.make_url(url, heartbeat=heartbeat)
        self._ssl_context = ssl_context
        self._idle: list[Channel] = []
        self._wrappers: list[aio_pika.abc.AbstractChannel] = []  # Each closes when it is collected.

    async def open(self, on_lost: Callable[[str], None]) -> None:
        """Connect and log in."""
        self._client = aio_pika.Connection(self._url, ssl_context=self._ssl_context)
        self._client.close_callbacks.add(lambda _, error: on_lost(why_lost(error)))
        await self._client.connect()

    async def aclose(self) -> None:
        """Disconnect. RabbitMQ puts all that is unacked back, in order."""
        await self._client.close()

    async def new_channel(self) -> Channel:
        """A channel for the caller to keep, on which publishes are confirmed."""
        wrapper = await self._client.channel(on_return_raises=True)
        self._wrappers = [wrapper, *(each for each in self._wrappers if not each.is_closed)]
        return cast(Channel, await wrapper.get_underlay_channel())

    async def do(self, request: Callable[[Channel], Awaitable[T]]) -> T:
        """The reply. A refusal raises `BrokerError`, and spares the connection."""
        channel = self._idle.pop() if self._idle else await self.new_channel()
        try:
            reply = await request(channel)
        except AMQPChannelError as error:
            raise BrokerError(f"RabbitMQ refused: {describe(error)}") from error
        self._idle.append(channel)
        return reply

    async def ask(self, request: Callable[[Channel], Awaitable[T]]) -> T | None:
        """As `do`, but None if the request's subject is missing or has other settings."""
        try:
            return await self.do(request)
        except BrokerError as error:
            if isinstance(error.__cause__, ChannelNotFoundEntity | ChannelPreconditionFailed):
                return None
            raise

    async def ping(self) -> None:
        """Make a round trip."""
        await self.ask(lambda channel: channel.basic_qos(prefetch_count=1))


def why_lost(error: BaseException | None) -> str:
    """Why a connection or a channel has closed, for an error's text."""
    return describe(error) if isinstance(error, Exception) else "the connection was lost"
