"""Closing on SIGINT and SIGTERM."""

import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from headrace import Router
from headrace._errors import LifecycleError
from headrace._tasks import background

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_EXIT_GRACE = 1.0


class SignalsHandler:
    """The first SIGINT or SIGTERM drains the router. A second cancels the calls still running.

    The previous signal handlers are put back when the router has closed.
    """

    @asynccontextmanager
    async def __call__(self, router: Router) -> AsyncIterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise LifecycleError(
                "SignalsHandler works only in the main thread: call close() instead"
            )
        previous = {number: signal.getsignal(number) for number in _SIGNALS}
        try:
            with anyio.open_signal_receiver(*_SIGNALS) as signals:
                async with background(partial(_close_on, signals, router)):
                    yield
        finally:
            for number, handler in previous.items():
                if handler is not None:
                    signal.signal(number, handler)


async def _close_on(signals: AsyncIterator[int], router: Router) -> None:
    name = signal.Signals(await anext(signals)).name
    router._log.info("draining; send the signal again to force", signal=name)
    await router.close()
    async for number in signals:
        router._log.warning("forcing the close", signal=signal.Signals(number).name)
        threading.Thread(target=_end_a_stuck_exit, daemon=True).start()
        await router.close(timeout=0)


def _end_a_stuck_exit() -> None:
    """Python waits at exit for every thread, even one that a forced close has abandoned."""
    threading.main_thread().join()
    time.sleep(_EXIT_GRACE)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
