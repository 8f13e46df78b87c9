"""Timing one message at a time, from the call that publishes it to the handler."""

import asyncio
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter

WARM_UP = 100


@dataclass(frozen=True)
class Latency:
    """In microseconds."""

    median: float
    p99: float

    def __str__(self) -> str:
        return f"median {self.median:,.0f} µs, p99 {self.p99:,.0f} µs"


class Stopwatch:
    """The publisher and the handler share a process, and so a clock."""

    def __init__(self, probes: int, pause: Callable[[], float]) -> None:
        self._probes = probes
        self._pause = pause
        self._arrivals: asyncio.Queue[float] = asyncio.Queue()

    async def handle(self, payload: bytes) -> None:
        self._arrivals.put_nowait(perf_counter())

    async def time(self, publish: Callable[[], Awaitable[object]]) -> Latency:
        waits = []
        for _ in range(WARM_UP + self._probes):
            await asyncio.sleep(self._pause())
            start = perf_counter()
            await publish()
            waits.append(1e6 * (await self._arrivals.get() - start))
        percentiles = statistics.quantiles(waits[WARM_UP:], n=100)
        return Latency(median=percentiles[49], p99=percentiles[98])
