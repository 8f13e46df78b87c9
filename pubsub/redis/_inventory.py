"""Finding the topics and groups on a server."""

from collections.abc import Iterable

from headrace.pubsub.redis import _scripts
from headrace.pubsub.redis._server import Server


async def all_groups(server: Server) -> dict[str, list[str]]:
    """Every stream with its groups, in order of name. Names that are not UTF-8 are left out."""
    keys: set[bytes] = set()
    cursor = None
    while cursor != b"0":
        cursor, page = await server.call("SCAN", cursor or 0, "COUNT", 1000, "TYPE", "stream")
        keys.update(page)
    return {
        topic: _as_names(await server.run(_scripts.GROUP_NAMES, [topic]))
        for topic in _as_names(keys)
    }


def _as_names(raw: Iterable[bytes]) -> list[str]:
    return sorted(name.decode() for name in raw if name.decode(errors="ignore").encode() == name)
