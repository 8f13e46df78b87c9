"""The Redis backend's public face."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from typing import Any, Self

from headrace import Message, Subscription
from headrace.backend import (
    Backlog,
    Change,
    Records,
    Reservation,
    SeekResult,
    Start,
    StuckKey,
    Verdict,
    check_outgoing,
    check_subscription,
    encode_text,
)
from headrace.lowlevel import Log, check_count, check_duration, check_name
from headrace.pubsub._delays import check_cancel
from headrace.pubsub._seeking import check_key, epoch_of, period_of, target_of
from headrace.pubsub.redis import _inventory, _seeking, _stuck, _wire
from headrace.pubsub.redis._group import Group
from headrace.pubsub.redis._member import GroupMember
from headrace.pubsub.redis._names import delay_keys
from headrace.pubsub.redis._readers import PrivateReader
from headrace.pubsub.redis._retention import Retention
from headrace.pubsub.redis._scripts import lua
from headrace.pubsub.redis._server import Server
from headrace.pubsub.redis._settings import Client
from headrace.pubsub.redis._store import RedisStore
from headrace.pubsub.redis._writer import Writer


class RedisPubSub:
    """A topic is a stream, and a group is a consumer group. Needs Redis 7 or later, or Valkey.

    Redis limits a read by entries, not bytes. So a fetch asks for about 8 MiB, judged by recent
    entries, in pages of 32. If it passes 16 MiB, it returns the unread pages to the group. No
    command has more than 3,999 arguments, the limit of ElastiCache Serverless.

    It hears of a Sentinel failover late if the client does not list the leading Sentinel, or the
    process is frozen or only just connecting. It never hears if no Sentinel is reachable or allows
    `SUBSCRIBE`.

    Args:
        url_or_client: A `redis://`, `rediss://` or `unix://` URL, of a single Redis or of any node
            of a cluster; or a client from `redis.asyncio`, Sentinel's and Cluster's included. Only
            a client's settings are used, so it stays yours to close.
        lease: Seconds after which a silent consumer's messages pass to another. A live one renews
            its lease, however long its calls take.
        retention: Trim entries older than this many seconds, unless a group still needs them or
            they are unresolved poison entries. None keeps everything.
        timeout: Seconds to wait for a connection or a reply.
        max_size: The most bytes that a published message may have.
    """

    merges_publishes = True

    def __init__(
        self,
        url_or_client: str | Client,
        *,
        lease: float | timedelta = 30.0,
        retention: float | timedelta | None = None,
        timeout: float | timedelta = 5.0,
        max_size: int = 16 * 1024 * 1024,
    ) -> None:
        self.lease = check_duration("lease", lease)
        if retention is not None:
            retention = check_duration("retention", retention)
        self._server = Server(url_or_client, check_duration("timeout", timeout))
        self.server_address = self._server.address.partition(",")[0]
        self._retention = Retention(self, self._server, retention)
        self._writer = Writer(self._server, check_count("max_size", max_size))
        self._store = RedisStore(self._server, self._writer)

    async def publish(self, topic: str, *messages: Message) -> None:
        """Append the messages to the stream. Concurrent calls share round trips."""
        check_name("topic", topic)
        any_delayed = check_outgoing(messages, can_delay=True)
        self._server.topologies.get()  # It refuses any event loop but asyncio's.
        await self._writer.publish(topic, messages, any_delayed)
        await self._retention.apply(topic)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a consumer group, making it and the stream if need be; with None, read privately."""
        check_subscription(topic, group, start)
        if group is None:
            return self._read_privately(topic, b"0-0" if start == "earliest" else b"+")
        shared, log = self._group(topic, group), Log(topic=topic, group=group)
        return GroupMember(shared, self._retention, self._writer, log).opened(start)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if there is no such group.

        After an `XDEL`, or for a group that started mid-stream, a figure above 10,000 may be too
        high.
        """
        check_subscription(topic, check_name("group", group), None)
        if not (reply := await self._server.run(lua("backlog"), [topic], group)):
            return None
        unread, pending, set_aside, oldest, now = reply
        age = max(now / 1000 - _wire.time_of(oldest), 0.0) if oldest else None
        return Backlog(unread + set_aside, pending - set_aside, age, set_aside)

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget a group and its pending entries. A member that is running makes it again."""
        state = self._group(topic, group).state
        if await self._server.call("EXISTS", topic, at=topic):
            await self._server.call("XGROUP", "DESTROY", topic, group, at=topic)
        await self._server.call("UNLINK", *state.values(), at=topic)

    async def cancel_delayed(
        self, topic: str, uuid: str | None = None, *, timer: str | None = None
    ) -> bool:
        """Drop a message that is still delayed. True means that it will never be delivered."""
        keys = delay_keys(check_name("topic", topic))
        check_cancel(uuid, timer)
        names = encode_text(uuid or ""), encode_text(timer or "")
        return bool(await self._server.run(lua("cancel_delayed"), keys, *names))

    async def count_delayed(self, topic: str) -> int:
        """How many messages have yet to join the topic."""
        due = delay_keys(check_name("topic", topic))[1]
        return int(await self._server.call("ZCARD", due, at=topic))

    async def list_delayed(
        self, topic: str, *, after: str | None = None, limit: int = 100
    ) -> list[Message]:
        """A page of the delayed messages, soonest first. `after` is the last one's `receipt`."""
        check_name("topic", topic)
        return await _inventory.list_delayed(self._server, topic, after, limit)

    async def read_records(
        self, space: str, keys: Sequence[str] | None = None, *, prefix: str = ""
    ) -> Records:
        """The records with these keys, or without `keys`, all whose keys begin with `prefix`."""
        return await self._store.read(space, keys, prefix)

    async def write_records(self, space: str, change: Change) -> bool:
        """Make the change, or return False if a record is not as it expects."""
        return await self._store.write(space, change)

    async def reserve(self, space: str, reservation: Reservation) -> Verdict:
        """Take from rate limits' records, or say how long to wait."""
        return await self._store.reserve(space, reservation)

    async def groups(self, topic: str) -> list[str]:
        """The topic's groups, in order of name."""
        return (await _inventory.describe(self._server, check_name("topic", topic)))[2]

    async def copy_group(self, topic: str, source: str, new: str) -> None:
        """Unless the group `new` exists, make it with all that `source` has yet to ack."""
        check_subscription(topic, check_name("new", new), None)
        await self._server.run(lua("copy_group"), [topic], check_name("source", source), new)

    async def trim(self, topic: str, older_than: float | timedelta) -> None:
        """Drop the entries that are older than so many seconds, as `retention` does."""
        age = check_duration("older_than", older_than, allow_zero=True)
        while not await self._retention.trim_some(check_name("topic", topic), age):
            pass

    async def check_connection(self) -> None:
        """Raise `BrokerError` if Redis is out of reach or refuses the login."""
        await self._server.call("PING", at="")

    async def run_script(self, script: str, keys: Sequence[str], *args: bytes | str | int) -> Any:
        """Run Lua where the first of `keys` is, for code that keeps state beside the streams.

        It is sent at most once, and strings come back as bytes. Raises `BrokerError`.
        """
        return await self._server.run(script, keys, *args)

    async def aclose(self) -> None:
        """Finish the publishes under way, and drop every connection."""
        try:
            await self._writer.wait_idle()
        finally:
            await self._server.aclose()

    async def topics(self) -> dict[str, list[str]]:
        """Every topic, with its groups."""
        return await _inventory.all_groups(self._server)

    def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""
        period = period_of(since, until)
        return _inventory.history(self._server, check_name("topic", topic), *period)

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later."""
        after = _wire.last_id_before(epoch_of("since", since))
        return self._read_privately(check_name("topic", topic), after)

    async def seek(
        self, topic: str, group: str, to: Start | datetime, *, dry_run: bool = False
    ) -> SeekResult:
        """Move a group that has no live members, making it if need be. A dry run only counts."""
        shared = self._group(topic, group)
        return await _seeking.seek(shared, target_of(to), dry_run=dry_run)

    async def stuck(
        self, topic: str, group: str, *, key: str | None = None, limit: int = 100
    ) -> list[StuckKey]:
        """The group's messages that were handed back to wait, oldest first; or that of `key`."""
        shared = self._group(topic, group)
        return await _stuck.stuck(shared, check_key(key), check_count("limit", limit))

    async def retry_now(self, topic: str, group: str, position: str) -> bool:
        """Make a message that `stuck` lists due now. Returns False if it is not stuck."""
        return await _stuck.retry_now(self._group(topic, group), check_name("position", position))

    def position_of(self, message: Message) -> str:
        """The id of the message's entry."""
        return bytes(message.receipt).decode()

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""
        return (await _inventory.describe(self._server, check_name("topic", topic)))[1]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<RedisPubSub {self._server.address}>"

    def _read_privately(
        self, topic: str, after: bytes
    ) -> AbstractAsyncContextManager[Subscription]:
        return PrivateReader(self._server, topic, self._retention, Log(topic=topic)).opened(after)

    def _group(self, topic: str, group: str) -> Group:
        check_subscription(topic, check_name("group", group), None)
        return Group(self._server, topic, group, self.lease)
