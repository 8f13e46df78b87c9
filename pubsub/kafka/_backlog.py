"""What the topics hold and the groups have left to do, as the brokers see it."""

from collections.abc import AsyncIterator
from functools import partial
from time import time

from aiokafka.protocol.admin import ListGroupsRequest

from headrace import Message
from headrace.backend import Backlog
from headrace.pubsub.kafka._cluster import Cluster, MissingTopicError, addresses_in, leader_of
from headrace.pubsub.kafka._group import Group
from headrace.pubsub.kafka._partition import Partition
from headrace.pubsub.kafka._protocol import require
from headrace.pubsub.kafka._topic import Topic

_PEEK_BYTES = 16 * 1024
_PEEKS = 8
_PAGE_BYTES = 1024 * 1024
_PAGE = 200


async def measure(topic: Topic, group: Group, pending: int) -> Backlog | None:
    """The group's backlog. Kafka does not know what is `pending`, so the caller has to."""
    if (marks := (await group.marks()).get(topic.name)) is None:
        return None
    try:
        numbers = await topic.cluster.leaders(topic.name)
    except MissingTopicError:
        return None
    starts, ends = await topic.starts(numbers), await topic.ends(numbers)
    left, times = 0, []
    for number in numbers:
        offset, note = marks.get(number, (0, ""))
        partition = Partition(topic.name, number, max(offset, starts[number]), note)
        offsets = ends[number] - partition.wanted - partition.watermark.finished_ahead
        if offsets <= 0:
            continue
        for _ in range(_PEEKS):
            await topic.cluster.patiently(partial(_peek, topic, partition))
            if oldest := next(iter(partition.take(1)), None):
                times += [oldest.published_at] if oldest.published_at else []
                break
            if partition.wanted >= ends[number] and not partition.ready:
                offsets = 0  # There are only markers and aborted records.
                break
        left += offsets
    pending = min(pending, left)
    return Backlog(left - pending, pending, max(time() - min(times), 0.0) if times else None)


async def groups_by_topic(cluster: Cluster) -> dict[str, list[str]]:
    """Each topic that is not Kafka's own, with the groups that have offsets on it."""
    metadata = await cluster.metadata(None)
    names = sorted(name for _, name, internal, _ in metadata.topics if not internal)
    topics: dict[str, list[str]] = {name: [] for name in names}
    groups: set[str] = set()

    async def list_groups() -> None:
        for address in addresses_in(metadata).values():
            response = await cluster.brokers.ask(address, ListGroupsRequest())
            require(response.error_code, "list the groups")
            groups.update(name for name, kind in response.groups if kind in ("consumer", ""))

    await cluster.patiently(list_groups)
    for group in sorted(groups):
        for topic in (await Group(cluster, group).marks()).keys() & topics:
            topics[topic].append(group)
    return topics


async def spans(topic: Topic) -> dict[int, range]:
    """Each partition's offsets. A missing topic has no partitions."""
    try:
        numbers = await topic.cluster.leaders(topic.name)
    except MissingTopicError:
        return {}
    starts, ends = await topic.starts(numbers), await topic.ends(numbers)
    return {number: range(starts[number], ends[number]) for number in sorted(numbers)}


async def history(topic: Topic) -> AsyncIterator[list[Message]]:
    """The records that the topic has now, partition by partition, a page at a time."""
    for number, span in (await spans(topic)).items():
        partition = Partition(topic.name, number, span.start)
        while partition.ready or partition.wanted < span.stop:
            if not partition.ready:
                await topic.cluster.patiently(partial(_peek, topic, partition, _PAGE_BYTES))
            page = [message for message in partition.take(_PAGE) if message.receipt.offset in span]
            partition.watermark.finish_all()
            yield page


async def _peek(topic: Topic, partition: Partition, size: int = _PEEK_BYTES) -> None:
    leaders = await topic.cluster.leaders(topic.name, max_age=0.1)
    leader = leader_of(topic.name, leaders, partition.number)
    for _, code in await topic.read(leader, [partition], size=size, wait=0.0):
        require(code, f"read {topic.name!r}")
