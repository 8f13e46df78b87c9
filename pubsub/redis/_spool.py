"""What a spool needs: publishing a uuid once, and starting a group where another is.

Beside the stream, `uuids` is a sorted set of those that were published so, by when each may be
forgotten. `absent` keeps the script out of a slot's migration, as it does a group's.
"""

from collections.abc import Sequence

import msgpack

from headrace import Message
from headrace.pubsub.redis import _scripts
from headrace.pubsub.redis._group_scripts import ORDERED
from headrace.pubsub.redis._names import prefix_for
from headrace.pubsub.redis._server import Server
from headrace.pubsub.redis._writer import Writer

_MOST_UUIDS = 100_000

# fmt: off

# ARGV: as MessagePack, the arguments of `add_entry` for each message; the ms to remember them for,
# and how many at most.
_PUBLISH_ONCE = _scripts.COMMON + _scripts.ADD_ENTRY + """
local uuids, now = KEYS[2], now_ms()
local expires = string.format('%.0f', now + ARGV[2])
for _, entry in ipairs(cmsgpack.unpack(ARGV[1])) do
  if tonumber(redis.call('ZSCORE', uuids, entry[1]) or 0) <= now then
    -- The entry is first, so that a failure cannot leave a uuid that has none.
    local reply = add_entry(stream, unpack(entry))
    if type(reply) == 'table' then return reply end
    redis.call('ZADD', uuids, expires, entry[1])
  end
end
redis.call('ZREMRANGEBYSCORE', uuids, 0, string.format('%.0f', now))
redis.call('ZREMRANGEBYRANK', uuids, 0, -1 - ARGV[3])
local last = redis.call('ZRANGE', uuids, -1, -1, 'WITHSCORES')[2]
if last then redis.call('PEXPIREAT', uuids, last) end
"""

# ARGV: the two groups, and a consumer's name. That one gets the unacked entries as if it had died
# in 1970, so the first member sorts them by key, as it does any dead member's.
_COPY_GROUP = _scripts.COMMON + """
local known, new = groups(), ARGV[2]
local source = known[ARGV[1]]
if not source or known[new] then return end
redis.call('XGROUP', 'CREATE', stream, new, source['last-delivered-id'],
  'ENTRIESREAD', source['entries-read'] or -1)
for _, pending in ipairs(redis.call('XPENDING', stream, ARGV[1], '-', '+', ALL)) do
  redis.call('XCLAIM', stream, new, ARGV[3], 0, pending[1],
    'TIME', 1, 'RETRYCOUNT', 0, 'FORCE', 'JUSTID')
end
"""

# fmt: on


async def publish_once(
    server: Server, writer: Writer, topic: str, messages: Sequence[Message], remember: float
) -> None:
    """Add the messages whose uuids are not remembered, in one script."""
    prefix = prefix_for("once:v1", topic)
    keys = [topic, f"{prefix}:uuids", f"{prefix}:absent"]
    packed = msgpack.packb(writer.encode(topic, messages, False), use_bin_type=False)
    await server.run(_PUBLISH_ONCE, keys, packed, int(remember * 1000), _MOST_UUIDS)


async def groups_of(server: Server, topic: str) -> list[str]:
    """The stream's groups, in order of name."""
    names = await server.run(_scripts.GROUP_NAMES, [topic])
    return sorted(name.decode(errors="surrogateescape") for name in names)


async def copy_group(server: Server, topic: str, source: str, new: str) -> None:
    """Make a group that has yet to do what `source` has."""
    await server.run(_COPY_GROUP, [topic], source, new, f"headrace:copied{ORDERED}")
