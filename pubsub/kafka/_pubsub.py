"""The Kafka backend's public face."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from headrace import ArgumentError, BrokerError, Message, PublishError, Subscription
from headrace.backend import (
    Backlog,
    SeekResult,
    Start,
    StuckKey,
    check_outgoing,
    check_subscription,
)
from headrace.lowlevel import Log, check_count, check_duration, check_name
from headrace.pubsub._connections import PerLoop
from headrace.pubsub._poison import POISONED
from headrace.pubsub._seeking import check_key, epoch_of, period_of, target_of
from headrace.pubsub.kafka import _inventory, _stuck
from headrace.pubsub.kafka._client import Client
from headrace.pubsub.kafka._member import Member
from headrace.pubsub.kafka._options import (
    Options,
    check_choice,
    check_instance_id,
    check_passed_on,
    check_servers,
    check_topic,
)
from headrace.pubsub.kafka._reader import Reader
from headrace.pubsub.kafka._url import arguments_in
from headrace.pubsub.kafka._writer import KEY_HASHES, records_of

_CODECS = (None, "gzip", "snappy", "lz4", "zstd")
_BROKERS_DEFAULT = -1


class KafkaPubSub:
    """A topic is a Kafka topic, and a group is a consumer group.

    The keys of one partition run side by side, and the committed offset never passes a record
    that is unfinished.

    A subscription reads about 16 MiB ahead, keeps about 8 MiB for waiting keys, and holds one
    response of up to 8 MiB from each broker. Each subscription has a thread, and publishing has one
    more, so that deadlines hold in an outage. aiokafka's log lines there are lowered to `DEBUG`.
    While a partition has no leader, aiokafka asks for metadata without pausing, which costs CPU.
    Idle connections close after three minutes, before Azure drops them.

    `sasl_mechanism` is `PLAIN` by default, or `SCRAM-SHA-256`, `SCRAM-SHA-512`, `OAUTHBEARER` or
    `GSSAPI`.

    Args:
        bootstrap_servers: `host:port` items, in a list or joined by commas.
        session_timeout: Seconds after which a silent member's partitions pass to others. A live
            one keeps them, however long its calls take.
        rebalance_grace: Seconds that running calls get when the group rebalances: by default the
            router's `close_timeout`, and at least 10. Calls that take longer are cancelled, and
            their messages are handled again.
        timeout: Seconds to wait for a response, and for a whole `publish`.
        create_topics: Create a missing topic, rather than raise an error that names it.
        partitions: For the topics created. None is the broker's default.
        read_committed: Hide the records of open and aborted transactions.
        key_hash: "murmur2" places keys as the Java client does, "sarama" as Go's Sarama, and
            "crc32" as librdkafka.
        compression: For published batches. All four are always read.
        **connection: Options of aiokafka's consumer and producer, such as `ssl_context`, `sasl_*`
            and `group_instance_id`. A login turns on TLS, unless `security_protocol` says
            otherwise. Options that would break a promise are refused.
    """

    merges_publishes = True
    counts_pending = False  # Only a member knows what it holds.

    def __init__(
        self,
        bootstrap_servers: str | Sequence[str],
        *,
        session_timeout: float | timedelta = 30.0,
        rebalance_grace: float | timedelta | None = None,
        timeout: float | timedelta = 10.0,
        create_topics: bool = False,
        partitions: int | None = None,
        read_committed: bool = True,
        key_hash: Literal["murmur2", "sarama", "crc32"] = "murmur2",
        compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None,
        **connection: Any,
    ) -> None:
        passed = check_passed_on(connection)
        if rebalance_grace is not None:
            rebalance_grace = check_duration("rebalance_grace", rebalance_grace, allow_zero=True)
        self._options = options = Options(
            check_servers(bootstrap_servers),
            session_timeout=check_duration("session_timeout", session_timeout),
            rebalance_grace=rebalance_grace,
            timeout=check_duration("timeout", timeout),
            new_partitions=_new_partitions(create_topics, partitions),
            read_committed=check_choice("read_committed", read_committed, (True, False)),
            key_hash=check_choice("key_hash", key_hash, KEY_HASHES),
            compression=check_choice("compression", compression, _CODECS),
            batch_bytes=passed.pop("max_batch_size", None),
            instance_id=check_instance_id(passed.pop("group_instance_id", None)),
            passed=passed,
        )
        self.server_address = str(options.servers[0])
        self._clients = PerLoop("KafkaPubSub", lambda: Client(options), Client.aclose)
        self._readers: dict[Reader, tuple[str, str | None]] = {}
        self._closed = False

    async def publish(self, topic: str, *messages: Message) -> None:
        """Store the messages on all in-sync replicas. Concurrent calls share batches.

        A batch is resent until `timeout`. Kafka stores it once, unless it had no leader for half
        that time or answered with an unknown error. A publish that timed out or was cancelled may
        still be stored, but never after a later record of its partition.

        The error is permanent for a record over `max.message.bytes` or 100 MB, and for one without
        a key on a compacted topic. Recognising the latter needs the `DescribeConfigs` ACL.
        """
        check_name("topic", topic)
        check_outgoing(messages)
        self._require_open()
        try:
            check_topic(topic)
        except ArgumentError as error:  # An output's `to` may say anything; no retry can help.
            raise PublishError(str(error), unsent=messages, permanent=True) from None
        if messages:
            client = self._client()
            if POISONED in messages[0].metadata:
                client.cluster.poison_topics.add(topic)
            await client.call(client.writer.publish, topic, records_of(topic, messages))

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a consumer group; with None, read every partition privately."""
        check_subscription(check_topic(topic), group, start)
        default: Start = "latest" if group is None else "earliest"
        return self._subscription(topic, group, target_of(start or default))

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if it has no offsets on the topic.

        Only what this object's own subscriptions hold counts as pending; the rest is waiting.

        `oldest_age` costs a fetch for each partition that is behind.
        """
        check_subscription(check_topic(topic), check_name("group", group), None)
        pending = sum(
            reader.pending
            for reader, reads in list(self._readers.items())
            if isinstance(reader, Member) and reads == (topic, group)
        )
        return await _inventory.backlog(self._client(), topic, group, pending)

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget the group's place in the topic. Kafka refuses while a member is reading it."""
        check_subscription(check_topic(topic), check_name("group", group), None)
        client = self._client()
        await client.call(client.cluster.delete_group, group, topic)

    async def check_connection(self) -> None:
        """Raise `BrokerError` if Kafka is out of reach or refuses the login."""
        client = self._client()
        await client.call(client.cluster.brokers.metadata, [])

    async def check_topic(self, topic: str) -> None:
        """For a poison topic: create it if that was asked for, or else require it."""
        client = self._client()
        retention = await client.call(client.cluster.keep_forever, check_topic(topic))
        if retention not in ("", "-1"):
            Log(topic=topic).warning(
                "Kafka will delete this poison topic's entries, even unresolved ones",
                retention_ms=retention,
                hint="set the topic's retention.ms to -1",
            )

    async def aclose(self) -> None:
        """Finish the publishes under way, end every subscription, and drop every connection."""
        self._closed = True
        for reader in list(self._readers):
            reader.end()
        await self._clients.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<KafkaPubSub {','.join(map(str, self._options.servers))}>"

    async def topics(self) -> dict[str, list[str]]:
        """Each topic that is not Kafka's own, with the groups that have offsets on it."""
        client = self._client()
        return await client.call(client.cluster.groups_by_topic)

    async def history(
        self, topic: str, *, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches: from `since` on, and before `until`."""
        period = period_of(since, until)
        async with aclosing(
            _inventory.history(self._client(), check_topic(topic), *period)
        ) as batches:
            async for batch in batches:
                yield batch

    def subscribe_since(
        self, topic: str, since: datetime
    ) -> AbstractAsyncContextManager[Subscription]:
        """Read privately, from the first message of that time or later."""
        return self._subscription(check_topic(topic), None, epoch_of("since", since))

    async def seek(
        self, topic: str, group: str, to: Start | datetime, *, dry_run: bool = False
    ) -> SeekResult:
        """Move a group that has no live members, making it if need be. A dry run only counts."""
        names = check_topic(topic), check_name("group", group)
        return await _inventory.seek(self._client(), *names, target_of(to), dry_run=dry_run)

    async def stuck(
        self, topic: str, group: str, *, key: str | None = None, limit: int = 100
    ) -> list[StuckKey]:
        """The group's messages that were handed back to wait, oldest first; or that of `key`."""
        names = check_topic(topic), check_name("group", group)
        return await _stuck.stuck(
            self._client(), *names, check_key(key), check_count("limit", limit)
        )

    async def retry_now(self, topic: str, group: str, position: str) -> bool:
        """Make a message that `stuck` lists due now. Returns False if it is not stuck."""
        names = check_topic(topic), check_name("group", group)
        return await _stuck.retry_now(self._client(), *names, check_name("position", position))

    def position_of(self, message: Message) -> str:
        """The record's `partition-offset`."""
        return f"{message.receipt.partition}-{message.receipt.offset}"

    def partition_of(self, topic: str, message: Message) -> int | None:
        """The partition that the message's key leads to, once that is known."""
        if self._closed or not message.key:
            return None
        return self._clients.get().writer.partition_of(topic, message.key)

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""
        spans = await _inventory.spans(self._client(), check_topic(topic))
        return sum(span.stop for span in spans.values())

    @asynccontextmanager
    async def _subscription(
        self, topic: str, group: str | None, since: float
    ) -> AsyncIterator[Subscription]:
        client, log = self._client(), Log(topic=topic, group=group)
        reader = Reader(client, topic, log) if group is None else Member(client, topic, log, group)
        self._readers[reader] = (topic, group)
        try:
            async with reader.opened(since):
                yield reader
        finally:
            del self._readers[reader]

    def _client(self) -> Client:
        self._require_open()
        return self._clients.get()

    def _require_open(self) -> None:
        if self._closed:
            raise BrokerError("this KafkaPubSub is closed: make a new one", permanent=True)


def from_url(url: str, **options: Any) -> KafkaPubSub:
    """The backend that a `kafka://` URL names. `options` override those in its query."""
    return KafkaPubSub(**(arguments_in(url) | options))


def _new_partitions(create: bool, partitions: int | None) -> int | None:
    if check_choice("create_topics", create, (True, False)):
        return _BROKERS_DEFAULT if partitions is None else check_count("partitions", partitions)
    if partitions is not None:
        raise ArgumentError("partitions needs create_topics=True")
    return None
