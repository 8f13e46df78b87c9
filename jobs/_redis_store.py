"""Job state in Redis, shared by every process.

The script cannot be told every key that it needs, since those depend on the order and the clock.
That is safe because all have one hash tag, and no key has the prefix as its name: while a slot is
migrated, both nodes answer TRYAGAIN to a command of several keys that lacks one, so the script
never sees half a queue.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from importlib.resources import files
from itertools import chain, islice
from typing import Any

import anyio
import msgspec

from headrace import BrokerError
from headrace.backend import Merger, retry
from headrace.jobs import _ledger
from headrace.jobs._entries import TOP_PRIORITY, JobEntry
from headrace.jobs._store import ACK, ADMIT, HOLD, Step, share_of
from headrace.pubsub.redis import RedisPubSub

EVENTS_KEPT = 1000

_FORMAT_VERSION = 2


def _script() -> str:
    shared = ("BUCKET", "BUCKETS", "MOST_AT_ONCE", "EVERY", "LONGEST_UNREAD")
    constants = {name: getattr(_ledger, name) for name in (*shared, "WORKER_DIED", "NEVER_RAN")}
    constants |= {"ADMIT": ADMIT, "HOLD": HOLD, "ACK": ACK}
    constants |= {"TOP_PRIORITY": TOP_PRIORITY, "EVENTS_KEPT": EVENTS_KEPT}
    names = JobEntry.__struct_fields__
    defaults = ", ".join(map(json.dumps, JobEntry.__struct_defaults__))
    lines = [
        *(f"local {name} = {json.dumps(value)}" for name, value in constants.items()),
        f"local function entry({', '.join(names)})",
        f"  return {{{', '.join(f'{name} = {name}' for name in names)}}} end",
        f"local function with_defaults(id, n, since) return entry(id, n, since, {defaults}) end",
        "local function decoded(text) return entry(unpack((cmsgpack.unpack(text)))) end",
        f"local function encoded(j) return cmsgpack.pack({{j.{', j.'.join(names)}}}) end",
    ]
    for name in ("_line", "_format_1", "_ledger"):
        lines.append(files("headrace.jobs").joinpath(f"{name}.lua").read_text("utf-8"))
    return "\n".join(lines)


_SCRIPT = _script()


class RedisStore:
    """A `Store` whose concurrent steps share one script call."""

    def __init__(self, redis: RedisPubSub, queue: str, keep_for: int, *, owned: bool) -> None:
        self._redis = redis
        self._owned = owned
        self._prefix = f"headrace:jobs:v{_FORMAT_VERSION}:{{{queue}}}:"
        self._keep_for = keep_for
        self._merger: Merger[tuple[Step, ...], list[Any]] = Merger(self._send, share_of)

    def take(self, *steps: Step) -> Awaitable[list[Any]]:
        return self._merger.call(self._prefix, steps)

    @asynccontextmanager
    async def listening(
        self, channel: str, callback: Callable[[str | None], None]
    ) -> AsyncIterator[None]:
        # No task group, since the block may end in another task than it began in.
        task = asyncio.create_task(
            self._listen(self._prefix + channel, callback), context=Context()
        )
        try:
            yield
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    async def aclose(self) -> None:
        await self._merger.wait_idle()
        if self._owned:
            await self._redis.aclose()

    async def _send(self, prefix: str, calls: list[tuple[Step, ...]]) -> list[list[Any]]:
        keys, steps = [prefix, prefix + "queue"], msgspec.msgpack.encode(list(chain(*calls)))
        while not (packed := await self._redis.run_script(_SCRIPT, keys, self._keep_for, steps)):
            pass  # It has moved some jobs from format 1, and has more to move.
        replies = iter(msgspec.msgpack.decode(packed))
        return [list(islice(replies, len(steps))) for steps in calls]

    async def _listen(self, stream: str, callback: Callable[[str | None], None]) -> None:
        """Follow a stream of job ids. Redis's pub/sub would drop those sent during a reconnect."""

        async def follow() -> None:
            async with self._redis.subscribe(stream) as subscription:
                callback(None)
                while True:
                    events = await subscription.fetch(EVENTS_KEPT)
                    if len(events) >= EVENTS_KEPT // 2:  # The stream may have been trimmed.
                        callback(None)
                    for event in events:
                        for job_id in dict.fromkeys(json.loads(event.json()["ids"])):
                            callback(job_id)

        with suppress(BrokerError, anyio.EndOfStream):
            await retry(follow, lambda *_: None)
        callback(None)  # It is closed, and each listener must meet that error for itself.
