"""Job state in Redis, shared by every process."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any

import anyio

from headrace import BrokerError
from headrace.jobs._errors import IntakePaused
from headrace.jobs._redis_events import EventFeed
from headrace.jobs._redis_script import STEPS
from headrace.jobs._store import Outcome, Record, Tally
from headrace.pubsub.redis._server import Argument, Server

_FORMAT_VERSION = 1
_STEPS_PER_CALL = 200
_FOR_EVER = 100 * 365 * 86400  # Much more would overflow in Redis.
_IN_MILLISECONDS = frozenset({"waited", "ran", "busy"})


class RedisStore:
    """A `Store` whose concurrent steps share one script call."""

    def __init__(self, server: Server, queue: str, keep_for: float, *, owns_server: bool) -> None:
        self._server = server
        self._owns_server = owns_server
        self._prefix = f"headrace:jobs:v{_FORMAT_VERSION}:{{{queue}}}:"
        self._keep_for = _milliseconds(keep_for)
        self._waiting: deque[tuple[tuple[Argument, ...], asyncio.Future[Any]]] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._feeds = {c: EventFeed(server, self._prefix + c) for c in ("changes", "interrupts")}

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

    def listening(
        self, channel: str, hear: Callable[[str | None], None]
    ) -> AbstractAsyncContextManager[None]:
        return self._feeds[channel].following(hear)

    async def aclose(self) -> None:
        if self._sender is not None:
            await asyncio.wait([self._sender])
        if self._owns_server:
            await self._server.aclose()

    def _step(
        self, name: str, job_id: str, a: Argument = "", b: Argument = "", c: Argument = ""
    ) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        self._waiting.append(((name, _raw(job_id), a, b, c), reply := loop.create_future()))
        if self._sender is None:
            self._sender = loop.create_task(self._send_steps(), context=Context())
        return reply

    async def _send_steps(self) -> None:
        """Steps are taken in order, also those whose callers have been cancelled."""
        waiting = self._waiting
        batch = []
        failure = BrokerError("the call to Redis was cancelled")
        try:
            while batch := [waiting.popleft() for _ in range(min(len(waiting), _STEPS_PER_CALL))]:
                arguments = (value for step, _ in batch for value in step)
                replies = await self._server.run(STEPS, [self._prefix], self._keep_for, *arguments)
                for (_, future), reply in zip(batch, replies, strict=True):
                    if not future.done():
                        future.set_result(reply)
                await anyio.lowlevel.checkpoint()  # Lets those just answered join the next call.
        except BrokerError as error:
            failure = error
        finally:
            self._sender = None
            for _, future in (*batch, *waiting):
                if not future.done():
                    future.set_exception(BrokerError(str(failure), permanent=failure.permanent))
            waiting.clear()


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
