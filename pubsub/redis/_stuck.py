"""The entries that were handed back to wait for a time: those in a group's `failures`."""

import re

import msgpack

from headrace.backend import StuckKey, decode_text
from headrace.pubsub.redis._group import Group, lane_of
from headrace.pubsub.redis._holdings import read_failure
from headrace.pubsub.redis._wire import position_of, time_of

_MOST_SCANNED = 10_000  # A hash has no order, so the oldest are chosen among so many.
_PAGE = 100


async def stuck(group: Group, key: str | None, limit: int) -> list[StuckKey]:
    """The oldest of them, or the one with that key."""
    if key is None:
        ids = await _oldest(group, limit)
    else:
        ids = await group.run("stuck", ["first", lane_of(key)])
    keys = []
    for start in range(0, len(ids), _PAGE):
        reply = await group.run("stuck", ["describe", ids[start : start + _PAGE]])
        now, found = msgpack.unpackb(reply, raw=True)
        for entry_id, stored_key, failure, behind in found:
            due, attempt, error = read_failure(failure)
            each = StuckKey(
                key=decode_text(stored_key) or None,
                position=entry_id.decode(),
                age=max(now / 1000 - time_of(entry_id), 0.0),
                due_in=max(due - now, 0) / 1000,
                attempts=attempt - 1,
                error=None if error is None else str(error),
                behind=behind,
            )
            keys.append(each)
    return keys


async def retry_now(group: Group, position: str) -> bool:
    """Make one due, and wake the members."""
    is_id = re.fullmatch("[0-9]+-[0-9]+", position)
    return bool(is_id and await group.run("stuck", ["retry", position]))


async def _oldest(group: Group, limit: int) -> list[bytes]:
    ids: set[bytes] = set()
    cursor = None
    while cursor != b"0" and len(ids) < max(limit, _MOST_SCANNED):
        cursor, page = await group.run("stuck", ["scan", cursor or b"0"])
        ids.update(page)
    return sorted(ids, key=position_of)[:limit]
