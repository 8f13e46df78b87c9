"""Questions about topics and groups, each answered or failed within the timeout."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from itertools import count
from time import monotonic
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.protocol.admin import DeleteGroupsRequest
from aiokafka.protocol.commit import OffsetCommitRequest

from headrace import Backoff, BrokerError
from headrace.pubsub._seeking import has_members
from headrace.pubsub.kafka._errors import MissingTopicError, is_transient, require, translated
from headrace.pubsub.kafka._options import Options
from headrace.pubsub.kafka._requests import Brokers, OffsetDeleteRequest

T = TypeVar("T")

RETRY = Backoff(initial=0.02, maximum=1.0)
NO_LEADER = -1

Leaders = dict[int, int]
"""A topic's partitions, each with the id of its leader."""

Marks = dict[int, tuple[int, str]]
"""For each partition, a committed offset and the note that goes with it."""

_HAS_MEMBERS = (68, 86)  # NON_EMPTY_GROUP and GROUP_SUBSCRIBED_TO_TOPIC
_NOT_A_MEMBER = (22, 25, 27)  # ILLEGAL_GENERATION, UNKNOWN_MEMBER_ID and REBALANCE_IN_PROGRESS


class _UncommittedConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """Its end offsets lie beyond open transactions."""


class Cluster:
    """Its coroutines must all run on one `LoopThread`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.brokers = Brokers(options)
        self._leaders: dict[str, tuple[float, Leaders]] = {}
        self._clients: dict[type, Any] = {}
        self._locks: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    def client(self, kind: type, **defaults: object) -> Any:
        """A new client of one of aiokafka's classes, for the running loop."""
        servers = list(map(str, self.brokers.contacts))
        if kind is _UncommittedConsumer:
            defaults["isolation_level"] = "read_uncommitted"
        return kind(bootstrap_servers=servers, **self.options.for_client(kind, **defaults))

    async def stop(self) -> None:
        """Stop the clients that were started."""
        await asyncio.gather(*map(self._stop, list(self._clients)), return_exceptions=True)

    async def leaders(self, topic: str, max_age: float = 0.0) -> Leaders:
        """As known at most `max_age` seconds ago. Raises `MissingTopicError`."""
        oldest = monotonic() - max_age
        async with self._locks[topic]:  # Many publishes that miss together ask once.
            if self._leaders.get(topic, (-math.inf,))[0] < oldest:
                self._leaders[topic] = (monotonic(), await self._look_up(topic))
            return self._leaders[topic][1]

    async def provide(self, topic: str, max_age: float = 0.0) -> Leaders:
        """Like `leaders`, but a missing topic is created, if that was asked for."""

        async def create() -> Leaders:
            new = NewTopic(topic, self.options.new_partitions, -1, replica_assignments={})
            [(_, code, detail)] = (await (await self._admin()).create_topics([new])).topic_errors
            if code != errors.TopicAlreadyExistsError.errno:
                require(code, f"create topic {topic!r}", detail)
            try:
                return await self.leaders(topic)
            except MissingTopicError:  # The news has yet to reach the broker that was asked.
                raise errors.LeaderNotAvailableError from None

        try:
            return await self.leaders(topic, max_age)
        except MissingTopicError:
            if self.options.new_partitions is None:
                raise
        return await self._patiently(f"create topic {topic!r}", create)

    async def starts(self, topic: str, numbers: Collection[int]) -> dict[int, int]:
        """Each partition's oldest offset."""
        return await self._offsets(AIOKafkaConsumer.beginning_offsets, topic, numbers)

    async def ends(self, topic: str, numbers: Collection[int]) -> dict[int, int]:
        """The offset after each partition's newest readable record."""
        return await self._offsets(AIOKafkaConsumer.end_offsets, topic, numbers)

    async def log_end(self, topic: str, number: int) -> int:
        """The offset after a partition's newest record, even if its transaction is open."""
        method = AIOKafkaConsumer.end_offsets
        return (await self._offsets(method, topic, [number], _UncommittedConsumer))[number]

    async def offsets_at(self, topic: str, numbers: Collection[int], time: float) -> dict[int, Any]:
        """Each partition's first offset of that time or later, or None if it has none."""

        async def look_up(consumer: Any, partitions: list[TopicPartition]) -> dict[Any, Any]:
            times = dict.fromkeys(partitions, math.ceil(round(time * 1000, 3)))
            found = await consumer.offsets_for_times(times)
            return {partition: each and each.offset for partition, each in found.items()}

        return await self._offsets(look_up, topic, numbers)

    async def overwrite(self, group: str, topic: str, marks: Marks) -> None:
        """Commit from outside a group. Raises `LifecycleError` if it has members."""
        action = f"commit the offsets of group {group!r}"
        partitions = [(number, offset, note) for number, (offset, note) in marks.items()]
        request = OffsetCommitRequest(group, -1, "", -1, [(topic, partitions)])

        async def commit() -> None:
            admin = await self._admin()
            answer = await self.brokers.ask(await admin.find_coordinator(group), request)
            for code in [code for _, each in answer.topics for _, code in each]:
                if code in _NOT_A_MEMBER:
                    [described] = await admin.describe_consumer_groups([group])
                    raise has_members(group, max(len(described.groups[0][5]), 1))
                require(code, action)

        await self._patiently(action, commit)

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
        """Delete the offsets on `topic`, and the group itself unless it reads other topics."""
        action = f"delete group {group!r}"

        async def delete() -> None:
            node = await (await self._admin()).find_coordinator(group)
            answer = await self.brokers.ask(node, OffsetDeleteRequest(group, topic, list(marks)))
            for code in [answer.error_code, *(c for _, ps in answer.topics for _, c in ps)]:
                require(code, action, "stop its members first" if code in _HAS_MEMBERS else None)
            if not await self._topics_of(group):
                await self.brokers.ask(node, DeleteGroupsRequest([group]))

        try:
            marks = await self.marks(group, topic, await self.leaders(topic))
        except MissingTopicError:
            return
        if marks:
            await self._patiently(action, delete)

    async def _look_up(self, topic: str) -> Leaders:
        [(code, _, _, partitions, *_)] = (await self.brokers.metadata([topic])).topics
        if code == errors.UnknownTopicOrPartitionError.errno:
            self._leaders.pop(topic, None)
            raise MissingTopicError(
                f"Kafka at {','.join(map(str, self.options.servers))} has no topic {topic!r}: "
                "create it, or pass create_topics=True (in a URL, ?create_topics=true)"
            )
        require(code, f"describe topic {topic!r}")
        return {number: leader for _, number, leader, *_ in partitions}

    async def _offsets(
        self, method: Any, topic: str, numbers: Collection[int], kind: type = AIOKafkaConsumer
    ) -> dict[int, int]:
        async def ask() -> dict[int, int]:
            consumer = await self._started(kind)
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
                    await self._stop(kind)
                    raise
            return self._clients[kind]

    async def _stop(self, kind: type) -> None:
        if (client := self._clients.pop(kind, None)) is not None:
            # In a task, since a consumer's `stop` can raise a stray `CancelledError`.
            stop = client.close if kind is AIOKafkaAdminClient else client.stop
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
