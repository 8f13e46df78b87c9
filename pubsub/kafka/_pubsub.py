"""The Kafka backend's public face."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Literal, Self

from headrace import ArgumentError, BrokerError, Message, PublishError, Subscription
from headrace.backend import Backlog, Start, check_outgoing, check_subscription
from headrace.lowlevel import Log, check_count, check_name, check_seconds
from headrace.pubsub._connections import PerLoop
from headrace.pubsub.kafka import _backlog
from headrace.pubsub.kafka._appender import CODECS
from headrace.pubsub.kafka._arguments import (
    check_choice,
    check_connection_options,
    check_servers,
    check_topic,
)
from headrace.pubsub.kafka._brokers import Brokers
from headrace.pubsub.kafka._cluster import BROKERS_DEFAULT, Cluster
from headrace.pubsub.kafka._group import Group
from headrace.pubsub.kafka._member import GroupMember
from headrace.pubsub.kafka._reader import PrivateReader
from headrace.pubsub.kafka._topic import Topic
from headrace.pubsub.kafka._url import arguments_in
from headrace.pubsub.kafka._writer import KEY_HASHES, Writer


class KafkaPubSub:
    """A topic is a Kafka topic, and a group is a consumer group.

    The keys of one partition run side by side, and the committed offset never passes a record
    that is unfinished.

    Args:
        bootstrap_servers: `host:port` items, in a list or joined by commas.
        session_timeout: Seconds after which a silent member's partitions pass to others. A live
            one keeps them, however long its calls take.
        rebalance_grace: Seconds that running calls get when the group rebalances. The messages
            of those that take longer are handled again.
        timeout: Seconds to wait for a response, and for a whole `publish`.
        create_topics: Create a missing topic, rather than raise an error that names it.
        partitions: For the topics created. None is the broker's default.
        read_committed: Hide the records of open and aborted transactions.
        key_hash: "murmur2" places keys as the Java client does, and "sarama" as Go's Sarama.
        compression: For published batches. All four are always read.
        **connection: aiokafka's `client_id`, `security_protocol`, `ssl_context` and `sasl_*`
            options. The protocol defaults to what the others imply.
    """

    merges_publishes = True

    def __init__(
        self,
        bootstrap_servers: str | Sequence[str],
        *,
        session_timeout: float = 30.0,
        rebalance_grace: float = 10.0,
        timeout: float = 10.0,
        create_topics: bool = False,
        partitions: int | None = None,
        read_committed: bool = True,
        key_hash: Literal["murmur2", "sarama"] = "murmur2",
        compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None,
        **connection: Any,
    ) -> None:
        self._session_timeout = check_seconds("session_timeout", session_timeout)
        self._grace = check_seconds("rebalance_grace", rebalance_grace, allow_zero=True)
        self._read_committed = check_choice("read_committed", read_committed, (True, False))
        options, self._servers = (
            check_connection_options(connection),
            check_servers(bootstrap_servers),
        )
        new_partitions = _new_partitions(create_topics, partitions)
        check_seconds("timeout", timeout)
        check_choice("key_hash", key_hash, KEY_HASHES)
        check_choice("compression", compression, CODECS)

        def connect() -> Writer:
            cluster = Cluster(Brokers(options, timeout), self._servers, new_partitions)
            return Writer(cluster, key_hash=key_hash, compression=compression)

        self._writers = PerLoop("KafkaPubSub", connect, Writer.aclose)
        self._readers: dict[PrivateReader | GroupMember, tuple[str, str | None]] = {}
        self._closed = False

    async def publish(self, topic: str, *messages: Message) -> None:
        """Store the messages on all in-sync replicas. Concurrent calls share batches."""
        check_name("topic", topic)
        check_outgoing(messages)
        self._require_open()
        try:
            check_topic(topic)
        except ArgumentError as error:  # An output's `to` may say anything; no retry can help.
            raise PublishError(str(error), unsent=messages, permanent=True) from None
        if messages:
            await self._writers.get().publish(topic, messages)

    def subscribe(
        self, topic: str, *, group: str | None = None, start: Start | None = None
    ) -> AbstractAsyncContextManager[Subscription]:
        """Join a consumer group; with None, read every partition privately."""
        check_subscription(check_topic(topic), group, start)
        return self._subscription(topic, group, start)

    async def backlog(self, topic: str, group: str) -> Backlog | None:
        """The group's backlog, or None if it has no offsets on the topic.

        Only what this object's own subscriptions hold counts as pending; the rest is waiting.
        """
        check_subscription(check_topic(topic), check_name("group", group), None)
        self._require_open()
        pending = sum(
            reader.pending
            for reader, reads in self._readers.items()
            if isinstance(reader, GroupMember) and reads == (topic, group)
        )
        return await _backlog.measure(self._topic(topic), Group(self._cluster, group), pending)

    async def delete_group(self, topic: str, group: str) -> None:
        """Forget the group's place in the topic. Kafka refuses while a member is reading it."""
        check_subscription(check_topic(topic), check_name("group", group), None)
        self._require_open()
        await Group(self._cluster, group).delete(topic)

    async def check_connection(self) -> None:
        """Raise `BrokerError` if Kafka is out of reach or refuses the login."""
        self._require_open()
        await self._cluster.metadata([])

    async def aclose(self) -> None:
        """Finish the publishes under way, end every subscription, and drop every connection."""
        self._closed = True
        for reader in self._readers:
            reader.end()
        await self._writers.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<KafkaPubSub {','.join(map(str, self._servers))}>"

    async def topics(self) -> dict[str, list[str]]:
        """Each topic that is not Kafka's own, with the groups that have offsets on it."""
        self._require_open()
        return await _backlog.groups_by_topic(self._cluster)

    async def history(self, topic: str) -> AsyncIterator[list[Message]]:
        """What the topic holds now, in batches. Unlike a subscription, it ends."""
        async for batch in _backlog.history(self._topic(check_topic(topic))):
            yield batch

    def position_of(self, message: Message) -> str:
        """The record's `partition-offset`."""
        return f"{message.receipt.partition}-{message.receipt.offset}"

    def partition_of(self, topic: str, message: Message) -> int | None:
        """The partition that the message's key leads to, once that is known."""
        return self._writers.get().partition_of(topic, message.key) if message.key else None

    async def written(self, topic: str) -> int:
        """How many messages the topic has ever been given."""
        return sum(span.stop for span in (await _backlog.spans(self._topic(topic))).values())

    @asynccontextmanager
    async def _subscription(
        self, topic: str, group: str | None, start: Start | None
    ) -> AsyncIterator[Subscription]:
        self._require_open()
        log = Log(topic=topic, group=group)
        reader: PrivateReader | GroupMember
        if group is None:
            reader = PrivateReader(self._topic(topic), log)
        else:
            reader = GroupMember(
                self._topic(topic),
                log,
                Group(self._cluster, group),
                session_timeout=self._session_timeout,
                grace=self._grace,
            )
        self._readers[reader] = (topic, group)
        try:
            async with reader.opened(start):
                yield reader
        finally:
            del self._readers[reader]

    @property
    def _cluster(self) -> Cluster:
        return self._writers.get().cluster

    def _topic(self, name: str) -> Topic:
        return Topic(self._cluster, name, read_committed=self._read_committed)

    def _require_open(self) -> None:
        if self._closed:
            raise BrokerError("this KafkaPubSub is closed: make a new one", permanent=True)


def from_url(url: str, **options: Any) -> KafkaPubSub:
    """The backend that a `kafka://` URL names. `options` override those in its query."""
    return KafkaPubSub(**(arguments_in(url) | options))


def _new_partitions(create: bool, partitions: int | None) -> int | None:
    if check_choice("create_topics", create, (True, False)):
        return BROKERS_DEFAULT if partitions is None else check_count("partitions", partitions)
    if partitions is not None:
        raise ArgumentError("partitions needs create_topics=True")
    return None
