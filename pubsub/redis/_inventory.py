"""Finding what a server holds: its topics, their groups and their entries."""

from collections.abc import AsyncIterator, Iterable

from headrace import Message
from headrace.pubsub.redis import _scripts, _wire
from headrace.pubsub.redis._names import OUR_OWN
from headrace.pubsub.redis._server import Server


async def all_groups(server: Server) -> dict[str, list[str]]:
    """Every stream with its groups, in order of name. Names that are not UTF-8 are left out."""
    keys: set[bytes] = set()
    await server.call("PING", at="")  # It finds out whether this is a cluster.
    for node in server.topologies.get().primaries:
        cursor = None
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "COUNT", 1000, "TYPE", "stream")
            cursor, page = await server.call(*command, at=node)
            keys.update(key for key in page if not key.startswith(OUR_OWN))
    return {
        topic: _as_names(await server.run(_scripts.GROUP_NAMES, [topic]))
        for topic in _as_names(keys)
    }


async def history(
    server: Server, topic: str, since: float, until: float
) -> AsyncIterator[list[Message]]:
    """The entries that the stream has now of that period, a page at a time."""
    first, last = b"(" + _wire.last_id_before(since), await server.run(_scripts.LAST_ID, [topic])
    last = min(last, _wire.last_id_before(until), key=_wire.position_of)
    while entries := await server.call("XRANGE", topic, first, last, "COUNT", 200, at=topic):
        yield _wire.decode(topic, entries, None)
        first = b"(" + entries[-1][0]


def _as_names(raw: Iterable[bytes]) -> list[str]:
    return sorted(name.decode() for name in raw if name.decode(errors="ignore").encode() == name)
