"""Adding delayed messages to their stream when they are due."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic

import anyio

from headrace import BrokerError
from headrace.lowlevel import Log, Notifier, background
from headrace.pubsub.redis import _delay_scripts as scripts
from headrace.pubsub.redis._names import delay_keys
from headrace.pubsub.redis._server import RefusedError, Server

_SHORTEST_SLEEP = 0.002
_LONGEST_SLEEP = 60.0  # Meanwhile the server's clock may be set, or `wake` expire unseen.
_AFTER_FAILURE = 1.0
_LONGEST_UNWATCHED = 0.25


class Mover:
    """Every subscription has one, and any may move a message, since that is one script.

    It sleeps until the first message is due. Of an earlier one it learns through the subscription,
    whose blocking read also watches `wake`. So it needs no connection, and is cheap when idle.

    Attributes:
        wake: The stream to watch, with the last id seen there. Empty if this user may not move.
    """

    def __init__(self, server: Server, topic: str, log: Log) -> None:
        self.wake: dict[str, bytes] = {}
        self._server = server
        self._keys = delay_keys(topic)
        self._log = log
        self._move_at = self._watched_at = 0.0
        self._changed = Notifier()

    @asynccontextmanager
    async def running(self, *, warns: bool = True) -> AsyncIterator[None]:
        """Move messages during the block."""
        try:
            await self._move()
        except RefusedError as error:
            if "permission" in error.reply or "can't run" in error.reply:
                if warns:
                    hint = "allow this Redis user TIME, and the keys ~headrace:delayed:*"
                    self._log.warning("this reader cannot deliver delayed messages", hint=hint)
                yield
                return
            self.wake = {self._keys[3]: b"0-0"}
        async with background(self._keep_moving):
            yield

    def watched(self, news: dict[bytes, list[list[bytes]]]) -> None:
        """A read has watched `wake` until now, and brought these entries, by stream."""
        self._watched_at = monotonic()
        for name in self.wake:
            if entries := news.get(name.encode()):
                self.wake[name] = entries[-1][0]
                self._move_now()

    def catch_up(self) -> None:
        """Call it between reads. A busy subscription never blocks, and so watches nothing."""
        if (now := monotonic()) > self._watched_at + _LONGEST_UNWATCHED:
            self._watched_at = now
            self._move_now()

    def _move_now(self) -> None:
        self._move_at = 0.0
        self._changed.notify()

    async def _keep_moving(self) -> None:
        while not self._server.closed:
            with anyio.move_on_after(max(self._move_at - monotonic(), 0)):
                await self._changed.until(lambda: not self._move_at)
            try:
                await self._move()
            except BrokerError as error:
                if isinstance(error, RefusedError):  # The subscription reports an outage.
                    self._log.warning("could not deliver delayed messages", error=str(error))
                self._move_at = monotonic() + _AFTER_FAILURE
                await anyio.sleep(_AFTER_FAILURE)
            await anyio.sleep(_SHORTEST_SLEEP)

    async def _move(self) -> None:
        self._move_at = monotonic() + _LONGEST_SLEEP
        woken_by, *due_in = await self._server.run(scripts.MOVE, self._keys)
        self.wake[self._keys[3]] = woken_by
        if due_in:
            self._move_at = min(self._move_at, monotonic() + due_in[0] / 1e6)
