"""Adding delayed messages to their stream when they are due."""

from contextlib import AbstractAsyncContextManager
from time import monotonic

import anyio

from headrace import BrokerError
from headrace.lowlevel import Log, Notifier, background
from headrace.pubsub.redis._names import delay_keys
from headrace.pubsub.redis._refusals import RefusedError
from headrace.pubsub.redis._scripts import lua
from headrace.pubsub.redis._server import Server

_SHORTEST_SLEEP = 0.002
_LONGEST_SLEEP = 60.0  # Meanwhile the server's clock may be set, or `wake` expire unseen.
_AFTER_FAILURE = 1.0
_LONGEST_UNWATCHED = 0.25


class Mover:
    """Every subscription has one, and any may move a message, since that is one script.

    It sleeps until the first message is due. Of an earlier one it learns through the subscription,
    whose blocking read also watches `wake`. So it needs no connection, and is cheap when idle.

    Attributes:
        wake: The stream to watch, with the last id seen there.
    """

    def __init__(self, server: Server, topic: str, log: Log) -> None:
        self._server = server
        self._keys = delay_keys(topic)
        self.wake = {self._keys[3]: b"0-0"}
        self._log = log
        self._move_at = self._watched_at = 0.0
        self._changed = Notifier()

    async def start(self) -> None:
        """Move what is due. Raise if this user may not, and leave other refusals to `running`."""
        try:
            await self._move()
        except RefusedError as error:
            if error.denied:
                raise
            self._move_at = 0.0

    def running(self) -> AbstractAsyncContextManager[object]:
        """Move messages during the block."""
        return background(self._keep_moving)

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
        woken_by, *due_in = await self._server.run(lua("move_due"), self._keys)
        self.wake[self._keys[3]] = woken_by
        if due_in:
            self._move_at = min(self._move_at, monotonic() + due_in[0] / 1e6)
