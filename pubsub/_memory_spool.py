"""What a spool needs of the memory backend."""

from collections.abc import Sequence

from headrace import Message, PublishError
from headrace.pubsub._memory_topic import Group, Topic, lock


def publish_once(topic: Topic, messages: Sequence[Message], remember: float) -> None:
    """Add the messages whose uuids are not remembered. A full topic refuses at once."""
    uuids, now = topic.uuids, topic.clock.now()
    try:
        with lock:
            while uuids and next(iter(uuids.values())) <= now:
                uuids.popitem(last=False)
            for index, message in enumerate(messages):
                if uuids.get(message.uuid, 0) > now:
                    continue
                if topic.is_full:
                    raise PublishError(
                        f"the topic is full, because {', '.join(topic.holding_back())} has not "
                        "acked its oldest message: run or delete that group, or raise capacity",
                        unsent=messages[index:],
                    )
                topic.append(message, now)
                uuids[message.uuid] = now + remember
    finally:
        topic.changed.notify()


def copy_group(topic: Topic, source: str, new: str) -> None:
    """Make a group that has yet to do what `source` has."""
    with lock:
        if (old := topic.groups.get(source)) is None or new in topic.groups:
            return
        topic.groups[new] = group = Group(topic, old.next)
        group.unacked = old.unacked.copy()
        for offset in sorted(old.unacked):
            group.set_aside(offset, topic.entries[offset][0].key or offset, 0)
