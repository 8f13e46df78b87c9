"""A group as one member reaches it: the names of its state, and its scripts."""

import hashlib
import os
import secrets
import socket
from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import quote

import msgpack

from headrace import BrokerError
from headrace.pubsub.redis._group_scripts import STATE
from headrace.pubsub.redis._names import prefix_for
from headrace.pubsub.redis._server import RefusedError, Server

_LONGEST_DELAY = 300.0  # TCP gives up on a closed connection's data well within this.
_LONGEST_CACHED = 100


class Group:
    """Runs the scripts of `_group_scripts` for one consumer.

    Attributes:
        state: The group's Redis keys, by role. It is emptied if this user may not touch them.
        members: The key that lists its live members.
    """

    def __init__(self, server: Server, topic: str, name: str) -> None:
        self.server = server
        self.topic = topic
        self.name = name
        self.consumer = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        prefix = f"{prefix_for('keys:v1', topic)}:{quote(name)}"
        self.state = {role: f"{prefix}:{role}" for role in STATE}
        self.members = f"{prefix}:members"
        self._unanswered = 0
        self._fenced_until = 0.0

    async def run(self, script: str, arguments: object) -> Any:
        """The script's result. If it gets no answer, it cannot take effect after a later one."""
        packed = msgpack.packb(arguments, use_bin_type=False)  # Lua knows only one kind of string.
        keys = [self.topic, *self.state.values()]
        fence = self._unanswered, int(_LONGEST_DELAY * 1000) * (monotonic() < self._fenced_until)
        try:
            return await self.server.run(script, keys, self.name, self.consumer, packed, *fence)
        except BrokerError as error:
            if not isinstance(error, RefusedError):
                self._unanswered += 1
                self._fenced_until = monotonic() + _LONGEST_DELAY
            raise


def lane_of(key: str) -> bytes:
    """A key's name in a group's state, as the scripts make it too. Keys may be long, or secret."""
    return _cached_hash(key) if len(key) <= _LONGEST_CACHED else _hash(key)


def _hash(key: str) -> bytes:
    digest = hashlib.sha1(key.encode("utf-8", "surrogateescape"), usedforsecurity=False)
    return digest.hexdigest()[:16].encode()


_cached_hash = lru_cache(maxsize=4096)(_hash)
