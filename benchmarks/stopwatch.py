"""Timing one message at a time, from the call that publishes it to the handler."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable
from time import perf_counter

from benchmarks.contender import starting_line

WARM_UP = 20


class Stopwatch:
    """The publisher and the handler share a process, and so a clock."""

    def __init__(self, probes: int, pause: Callable[[], float]) -> None:
        self._probes = probes
        self._pause = pause
        self._arrivals: asyncio.Queue[float] = asyncio.Queue()

    async def handle(self, payload: bytes) -> None:
        self._arrivals.put_nowait(perf_counter())

    async def time(self, publish: Callable[[], Awaitable[object]]) -> float:
        """The median wait, in milliseconds."""
        waits = []
        starting_line()
        for _ in range(WARM_UP + self._probes):
            await asyncio.sleep(self._pause())
            start = perf_counter()
            await publish()
            waits.append(1e3 * (await self._arrivals.get() - start))
        return statistics.median(waits[WARM_UP:])
