"""A group as one member reaches it: the names of its state, and its scripts."""

import hashlib
import math
import os
import secrets
import socket
from collections.abc import Iterable, Sequence
from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import quote

from headrace import BrokerError
from headrace.backend import encode_text
from headrace.pubsub.redis._names import prefix_for
from headrace.pubsub.redis._refusals import RefusedError
from headrace.pubsub.redis._scripts import lua, pack
from headrace.pubsub.redis._server import Server

ORDERED = ":ordered"  # ends the name of a consumer that keeps keys in order
ALONE = b"-"  # in place of a lane: the entry's own
MOST_ENTRIES = 1000  # in one script; Lua unpacks at most 7,999 values

_STATE = ("owners", "waiting", "due", "failures", "wake", "fences", "absent")
_LONGEST_DELAY_MS = 300_000  # TCP gives up on a closed connection's data well within this.
_LONGEST_CACHED = 100


class Group:
    """Runs a member's scripts, which _member.lua and _lanes.lua describe.

    Attributes:
        member: The member's name in `members`. It tells the others how long its lease is.
        consumer: Its name in the consumer group, which may gain `ORDERED`.
        state: The group's Redis keys, by role.
        members: The key that lists its live members.
    """

    def __init__(self, server: Server, topic: str, name: str, lease: float) -> None:
        self.server = server
        self.topic = topic
        self.name = name
        self.lease_ms = math.ceil(lease * 1000)
        process = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
        self.member = self.consumer = f"{process}-{self.lease_ms}ms"
        prefix = f"{prefix_for('keys:v1', topic)}:{quote(name)}"
        self.state = {role: f"{prefix}:{role}" for role in _STATE}
        self.members = f"{prefix}:members"
        self._keys = [*self.state.values(), self.members]
        self._unanswered = 0
        self._fenced_until = 0.0

    async def run(
        self,
        script: str,
        arguments: object,
        witnesses: Iterable[bytes] = (),
        keys: Sequence[str] | None = None,
    ) -> Any:
        """The script's result. If it gets no answer, it cannot take effect after a later one.

        It is refused as `REWOUND` unless the witnesses hold. `keys` replace the group's own.
        """
        keys = [self.topic, *(self._keys if keys is None else keys)]
        values = self.name, self.consumer, pack(arguments), pack(list(witnesses))
        fence = self._unanswered, _LONGEST_DELAY_MS * (monotonic() < self._fenced_until)
        try:
            return await self.server.run(lua(script), keys, *values, *fence)
        except BrokerError as error:
            if not isinstance(error, RefusedError):
                self._unanswered += 1
                self._fenced_until = monotonic() + _LONGEST_DELAY_MS / 1000
            raise


def lane_of(key: str) -> bytes:
    """A key's name in a group's state, as the scripts make it too. Keys may be long, or secret."""
    return _cached_hash(key) if len(key) <= _LONGEST_CACHED else _hash(key)


def _hash(key: str) -> bytes:
    return hashlib.sha1(encode_text(key), usedforsecurity=False).hexdigest()[:16].encode()


_cached_hash = lru_cache(maxsize=4096)(_hash)
