"""Moving a group to a time, and counting what that repeats or skips.

An entry's id is its time, so a time is found at once. But Redis cannot count a range without
reading it. So an id's rank is counted outward in both directions until the nearer end of the stream
is reached, in scripts that are each short, and that send no entry over the network.
"""

from typing import Any

from headrace.backend import SeekResult
from headrace.pubsub._seeking import has_members
from headrace.pubsub.redis._group import Group
from headrace.pubsub.redis._node import Argument
from headrace.pubsub.redis._scripts import lua
from headrace.pubsub.redis._wire import last_id_before, position_of


async def seek(group: Group, time: float, *, dry_run: bool) -> SeekResult:
    """Make the group anew at `time`, with nothing pending or set aside."""
    target, place, pending = await _step(group, "look", group.name, last_id_before(time))
    rank = await _rank(group, target)
    ahead = rank - await _rank(group, place)
    if position_of(target) >= position_of(place) or not pending:
        pending_before = pending
    else:
        pending_before = await _pending_up_to(group, target)
    if not dry_run:
        # The fences stay, to refuse the late scripts of members that are gone.
        state = [key for role, key in group.state.items() if role != "fences"]
        keys, move = [group.topic, group.members, *state], (group.name, target, rank)
        if alive := await group.server.run(lua("seek"), keys, "move", *move, group.lease_ms):
            raise has_members(group.name, alive)
    return SeekResult(
        repeated=max(-ahead - (pending - pending_before), 0),
        skipped=max(ahead, 0) + pending_before,
    )


async def _step(group: Group, name: str, *arguments: Argument) -> Any:
    return await group.server.run(lua("seek"), [group.topic], name, *arguments)


async def _rank(group: Group, entry_id: bytes) -> int:
    progress: list[bytes | int] | int = [entry_id, b"(" + entry_id, 0, 0]
    while isinstance(progress, list):
        progress = await _step(group, "rank", *progress)
    return progress


async def _pending_up_to(group: Group, last: bytes) -> int:
    total, first = 0, b"-"
    while True:
        count, reached = await _step(group, "pending", group.name, first, last)
        total, first = total + int(count), b"(" + reached
        if not count or reached == last:
            return total
