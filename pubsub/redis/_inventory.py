"""Finding what a server holds: its topics, their groups, entries and delayed messages."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime

from headrace import ArgumentError, Message
from headrace.backend import decode_text
from headrace.lowlevel import check_count, check_name
from headrace.pubsub.redis import _wire
from headrace.pubsub.redis._names import OUR_OWN, delay_keys
from headrace.pubsub.redis._scripts import lua
from headrace.pubsub.redis._server import Server

_MOST_LISTED = 1000


async def describe(server: Server, topic: str) -> tuple[bytes, int, list[str]]:
    """A stream's last id, how many entries it has ever been given, and its groups by name."""
    last_id, written, groups = await server.run(lua("describe"), [topic])
    return last_id, written, sorted(map(decode_text, groups))


async def all_groups(server: Server) -> dict[str, list[str]]:
    """Every stream with its groups, in order of name. A name that is not UTF-8 is no topic."""
    topics: set[str] = set()
    await server.call("PING", at="")  # It finds out whether this is a cluster.
    for node in server.topologies.get().primaries:
        cursor = None
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "COUNT", 1000, "TYPE", "stream")
            cursor, page = await server.call(*command, at=node)
            for key in page:
                with suppress(UnicodeDecodeError):
                    if not key.startswith(OUR_OWN):
                        topics.add(key.decode())
    return {topic: (await describe(server, topic))[2] for topic in sorted(topics)}


async def history(
    server: Server, topic: str, since: float, until: float
) -> AsyncIterator[list[Message]]:
    """The entries that the stream has now of that period, a page at a time."""
    first, last = b"(" + _wire.last_id_before(since), (await describe(server, topic))[0]
    last = min(last, _wire.last_id_before(until), key=_wire.position_of)
    while entries := await server.call("XRANGE", topic, first, last, "COUNT", 200, at=topic):
        yield _wire.decode(topic, entries, None)
        first = b"(" + entries[-1][0]


async def list_delayed(server: Server, topic: str, after: str | None, limit: int) -> list[Message]:
    """A page of the delayed messages. A cursor is a due time and a serial number."""
    after = "0:0" if after is None else check_name("after", after)
    if not (cursor := re.fullmatch("([0-9]{1,16}):([0-9]{1,16})", after)):
        raise ArgumentError("after must be the receipt of a message that list_delayed gave")
    arguments = *cursor.groups(), min(check_count("limit", limit), _MOST_LISTED)
    page = await server.run(lua("list_delayed"), delay_keys(topic), *arguments)
    messages = []
    for due, number, timer, *entry in page:
        message = _wire.message_of(*entry)
        message.deliver_at = datetime.fromtimestamp(due / 1000, UTC)
        message.timer, message.receipt = decode_text(timer) or None, f"{due}:{number}"
        messages.append(message)
    return messages
