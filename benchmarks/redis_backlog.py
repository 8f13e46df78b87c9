"""Prefilled streams, in a Redis of their own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from redis import Redis

from benchmarks.environments import Environment, current
from benchmarks.redis_contenders import GROUP, INPUT, OUTPUT, PAYLOAD
from benchmarks.rounds import paired, sized
from benchmarks.trial import throughput
from tests.support import RedisServer

_BYTES_PER_FILL = 16 * 2**20

# Redis fills a stream by itself several times faster than a client could.
_FILL = """
local first, last, payload, keys = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local hot_every = tonumber(ARGV[5])
math.randomseed(first)
for number = first, last do
  local uuid = string.format('00000000-0000-4000-8000-%012d', number)
  local entry = {'_watermill_message_uuid', uuid, 'metadata', '', 'payload', payload}
  if keys > 0 then entry[7], entry[8] = 'key', 'customer-' .. math.random(keys) end
  if hot_every > 0 and number % hot_every == 0 then entry[8] = 'hot' end
  redis.call('XADD', KEYS[1], '*', unpack(entry))
end
"""


class RedisBacklog:
    """All that some streams hold. With `relay`, each entry must yield one in the output."""

    def __init__(
        self, url: str, client: Redis, topics: Sequence[str], group: str, *, relay: bool
    ) -> None:
        self.url = url
        self.size = 0
        self._client = client
        self._topics = topics
        self._group = group
        self._relay = relay
        self._unfinished: list[tuple[str, bytes]] = []

    def add(
        self,
        count: int,
        payload: bytes = PAYLOAD,
        *,
        keys: int = 0,
        hot_every: int = 0,
    ) -> None:
        """Append entries in Watermill's format to every stream, with one of `keys` at random.

        With `hot_every`, every so many has the key "hot" instead.
        """
        step = _BYTES_PER_FILL // len(payload)
        for topic in self._topics:
            end = (start := self._client.xlen(topic)) + count
            for first in range(start, end, step):
                last = min(first + step, end) - 1
                self._client.eval(_FILL, 1, topic, first, last, payload, keys, hot_every)

    def rewind(self) -> None:
        client = self._client
        client.delete(OUTPUT, *client.keys("headrace:keys:*"))
        for topic in self._topics:
            client.xgroup_destroy(topic, self._group)
            client.xgroup_create(topic, self._group, id="0")
        self.size = sum(map(client.xlen, self._topics))
        self._unfinished = [(t, client.xrevrange(t, count=1)[0][0]) for t in self._topics]

    def server_seconds(self) -> float:
        """The CPU time that Redis has used."""
        cpu = self._client.info("cpu")
        return cpu["used_cpu_user"] + cpu["used_cpu_sys"]

    def begun(self) -> bool:
        [group] = self._client.xinfo_groups(self._topics[0])
        return group["last-delivered-id"] != b"0-0"

    def drained(self) -> bool:
        # One stream at a time, so that watching a hundred costs no more than watching one.
        while self._unfinished:
            topic, last_id = self._unfinished[-1]
            [group] = self._client.xinfo_groups(topic)
            if group["pending"] or group["last-delivered-id"] != last_id:
                return False
            self._unfinished.pop()
        if (outputs := self._client.xlen(OUTPUT)) != (expected := self.size if self._relay else 0):
            raise RuntimeError(f"all is acked with {outputs} outputs stored, not {expected}")
        return True


@contextmanager
def redis_backlog(
    count: int = 0,
    payload: bytes = PAYLOAD,
    *,
    keys: int = 0,
    topics: Sequence[str] = (INPUT,),
    group: str = GROUP,
    relay: bool = False,
    kind: type[RedisServer] = RedisServer,
) -> Iterator[RedisBacklog]:
    """A new Redis with `count` entries in each of `topics`."""
    with kind() as server, Redis.from_url(server.url) as client:
        backlog = RedisBacklog(server.url, client, topics, group, relay=relay)
        backlog.add(count, payload, keys=keys)
        yield backlog


@contextmanager
def new_redis(kind: type[RedisServer] = RedisServer) -> Iterator[str]:
    with kind() as server:
        yield server.url


class Entrant(NamedTuple):
    """A slow contender gets fewer of the same messages, so that each trial lasts about a second."""

    contender: Callable
    count: int
    where: Environment = current


def race(
    rounds: int, entrants: Mapping[str, Entrant], backlog_of: Callable = redis_backlog
) -> dict[str, list[float]]:
    """Messages a second for each contender, which is called with its backlog's URL."""

    def trial(contender: Callable, count: int, where: Environment) -> float:
        with backlog_of(sized(count)) as backlog:
            return throughput(partial(contender, backlog.url), backlog, where=where)

    return paired(rounds, {name: partial(trial, *entrant) for name, entrant in entrants.items()})
