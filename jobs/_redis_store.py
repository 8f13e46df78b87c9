"""Job state in Redis, shared by every process."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from itertools import chain
from typing import Any

import anyio

from headrace import BrokerError
from headrace.backend import Merger, retry
from headrace.jobs._errors import IntakePaused
from headrace.jobs._redis_script import EVENTS_KEPT, QUEUE_KEYS, STEPS
from headrace.jobs._store import Outcome, Record, Tally
from headrace.pubsub.redis import RedisPubSub

Argument = bytes | str | int
_Step = tuple[str, bytes, Argument, Argument, Argument]

_FORMAT_VERSION = 1
_STEPS_PER_CALL = 200
_FOR_EVER = 100 * 365 * 86400  # Much more would overflow in Redis.
_IN_MILLISECONDS = frozenset({"waited", "ran", "busy"})


class RedisStore:
    """A `Store` whose concurrent steps share one script call."""

    def __init__(self, redis: RedisPubSub, queue: str, keep_for: float, *, owned: bool) -> None:
        self._redis = redis
        self._owned = owned
        self._prefix = f"headrace:jobs:v{_FORMAT_VERSION}:{{{queue}}}:"
        self._keep_for = _milliseconds(keep_for)
        self._merger = Merger(self._send, share=lambda _: 1 / _STEPS_PER_CALL)

    async def create(self, job_id: str, ttl: float | None) -> bool:
        reply = await self._step("create", job_id, "" if ttl is None else _milliseconds(ttl))
        if isinstance(reply, bytes):
            raise IntakePaused(_text(reply) or "")
        return bool(reply)

    async def confirm(self, job_id: str) -> None:
        await self._step("confirm", job_id)

    async def claim(self, job_id: str, uuid: str, run: str, max_attempts: int) -> Record | None:
        return _brief(await self._step("claim", job_id, _raw(uuid), run, max_attempts))

    async def progress(self, job_id: str, run: str, stage: str) -> None:
        await self._step("progress", job_id, run, _raw(stage))

    async def finish(self, job_id: str, run: str, outcome: Outcome, detail: bytes) -> Record | None:
        return _brief(await self._step("finish", job_id, run, outcome, detail))

    async def cancel(self, job_id: str) -> bool | None:
        reply = await self._step("cancel", job_id)
        return None if reply is None else bool(reply)

    async def read(self, job_id: str) -> tuple[Record, Tally] | None:
        if (reply := await self._step("read", job_id)) is None:
            return None
        (state, attempts, error), stage, result, ahead, ran_for, expires_in, tally = reply
        record = Record(
            state.decode(),
            attempts,
            _text(error),
            _text(stage),
            result or None,
            ahead,
            ran_for / 1000,
            None if expires_in is None else expires_in / 1000,
        )
        return record, _summed(tally)

    async def overview(self) -> tuple[int, int, str | None, Tally]:
        queued, running, paused, tally = await self._step("overview", "")
        return queued, running, _text(paused), _summed(tally)

    async def set_paused(self, reason: str | None) -> None:
        await self._step("pause", "", _raw(reason or ""))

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

    def _step(
        self, name: str, job_id: str, a: Argument = "", b: Argument = "", c: Argument = ""
    ) -> Awaitable[Any]:
        return self._merger.call(self._prefix, (name, _raw(job_id), a, b, c))

    async def _send(self, prefix: str, steps: list[_Step]) -> Any:
        # An id that is not UTF-8 is declared under a near name, which is in the same slot.
        jobs = dict.fromkeys(f"job:{step[1].decode(errors='replace')}" for step in steps if step[1])
        keys = [prefix + name for name in ("", *QUEUE_KEYS, *jobs)]
        return await self._redis.run_script(STEPS, keys, self._keep_for, *chain(*steps))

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


def _brief(reply: Any) -> Record | None:
    return None if reply is None else Record(reply[0].decode(), reply[1], _text(reply[2]))


def _summed(pairs: list[bytes]) -> Tally:
    total: defaultdict[str, float] = defaultdict(float)
    for field, amount in zip(pairs[::2], pairs[1::2], strict=True):
        name = field.decode()
        total[name] += int(amount) / (1000 if name in _IN_MILLISECONDS else 1)
    return total


def _milliseconds(seconds: float) -> int:
    return max(round(min(seconds, _FOR_EVER) * 1000), 1)


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _text(raw: bytes | None) -> str | None:
    return raw.decode("utf-8", "surrogatepass") if raw else None
