"""Naming what blocks the event loop."""

import sys
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial

import anyio
import anyio.to_thread

from headrace import HandlerFunc, Message, Router
from headrace.lowlevel import (
    HandlerContext,
    Log,
    background,
    check_duration,
    handler_context,
    router_context,
)
from headrace.plugins._lag import sample_lag
from headrace.plugins._stack import describe_stack, running_frames

_CHECKS_PER_THRESHOLD = 5
_BUSY_SHARE = 0.1  # of a pause spent on the CPU, above which the process was not frozen


class LoopMonitor:
    """Logs the handler and the line that keep the event loop from turning for `threshold` seconds.

    A watchdog thread does the looking, so the line is logged even if the loop never recovers. If
    that thread was held up too, and no CPU time was used, it logs that the process was frozen.

    A block in a task that a handler started is logged with its line, but without the handler's
    name. C code that sleeps without releasing the GIL is reported as a frozen process.
    """

    def __init__(self, threshold: float | timedelta = 0.25) -> None:
        self._threshold = check_duration("threshold", threshold)

    @asynccontextmanager
    async def __call__(self, router: Router) -> AsyncIterator[None]:
        router_context(router).middlewares.insert(0, _mark_calls)
        watchdog = _Watchdog(self._threshold, router_context(router).log)
        thread = threading.Thread(target=watchdog.watch, name="headrace-watchdog", daemon=True)
        thread.start()
        try:
            async with background(partial(sample_lag, watchdog.interval, watchdog.heartbeat)):
                yield
        finally:
            watchdog.stopped.set()
            await anyio.to_thread.run_sync(thread.join)


def _mark_calls(handle: HandlerFunc) -> HandlerFunc:
    return partial(_call, handle, handler_context())


async def _call(
    handle: HandlerFunc, context: HandlerContext, message: Message
) -> Sequence[Message]:
    """Another thread cannot read a call's context variables, but it can find this frame."""
    return await handle(message)


class _Watchdog:
    """`heartbeat` is called on the event loop, and `watch` in another thread."""

    def __init__(self, threshold: float, log: Log) -> None:
        self.interval = threshold / _CHECKS_PER_THRESHOLD
        self.stopped = threading.Event()
        self._threshold = threshold
        self._log = log
        self._loop_thread = threading.get_ident()
        self._last_beat = time.monotonic()
        self._reported_beat: float | None = None

    def heartbeat(self, lag: float) -> None:
        if self._reported_beat == self._last_beat:
            self._log.info("the event loop runs again", lag=round(lag, 3))
        self._last_beat = time.monotonic()

    def watch(self) -> None:
        checked_at = resumed_at = time.monotonic()
        cpu_then = time.process_time()
        while not self.stopped.wait(self.interval):
            now, cpu_now, last_beat = time.monotonic(), time.process_time(), self._last_beat
            pause = now - checked_at - self.interval
            # C code that keeps the GIL holds this thread up as well, but it burns CPU time.
            if pause >= self._threshold and cpu_now - cpu_then < pause * _BUSY_SHARE:
                resumed_at = now
                self._log.warning(
                    "the whole process was frozen",
                    seconds=round(pause, 3),
                    hint="no handler is at fault: look for swapping, CPU limits or a paused host",
                )
            lag = now - max(last_beat, resumed_at) - self.interval
            if lag >= self._threshold and last_beat != self._reported_beat:
                self._report_block(last_beat, lag)
            checked_at, cpu_then = now, cpu_now

    def _report_block(self, last_beat: float, lag: float) -> None:
        frames = running_frames(sys._current_frames().get(self._loop_thread))  # noqa: SLF001
        if last_beat != self._last_beat:
            return  # The loop has moved on, and these frames are not the cause.
        self._reported_beat = last_beat
        if not frames:
            self._log.warning(
                "the event loop is starved",
                lag=round(lag, 3),
                hint="no task is running: look for threads or processes that take the CPU",
            )
            return
        log, details = self._log, {}
        for frame, _ in frames:
            if frame.f_code is _call.__code__ and "message" in (names := frame.f_locals):
                log, details = names["context"].log, {"uuid": names["message"].uuid}
        log.warning(
            "the event loop is blocked",
            lag=round(lag, 3),
            **details,
            **describe_stack(frames),
            hint="await an async version of that call, or make the handler a plain def",
        )
