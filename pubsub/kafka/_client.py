"""What one event loop has of a `KafkaPubSub`: a thread, and the cluster and writer on it."""

import asyncio
from weakref import WeakSet

import anyio

from headrace.pubsub.kafka._cluster import Cluster
from headrace.pubsub.kafka._options import Options
from headrace.pubsub.kafka._thread import LoopThread, wait_ended
from headrace.pubsub.kafka._writer import Writer

_STOP_TIMEOUT = 0.3
_LEAVE_TIMEOUT = 3.0


class Client:
    """Use the coroutines of `cluster` and `writer` through `call`."""

    def __init__(self, options: Options) -> None:
        self.options = options.for_running_loop()
        self.cluster = Cluster(self.options)
        self.writer = Writer(self.cluster)
        self._thread = LoopThread()
        self.call = self._thread.call
        self._leaving: WeakSet[LoopThread] = WeakSet()

    def await_at_close(self, thread: LoopThread) -> None:
        """Have `aclose` see to it that a thread which was told to end is gone."""
        self._leaving.add(thread)

    async def aclose(self) -> None:
        """Wait for the publishes under way, each by its deadline, and end the threads."""
        if not self._thread.is_open:
            return
        try:
            await self.call(self.writer.wait_idle)
            await wait_ended(self._leaving, _LEAVE_TIMEOUT)
        finally:
            self._thread.end(self._stop, _STOP_TIMEOUT)
            for thread in self._leaving:
                thread.abort()
            with anyio.CancelScope(shield=True):
                await wait_ended([self._thread, *self._leaving], 2 * _STOP_TIMEOUT)

    async def _stop(self) -> None:
        await asyncio.gather(self.writer.stop(), self.cluster.stop())
