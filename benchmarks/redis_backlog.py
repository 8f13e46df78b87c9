"""A prefilled stream, in a Redis of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

from redis import Redis

from benchmarks.redis_contenders import GROUP, INPUT, OUTPUT, entry
from tests.support import RedisServer

_PAYLOAD = b"x" * 256
_FILL_BATCH = 10_000


class RedisBacklog:
    """`size` entries in Watermill's format. With `relay`, each must yield one in the output."""

    def __init__(self, url: str, client: Redis, size: int, *, relay: bool) -> None:
        self.url = url
        self.size = size
        self.server = f"Redis {client.info('server')['redis_version']}"
        self._client = client
        self._outputs = size if relay else 0
        for filled in range(0, size, _FILL_BATCH):
            pipeline = client.pipeline(transaction=False)
            for _ in range(min(_FILL_BATCH, size - filled)):
                pipeline.xadd(INPUT, entry(str(uuid4()), _PAYLOAD))
            self._last_id = pipeline.execute()[-1]

    def rewind(self) -> None:
        self._client.delete(OUTPUT)
        self._client.xgroup_destroy(INPUT, GROUP)
        self._client.xgroup_create(INPUT, GROUP, id="0")

    def begun(self) -> bool:
        [group] = self._client.xinfo_groups(INPUT)
        return group["last-delivered-id"] != b"0-0"

    def drained(self) -> bool:
        [group] = self._client.xinfo_groups(INPUT)
        if group["pending"] or group["last-delivered-id"] != self._last_id:
            return False
        if (outputs := self._client.xlen(OUTPUT)) != self._outputs:
            raise RuntimeError(f"all is acked with {outputs} outputs stored, not {self._outputs}")
        return True


@contextmanager
def redis_backlog(size: int, *, relay: bool = False) -> Iterator[RedisBacklog]:
    with RedisServer() as server, Redis.from_url(server.url) as client:
        yield RedisBacklog(server.url, client, size, relay=relay)
