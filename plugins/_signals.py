"""Closing on SIGINT, SIGTERM and SIGHUP."""

import signal
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from headrace import LifecycleError, Router
from headrace.lowlevel import abandon_threads_at_exit, background, router_context


class SignalsHandler:
    """The first SIGINT or SIGTERM drains the router. A second cancels the calls still running.

    SIGHUP drains it too, unless the program handles or ignores that, as under `nohup`. It never
    cancels, since a terminal that closes may send two.

    The previous signal handlers are put back when the router has closed.
    """

    @asynccontextmanager
    async def __call__(self, router: Router) -> AsyncIterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise LifecycleError(
                "SignalsHandler works only in the main thread: call close() instead"
            )
        previous = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            previous[signal.SIGHUP] = signal.SIG_DFL
        try:
            with anyio.open_signal_receiver(*previous) as signals:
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
        if (name := signal.Signals(number).name) != "SIGHUP":
            log.warning("forcing the close", signal=name)
            abandon_threads_at_exit()
            await router.close(timeout=0)
