"""The RabbitMQ backend's public face."""

import math
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial
from ssl import SSLContext

from headrace import ArgumentError, Subscription
from headrace.backend import Backlog, Start, check_subscription
from headrace.lowlevel import check_count, check_duration, check_name
from headrace.pubsub._addresses import parse_url
from headrace.pubsub._headers import Outgoing
from headrace.pubsub._linked_bus import LinkedBus
from headrace.pubsub.amqp import _wire
from headrace.pubsub.amqp._connection import Connection
from headrace.pubsub.amqp._member import Member
from headrace.pubsub.amqp._queues import Queues, exchange_of


class AmqpPubSub(LinkedBus[Connection]):
    """A topic is a fanout exchange, and a group is a quorum queue. Needs RabbitMQ 4 or later.

    Args:
        url: `amqp://user:password@host/vhost`, or `amqps://` for TLS. Its query may give
            `cafile`, `certfile` and `keyfile`.
        lease: Seconds of silence after which a member's messages may pass to another. A live one
            keeps them, however long its calls take.
        timeout: Seconds to wait for a connection or a reply.
        max_size: The most bytes that a published message may have, as the server is set up.
        ssl_context: For `amqps://`, in place of the files in the query.
    """

    _broker = "RabbitMQ"
    _max_headers = _wire.MAX_HEADERS
    _fits = staticmethod(_wire.fits)

    def __init__(
        self,
        url: str,
        *,
        lease: float | timedelta = 30.0,
        timeout: float | timedelta = 10.0,
        max_size: int = 16 * 1024 * 1024,
        ssl_context: SSLContext | None = None,
    ) -> None:
        parts = parse_url(url, {"amqp": 5672, "amqps": 5671}, "auth", "name")
        if len(parts.hosts) > 1:
            raise ArgumentError("an AMQP URL takes one host: for a cluster, give its load balancer")
        if url.startswith("amqps:"):
            ssl_context = ssl_context or parts.ssl_context()
        elif ssl_context or parts.query.keys() - {"auth", "name"}:
            raise ArgumentError("certificates need a URL that begins with amqps://")
        self.lease = check_duration("lease", lease)
        self._size_limit = check_count("max_size", max_size)
        # RabbitMQ closes a connection after two to three heartbeat periods of silence.
        connection = partial(Connection, url, math.ceil(self.lease / 2), ssl_context)
        super().__init__(parts.hosts[0], connection, timeout)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a group, making its queue if need be; with None, read privately from now on."""
        check_subscription(topic, group, start)
        if group is None and start == "earliest":
            raise ArgumentError(
                "RabbitMQ keeps no history, so a private reader cannot have start='earliest': "
                "read with a group, or from now on"
            )
        member = partial(Member, Queues(topic, group), self.lease, start != "latest")
        return self._subscribed(lambda _: member(self._new_link()))

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog. AMQP tells neither ages nor what other processes hold."""
        queues = Queues(topic, check_name("group", group))
        if (waiting := await self._run(queues.waiting)) is None:
            return None
        members = [each for each in list(self._subscriptions) if isinstance(each, Member)]
        held = sum(len(each.lease.held) for each in members if each.queues.own == queues.own)
        return Backlog(waiting, held, None)

    async def delete_group(self, topic: str, group: str) -> None:
        """Delete a group's queue and messages. A member that is running makes it again."""
        await self._run(Queues(topic, check_name("group", group)).delete)

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` if the name is too long for an exchange."""
        exchange_of(topic)

    async def check_topic(self, topic: str) -> None:
        """Make the topic, and keep all its messages until it has a group."""
        await self._run(Queues(topic, None).keep_everything)

    async def _max_size(self, topic: str) -> int:
        return self._size_limit

    async def _send(self, topic: str, batch: list[Outgoing], connection: Connection) -> None:
        await _wire.send(exchange_of(topic), batch, connection)
