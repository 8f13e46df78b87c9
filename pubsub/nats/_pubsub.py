"""The NATS backend's public face."""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from datetime import datetime, timedelta
from functools import partial
from ssl import SSLContext
from typing import Any

import anyio

from headrace import Message, Subscription
from headrace.backend import Backlog, SeekResult, Start, check_subscription
from headrace.lowlevel import check_count, check_duration
from headrace.pubsub._addresses import parse_url
from headrace.pubsub._linked_bus import LinkedBus
from headrace.pubsub._poison import spare_poison
from headrace.pubsub._seeking import epoch_of, has_members, period_of, target_of
from headrace.pubsub.nats import _wire
from headrace.pubsub.nats._connection import SECOND, Connection, name_for, nanoseconds_of
from headrace.pubsub.nats._group import Group
from headrace.pubsub.nats._member import Member
from headrace.pubsub.nats._reader import Reader

_PAGE = 1000
_PATIENCE = 1.0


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
    _fits = staticmethod(_wire.fits)
    _send = staticmethod(_wire.send)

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
        return self._subscribed(partial(Member, Group(topic, group), self.lease, start == "latest"))

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later."""
        self.check_topic_name(topic)
        return self._subscribed(partial(Reader, topic, epoch_of("since", since), True))

    async def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""
        begin, end = period_of(since, until)
        if (stream := await self._find_stream(topic)) is None:
            return
        end = min(end * SECOND, nanoseconds_of(stream["state"]["last_ts"]) + 1)
        async with self._reader(topic, begin) as reader:
            with suppress(anyio.EndOfStream):
                while batch := [m for m in await reader.fetch(_PAGE) if m.receipt.time < end]:
                    yield batch

    def position_of(self, message: Message) -> str:
        """The message's sequence number in its stream."""
        return str(message.receipt.sequence)

    async def seek(
        self, topic: str, group: str, to: Start | datetime, *, dry_run: bool = False
    ) -> SeekResult:
        """Move a group that has no live members, making it if need be. A dry run only counts."""
        moved, since = Group(topic, group), target_of(to)
        if (is_live := await self._run(moved.has_members)) and not dry_run:
            raise has_members(group, 1)
        if dry_run and not await self._find_stream(topic):
            return SeekResult(0, 0)
        async with self._reader(topic, since) as target, self._reader(topic, 0) as earliest:
            found = await self._run(moved.find)
        # All that lies after the target will be delivered. The group has some of that left to do.
        left = found["num_pending"] + found["num_ack_pending"] if found else earliest.count
        left_after = min(left, target.count)
        if found and _floor(found) + 1 < target.first <= found["delivered"]["stream_seq"]:
            pending = [] if is_live else await self._pending(moved, found)
            left_after = found["num_pending"] + sum(each >= target.first for each in pending)
        if not dry_run:
            await self._run(moved.delete)
            await self._run(partial(moved.make, lease=self.lease, first=target.first))
        return SeekResult(target.count - left_after, left - left_after)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group."""
        if (found := await self._run(Group(topic, group).find)) is None:
            return None
        waiting, pending = found["num_pending"], found["num_ack_pending"]
        oldest = found["stream_name"], _floor(found) + 1
        at = await self._run(lambda on: on.time_at(*oldest)) if waiting or pending else None
        return Backlog(waiting, pending, max(time.time() - at / SECOND, 0.0) if at else None)

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group and its place. A member that is running makes it again."""
        await self._run(Group(topic, group).delete)

    async def topics(self) -> dict[str, list[str]]:
        """Every subject that a stream or a group names without a wildcard, with its groups."""
        found: dict[str, list[str]] = {}
        for stream in await self._run(lambda on: on.listed("STREAM.LIST", "streams")):
            found |= {subject: [] for subject in stream["config"].get("subjects", ())}
            for each in await self._run(partial(Connection.groups_of, stream=stream)):
                if subject := (config := each["config"]).get("filter_subject"):
                    found.setdefault(subject, []).append(config.get("description", each["name"]))
        return {name: sorted(found[name]) for name in sorted(found) if not {"*", ">"} & set(name)}

    async def written(self, topic: str) -> int:
        """How many messages the topic's stream has ever been given."""
        return int(stream["state"]["last_seq"]) if (stream := await self._find_stream(topic)) else 0

    async def trim(self, topic: str, older_than: float | timedelta) -> None:
        """Drop the messages that are older than so many seconds, unless a group needs them."""

        async def purge(connection: Connection) -> None:
            groups = await connection.groups_of(stream := await connection.stream(topic))
            # JetStream takes a purge up to 1 for a purge of everything.
            if (first := min([kept.first, *(_floor(each) + 1 for each in groups)])) > 1:
                request = f"STREAM.PURGE.{stream['config']['name']}"
                await connection.call(request, filter=topic, seq=first)

        self.check_topic_name(topic)
        cutoff = time.time() - check_duration("older_than", older_than, allow_zero=True)
        # A float cannot hold a time exactly, and the message at that very time must stay.
        async with self._reader(topic, await spare_poison(self, topic, cutoff) - 1e-6) as kept:
            await self._run(purge)

    def check_topic_name(self, topic: str) -> None:
        """Raise `ArgumentError` if the name is not one subject."""
        name_for("topic", topic)

    async def _max_size(self, topic: str) -> int:
        current = self._links.get().current
        known = current and current.sizes.get(topic)
        return known or await self._run(lambda connection: connection.max_size(topic))

    async def _find_stream(self, topic: str) -> Any:
        self.check_topic_name(topic)
        return await self._run(lambda connection: connection.find_stream(topic))

    def _reader(self, topic: str, since: float) -> AbstractAsyncContextManager[Reader]:
        return Reader(topic, since, False, self._links.get()).opened()

    async def _pending(self, group: Group, found: Any) -> list[int]:
        """JetStream does not list the messages that were handed back, so fetch and return them."""
        fetched: list[Message] = []
        lease = found["config"]["ack_wait"] / SECOND
        async with Member(group, lease, False, self._links.get()).opened() as member:
            with anyio.move_on_after(_PATIENCE):
                while missing := found["num_ack_pending"] - len(fetched):
                    fetched += await member.fetch(missing)
        return [m.receipt.sequence for m in fetched if m.receipt.count > 1]


def _floor(consumer: Any) -> int:
    """The sequence number up to which the consumer needs nothing."""
    if not consumer["num_ack_pending"]:
        return int(consumer["delivered"]["stream_seq"])
    first = consumer["config"].get("opt_start_seq", 1)
    return int(max(consumer["ack_floor"]["stream_seq"], first - 1))
