"""Finding the router or the codec that `module:name` refers to."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from headrace import ArgumentError, Codec, HeadraceError, Router


def check_reference(reference: str) -> None:
    """Require the form `module:name`."""
    module, _, name = reference.partition(":")
    if module.endswith(".py") or not name or "/" in reference or not all(module.split(".")):
        raise ArgumentError(
            f"{reference!r} is not of the form module:name; for `router` in shop/app.py, "
            "write shop.app:router"
        )


def load(reference: str) -> Callable[[], Awaitable[Router]]:
    """Import the module, looking in the current directory first.

    Await the result on the event loop that will run the router, since a function may make it.
    """
    return partial(_as_router, reference, _found(reference))


def load_codec(reference: str) -> Codec:
    """The codec of that name, or one that a class or a function of that name makes."""
    codec = _found(reference)
    if isinstance(codec, type) or inspect.isfunction(codec):
        with suppress(TypeError), _locating_errors():
            codec = codec()
    if isinstance(codec, type) or not hasattr(codec, "decode"):
        raise ArgumentError(f"{reference} is no codec, and makes none without arguments")
    return cast(Codec, codec)


def _found(reference: str) -> Any:
    check_reference(reference)
    module_name, _, name = reference.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    module = _imported(module_name)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        routers = [found for found, value in vars(module).items() if isinstance(value, Router)]
        hint = f": did you mean {module_name}:{routers[0]}?" if routers else ""
        raise ArgumentError(f"module {module_name!r} has no {name!r}{hint}") from None


async def _as_router(reference: str, value: object) -> Router:
    verb = "is"
    if callable(value):
        try:
            inspect.signature(value).bind()
        except (TypeError, ValueError):
            raise ArgumentError(
                f"{reference} needs arguments: name a Router, or a function that takes "
                "none and returns one"
            ) from None
        with _locating_errors():
            value, verb = value(), "returned"
            if inspect.isawaitable(value):
                value = await value
    if not isinstance(value, Router):
        raise ArgumentError(f"{reference} {verb} {type(value).__name__}, not a Router")
    return value


def _imported(name: str) -> ModuleType:
    try:
        with _locating_errors():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise ArgumentError(f"there is no module {name!r} in {Path.cwd()} or on the path") from None


@contextmanager
def _locating_errors() -> Iterator[None]:
    """Our own errors are shown without a traceback, so say which line of the program caused one."""
    try:
        yield
    except HeadraceError as error:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package != "headrace" and package not in sys.stdlib_module_names:
                error.add_note(f"at {frame.f_code.co_filename}:{line}")
                break
        raise
