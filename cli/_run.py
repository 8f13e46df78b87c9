"""Running a router in this process."""

import gc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.util import find_spec

import anyio

from headrace import CloseTimeoutError, HeadraceError, Router
from headrace.cli._exit import Status, status_of
from headrace.cli._target import load
from headrace.lowlevel import (
    abandon_threads_at_exit,
    background,
    describe,
    on_worker_start,
    router_context,
)
from headrace.plugins import SignalsHandler

_Plugin = Callable[[Router], object]

# More than a full window of messages holds, so that most are freed before any collection sees them.
# It is no higher since garbage in cycles, which may hold payloads, waits that long.
_OBJECTS_PER_COLLECTION = 10_000


def run(reference: str, *plugins: _Plugin) -> Status:
    """Run the router, with `plugins` after its own, until it closes. A fatal error is logged."""
    options = {"use_uvloop": find_spec("uvloop") is not None}
    # Before the import, so that a program that sets its own threshold has the last word.
    on_worker_start(collect_less_often := partial(gc.set_threshold, _OBJECTS_PER_COLLECTION))
    collect_less_often()
    return anyio.run(_serve, load(reference), plugins, backend_options=options)


async def _serve(
    get_router: Callable[[], Awaitable[Router]], plugins: tuple[_Plugin, ...]
) -> Status:
    router = await get_router()
    router.add_plugin(_handle_signals, _freeze_heap, *plugins)
    try:
        await router.run()
    except Exception as error:
        # Our own errors say all that there is to say. Any other needs its traceback.
        cause = None if isinstance(error, HeadraceError) else error
        router_context(router).log.error("router failed", cause, error=describe(error))
        if isinstance(error, CloseTimeoutError):
            abandon_threads_at_exit()
        return status_of(error)
    return Status.OK


@asynccontextmanager
async def _freeze_heap(router: Router) -> AsyncIterator[None]:
    """Have the garbage collector pass over what start-up made, which is most of the heap."""

    async def freeze() -> None:
        await router.wait_running()
        gc.collect()
        gc.freeze()

    try:
        async with background(freeze):
            yield
    finally:
        gc.unfreeze()  # Or objects in cycles would not be finalised at exit.


def _handle_signals(router: Router) -> object:
    """Act as a `SignalsHandler`, unless the router has one, if only from another plugin."""
    if any(isinstance(plugin, SignalsHandler) for plugin in router_context(router).plugins):
        return None
    return SignalsHandler()(router)
