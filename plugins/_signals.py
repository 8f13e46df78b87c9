"""Closing on SIGINT and SIGTERM."""

import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from headrace import LifecycleError, Router
from headrace.lowlevel import abandon_threads_at_exit, background, router_context

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    log, name = router_context(router).log, signal.Signals(await anext(signals)).name
    log.info("draining; send the signal again to force", signal=name)
    await router.close()
    async for number in signals:
        log.warning("forcing the close", signal=signal.Signals(number).name)
        abandon_threads_at_exit()
        await router.close(timeout=0)
