"""Starting a reader or a group at a time, and counting what that repeats or skips.

An entry's id is its time, so a time is found at once. But Redis cannot count a range without
reading it. So an id's rank is counted outward in both directions until the nearer end of the stream
is reached, in scripts that are each short, and that send no entry over the network.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from headrace.backend import SeekResult
from headrace.pubsub._seeking import has_members
from headrace.pubsub.redis._group import Group
from headrace.pubsub.redis._group_scripts import NOBODY, ORDERED
from headrace.pubsub.redis._readers import PrivateReader
from headrace.pubsub.redis._scripts import COMMON, SIZE
from headrace.pubsub.redis._wire import last_id_before, position_of

# fmt: off

# ARGV: the group, and an id. Returns the last entry up to that id, the group's place, and how many
# entries it has pending. An id that is no entry's could lie ahead of entries yet to be added.
_LOOK = COMMON + """
local group = groups()[ARGV[1]] or {}
local target = redis.call('XREVRANGE', stream, ARGV[2], '-', 'COUNT', 1)[1]
return {target and target[1] or '0-0', group['last-delivered-id'] or '0-0', group.pending or 0}
"""

# ARGV: the bounds from which to go on down and up, and how many entries each way has passed.
# Returns those four again; or at an end, how many entries were ever added up to the first bound.
_RANK = COMMON + SIZE + """
if redis.call('EXISTS', stream) == 0 then return 0 end
local down, up, below, above, bytes = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), 0
local info = as_table(redis.call('XINFO', 'STREAM', stream))
for _ = 1, 32 do
  local older = redis.call('XREVRANGE', stream, down, '-', 'COUNT', 32)
  if #older < 32 then return info['entries-added'] - info.length + below + #older end
  local newer = redis.call('XRANGE', stream, up, '+', 'COUNT', 32)
  if #newer < 32 then return info['entries-added'] - above - #newer end
  down, up, below, above = '(' .. older[32][1], '(' .. newer[32][1], below + 32, above + 32
  bytes = bytes + 32 * (size_of(older[32]) + size_of(newer[32]))
  if bytes >= MAX_BYTES then break end
end
return {down, up, below, above}
"""

# ARGV: the group, and a range. Returns how many are pending in a page of it, and the last of those.
_PENDING = """
local page = redis.call('XPENDING', KEYS[1], ARGV[1], ARGV[2], ARGV[3], 2000)
return {#page, #page > 0 and page[#page][1] or ''}
"""

# KEYS: the stream, the members, and the group's state. ARGV: the group, the id to read after, its
# rank, and the lease in ms of a consumer that keeps no record, such as another program's.
# Returns how many members are alive, and moves the group only if none is.
_MOVE = "#!lua flags=allow-oom\n" + COMMON + f"""
local NOBODY, ORDERED = '{NOBODY}', '{ORDERED}'
""" + """
local members, group = KEYS[2], ARGV[1]
local alive = redis.call('ZCOUNT', members, now_ms(), '+inf')
local exists = groups()[group]
for _, fields in ipairs(exists and redis.call('XINFO', 'CONSUMERS', stream, group) or {}) do
  local consumer = as_table(fields)
  local name = string.gsub(consumer.name, ORDERED .. '$', '')
  local is_listed = name == NOBODY or redis.call('ZSCORE', members, name)
  if not is_listed and consumer.idle < tonumber(ARGV[4]) then alive = alive + 1 end
end
if alive > 0 then return alive end
if exists then redis.call('XGROUP', 'DESTROY', stream, group) end
redis.call('XGROUP', 'CREATE', stream, group, ARGV[2], 'MKSTREAM')
redis.call('XGROUP', 'SETID', stream, group, ARGV[2], 'ENTRIESREAD', ARGV[3])
redis.call('UNLINK', unpack(KEYS, 2))
return 0
"""

# fmt: on


class ReaderSince(PrivateReader):
    """A private reader that begins at a time."""

    @asynccontextmanager
    async def opened_since(self, time: float) -> AsyncIterator[Self]:
        async with self.opened("latest"):
            self._position = min(self._position, last_id_before(time), key=position_of)
            yield self


async def seek(group: Group, time: float, lease: float, *, dry_run: bool) -> SeekResult:
    """Make the group anew at `time`, with nothing pending or set aside."""
    server, topic = group.server, group.topic
    target, place, pending = await server.run(_LOOK, [topic], group.name, last_id_before(time))
    rank = await _rank(group, target)
    ahead = rank - await _rank(group, place)
    if position_of(target) >= position_of(place) or not pending:
        pending_before = pending
    else:
        pending_before = await _pending_up_to(group, target)
    if not dry_run:
        # The fences stay, to refuse the late scripts of members that are gone.
        keys = [topic, group.members, *(k for role, k in group.state.items() if role != "fences")]
        if alive := await server.run(_MOVE, keys, group.name, target, rank, int(lease * 1000)):
            raise has_members(group.name, alive)
    return SeekResult(
        repeated=max(-ahead - (pending - pending_before), 0),
        skipped=max(ahead, 0) + pending_before,
    )


async def _rank(group: Group, entry_id: bytes) -> int:
    progress: list[bytes | int] | int = [entry_id, b"(" + entry_id, 0, 0]
    while isinstance(progress, list):
        progress = await group.server.run(_RANK, [group.topic], *progress)
    return progress


async def _pending_up_to(group: Group, last: bytes) -> int:
    total, first = 0, b"-"
    while True:
        count, reached = await group.server.run(_PENDING, [group.topic], group.name, first, last)
        total, first = total + int(count), b"(" + reached
        if not count or reached == last:
            return total
