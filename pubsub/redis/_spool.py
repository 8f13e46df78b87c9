"""What a spool needs: publishing a uuid once, and starting a group where another is.

Beside the stream, `uuids` is a sorted set of those that were published so, by when each may be
forgotten. `absent` keeps the script out of a slot's migration, as it does a group's.
"""

from collections.abc import Sequence

from headrace import Message
from headrace.pubsub.redis._names import delay_keys, prefix_for
from headrace.pubsub.redis._scripts import lua, pack
from headrace.pubsub.redis._server import Server
from headrace.pubsub.redis._writer import Writer

_MOST_UUIDS = 100_000

# fmt: off

# ARGV: as MessagePack, the arguments of `add_entry` for each message; the ms to remember them for,
# and how many at most.
_PUBLISH_ONCE = lua("_delays") + """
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

_DELAY_NEXT = lua("_delays") + """
if tonumber(ARGV[2]) > tonumber(redis.call('GET', KEYS[7]) or -1) then
  store_all(cmsgpack.unpack(ARGV[1]))
  redis.call('SET', KEYS[7], ARGV[2])
end
"""

# fmt: on


async def publish_once(
    server: Server, writer: Writer, topic: str, messages: Sequence[Message], remember: float
) -> None:
    """Add the messages whose uuids are not remembered, in one script."""
    prefix = prefix_for("once:v1", topic)
    keys = [topic, f"{prefix}:uuids", f"{prefix}:absent"]
    packed = pack(writer.encode(topic, messages, False))
    await server.run(_PUBLISH_ONCE, keys, packed, int(remember * 1000), _MOST_UUIDS)


async def publish_next(
    server: Server, writer: Writer, topic: str, number: int, message: Message
) -> None:
    """Publish a delayed message, unless one of this number or a higher has been."""
    keys = [*delay_keys(topic), f"{prefix_for('delayed:v1', topic)}:number"]
    await server.run(_DELAY_NEXT, keys, pack(writer.encode(topic, [message], True)), number)
