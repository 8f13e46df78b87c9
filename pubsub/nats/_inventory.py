"""What tools ask of NATS: topics, backlogs, history, and moving a group."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from headrace import Message
from headrace.backend import Backlog, SeekResult
from headrace.pubsub._link import Link
from headrace.pubsub._seeking import has_members
from headrace.pubsub.nats._connection import SECOND, Connection, nanoseconds_of
from headrace.pubsub.nats._group import Group
from headrace.pubsub.nats._member import Member
from headrace.pubsub.nats._reader import Reader

_PAGE = 1000
_PATIENCE = 1.0


async def topics(connection: Connection) -> dict[str, list[str]]:
    """Each subject that a stream or a group names without a wildcard, with its groups."""
    found: dict[str, list[str]] = {}
    for stream in await _listed(connection, "STREAM.LIST", "streams"):
        found |= {subject: [] for subject in stream["config"].get("subjects", ())}
        for each in await _consumers(connection, stream):
            if (config := each["config"]).get("durable_name") and config.get("filter_subject"):
                group = config.get("description", each["name"])
                found.setdefault(config["filter_subject"], []).append(group)
    return {name: sorted(found[name]) for name in sorted(found) if not {"*", ">"} & set(name)}


async def backlog(group: Group, connection: Connection) -> Backlog | None:
    """What the group has left to do."""
    if (found := await group.find(connection)) is None:
        return None
    waiting, pending, age = found["num_pending"], found["num_ack_pending"], None
    if (waiting or pending) and (at := await connection.time_at(group.stream, _floor(found) + 1)):
        age = max(time.time() - at / SECOND, 0.0)
    return Backlog(waiting, pending, age)


async def history(
    get_link: Callable[[], Link[Connection]], topic: str, since: float, until: float
) -> AsyncIterator[list[Message]]:
    """The messages of a period that the topic holds now."""
    link = get_link()
    if (stream := await link.run(lambda connection: connection.find_stream(topic))) is None:
        return
    end = min(until * SECOND, nanoseconds_of(stream["state"]["last_ts"]) + 1)
    async with Reader(topic, since, False, link) as reader:
        with suppress(anyio.EndOfStream):
            while batch := [m for m in await reader.fetch(_PAGE) if m.receipt.time < end]:
                yield batch


async def seek(
    link: Link[Connection], group: Group, to: float, lease: float, dry_run: bool
) -> SeekResult:
    """Make the group's consumer again at a time, and count what that changes."""
    if (is_live := await link.run(group.has_members)) and not dry_run:
        raise has_members(group.name, 1)
    if dry_run and not await link.run(lambda connection: connection.find_stream(group.topic)):
        return SeekResult(0, 0)
    reader = partial(Reader, group.topic)
    async with reader(to, False, link) as target, reader(0, False, link) as earliest:
        found = await link.run(group.find)
    # All that lies after the target will be delivered, and the group has some of that left to do.
    left = found["num_pending"] + found["num_ack_pending"] if found else earliest.count
    left_after = min(left, target.count)
    if found and _floor(found) + 1 < target.first <= found["delivered"]["stream_seq"]:
        pending = [] if is_live else await _pending(link, group, found)
        left_after = found["num_pending"] + sum(each >= target.first for each in pending)
    if not dry_run:
        await link.run(group.delete)
        await link.run(partial(group.make, lease=lease, first=target.first))
    return SeekResult(target.count - left_after, left - left_after)


async def trim(link: Link[Connection], topic: str, before: float) -> None:
    """Drop the topic's messages from before a time, as far as every group has acked them."""

    async def purge(connection: Connection) -> None:
        stream = await connection.stream(topic)
        groups = [c for c in await _consumers(connection, stream) if "durable_name" in c["config"]]
        # JetStream takes a purge up to 1 for a purge of everything.
        if (first := min([kept.first, *(_floor(each) + 1 for each in groups)])) > 1:
            request = f"STREAM.PURGE.{stream['config']['name']}"
            await connection.call(request, filter=topic, seq=first)

    # A float cannot hold a time exactly, and the message at that very time must stay.
    async with Reader(topic, before - 1e-6, False, link) as kept:
        await link.run(purge)


async def _pending(link: Link[Connection], group: Group, found: Any) -> list[int]:
    """JetStream does not list the messages that were handed back, so fetch and return them."""
    fetched: list[Message] = []
    async with Member(group, found["config"]["ack_wait"] / SECOND, False, link).opened() as member:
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


async def _consumers(connection: Connection, stream: Any) -> list[Any]:
    return await _listed(connection, f"CONSUMER.LIST.{stream['config']['name']}", "consumers")


async def _listed(connection: Connection, request: str, field: str) -> list[Any]:
    items: list[Any] = []
    while (page := await connection.call(request, offset=len(items))) and page[field]:
        if len(items := items + page[field]) >= page["total"]:
            break
    return items
