"""The keys that wait for another attempt: finding them, retrying one and poisoning one."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import anyio

from headrace import ArgumentError, HeadraceError
from headrace.admin._broker import able_to, groups_of, topics_of
from headrace.admin._routes import spooled
from headrace.backend import ChecksTopics, ListsStuckKeys, StuckKey
from headrace.lowlevel import Fleet, Move, Replica, printable

_MOST_SEARCHED = 100_000
_CHECK_INTERVAL = 0.2


class Stuck(NamedTuple):
    """A message that holds up its key in one group."""

    topic: str
    group: str
    head: StuckKey


async def listed(bus: Any, topic: str | None, group: str | None, limit: int) -> list[Stuck]:
    """Up to `limit` for each group."""
    _lister(bus)
    topics = await topics_of(bus) if topic is None else {topic: await groups_of(bus, topic, group)}
    return await in_groups(
        bus, {t: [g for g in gs if group in (None, g)] for t, gs in topics.items()}, limit
    )


async def in_groups(bus: Any, topics: dict[str, list[str]], limit: int) -> list[Stuck]:
    """Up to `limit` for each of these topics' groups."""
    lister = _lister(bus)
    return [
        Stuck(name, each, head)
        for name, groups in topics.items()
        for each in groups
        for head in await lister.stuck(name, each, limit=limit)
    ]


async def named(bus: Any, topic: str, name: str, group: str | None) -> list[Stuck]:
    """That key, in each group where it is stuck. If there is none, `name` is a position."""
    lister, groups = _lister(bus), await groups_of(bus, topic, group)
    found = [
        Stuck(topic, g, head) for g in groups for head in await lister.stuck(topic, g, key=name)
    ]
    if not found:
        everything = await listed(bus, topic, group, _MOST_SEARCHED)
        found = [each for each in everything if each.head.position == name]
    if not found:
        raise HeadraceError(f"{name!r} is no stuck key or position of {topic!r}")
    return found


async def retry(bus: Any, stuck: Stuck) -> bool:
    """Make it due. False if it is no longer stuck."""
    return await _lister(bus).retry_now(stuck.topic, stuck.group, stuck.head.position)


async def poison(bus: Any, fleet: Fleet, stuck: Stuck, to: str, timeout: float) -> bool:
    """Order the move, and return whether the message has gone within `timeout`."""
    if to == stuck.topic:
        raise ArgumentError(f"a message of {to!r} cannot be poisoned to that same topic")
    if isinstance(bus, ChecksTopics):
        await bus.check_topic(to)
    await fleet.set_move(move := _move_for(stuck, to, await fleet.replicas()), True)
    deadline = anyio.current_time() + timeout
    while await is_stuck(bus, stuck):
        if anyio.current_time() >= deadline:
            return False
        await anyio.sleep(_CHECK_INTERVAL)
    await fleet.set_move(move, False)
    return True


async def is_stuck(bus: Any, stuck: Stuck) -> bool:
    """Whether that same message still waits."""
    topic, group, head = stuck
    heads = await _lister(bus).stuck(topic, group, key=head.key, limit=_MOST_SEARCHED)
    return any(each.position == head.position for each in heads)


def _move_for(stuck: Stuck, to: str, replicas: Sequence[Replica]) -> Move:
    topic, group, head = stuck
    handlers = (
        (each.name, each.topic, each.group)
        for replica in replicas
        for each in replica.handlers
        if each.group
        and ((each.topic, each.group) == (topic, group) or spooled(each.topic, each.group) == group)
    )
    handler, *reads = next(handlers, ("", topic, group))
    facts = {
        "topic": reads[0],
        "group": reads[1],
        "handler": handler,
        "reason": printable(head.error or "poisoned by an operator"),
        "attempts": str(head.attempts),
        "position": head.position,
        "published_at": "" if head.age is None else f"{time.time() - head.age:.3f}",
    }
    metadata = {f"{name}_poisoned": value for name, value in facts.items() if value}
    return Move(topic, group, head.position, (reads[0], reads[1]), to, metadata)


def _lister(bus: object) -> ListsStuckKeys:
    return able_to("list stuck keys", ListsStuckKeys, bus)
