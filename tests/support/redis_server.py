"""A real redis-server."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from tests.support.availability import BrokerUnavailable
from tests.support.ports import free_port
from tests.support.programs import provide, provide_release
from tests.support.server import Server


class RedisServer(Server):
    """Redis on a free loopback port, keeping nothing on disk.

    `extra_args` come last on the command line, so they win: `RedisServer("--appendonly", "yes")`.
    A relative path in them is inside `directory`. With `sentinel_config` it runs as a Sentinel.
    """

    ready_line = "Ready to accept connections"

    def __init__(
        self, *extra_args: object, password: str | None = None, sentinel_config: Path | None = None
    ) -> None:
        super().__init__()
        self.port = free_port()
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = f"redis://{login}127.0.0.1:{self.port}"
        if sentinel_config:
            self.ready_line = "+monitor"
        self._args = [
            *((sentinel_config, "--sentinel") if sentinel_config else ()),
            *("--bind", "127.0.0.1"),
            *("--port", self.port),
            *("--save", ""),
            *("--requirepass", password or ""),
            *extra_args,
        ]

    def _prepare(self) -> list[str]:
        return [_binary(), *map(str, self._args)]


class OldRedisServer(RedisServer):
    """Redis 6.2, which is too old for a consumer group of ours."""

    def _prepare(self) -> list[str]:
        return [provide_release("redis-server", "6.2"), *map(str, self._args)]


@contextmanager
def shared_redis() -> Iterator[str]:
    """The URL of a Redis that tests may share: $HEADRACE_REDIS_URL, else a fresh server's."""
    if url := os.environ.get("HEADRACE_REDIS_URL"):
        yield url
    else:
        with RedisServer() as server:
            yield server.url


def _binary() -> str:
    if not (chosen := os.environ.get("HEADRACE_REDIS_SERVER")):
        return provide("redis-server", debian="redis-server", conda="redis-server")
    if not (path := shutil.which(chosen)):
        raise BrokerUnavailable(f"HEADRACE_REDIS_SERVER is {chosen!r}, which is not a program")
    # Not resolved: on Debian it is a link, and the program acts on the name it is called by.
    return str(Path(path).absolute())
