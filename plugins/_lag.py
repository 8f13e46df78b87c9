"""Measuring how late the event loop runs."""

from collections.abc import Callable
from time import monotonic

import anyio


async def sample_lag(interval: float, report: Callable[[float], None]) -> None:
    """Sleep for `interval` again and again, and report by how many seconds each sleep overran."""
    while True:
        due = monotonic() + interval
        await anyio.sleep(interval)
        report(max(monotonic() - due, 0.0))
