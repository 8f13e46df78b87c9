"""Job state in Redis, shared by every process.

The script cannot be told every key that it needs, since those depend on the order and the clock.
That is safe because all have one hash tag, and no key has the prefix as its name: while a slot is
migrated, both nodes answer TRYAGAIN to a command of several keys that lacks one, so the script
never sees half a queue.
"""

import re
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

import anyio
import msgspec

from headrace import BrokerError
from headrace.backend import decode_text, encode_text, retry
from headrace.jobs import _commands, _entries, _life, _store
from headrace.jobs._entries import JobEntry
from headrace.jobs._store import Call, Channel, JobStore, Listener

EVENTS_KEPT = 1000

_QUEUES = "headrace:jobs:queues"
_ADD_QUEUE = "#!lua flags=allow-oom\nreturn redis.call('SADD', KEYS[1], ARGV[1])"
_LIST_QUEUES = "return redis.call('SMEMBERS', KEYS[1])"


@cache
def script(*, submits: bool) -> str:
    """The commands' Lua. A full Redis refuses the form that `submits`, and runs the other."""
    body = "\n".join(
        files("headrace.jobs").joinpath(f"{name}.lua").read_text("utf-8")
        for name in ("_order", "_format_1", "_life", "_commands")
    )
    defaults = ["", 0, 0, *JobEntry.__struct_defaults__]
    known = vars(_entries) | vars(_life) | vars(_commands) | vars(_store) | globals()
    known |= {"DEFAULTS": defaults, "ADMITS": not submits}
    lines = [
        "#!lua" if submits else "#!lua flags=allow-oom",
        *(
            f"local {name} = {_literal(known[name])}"
            for name in sorted(known.keys() & set(re.findall(r"\b[A-Z_]{4,}\b", body)))
        ),
        "local function shown_of(job) return {"
        + ", ".join(f"{name} = job.{name}" for name in _commands.SHOWN)
        + "} end",
    ]
    index = {name: number for number, name in enumerate(JobEntry.__struct_fields__, 1)}
    text = "\n".join([*lines, body])
    return re.sub(r"\b(job|other)\.(\w+)", lambda field: f"{field[1]}[{index[field[2]]}]", text)


def _literal(value: object) -> str:
    if isinstance(value, frozenset):
        return "{" + ", ".join(f"{name} = true" for name in sorted(value)) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return msgspec.json.encode(value).decode()


class RedisStore(JobStore):
    """Concurrent calls share one script call."""

    _is_listed = False

    @property
    def _prefix(self) -> str:
        return f"headrace:jobs:v2:{{{self.queue}}}:"

    async def queues(self) -> list[str]:
        return sorted(map(decode_text, await self.backend.run_script(_LIST_QUEUES, [_QUEUES])))

    def _call(self, call: Call) -> Awaitable[Any]:
        if call[1] and call[1][0][0] == "submit":  # It goes behind those in the inbox by itself.
            return self._merger.call("submit", (False, call[1]))
        return self._merger.call("", call)

    async def _send(self, kind: str, calls: list[Call]) -> list[Any]:
        if not self._is_listed and any(s[0] in ("submit", "renew") for _, c in calls for s in c):
            await self.backend.run_script(_ADD_QUEUE, [_QUEUES], encode_text(self.queue))
            self._is_listed = True
        keys, packed = [self._prefix, self._prefix + "queue"], msgspec.msgpack.encode(calls)
        lua = script(submits=bool(kind))
        while not (replies := await self.backend.run_script(lua, keys, self.keep_for, packed)):
            pass  # It has moved some jobs from format 1, and has more to move.
        return msgspec.msgpack.decode(replies, type=list)

    async def _listen(self, channel: Channel, listener: Listener) -> None:
        """Follow a stream of job ids. Redis's pub/sub would drop those sent during a reconnect."""

        async def follow() -> None:
            async with self.backend.subscribe(self._prefix + channel) as subscription:
                listener(None)
                while True:
                    events = await subscription.fetch(EVENTS_KEPT)
                    if len(events) >= EVENTS_KEPT // 2:  # The stream may have been trimmed.
                        listener(None)
                    for event in events:
                        for job_id in msgspec.json.decode(event.json()["ids"]):
                            listener(job_id)

        with suppress(BrokerError, anyio.EndOfStream):
            await retry(follow, lambda *_: None)
        listener(None)  # It is closed, and each listener must meet that error for itself.
