"""Running a router in this process."""

from collections.abc import Awaitable, Callable
from importlib.util import find_spec

import anyio

from headrace import CloseTimeoutError, HeadraceError, Router
from headrace.cli._exit import Status, status_of
from headrace.cli._target import load
from headrace.lowlevel import abandon_threads_at_exit, describe, router_context
from headrace.plugins import SignalsHandler

_Plugin = Callable[[Router], object]


def run(reference: str, *plugins: _Plugin) -> Status:
    """Run the router, with `plugins` after its own, until it closes. A fatal error is logged."""
    options = {"use_uvloop": find_spec("uvloop") is not None}
    return anyio.run(_serve, load(reference), plugins, backend_options=options)


async def _serve(
    get_router: Callable[[], Awaitable[Router]], plugins: tuple[_Plugin, ...]
) -> Status:
    router = await get_router()
    router.add_plugin(_handle_signals, *plugins)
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


def _handle_signals(router: Router) -> object:
    """Act as a `SignalsHandler`, unless the router has one, if only from another plugin."""
    if any(isinstance(plugin, SignalsHandler) for plugin in router_context(router).plugins):
        return None
    return SignalsHandler()(router)
