"""The callables that users give to middleware: hooks, and choices of errors."""

import inspect
from collections.abc import Callable

from headrace import ArgumentTypeError, Message
from headrace.lowlevel import check_callable, handler_context

ErrorHook = Callable[[Message, Exception], object]
ErrorChoice = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]


class Hook:
    """A plain or async callback, or None. What it raises is logged, and decides nothing."""

    def __init__(self, argument: str, callback: Callable[..., object] | None, *takes: str) -> None:
        if callback is not None:
            check_callable(argument, callback, *takes)
        self._argument = argument
        self._callback = callback

    async def __call__(self, message: Message, *details: object) -> None:
        if self._callback is None:
            return
        try:
            if inspect.isawaitable(result := self._callback(message, *details)):
                await result
        except Exception as error:
            handler_context().log.error(f"{self._argument} failed", error, uuid=message.uuid)


def error_test(on: ErrorChoice) -> Callable[[Exception], bool]:
    """A test for the errors that `on` stands for: a class, a tuple of classes, or a predicate."""
    if isinstance(on, type | tuple):
        kinds = check_error_classes("on", on if isinstance(on, tuple) else (on,))
        return lambda error: isinstance(error, kinds)
    if not callable(on) or inspect.iscoroutinefunction(on):
        raise ArgumentTypeError(
            f"on must be an exception class, a tuple of them, or a plain predicate, not {on!r}"
        )
    return on


def check_error_classes(argument: str, kinds: tuple[type, ...]) -> tuple[type, ...]:
    """Require one or more subclasses of `Exception`."""
    if not kinds or not all(isinstance(k, type) and issubclass(k, Exception) for k in kinds):
        raise ArgumentTypeError(
            f"{argument} takes one or more subclasses of Exception, not {kinds!r}"
        )
    return kinds
