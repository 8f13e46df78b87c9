"""Questions about topics and groups, each answered or failed within the timeout."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from itertools import count
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from headrace import Backoff, BrokerError
from headrace.pubsub._poison import RESOLVED
from headrace.pubsub._seeking import has_members
from headrace.pubsub.kafka._brokers import Brokers
from headrace.pubsub.kafka._errors import MissingTopicError, is_transient, require, translated
from headrace.pubsub.kafka._internals import OffsetDeleteRequest, topic_in
from headrace.pubsub.kafka._options import Options

T = TypeVar("T")

RETRY = Backoff(initial=0.02, maximum=1.0)
NO_LEADER = -1

Marks = dict[int, tuple[int, str]]
"""For each partition, a committed offset and the note that goes with it."""

_HAS_MEMBERS = (68, 86)  # NON_EMPTY_GROUP and GROUP_SUBSCRIBED_TO_TOPIC
_NO_LIMIT = {"retention.ms": "-1"}
_SET_ON_TOPIC = 1  # the source of a setting that is no default
_TOPIC_IDS = 2**35  # So much of a random id is enough to tell a topic from its predecessors.


class Layout(NamedTuple):
    """A topic's id, or 0 if the broker has none; and each partition's leader and leader epoch."""

    topic_id: int
    leaders: dict[int, int]
    epochs: dict[int, int]


class Cluster:
    """Its coroutines must all run on one `LoopThread`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.brokers = Brokers(options)
        self.poison_topics: set[str] = set()  # These are created with no limit on retention.
        self._layouts: dict[str, tuple[float, Layout]] = {}
        self._clients: dict[type, Any] = {}
        self._locks: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    def client(self, kind: type, **defaults: object) -> Any:
        """A new client of one of aiokafka's classes, for the running loop."""
        servers = list(map(str, self.brokers.contacts))
        return kind(bootstrap_servers=servers, **self.options.for_client(kind, **defaults))

    async def stop(self) -> None:
        """Stop the clients that were started."""
        await asyncio.gather(*map(self._stop, self._clients.values()), return_exceptions=True)

    def known_layout(self, topic: str, max_age: float = math.inf) -> Layout | None:
        """The layout, if Kafka was asked for it within `max_age` seconds. Any thread may ask."""
        asked_at, layout = self._layouts.get(topic, (0.0, None))
        return layout if monotonic() - asked_at <= max_age else None

    async def layout(self, topic: str, max_age: float = 0.0) -> Layout:
        """As known at most `max_age` seconds ago. Raises `MissingTopicError`."""
        called_at = monotonic()
        async with self._locks[topic]:  # Many publishes that miss together ask once.
            if not (layout := self.known_layout(topic, max_age + monotonic() - called_at)):
                self._layouts[topic] = (monotonic(), layout := await self._look_up(topic))
            return layout

    async def provide(self, topic: str, max_age: float = 0.0) -> Layout:
        """Like `layout`, but a missing topic is created, if that was asked for."""

        async def create() -> Layout:
            is_kept = topic in self.poison_topics or topic.endswith(RESOLVED)
            new = NewTopic(topic, self.options.new_partitions, -1, {}, _NO_LIMIT if is_kept else {})
            [(_, code, detail)] = (await (await self._admin()).create_topics([new])).topic_errors
            if code != errors.TopicAlreadyExistsError.errno:
                require(code, f"create topic {topic!r}", detail)
            try:
                return await self.layout(topic)
            except MissingTopicError:  # The news has yet to reach the broker that was asked.
                raise errors.LeaderNotAvailableError from None

        try:
            return self.known_layout(topic, max_age) or await self.layout(topic, max_age)
        except MissingTopicError:
            if self.options.new_partitions is None:
                raise
        return await self._patiently(f"create topic {topic!r}", create)

    async def setting(self, topic: str, name: str) -> str:
        """One of the topic's settings. Empty if this login may not read it."""
        return "".join(value for each, value, *_ in await self._settings(topic) if each == name)

    async def keep_forever(self, topic: str) -> str:
        """Provide a poison topic, and return the `retention.ms` that it is left with.

        If topics are ours to create, it lifts a limit that is only the broker's default.
        """
        self.poison_topics.add(topic)
        await self.provide(topic)
        settings = await self._settings(topic)
        own = {name: value for name, value, _, source, *_ in settings if source == _SET_ON_TOPIC}
        if settings and "retention.ms" not in own and self.options.new_partitions is not None:
            wanted = [ConfigResource(ConfigResourceType.TOPIC, topic, own | _NO_LIMIT)]
            [answer] = await self._ask_admin("alter a topic", lambda a: a.alter_configs(wanted))
            if not answer.resources[0][0]:
                return "-1"
        return "".join(value for name, value, *_ in settings if name == "retention.ms")

    async def starts(self, topic: str, numbers: Collection[int]) -> dict[int, int]:
        """Each partition's oldest offset."""
        return await self._offsets(AIOKafkaConsumer.beginning_offsets, topic, numbers)

    async def ends(self, topic: str, numbers: Collection[int]) -> dict[int, int]:
        """The offset after each partition's newest readable record."""
        return await self._offsets(AIOKafkaConsumer.end_offsets, topic, numbers)

    async def offsets_at(self, topic: str, numbers: Collection[int], time: float) -> dict[int, Any]:
        """Each partition's first offset of that time or later, or None if it has none."""

        async def look_up(consumer: Any, partitions: list[TopicPartition]) -> dict[Any, Any]:
            times = dict.fromkeys(partitions, math.ceil(round(time * 1000, 3)))
            found = await consumer.offsets_for_times(times)
            return {partition: each and each.offset for partition, each in found.items()}

        return await self._offsets(look_up, topic, numbers)

    async def overwrite(self, group: str, topic: str, marks: Marks) -> None:
        """Commit from outside a group. Raises `LifecycleError` if it has members."""
        offsets = {TopicPartition(topic, number): mark for number, mark in marks.items()}

        async def commit() -> None:
            consumer = self.client(AIOKafkaConsumer, group_id=group, enable_auto_commit=False)
            try:
                await consumer.start()
                consumer.assign(list(offsets))
                consumer.pause(*offsets)
                await consumer.commit(offsets)
            except errors.CommitFailedError:
                [described] = await (await self._admin()).describe_consumer_groups([group])
                raise has_members(group, max(len(described.groups[0][5]), 1)) from None
            finally:
                await self._stop(consumer)

        await self._patiently(f"commit the offsets of group {group!r}", commit)

    async def marks(self, group: str, topic: str, numbers: Collection[int]) -> Marks:
        """What the group has committed on those partitions."""

        async def ask() -> Marks:
            admin, partitions = await self._admin(), [TopicPartition(topic, n) for n in numbers]
            # aiokafka overlooks the error of a coordinator that is moving, and returns nothing.
            # Partitions that are asked for by name are otherwise all in the answer.
            if not (marks := await admin.list_consumer_group_offsets(group, None, partitions)):
                raise errors.GroupLoadInProgressError
            return {p.partition: (at, note or "") for p, (at, note) in marks.items() if at >= 0}

        return await self._patiently(f"read the offsets of group {group!r}", ask) if numbers else {}

    async def groups_by_topic(self) -> dict[str, list[str]]:
        """Each topic that is not Kafka's own, with the groups that have offsets on it."""
        described = await self._ask_admin("list its topics", lambda a: a.describe_topics())
        names = sorted(each["topic"] for each in described if not each["is_internal"])
        topics: dict[str, list[str]] = {name: [] for name in names}
        groups = await self._ask_admin("list its groups", lambda a: a.list_consumer_groups())
        for group in sorted(name for name, kind in groups if kind in ("consumer", "")):
            for topic in await self._topics_of(group) & topics.keys():
                topics[topic].append(group)
        return topics

    async def delete_group(self, group: str, topic: str) -> None:
        """Delete the offsets on `topic`. Kafka soon forgets a group that has none."""
        action = f"delete group {group!r}"

        async def delete() -> None:
            node = await (await self._admin()).find_coordinator(group)
            answer = await self.brokers.ask(node, OffsetDeleteRequest(group, topic, list(marks)))
            for code in [answer.error_code, *(c for _, ps in answer.topics for _, c in ps)]:
                require(code, action, "stop its members first" if code in _HAS_MEMBERS else None)

        try:
            marks = await self.marks(group, topic, (await self.layout(topic)).leaders)
        except MissingTopicError:
            return
        if marks:
            await self._patiently(action, delete)

    async def _settings(self, topic: str) -> list[Any]:
        wanted = [ConfigResource(ConfigResourceType.TOPIC, topic)]
        [answer] = await self._ask_admin("describe a topic", lambda a: a.describe_configs(wanted))
        return [setting for *_, each in answer.resources for setting in each]

    async def _look_up(self, topic: str) -> Layout:
        code, topic_id, partitions = topic_in(await self.brokers.metadata([topic]))
        if code == errors.UnknownTopicOrPartitionError.errno:
            self._layouts.pop(topic, None)
            raise MissingTopicError(
                f"Kafka at {','.join(map(str, self.options.servers))} has no topic {topic!r}: "
                "create it, or pass create_topics=True (in a URL, ?create_topics=true)"
            )
        require(code, f"describe topic {topic!r}")
        leaders = {number: leader for number, leader, _ in sorted(partitions)}
        return Layout(topic_id % _TOPIC_IDS, leaders, {n: epoch for n, _, epoch in partitions})

    async def _offsets(self, method: Any, topic: str, numbers: Collection[int]) -> dict[int, int]:
        async def ask() -> dict[int, int]:
            consumer = await self._started(AIOKafkaConsumer)
            try:
                offsets = await method(consumer, [TopicPartition(topic, n) for n in numbers])
            except errors.KafkaTimeoutError:
                raise errors.RequestTimedOutError from None  # It has had only half of the time.
            return {partition.partition: offset for partition, offset in offsets.items()}

        return await self._patiently(f"list the offsets of {topic!r}", ask) if numbers else {}

    async def _topics_of(self, group: str) -> set[str]:
        action = f"read the offsets of group {group!r}"
        marks = await self._ask_admin(action, lambda a: a.list_consumer_group_offsets(group))
        return {partition.topic for partition in marks}

    async def _ask_admin(self, action: str, ask: Callable[[Any], Awaitable[Any]]) -> Any:
        async def attempt() -> Any:
            return await ask(await self._admin())

        return await self._patiently(action, attempt)

    async def _admin(self) -> Any:
        return await self._started(AIOKafkaAdminClient)

    async def _started(self, kind: type) -> Any:
        async with self._locks[kind]:
            if kind not in self._clients:
                await self.brokers.metadata([])  # If it cannot start, this says why.
                self._clients[kind] = self.client(kind)
                try:
                    await self._clients[kind].start()
                except BaseException:
                    await self._stop(self._clients.pop(kind))
                    raise
            return self._clients[kind]

    async def _stop(self, client: Any) -> None:
        # In a task, since a consumer's `stop` can raise a stray `CancelledError`.
        stop = client.close if isinstance(client, AIOKafkaAdminClient) else client.stop
        await asyncio.wait([asyncio.create_task(stop())], timeout=self.options.timeout)

    async def _patiently(self, action: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while a leader or a coordinator is moving, up to the timeout."""
        give_up_at, failures = monotonic() + self.options.timeout, count(1)
        while True:
            try:
                async with translated(action, give_up_at - monotonic()):
                    return await attempt()
            except BrokerError as error:
                delay = RETRY.delay(next(failures))
                if not is_transient(error) or monotonic() + delay >= give_up_at:
                    raise
            await asyncio.sleep(delay)
