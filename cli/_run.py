"""Running a router in this process."""

import threading
from collections.abc import Callable
from importlib.util import find_spec

import anyio

from headrace import CloseTimeoutError, HeadraceError, Router
from headrace._errors import describe
from headrace.cli._exit import Status, status_of
from headrace.cli._target import Target, load
from headrace.plugins._signals import SignalsHandler, _end_a_stuck_exit


def run(reference: str, *plugins: Callable[[Router], object]) -> Status:
    """Run the router, with `plugins` after its own, until it closes. A fatal error is logged."""
    options = {"use_uvloop": find_spec("uvloop") is not None}
    return anyio.run(_serve, load(reference), plugins, backend_options=options)


async def _serve(target: Target, plugins: tuple[Callable[[Router], object], ...]) -> Status:
    router = await target.router()
    router.add_plugin(_handle_signals, *plugins)
    try:
        await router.run()
    except Exception as error:
        # Our own errors say all that there is to say. Any other needs its traceback.
        cause = None if isinstance(error, HeadraceError) else error
        router._log.error("router failed", cause, error=describe(error))
        if isinstance(error, CloseTimeoutError):
            threading.Thread(target=_end_a_stuck_exit, daemon=True).start()
        return status_of(error)
    return Status.OK


def _handle_signals(router: Router) -> object:
    """Act as a `SignalsHandler`, unless the router has one, if only from another plugin."""
    plugins = (getattr(plugin, "func", None) for plugin in router._life.plugins)
    if any(isinstance(plugin, SignalsHandler) for plugin in plugins):
        return None
    return SignalsHandler()(router)
