"""News of jobs, pushed from Redis over one connection however many listen."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context

import anyio

from headrace import BrokerError
from headrace._backoff import RECONNECT
from headrace.jobs._redis_script import EVENTS_KEPT
from headrace.pubsub.redis._server import Server, entries_of

_BLOCK = 3.0


class EventFeed:
    """Follows a stream of job ids for as long as anyone listens.

    A stream, since pub/sub would drop what happens during a reconnect.
    """

    def __init__(self, server: Server, key: str) -> None:
        self._server = server
        self._key = key
        self._listeners: list[Callable[[str | None], None]] = []
        self._reader: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def following(self, hear: Callable[[str | None], None]) -> AsyncIterator[None]:
        """Call `hear` with each id, and with None whenever some may have been missed."""
        self._listeners.append(hear)
        if self._reader is None:
            self._reader = asyncio.get_running_loop().create_task(self._read(), context=Context())
        try:
            yield
        finally:
            self._listeners.remove(hear)
            if not self._listeners:
                reader, self._reader = self._reader, None
                reader.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([reader])

    async def _read(self) -> None:
        failures = 0
        while True:
            try:
                command = ("XREVRANGE", self._key, "+", "-", "COUNT", 1)
                newest = await self._server.call(*command, at=self._key)
                self._tell(None)
                failures = 0
                await self._read_after(newest[0][0] if newest else b"0-0")
            except BrokerError as error:
                if error.permanent:
                    self._tell(None)  # Each listener then meets the error for itself.
                failures += 1
                await anyio.sleep(RECONNECT.delay(failures))

    async def _read_after(self, position: bytes) -> None:
        while True:
            command = ("XREAD", "BLOCK", int(_BLOCK * 1000), "STREAMS", self._key, position)
            entries = entries_of(await self._server.call(*command, at=self._key, blocks_for=_BLOCK))
            if len(entries) >= EVENTS_KEPT:
                self._tell(None)
            for entry_id, (_, ids) in entries:
                position = entry_id
                for job_id in dict.fromkeys(json.loads(ids)):
                    self._tell(job_id)

    def _tell(self, job_id: str | None) -> None:
        for hear in self._listeners:
            hear(job_id)
