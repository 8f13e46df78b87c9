"""The NATS backend's public face."""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from functools import partial
from ssl import SSLContext
from typing import Any

from headrace import Message, Subscription
from headrace.backend import Backlog, SeekResult, Start, check_subscription
from headrace.lowlevel import check_count, check_duration
from headrace.pubsub._addresses import parse_url
from headrace.pubsub._headers import Outgoing
from headrace.pubsub._linked_bus import LinkedBus
from headrace.pubsub._poison import spare_poison
from headrace.pubsub._seeking import epoch_of, period_of, target_of
from headrace.pubsub.nats import _inventory
from headrace.pubsub.nats._connection import Connection, name_for
from headrace.pubsub.nats._group import Group
from headrace.pubsub.nats._member import Member
from headrace.pubsub.nats._pulls import fits
from headrace.pubsub.nats._reader import Reader


class NatsPubSub(LinkedBus[Connection]):
    """A topic is a subject in a stream, and a group is a durable consumer. Needs NATS 2.9 or later.

    Args:
        url: `nats://[user:password@ or token@]host[,host]`. Its query may give `tls=true`,
            `cafile`, `certfile`, `keyfile`, and the path of a `credentials` file.
        lease: Seconds after which a silent member's messages pass to another. A live one renews
            its lease, however long its calls take.
        timeout: Seconds to wait for a connection or a reply.
        replicas: How many servers of a cluster store each stream that this makes.
        ssl_context: For TLS, in place of the files in the query.
    """

    _broker = "NATS"
    _max_headers = 65_000
    _fits = staticmethod(fits)

    def __init__(
        self,
        url: str,
        *,
        lease: float | timedelta = 30.0,
        timeout: float | timedelta = 10.0,
        replicas: int = 1,
        ssl_context: SSLContext | None = None,
    ) -> None:
        parts = parse_url(url, {"nats": 4222}, "tls", "credentials")
        settings: dict[str, Any] = {"servers": [f"nats://{host}" for host in parts.hosts]}
        settings["user_credentials"] = parts.query.pop("credentials", None)
        if parts.query.pop("tls", "false") != "false" or parts.query or ssl_context:
            settings["tls"] = ssl_context or parts.ssl_context()
        settings |= {"user" if parts.password else "token": parts.user, "password": parts.password}
        self.lease = check_duration("lease", lease)
        connection = partial(Connection, settings, check_count("replicas", replicas))
        super().__init__(parts.hosts[0], connection, timeout)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a group, making it and the stream if need be; with None, read privately."""
        check_subscription(topic, group, start)
        self.check_topic_name(topic)
        if group is None:
            return self._subscribed(partial(Reader, topic, target_of(start or "latest"), True))
        member = partial(Member, Group(topic, group), self.lease, start == "latest")
        return self._subscribed(lambda link: member(link).opened())

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later."""
        self.check_topic_name(topic)
        return self._subscribed(partial(Reader, topic, epoch_of("since", since), True))

    def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""
        self.check_topic_name(topic)
        return _inventory.history(self._links.get, topic, *period_of(since, until))

    def position_of(self, message: Message) -> str:
        """The message's sequence number in its stream."""
        return str(message.receipt.sequence)

    async def seek(
        self, topic: str, group: str, to: Start | datetime, *, dry_run: bool = False
    ) -> SeekResult:
        """Move a group that has no live members, making it if need be. A dry run only counts."""
        moved = Group(topic, group)
        return await _inventory.seek(self._links.get(), moved, target_of(to), self.lease, dry_run)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group."""
        return await self._run(partial(_inventory.backlog, Group(topic, group)))

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group and its place. A member that is running makes it again."""
        await self._run(Group(topic, group).delete)

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups."""
        return await self._run(_inventory.topics)

    async def written(self, topic: str) -> int:
        """How many messages the topic's stream has ever been given."""
        self.check_topic_name(topic)
        stream = await self._run(lambda connection: connection.find_stream(topic))
        return int(stream["state"]["last_seq"]) if stream else 0

    async def trim(self, topic: str, older_than: float | timedelta) -> None:
        """Drop the messages that are older than so many seconds, unless a group needs them."""
        self.check_topic_name(topic)
        cutoff = time.time() - check_duration("older_than", older_than, allow_zero=True)
        await _inventory.trim(self._links.get(), topic, await spare_poison(self, topic, cutoff))

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` if the name is not one subject."""
        name_for("topic", topic)

    async def _max_size(self, topic: str) -> int:
        current = self._links.get().current
        known = current and current.sizes.get(topic)
        return known or await self._run(lambda connection: connection.max_size(topic))

    async def _send(self, topic: str, batch: list[Outgoing], connection: Connection) -> None:
        await connection.send(topic, batch)
