"""What a framework puts around the functions of every router in the process."""

from collections.abc import Callable
from typing import Any

from headrace._checks import check_callable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_on_loop: dict[Decorator, None] = {}
_in_thread: dict[Decorator, None] = {}


def wrap_calls(*, on_loop: Decorator | None = None, in_thread: Decorator | None = None) -> None:
    """Decorate users' functions, in every handler that starts from now on in this process.

    Unlike middleware, this reaches a call's own thread, where a framework may keep connections.
    Both decorators go outside the function's dependencies. Giving one again changes nothing.

    Args:
        on_loop: Decorates each call as an async function, even if it goes on to a thread.
        in_thread: Decorates each plain `def` that is given a thread, in that thread.
    """
    for decorators, given in ((_on_loop, on_loop), (_in_thread, in_thread)):
        if given is not None:
            check_callable("a decorator", given, "function")
            decorators[given] = None


def wrapped(func: Callable[..., Any], *, in_thread: bool) -> Callable[..., Any]:
    """`func` inside the decorators, the first outermost."""
    for decorate in reversed(_in_thread if in_thread else _on_loop):
        func = decorate(func)
    return func
